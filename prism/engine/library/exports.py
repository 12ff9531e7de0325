"""The C library's functions, over `Engine`. `library.c` exports them, and `prism.h` describes them."""

import itertools
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeAlias

import msgspec

from prism.engine.engine import Engine
from prism.engine.loop_thread import DownloadCallback
from prism.engine.running_reply import TokenCallback
from prism.errors import PrismError, RejectedInput, SessionFault

CPointer: TypeAlias = Any
"""A C pointer, as cffi gives it. NULL is false."""

_FINISH_CODES = {"stop": 0, "length": 1, "cancelled": 2}
_HANDLE_ALIGNMENT = 16  # a host may rely on a pointer's being aligned


def _c_string(text: str) -> bytes:
    return text.replace("\0", " ").encode(errors="backslashreplace")


def _error_message(error: BaseException) -> str:
    if isinstance(error, SessionFault):
        message = f"internal fault, which undid this call: {error}"
    elif isinstance(error, PrismError):
        message = str(error)
    else:
        message = f"internal error: {type(error).__name__}: {error}"
    if error.__cause__ and str(error.__cause__) not in message:
        return f"{message}: {error.__cause__}"
    return message


def _download_callback(callback: CPointer, user: CPointer) -> DownloadCallback | None:
    if not callback:
        return None
    return lambda step: callback(user, _c_string(step.name), step.done, step.total, step.index, step.count)


def _token_callback(callback: CPointer, user: CPointer) -> TokenCallback | None:
    if not callback:
        return None

    def on_token(text: str, thinking: bool) -> object:
        data = text.encode()
        return callback(user, data, len(data), thinking)

    return on_token


class Exports:
    """Each public method is the function of `prism.h` that has its name after `prism_`.

    `ffi` and `lib` are those of the module that cffi built.
    """

    def __init__(self, ffi: Any, lib: Any) -> None:
        self._ffi = ffi
        self._lib = lib
        self._per_thread = threading.local()
        self._no_error = ffi.new("char[]", b"")
        # A handle is a number that is never used again, so a stale one is an error and not a crash.
        self._engines: dict[int, Engine] = {}
        self._handles = itertools.count(_HANDLE_ALIGNMENT, _HANDLE_ALIGNMENT)
        for name in dir(lib):
            if name.startswith("py_"):
                self._export(name, getattr(self, name.removeprefix("py_")))

    def last_error(self) -> CPointer:
        """Return the message of this thread's last failure."""
        return getattr(self._per_thread, "error", self._no_error)

    def devices(self) -> CPointer:
        """Return the output of `prism devices`."""
        # A process of its own keeps LLVM and the GPU's driver out of the host.
        command = [sys.executable, "-P", "-E", "-c", "from prism.cli.devices import devices; devices()"]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True)
        return self._copy_for_caller(done.stdout)

    def download(self, spec: CPointer, cache_dir: CPointer, progress: CPointer, user: CPointer) -> CPointer:
        """Call `Engine.download`, and return the path."""
        path = Engine.download(
            self._required_text("spec", spec),
            cache_dir=self._optional_text("cache_dir", cache_dir),
            progress=_download_callback(progress, user),
        )
        return self._copy_for_caller(bytes(path))

    def engine_load(self, model: CPointer, options: CPointer, progress: CPointer, user: CPointer) -> CPointer:
        """Make an `Engine`, and return its handle."""
        engine = Engine(
            self._required_text("model", model),
            self._optional_text("options", options) or "",
            progress=_download_callback(progress, user),
        )
        number = next(self._handles)
        self._engines[number] = engine
        return self._ffi.cast("prism_engine *", number)

    def engine_free(self, handle: CPointer) -> None:
        """Close the engine and forget its handle. NULL is ignored."""
        if handle:
            self._engine(handle).close()
            del self._engines[self._handle_number(handle)]

    def engine_set(self, handle: CPointer, key: CPointer, value: CPointer) -> int:
        """Call `Engine.set`."""
        self._engine(handle).set(self._required_text("key", key), self._optional_text("value", value))
        return 0

    def engine_send(self, handle: CPointer, text: CPointer, callback: CPointer, user: CPointer) -> int:
        """Call `Engine.send`, and return the finish code."""
        reply = self._engine(handle).send(self._required_text("text", text), _token_callback(callback, user))
        return _FINISH_CODES[reply.finish_reason]

    def engine_complete(self, handle: CPointer, text: CPointer, callback: CPointer, user: CPointer) -> int:
        """Call `Engine.extend`, and return the finish code."""
        reply = self._engine(handle).extend(self._required_text("text", text), _token_callback(callback, user))
        return _FINISH_CODES[reply.finish_reason]

    def engine_reset(self, handle: CPointer) -> int:
        """Call `Engine.reset`."""
        self._engine(handle).reset()
        return 0

    def engine_cancel(self, handle: CPointer) -> None:
        """Call `Engine.cancel`. NULL is ignored."""
        if handle:
            self._engine(handle).cancel()

    def engine_info_json(self, handle: CPointer) -> CPointer:
        """Return `Engine.info` as JSON."""
        return self._copy_for_caller(msgspec.json.encode(self._engine(handle).info))

    def engine_stats_json(self, handle: CPointer) -> CPointer:
        """Return `Engine.stats` as JSON."""
        return self._copy_for_caller(msgspec.json.encode(self._engine(handle).stats))

    def _export(self, name: str, function: Callable[..., object]) -> None:
        """No exception may reach C, so each becomes the thread's last error and the function's value for failure."""
        result_kind = self._ffi.typeof(getattr(self._lib, name)).result.kind
        failure = {"primitive": -1, "pointer": self._ffi.NULL, "void": None}[result_kind]

        def guarded(*arguments: object) -> object:
            try:
                return function(*arguments)
            except BaseException as error:
                self._per_thread.error = self._ffi.new("char[]", _c_string(_error_message(error)))
                return failure

        self._ffi.def_extern(name)(guarded)

    def _optional_text(self, name: str, pointer: CPointer) -> str | None:
        return self._required_text(name, pointer) if pointer else None

    def _required_text(self, name: str, pointer: CPointer) -> str:
        if not pointer:
            raise RejectedInput(f"{name} is NULL")
        try:
            return str(self._ffi.string(pointer), "utf-8")
        except UnicodeDecodeError as error:
            raise RejectedInput(f"{name} is not valid UTF-8: {error.reason} at byte {error.start}") from None

    def _copy_for_caller(self, data: bytes) -> CPointer:
        """The caller releases it with `prism_string_free`."""
        return self._lib.strdup(data)

    def _handle_number(self, handle: CPointer) -> int:
        return int(self._ffi.cast("uintptr_t", handle))

    def _engine(self, handle: CPointer) -> Engine:
        if not handle:
            raise RejectedInput("engine is NULL")
        engine = self._engines.get(self._handle_number(handle))
        if engine is None:
            raise RejectedInput("engine has been freed, or was never loaded")
        return engine
