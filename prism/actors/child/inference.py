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
from prism.actors.child.confinement import ConfinedProcess
from prism.actors.child.leases import Leases
from prism.actors.protocol import Frames, Generate, Outcome, Request, ToActor, Tokenize
from prism.errors import PrismError
from prism.generation.cache import TokenCache
from prism.generation.control import Confined, Interrupted
from prism.generation.enforcer import Enforcer
from prism.generation.model import LoadedModel
from prism.generation.turn import Generator
from prism.kernels.cpu.convoy import WAKE_SIGNAL
from prism.kernels.memory import return_free_heap
from prism.replies import Event

_HEARTBEAT_SECONDS = 0.1  # while it waits on the host in mid-call
_QUICK_GRANT_SECONDS = 0.002  # how long it keeps its cores while it waits for a grant
_ENFORCER_IDLE_SECONDS = 5.0  # it is kept for the next call, which then saves some tens of milliseconds
_LARGE_INPUT = 64 << 10  # bytes, after which it is worth the time to give working memory back


class InferenceActor:
    """The process of one session. It is also the `prism.generation.control.Control` of that session's calls."""

    def __init__(
        self, model: LoadedModel, cache: TokenCache, leases: Leases, connection: socket.socket, page: mmap.mmap
    ) -> None:
        self._model = model
        self._cache = cache
        self._leases = leases
        self._socket = connection
        self._generator = Generator(model, cache, self)
        self._page = memoryview(page).cast("q")
        self._frames: Frames[ToActor] = Frames(ToActor)
        self._request: Request | None = None
        self._call = 0  # the number of the current call, counted as the host counts
        self._granted = 0  # cache blocks that it may hold
        self._generated_before = 0  # tokens, in earlier calls
        self._enforcer: ConfinedProcess | None = None
        self._received = 0  # bytes, since working memory was last given back
        self._awaits_grant = False
        self._evicted = False
        self._streamed = False
        connection.setblocking(False)
        self._wakeup_read, wakeup_write = os.pipe()
        os.set_blocking(wakeup_write, False)
        signal.signal(WAKE_SIGNAL, lambda *_: None)
        signal.set_wakeup_fd(wakeup_write, warn_on_full_buffer=False)
        self._poll = select.poll()
        self._poll.register(self._wakeup_read, select.POLLIN)
        leases.join_convoys(self._wakeup_read, connection.fileno())

    @property
    def is_alone(self) -> bool:
        """Whether no other session wanted a core when this one last looked."""
        return self._leases.is_alone

    def _wait(self, seconds: float | None, *, to_write: bool = False) -> None:
        """Sleep until something happens, and take in what the host has sent."""
        self._page[protocol.PROGRESS] += 1  # waiting is not hanging
        self._poll.register(self._socket, select.POLLIN | (select.POLLOUT if to_write else 0))
        for descriptor, events in self._poll.poll(None if seconds is None else 1000 * seconds):
            if descriptor == self._wakeup_read:
                os.read(self._wakeup_read, 4096)
            elif events != select.POLLOUT:
                data = self._socket.recv(1 << 18)
                if not data:
                    raise ConnectionResetError
                self._frames.buffer += data
                self._received += len(data)
        while (message := self._frames.pop()) is not None:
            match message:
                case protocol.Grant():
                    self._granted = message.blocks
                    self._awaits_grant = False
                case protocol.Evict():
                    self._granted = 0
                    self._evicted = True
                case Generate() | Tokenize():
                    self._request = message
                    self._awaits_grant = False
                    if isinstance(message, Generate):
                        self._granted = message.blocks

    def _apply_eviction(self) -> bool:
        """Drop the cache if the host has asked for that. Call it only between passes, when no thread uses the cache."""
        evicted = self._evicted
        self._evicted = False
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
                self._apply_eviction()
                self._wait(_HEARTBEAT_SECONDS, to_write=True)

    def _sleep(self, seconds: float) -> None:
        self._wait(seconds)
        self._check_cancelled()

    def pace(self) -> int:
        """Report progress, check for cancellation, and wait until there is a core. Gives the number of cores."""
        self._page[protocol.PROGRESS] += 1
        self._page[protocol.CACHED_TOKENS] = len(self._cache.tokens)
        self._check_cancelled()
        return self._leases.hold(self._sleep)

    def reserve(self, blocks: int) -> bool:
        """Ask the host for cache blocks, and wait for them. False means that the cache was evicted meanwhile."""
        timeout = _QUICK_GRANT_SECONDS
        while not self._apply_eviction():
            if blocks <= self._granted:
                return True
            if not self._awaits_grant:
                self._awaits_grant = True
                self._send(protocol.Need(blocks))
                continue
            if timeout == _HEARTBEAT_SECONDS:
                self._leases.release()
            self._sleep(timeout)
            timeout = _HEARTBEAT_SECONDS
        return False

    def accept(self) -> None:
        """Tell the host of a streamed call that its input has passed every check."""
        if self._streamed:
            self._send(protocol.Accepted())

    def emit(self, events: list[Event], prompt_tokens: int, tokens: int) -> None:
        """Publish the count of generated tokens, and send the events if the call is streamed."""
        self._page[protocol.GENERATED_TOKENS] = self._generated_before + tokens
        if self._streamed and events:
            self._send(*(protocol.Delta(event, prompt_tokens, tokens) for event in events))
            self._wait(0)

    def bounded(self) -> AbstractContextManager[None]:
        """Limit the time and memory of a chat template, which can be cancelled meanwhile."""
        return bounded(self.pace)

    def enforcer(self) -> Confined:
        """The process that follows constraints, started if there is none that is usable."""
        if self._enforcer is None or not self._enforcer.is_usable:
            self._close_enforcer()
            model = self._model
            enforcer = Enforcer(model.tokenizer, model.grammar_vocabulary, model.tool_template.style)
            self._enforcer = ConfinedProcess(enforcer, self.pace)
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
        tokenizer = self._model.tokenizer
        prompt = request.prompt
        if request.result == "text":
            return protocol.Tokens(0, b"", tokenizer.decode(self._generator.encode(prompt)[0]))
        if prompt.messages or request.result == "count":
            ids = self._generator.encode(prompt)[0]
        else:
            ids = tokenizer.encode_marked(prompt.text) if prompt.special else tokenizer.encode(prompt.text)
        return protocol.Tokens(len(ids), b"" if request.result == "count" else array("i", ids).tobytes())

    def _generate(self, request: Generate) -> Outcome:
        self._streamed = request.streamed
        self._generated_before = self._page[protocol.GENERATED_TOKENS]
        reply, problem = self._generator.generate(
            request.prompt, request.options, request.random_state, borrowed=request.borrowed
        )
        self._cache.cut(len(self._cache.tokens))  # an interrupted pass may have touched more
        length = len(self._cache.tokens)
        self._page[protocol.CACHED_TOKENS] = length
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
        request = self._request
        self._request = None
        assert request is not None
        self._send(self._answer(request))

    def _give_back_working_memory(self) -> None:
        """It lies outside the budget, so an idle actor must not keep it."""
        self._model.program.release_scratch()
        if self._received > _LARGE_INPUT:
            self._received = 0
            gc.collect()  # an error's traceback holds the prompt, in a cycle
            return_free_heap()

    def serve(self, prepare: Callable[[], None]) -> None:
        """Run `prepare`, and then serve calls until the host hangs up."""
        with suppress(ConnectionError):
            try:
                prepare()
            except PrismError as error:
                self._send(protocol.Failed.of(error))
                return
            self._send(protocol.Started())
            while True:
                self._wait_for_work()
                self._apply_eviction()
                while self._request is not None:
                    self._serve_request()
                    self._give_back_working_memory()
                    self._apply_eviction()
