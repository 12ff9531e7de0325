"""A fresh interpreter that the host starts: the fetcher or the loader."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress

import anyio

from prism.actors.links import Channel, StderrTail, describe_exit
from prism.actors.protocol import FromChild
from prism.actors.tasks import Background
from prism.errors import ModelError

_lifelines: set[int] = set()


def _drop_lifelines() -> None:
    """A fork of the host must not keep the children alive."""
    while _lifelines:
        os.close(_lifelines.pop())


os.register_at_fork(after_in_child=_drop_lifelines)


class Child:
    """It leads a session of its own, where the terminal's Ctrl-C does not reach.

    Nothing is ever written to its lifeline. When that pipe closes, as it does however the host ends, the operating
    system kills the child's whole process group.
    """

    def __init__(
        self, name: str, environment: Mapping[str, str], background: Background, shared: Sequence[int] = ()
    ) -> None:
        self.name = name
        with ExitStack() as theirs, ExitStack() as mine:
            near, far = socket.socketpair()
            mine.enter_context(near)
            theirs.enter_context(far)
            lifeline, self._lifeline = os.pipe()
            theirs.callback(os.close, lifeline)
            mine.callback(os.close, self._lifeline)
            words, mouth = os.pipe()
            theirs.callback(os.close, mouth)
            mine.callback(os.close, words)
            passed = [far.fileno(), lifeline, *shared]
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-PE" if sys.flags.ignore_environment else "-P",
                    "-m",
                    f"prism.actors.child.{name}",
                    *map(str, passed),
                ],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=mouth,
                env=environment,
                pass_fds=passed,
                start_new_session=True,
            )
            mine.pop_all()
        _lifelines.add(self._lifeline)
        self.pid = self._process.pid
        self.channel: Channel[FromChild] = Channel(near, FromChild)
        self._stderr = StderrTail(words, background)

    async def exited(self, patience: float) -> None:
        with anyio.move_on_after(patience):
            while self._process.poll() is None:
                await anyio.sleep(0.002)

    async def stop(self) -> None:
        """Kill and reap it, but not its own children."""
        self._process.kill()
        with anyio.CancelScope(shield=True):
            await self.exited(5)

    async def death(self) -> ModelError:
        """The error for a child that has stopped answering."""
        await self.exited(0.2)
        await self.stop()
        last_line = self._stderr.close().rpartition("\n")[2]
        return ModelError(f"the {self.name} {describe_exit(self._process.returncode)}{last_line and ': '}{last_line}")

    def hang_up(self) -> None:
        """Ask it to reap its children and exit."""
        self.channel.close()
        self._process.send_signal(signal.SIGCONT)

    def close(self) -> None:
        """Leave nothing of it or its children. This does not yield, so no cancellation can interrupt it."""
        if self._lifeline in _lifelines:
            self.hang_up()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(0.5)
            _lifelines.remove(self._lifeline)
            os.close(self._lifeline)
            self._lifeline = -1
            self._process.kill()
            self._process.wait()
            self._stderr.close()
