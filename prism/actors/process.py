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
    """A module of `prism.actors.child`, run in a process session of its own, which the terminal's Ctrl-C misses.

    Nothing is ever written to its lifeline. When that pipe closes, as it does however the host ends, the operating
    system kills the child's whole process group.
    """

    def __init__(
        self, name: str, environment: Mapping[str, str], background: Background, shared: Sequence[int] = ()
    ) -> None:
        self.name = name
        with ExitStack() as child_ends, ExitStack() as host_ends:
            host_end, child_end = socket.socketpair()
            host_ends.enter_context(host_end)
            child_ends.enter_context(child_end)
            lifeline, self._lifeline = os.pipe()
            child_ends.callback(os.close, lifeline)
            host_ends.callback(os.close, self._lifeline)
            stderr_read, stderr_write = os.pipe()
            child_ends.callback(os.close, stderr_write)
            host_ends.callback(os.close, stderr_read)
            passed = [child_end.fileno(), lifeline, *shared]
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
                stderr=stderr_write,
                env=environment,
                pass_fds=passed,
                start_new_session=True,
            )
            host_ends.pop_all()
        _lifelines.add(self._lifeline)
        self.pid = self._process.pid
        self.channel: Channel[FromChild] = Channel(host_end, FromChild)
        self._stderr = StderrTail(stderr_read, background)

    async def exited(self, timeout: float) -> None:
        """Wait for it to exit, for at most `timeout` seconds."""
        with anyio.move_on_after(timeout):
            while self._process.poll() is None:
                await anyio.sleep(0.002)

    async def stop(self) -> None:
        """Kill and reap it, but not its own children."""
        self._process.kill()
        with anyio.CancelScope(shield=True):
            await self.exited(5)

    async def exit_error(self) -> ModelError:
        """The error for a child that has stopped answering."""
        await self.exited(0.2)
        await self.stop()
        last_line = self._stderr.close().rpartition("\n")[2]
        ending = f"the {self.name} {describe_exit(self._process.returncode)}"
        return ModelError(f"{ending}: {last_line}" if last_line else ending)

    def ask_to_exit(self) -> None:
        """Ask it to reap its children and exit."""
        self.channel.close()
        self._process.send_signal(signal.SIGCONT)

    def close(self) -> None:
        """Leave nothing of it or its children. This does not yield, so no cancellation can interrupt it."""
        if self._lifeline in _lifelines:
            self.ask_to_exit()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(0.5)
            _lifelines.remove(self._lifeline)
            os.close(self._lifeline)
            self._lifeline = -1
            self._process.kill()
            self._process.wait()
            self._stderr.close()
