"""A server's sockets. They are bound before anything slow happens, so a mistake in the address shows at once."""

import errno
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from prism.errors import PrismError, RejectedInput
from prism.serve.guard import is_loopback

_BACKLOG = 2048


def _is_abandoned(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return path.is_socket() and probe.connect_ex(str(path)) == errno.ECONNREFUSED


@contextmanager
def listen_on_unix_socket(path: Path) -> Iterator[socket.socket]:
    """Listen at this path, replacing a socket that a dead server left. The file is removed at the end."""
    with socket.socket(socket.AF_UNIX) as listener, ExitStack() as stack:
        try:
            if _is_abandoned(path):
                path.unlink()
            listener.bind(str(path))
            stack.callback(path.unlink, missing_ok=True)
            path.chmod(0o660)  # before anybody can connect
            listener.listen(_BACKLOG)
        except OSError as error:
            raise PrismError(f"cannot listen on {path}: {error.strerror or error}") from None
        yield listener


def listen_on_port(host: str, port: int, *, may_be_public: bool) -> socket.socket:
    """Listen on a TCP port. An address other than loopback raises `RejectedInput` unless it `may_be_public`."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise RejectedInput(f"{host!r} is not an address or a known host name") from None
    ipv4 = [entry for entry in found if entry[0] == socket.AF_INET]
    family, _, _, _, address = (ipv4 or found)[0]
    if not may_be_public and not is_loopback(str(address[0])):
        raise RejectedInput(f"others can reach {host}, so it needs --api-key or --api-key-file, or else --no-auth")
    try:
        listener = socket.create_server(address, family=family, backlog=_BACKLOG, dualstack_ipv6=address[0] == "::")
    except OSError as error:
        raise PrismError(f"cannot listen on {host}, port {port}: {os.strerror(error.errno or 0)}") from None
    # Connections inherit this. Without it a token can wait 40 ms for the one before to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    """Return the URL for the log. A Unix socket's path is left out, since the log never holds a path."""
    if listener.family == socket.AF_UNIX:
        return "unix:"
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
