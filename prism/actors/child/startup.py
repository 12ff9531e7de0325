"""What every child that the host starts does first, and its blocking end of the socket."""

import faulthandler
import fcntl
import os
import resource
import select
import signal
import socket
import sys

import msgspec

from prism.actors.protocol import Frames, ToChild, frame


def _die_with(lifeline: int) -> None:
    """Have the operating system end this whole process group when the host's end of the pipe closes."""
    if sys.platform == "linux":
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)  # it reaches even a stopped or busy process
    else:
        signal.signal(signal.SIGIO, lambda *_: os.killpg(0, signal.SIGKILL))
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    watcher = select.poll()
    watcher.register(lifeline)
    if watcher.poll(0):
        sys.exit("the host has gone")


class HostConnection:
    """A child's connection to the host. Making it also ties the child's life to the host's.

    The command line holds the descriptors of the socket, the lifeline, and then any shared files.
    """

    def __init__(self) -> None:
        connection, self.lifeline, *self.shared = map(int, sys.argv[1:])
        _die_with(self.lifeline)
        for number in (signal.SIGINT, signal.SIGTERM):  # the host decides when work ends
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        faulthandler.enable(all_threads=False)
        self.socket = socket.socket(fileno=connection)
        self._frames: Frames[ToChild] = Frames(ToChild)

    def send(self, message: msgspec.Struct) -> None:
        """Send a message, and block until the socket has taken all of it."""
        self.socket.sendall(frame(message))

    def receive(self) -> tuple[ToChild, list[int]]:
        """The next message, and the descriptors that came with it. Raises EOFError when the host hangs up."""
        descriptors: list[int] = []
        while (message := self._frames.pop()) is None:
            data, more, _, _ = socket.recv_fds(self.socket, 1 << 16, 8)
            if not data:
                raise EOFError
            self._frames.buffer += data
            descriptors += more
        return message, descriptors
