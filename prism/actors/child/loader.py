"""The loader: it loads the model once, and forks an actor whenever the host asks."""

import gc
import mmap
import os
import signal
import socket
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

from jinja2 import TemplateSyntaxError

from prism.actors import protocol
from prism.actors.child.bounds import bounded
from prism.actors.child.forking import adopt_orphans, children, fork
from prism.actors.child.inference import InferenceActor
from prism.actors.child.leases import Leases
from prism.actors.child.priming import prime
from prism.actors.child.startup import Host
from prism.actors.protocol import Failed, Load, Loaded
from prism.errors import ModelError, PrismError, RejectedInput
from prism.generation.cache import TokenCache
from prism.generation.runtime import Runtime
from prism.kernels.plan import CACHE_BLOCK
from prism.status import Info
from prism.weights.file import ModelFile
from prism.weights.locate import naming


def _kill_and_reap(pid: int) -> int:
    os.kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


class Loader:
    def __init__(self, host: Host, request: Load) -> None:
        self._host, self._request = host, request
        self._config = config = request.config
        self._table = mmap.mmap(host.shared[0], protocol.TABLE_BYTES)
        self._actors: set[int] = set()
        with ExitStack() as stack:
            file, other = stack.enter_context(ModelFile(Path(request.path))), None
            if request.other_path:
                with naming(request.other_path):
                    other = stack.enter_context(ModelFile(Path(request.other_path)))
            self._file_bytes = file.size
            self._runtime = runtime = Runtime(file, config, other)
            self._memory = config.memory or runtime.program.spare_memory()
            longest, affordable = runtime.model.longest_context, runtime.context_within(self._memory)
            if (config.context or 0) > longest:
                raise RejectedInput(f"context cannot be {config.context}: this model's longest is {longest}")
            runtime.load(config.context or affordable, config.chat_template, self._memory)
            self._quant = runtime.quant
            file.metadata.clear()
        if request.fingerprint not in (None, runtime.fingerprint):
            raise ModelError("the file has changed since the supervisor loaded it")
        self._compile_templates()
        self._cache = TokenCache(runtime.program, runtime.snapshots_within(self._memory), runtime.follower)
        if config.system:
            prime(runtime, self._cache, config.system, Leases(self._table, 0, runtime.team), self._inherited)

    def _compile_templates(self) -> None:
        """The file's own may fail, since raw prompts need none. Each call that does need it will hear why."""
        try:
            with bounded(lambda: None):
                self._runtime.template.compile()
                self._runtime.tool_template.compile()
        except Exception as error:
            if self._config.chat_template:
                line = f" at line {error.lineno}" if isinstance(error, TemplateSyntaxError) else ""
                raise RejectedInput(f"chat_template is not valid{line}: {error}", "chat_template") from None

    @property
    def _inherited(self) -> list[int]:
        return [self._host.lifeline, *self._runtime.program.descriptors]

    def loaded(self) -> Loaded:
        runtime, request, program = self._runtime, self._request, self._runtime.program
        info = Info(
            model=request.model,
            path=request.path,
            fingerprint=runtime.fingerprint,
            template_fingerprint=runtime.template.fingerprint,
            architecture=runtime.model.architecture,
            layers=runtime.model.layers,
            hidden_size=runtime.model.width,
            vocab_size=runtime.vocabulary,
            opening_tokens=runtime.tokenizer.opening,
            reasons=runtime.template.reasons,
            tool_style=runtime.tool_template.style.name,
            quant=self._quant,
            file_bytes=self._file_bytes,
            weight_bytes=program.weight_bytes,
            bytes_read_per_token=program.bytes_read,
            cache_bytes_per_token=program.block_bytes // CACHE_BLOCK,
            kv_cache=self._config.kv_cache,
            context=runtime.context,
            longest_context=runtime.model.longest_context,
            sampling=runtime.sampling,
            device="cuda" if runtime.gpu else "cpu",
            kernels=runtime.gpu.name if runtime.gpu else runtime.team.compiler.target.name,
            speculation=runtime.guesses_from,
            threads=runtime.team.threads,
            memory=self._memory,
            max_sessions=self._config.max_sessions,
            max_queue=self._config.max_queue,
            hang_timeout=self._config.hang_timeout,
            system_tokens=self._cache.inherited,
            load_secs=0,
        )
        blocks = (self._memory - program.weight_bytes) // program.block_bytes - self._cache.inherited // CACHE_BLOCK
        return Loaded(info, program.block_bytes, blocks)

    def _fork(self, slot: int, descriptors: list[int]) -> protocol.Forked | Failed:
        def become_actor() -> None:
            connection, stderr, page_file = descriptors
            os.dup2(stderr, 2)
            page, runtime = mmap.mmap(page_file, protocol.PAGE_BYTES), self._runtime
            os.close(stderr)
            os.close(page_file)
            leases = Leases(self._table, slot, runtime.team)
            actor = InferenceActor(runtime, self._cache, leases, socket.socket(fileno=connection), page)
            actor.serve(runtime.program.attach)

        try:
            self._actors.add(pid := fork("prism-actor", become_actor, [*descriptors, *self._inherited]))
            return protocol.Forked(pid)
        except OSError as error:
            return Failed.of(ModelError(f"no actor could be started: {error.strerror}"))
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def _reap(self, pid: int) -> int:
        code = _kill_and_reap(pid)
        self._actors.remove(pid)
        for orphan in children() - self._actors:  # the process of a constraint that the actor was following
            _kill_and_reap(orphan)
        return code

    def serve(self) -> None:
        adopt_orphans()
        gc.collect()
        gc.freeze()  # a collection in an actor would write to, and so copy, every page of these objects
        gc.enable()
        with suppress(EOFError, ConnectionError):
            self._host.send(self.loaded())
            while True:
                match self._host.receive():
                    case protocol.Fork(slot, constraints), descriptors:
                        if constraints:
                            with suppress(RejectedInput):  # the call that needs it will hear why
                                self._runtime.grammar_vocabulary  # noqa: B018  (it is made once, for every later actor)
                        self._host.send(self._fork(slot, descriptors))
                    case protocol.Reap(pid), _:
                        self._host.send(protocol.Reaped(self._reap(pid)))
        for pid in list(self._actors):
            self._reap(pid)


def main() -> None:
    gc.disable()  # until it has loaded: collections would walk the vocabulary again and again
    sys.setswitchinterval(0.0005)  # the threads that repack weights need the GIL often, and briefly
    host = Host()
    request, _ = host.receive()
    assert isinstance(request, Load)
    try:
        with naming(request.path):
            loader = Loader(host, request)
    except PrismError as error:
        host.send(Failed.of(error))
    else:
        loader.serve()
    os._exit(0)  # tearing down a large heap object by object would only delay the host


if __name__ == "__main__":
    main()
