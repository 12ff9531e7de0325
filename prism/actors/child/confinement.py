"""Call an object's methods in a fork of this process, under the limits of `bounds`.

Native code cannot be interrupted, and ends its process when it runs out of memory or stack. In a fork, that costs only
the call. The fork's memory also goes back to the system whole.
"""

import gc
import os
import pickle
import select
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, BinaryIO

from prism.actors.child.bounds import CPU_SECONDS, MEMORY_BYTES, TICK_SECONDS, limit_memory
from prism.actors.child.forking import fork
from prism.errors import Overloaded, PrismError
from prism.generation.control import LimitExceeded
from prism.kernels.memory import kept_from_forks

_MOST_TICKS = round(120 / TICK_SECONDS)  # of waiting for one response, in case the fork has been stopped
_SPIN_SECONDS = 0.001  # most responses take less, and a core that has gone to sleep is slow to wake


def _send(message: object, pipe: BinaryIO) -> None:
    pipe.write(pickle.dumps(message))
    pipe.flush()


def _serve(target: object, requests: BinaryIO, responses: BinaryIO) -> None:
    gc.freeze()  # a collection would copy every page that it walks
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # what it prints as it dies must not be taken for the actor's
    limit_memory()
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    with suppress(EOFError):
        while True:
            method, arguments = pickle.load(requests)
            signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
            try:
                _send(getattr(target, method)(*arguments), responses)
            except PrismError as error:
                _send(error, responses)


def _pipe() -> tuple[BinaryIO, BinaryIO]:
    read_end, write_end = os.pipe()
    return os.fdopen(read_end, "rb"), os.fdopen(write_end, "wb")


class ConfinedProcess:
    """A fork that serves calls on `target`, as `prism.generation.control.Confined` describes.

    `pace` is called during each wait, so that the call can be cancelled.
    """

    def __init__(self, target: object, pace: Callable[[], object]) -> None:
        self._pace = pace
        try:
            requests, self._requests = _pipe()
            self._responses, responses = _pipe()
            with requests, responses, kept_from_forks():
                kept = [requests.fileno(), responses.fileno()]
                self._pid = fork("prism-grammar", lambda: _serve(target, requests, responses), kept)
        except OSError as error:
            raise Overloaded(f"no process could be started for the call's constraint: {error.strerror}") from None
        self._status: int | None = None
        self._poll = select.poll()
        self._poll.register(self._responses, select.POLLIN)
        self.used_at = time.monotonic()

    @property
    def is_usable(self) -> bool:
        """Whether it is alive and has no work in hand. The pipe of an idle fork is readable only once it has died."""
        return self._status is None and not self._poll.poll(0)

    def call(self, method: str, *arguments: object) -> Any:
        """Call a method in the fork. Raises `LimitExceeded` if the fork dies or does not respond."""
        try:
            _send((method, arguments), self._requests)
            self._await_response()
            response = pickle.load(self._responses)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            raise LimitExceeded(self._cause_of_death()) from None
        except BaseException:  # its response would be taken for that of the next request
            self.close()
            raise
        self.used_at = time.monotonic()
        if isinstance(response, PrismError):
            raise response
        return response

    def _await_response(self) -> None:
        spin_ends = time.monotonic() + _SPIN_SECONDS
        while time.monotonic() < spin_ends:
            if self._poll.poll(0):
                return
            os.sched_yield()
        for _ in range(_MOST_TICKS):
            if self._poll.poll(1000 * TICK_SECONDS):
                return
            self._pace()
        raise LimitExceeded("it took too long")

    def _cause_of_death(self) -> str:
        self.close()
        if self._status == -signal.SIGPROF:
            return f"it took more than {CPU_SECONDS:g} s of CPU"
        if self._status == -signal.SIGSEGV:
            return "it is nested too deeply"
        return f"it ran out of memory, of which it may take {MEMORY_BYTES >> 20} MiB at most"

    def close(self) -> None:
        """Kill and reap it."""
        if self._status is None:
            os.kill(self._pid, signal.SIGKILL)
            self._status = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
            self._responses.close()
            with suppress(BrokenPipeError):  # part of a request may still be in the buffer
                self._requests.close()
