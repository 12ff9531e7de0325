"""The inference actor: it serves one session's calls, one at a time, and then exits."""

import gc
import mmap
import os
import select
import signal
import socket
import time
from array import array
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress

import msgspec

from prism.actors import protocol
from prism.actors.child.bounds import bounded
from prism.actors.child.confinement import Fork
from prism.actors.child.leases import Leases
from prism.actors.protocol import Frames, Generate, Outcome, Request, ToActor, Tokenize
from prism.errors import PrismError
from prism.generation.cache import TokenCache
from prism.generation.control import Confined, Interrupted
from prism.generation.enforcer import Enforcer
from prism.generation.runtime import Runtime
from prism.generation.turn import Generator
from prism.kernels.cpu.convoy import WAKE_SIGNAL
from prism.kernels.memory import return_free_heap
from prism.replies import Event

_HEARTBEAT = 0.1  # while it waits on the host in mid-call
_QUICK_ANSWER = 0.002  # how long it keeps its cores while it waits for a grant
_ENFORCER_IDLE_SECONDS = 5.0  # it is kept for the next call, which then saves some tens of milliseconds
_LARGE_INPUT = 64 << 10  # bytes, after which it is worth the time to give working memory back


class InferenceActor:
    """Implements `prism.generation.control.Control`."""

    def __init__(
        self, runtime: Runtime, cache: TokenCache, leases: Leases, connection: socket.socket, page: mmap.mmap
    ) -> None:
        self._runtime, self._cache, self._leases, self._socket = runtime, cache, leases, connection
        self._generator = Generator(runtime, cache, self)
        self._page = memoryview(page).cast("q")
        self._frames: Frames[ToActor] = Frames(ToActor)
        self._request: Request | None = None
        self._call = self._granted = self._generated_before = 0
        self._enforcer: Fork | None = None
        self._received = 0  # bytes, since working memory was last given back
        self._asked = self._evicted = self._streamed = False
        connection.setblocking(False)
        self._bell, clapper = os.pipe()
        os.set_blocking(clapper, False)
        signal.signal(WAKE_SIGNAL, lambda *_: None)
        signal.set_wakeup_fd(clapper, warn_on_full_buffer=False)
        self._poll = select.poll()
        self._poll.register(self._bell, select.POLLIN)
        leases.join_convoys(self._bell, connection.fileno())

    @property
    def is_alone(self) -> bool:
        return self._leases.is_alone

    def _wait(self, seconds: float | None, *, to_write: bool = False) -> None:
        """Sleep until something happens, and take in what the host has sent."""
        self._page[protocol.PROGRESS] += 1  # waiting is not hanging
        self._poll.register(self._socket, select.POLLIN | (select.POLLOUT if to_write else 0))
        for descriptor, events in self._poll.poll(None if seconds is None else 1000 * seconds):
            if descriptor == self._bell:
                os.read(self._bell, 4096)
            elif events != select.POLLOUT:
                if not (data := self._socket.recv(1 << 18)):
                    raise ConnectionResetError
                self._frames.buffer += data
                self._received += len(data)
        while (message := self._frames.pop()) is not None:
            match message:
                case protocol.Grant():
                    self._granted, self._asked = message.blocks, False
                case protocol.Evict():
                    self._granted, self._evicted = 0, True
                case Generate() | Tokenize():
                    self._request, self._asked = message, False
                    self._granted = message.blocks if isinstance(message, Generate) else self._granted

    def _obey_eviction(self) -> bool:
        """Only between passes, when no thread is using the cache."""
        evicted, self._evicted = self._evicted, False
        if evicted:
            self._cache.drop()
            self._page[protocol.CACHED_TOKENS] = 0
        return evicted

    def _check_cancelled(self) -> None:
        if self._page[protocol.CANCELLED_CALL] == self._call:
            raise Interrupted

    def _send(self, *messages: msgspec.Struct) -> None:
        rest = memoryview(b"".join(map(protocol.frame, messages)))
        while rest:
            try:
                rest = rest[self._socket.send(rest) :]
            except BlockingIOError:  # nobody is reading
                self._leases.release()
                self._obey_eviction()
                self._wait(_HEARTBEAT, to_write=True)

    def _nap(self, seconds: float) -> None:
        self._wait(seconds)
        self._check_cancelled()

    def pace(self) -> int:
        self._page[protocol.PROGRESS] += 1
        self._page[protocol.CACHED_TOKENS] = len(self._cache.tokens)
        self._check_cancelled()
        return self._leases.hold(self._nap)

    def reserve(self, blocks: int) -> bool:
        patience = _QUICK_ANSWER
        while not self._obey_eviction():
            if blocks <= self._granted:
                return True
            if not self._asked:
                self._asked = True
                self._send(protocol.Need(blocks))
                continue
            if patience == _HEARTBEAT:
                self._leases.release()
            self._nap(patience)
            patience = _HEARTBEAT
        return False

    def accept(self) -> None:
        if self._streamed:
            self._send(protocol.Accepted())

    def emit(self, events: list[Event], prompt_tokens: int, tokens: int) -> None:
        self._page[protocol.GENERATED_TOKENS] = self._generated_before + tokens
        if self._streamed and events:
            self._send(*(protocol.Delta(event, prompt_tokens, tokens) for event in events))
            self._wait(0)

    def bounded(self) -> AbstractContextManager[None]:
        return bounded(self.pace)

    def enforcer(self) -> Confined:
        if self._enforcer is None or not self._enforcer.is_usable:
            self._close_enforcer()
            runtime = self._runtime
            enforcer = Enforcer(runtime.tokenizer, runtime.grammar_vocabulary, runtime.tool_template.style)
            self._enforcer = Fork(enforcer, self.pace)
        return self._enforcer

    def _close_enforcer(self) -> None:
        if self._enforcer:
            self._enforcer.close()
            self._enforcer = None

    def _wait_for_work(self) -> None:
        if self._enforcer and time.monotonic() >= self._enforcer.used_at + _ENFORCER_IDLE_SECONDS:
            self._close_enforcer()
        self._wait(_ENFORCER_IDLE_SECONDS if self._enforcer else None)

    def _tokenize(self, request: Tokenize) -> Outcome:
        tokenizer, prompt = self._runtime.tokenizer, request.prompt
        if request.result == "text":
            return protocol.Tokens(0, b"", tokenizer.decode(self._generator.encode(prompt)[0]))
        if prompt.messages or request.result == "count":
            ids = self._generator.encode(prompt)[0]
        else:
            ids = tokenizer.encode_marked(prompt.text) if prompt.special else tokenizer.encode(prompt.text)
        return protocol.Tokens(len(ids), b"" if request.result == "count" else array("i", ids).tobytes())

    def _generate(self, request: Generate) -> Outcome:
        self._streamed, self._generated_before = request.streamed, self._page[protocol.GENERATED_TOKENS]
        reply, problem = self._generator.generate(
            request.prompt, request.options, request.random_state, borrowed=request.borrowed
        )
        self._cache.cut(len(self._cache.tokens))  # an interrupted pass may have touched more
        self._page[protocol.CACHED_TOKENS] = length = len(self._cache.tokens)
        return protocol.Finished(reply, self._cache.blocks(length), problem)

    def _answer(self, request: Request) -> Outcome:
        self._call += 1
        try:
            self.pace()
            return self._generate(request) if isinstance(request, Generate) else self._tokenize(request)
        except Interrupted:
            return protocol.Cancelled()
        except PrismError as error:
            return protocol.Failed.of(error)
        finally:
            self._leases.release()

    def _serve_request(self) -> None:
        request, self._request = self._request, None
        assert request is not None
        self._send(self._answer(request))

    def _give_back_working_memory(self) -> None:
        """It lies outside the budget, so an idle actor must not keep it."""
        self._runtime.program.release_scratch()
        if self._received > _LARGE_INPUT:
            self._received = 0
            gc.collect()  # an error's traceback holds the prompt, in a cycle
            return_free_heap()

    def serve(self, prepare: Callable[[], None]) -> None:
        with suppress(ConnectionError):
            try:
                prepare()
            except PrismError as error:
                self._send(protocol.Failed.of(error))
                return
            self._send(protocol.Started())
            while True:
                self._wait_for_work()
                self._obey_eviction()
                while self._request is not None:
                    self._serve_request()
                    self._give_back_working_memory()
                    self._obey_eviction()
