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

_MOST_TICKS = round(120 / TICK_SECONDS)  # of waiting for one answer, in case the fork has been stopped
_SPIN_SECONDS = 0.001  # most answers take less, and a core that has gone to sleep is slow to wake


def _send(message: object, pipe: BinaryIO) -> None:
    pipe.write(pickle.dumps(message))
    pipe.flush()


def _serve(target: object, questions: BinaryIO, answers: BinaryIO) -> None:
    gc.freeze()  # a collection would copy every page that it walks
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # its last words are not the actor's
    limit_memory()
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    with suppress(EOFError):
        while True:
            method, arguments = pickle.load(questions)
            signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
            try:
                _send(getattr(target, method)(*arguments), answers)
            except PrismError as error:
                _send(error, answers)


def _pipe() -> tuple[BinaryIO, BinaryIO]:
    read_end, write_end = os.pipe()
    return os.fdopen(read_end, "rb"), os.fdopen(write_end, "wb")


class Fork:
    """Implements `prism.generation.control.Confined`. `pace` is called during each wait, to allow cancelling."""

    def __init__(self, target: object, pace: Callable[[], object]) -> None:
        self._pace = pace
        try:
            questions, self._questions = _pipe()
            self._answers, answers = _pipe()
            with questions, answers, kept_from_forks():
                kept = [questions.fileno(), answers.fileno()]
                self._pid = fork("prism-grammar", lambda: _serve(target, questions, answers), kept)
        except OSError as error:
            raise Overloaded(f"no process could be started for the call's constraint: {error.strerror}") from None
        self._status: int | None = None
        self._poll = select.poll()
        self._poll.register(self._answers, select.POLLIN)
        self.used_at = time.monotonic()

    @property
    def is_usable(self) -> bool:
        """Whether it is alive and has no work in hand. The pipe of an idle fork is readable only once it has died."""
        return self._status is None and not self._poll.poll(0)

    def call(self, method: str, *arguments: object) -> Any:
        try:
            _send((method, arguments), self._questions)
            self._await_answer()
            answer = pickle.load(self._answers)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            raise LimitExceeded(self._cause_of_death()) from None
        except BaseException:  # its answer would be taken for that of the next question
            self.close()
            raise
        self.used_at = time.monotonic()
        if isinstance(answer, PrismError):
            raise answer
        return answer

    def _await_answer(self) -> None:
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
            self._answers.close()
            with suppress(BrokenPipeError):  # part of a question may still be in the buffer
                self._questions.close()
