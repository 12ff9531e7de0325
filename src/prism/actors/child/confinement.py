"""Call an object's methods in a fork of this process, under the limits of `bounds`.

Native code cannot be interrupted, and ends its process when it runs out of memory or stack. In a fork, that costs only
the call. The fork's memory also goes back to the system whole.
"""

import gc
import os
import select
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

from prism.actors.child.bounds import CPU_SECONDS, MEMORY_BYTES, TICK_SECONDS, limit_memory
from prism.actors.child.forking import fork
from prism.errors import Overloaded, PrismError
from prism.generation.control import LimitExceeded
from prism.kernels.memory import kept_from_forks

_MOST_TICKS = round(120 / TICK_SECONDS)  # of waiting for one answer, in case the fork has been stopped


def _serve(target: object, connection: Connection) -> None:
    gc.disable()  # it would copy every page that it walks, and the process is short-lived
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # its last words are not the actor's
    limit_memory()
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    with suppress(EOFError):
        while True:
            method, arguments = connection.recv()
            signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
            try:
                connection.send(getattr(target, method)(*arguments))
            except PrismError as error:
                connection.send(error)


class _Fork:
    """Implements `prism.generation.control.Confined`."""

    def __init__(self, target: object, pace: Callable[[], object]) -> None:
        self._pace = pace
        self._connection, far_end = Pipe()
        with far_end, kept_from_forks():
            self._pid = fork("prism-grammar", lambda: _serve(target, far_end), [far_end.fileno()])
        self._status: int | None = None
        self._poll = select.poll()
        self._poll.register(self._connection, select.POLLIN)

    def call(self, method: str, *arguments: object) -> Any:
        try:
            self._connection.send((method, arguments))
            self._await_answer()
            answer = self._connection.recv()
        except (EOFError, ConnectionError):
            raise LimitExceeded(self._cause_of_death()) from None
        if isinstance(answer, PrismError):
            raise answer
        return answer

    def _await_answer(self) -> None:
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
        if self._status is None:
            self._connection.close()
            os.kill(self._pid, signal.SIGKILL)
            self._status = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])


@contextmanager
def confined(target: object, pace: Callable[[], object]) -> Iterator[_Fork]:
    """Keep a copy of `target` in a fork for the block. `pace` is called while it works, to allow cancelling."""
    try:
        process = _Fork(target, pace)
    except OSError as error:
        raise Overloaded(f"no process could be started for the call's constraint: {error.strerror}") from None
    try:
        yield process
    finally:
        process.close()
