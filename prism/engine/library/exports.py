"""The C library's functions, over `Engine`. `library.c` exports them, and `prism.h` describes them."""

import itertools
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any

import msgspec

from prism.engine.engine import Engine
from prism.engine.loop_thread import Watcher
from prism.engine.turn import Listener
from prism.errors import PrismError, RejectedInput, SessionFault
from prism.replies import Reply

_FINISH_CODES = {"stop": 0, "length": 1, "cancelled": 2}


def _utf8(text: str) -> bytes:
    return text.replace("\0", " ").encode(errors="backslashreplace")


def _explained(error: BaseException) -> str:
    if isinstance(error, SessionFault):
        text = f"internal fault, which undid this call: {error}"
    else:
        text = str(error) if isinstance(error, PrismError) else f"internal error: {type(error).__name__}: {error}"
    return f"{text}: {error.__cause__}" if error.__cause__ and str(error.__cause__) not in text else text


class Exports:
    """`ffi` and `lib` are those of the module that cffi built."""

    def __init__(self, ffi: Any, lib: Any) -> None:
        self._ffi, self._lib, self._thread = ffi, lib, threading.local()
        self._no_error = ffi.new("char[]", b"")
        # A handle is a number that is never used again, so a stale one is an error and not a crash.
        self._engines: dict[int, Engine] = {}
        self._handles = itertools.count(16, 16)
        for name in dir(lib):
            if name.startswith("py_"):
                self._export(name, getattr(self, name.removeprefix("py_")))

    def _export(self, name: str, function: Callable[..., object]) -> None:
        failure = {"primitive": -1, "pointer": self._ffi.NULL, "void": None}
        result = self._ffi.typeof(getattr(self._lib, name)).result

        def guarded(*arguments: object) -> object:
            try:
                return function(*arguments)
            except BaseException as error:
                self._thread.error = self._ffi.new("char[]", _utf8(_explained(error)))
                return failure[result.kind]

        self._ffi.def_extern(name)(guarded)

    def _optional(self, name: str, pointer: Any) -> str | None:
        return self._required(name, pointer) if pointer else None

    def _required(self, name: str, pointer: Any) -> str:
        if not pointer:
            raise RejectedInput(f"{name} is NULL")
        try:
            return str(self._ffi.string(pointer), "utf-8")
        except UnicodeDecodeError as error:
            raise RejectedInput(f"{name} is not valid UTF-8: {error.reason} at byte {error.start}") from None

    def _owned(self, data: bytes) -> Any:
        return self._lib.strdup(data)

    def _number(self, handle: Any) -> int:
        return int(self._ffi.cast("uintptr_t", handle))

    def _engine(self, handle: Any) -> Engine:
        if (engine := self._engines.get(self._number(handle))) is None:
            raise RejectedInput("engine has been freed, or was never loaded" if handle else "engine is NULL")
        return engine

    def _watcher(self, callback: Any, user: Any) -> Watcher | None:
        if not callback:
            return None
        return lambda step: callback(user, _utf8(step.name), step.done, step.total, step.index, step.count)

    def _turn(self, call: Callable[[str, Listener | None], Reply], text: Any, callback: Any, user: Any) -> int:
        def listener(piece: str, thinking: bool) -> object:
            return callback(user, data := piece.encode(), len(data), thinking)

        return _FINISH_CODES[call(self._required("text", text), listener if callback else None).finish_reason]

    def last_error(self) -> Any:
        return getattr(self._thread, "error", self._no_error)

    def devices(self) -> Any:
        """From a process of its own, which keeps LLVM and the GPU's driver out of the host."""
        command = [sys.executable, "-P", "-E", "-c", "from prism.cli.devices import devices; devices()"]
        return self._owned(subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True).stdout)

    def download(self, spec: Any, cache_dir: Any, progress: Any, user: Any) -> Any:
        model, cache = self._required("spec", spec), self._optional("cache_dir", cache_dir)
        return self._owned(bytes(Engine.download(model, cache_dir=cache, progress=self._watcher(progress, user))))

    def engine_load(self, model: Any, options: Any, progress: Any, user: Any) -> Any:
        spec, text = self._required("model", model), self._optional("options", options)
        self._engines[number := next(self._handles)] = Engine(spec, text or "", progress=self._watcher(progress, user))
        return self._ffi.cast("prism_engine *", number)

    def engine_free(self, handle: Any) -> None:
        if handle:
            self._engine(handle).close()
            del self._engines[self._number(handle)]

    def engine_set(self, handle: Any, key: Any, value: Any) -> int:
        self._engine(handle).set(self._required("key", key), self._optional("value", value))
        return 0

    def engine_send(self, handle: Any, text: Any, callback: Any, user: Any) -> int:
        return self._turn(self._engine(handle).send, text, callback, user)

    def engine_complete(self, handle: Any, text: Any, callback: Any, user: Any) -> int:
        return self._turn(self._engine(handle).extend, text, callback, user)

    def engine_reset(self, handle: Any) -> int:
        self._engine(handle).reset()
        return 0

    def engine_cancel(self, handle: Any) -> None:
        if handle:
            self._engine(handle).cancel()

    def engine_info_json(self, handle: Any) -> Any:
        return self._owned(msgspec.json.encode(self._engine(handle).info))

    def engine_stats_json(self, handle: Any) -> Any:
        return self._owned(msgspec.json.encode(self._engine(handle).stats))
