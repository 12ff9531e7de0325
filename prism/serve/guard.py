"""Who may call: the checks on Host, Origin and API key."""

import hashlib
import hmac
import ipaddress
from typing import Literal

from starlette.requests import Request

from prism.serve.options import ServerConfig
from prism.serve.refusals import Refusal


def is_loopback(host: str) -> bool:
    """Return whether a host is `localhost` or a loopback address. No name is looked up."""
    try:
        address = ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


def _arrived_on(request: Request) -> Literal["unix socket", "loopback", "network"]:
    address, port = request.scope.get("server") or ("", None)
    if port is None:
        return "unix socket"
    return "loopback" if is_loopback(address) else "network"


class Guard:
    """Checks each request by the address at which it arrived, so the rules hold wherever the application is mounted."""

    def __init__(self, config: ServerConfig) -> None:
        self._config = config
        # Digests all have one length, so the time that comparing them takes says nothing about a key.
        self._key_digests = [_digest(key) for key in config.api_keys]
        self._admin_digest = None
        if config.admin_key:
            self._admin_digest = _digest(config.admin_key)
            self._key_digests.append(self._admin_digest)

    def check_host_and_origin(self, request: Request) -> None:
        """Refuse what a web page could send from a visitor's browser, by DNS rebinding or across sites."""
        host = request.headers.get("host", "").lower()
        if _arrived_on(request) == "loopback" and not self._allows_host(host):
            raise Refusal(403, "this Host is not allowed; the server can be given it with --allowed-host")
        origin = request.headers.get("origin", "").lower()
        if origin and not self._allows_origin(origin, host):
            raise Refusal(403, "this Origin is not allowed; the server can be given it with --cors-origin")

    def _allows_host(self, host: str) -> bool:
        without_port = host if host.endswith("]") else host.rsplit(":", 1)[0]
        if is_loopback(without_port):
            return True
        return any(allowed in (without_port, host, "*") for allowed in self._config.allowed_hosts)

    def _allows_origin(self, origin: str, host: str) -> bool:
        is_own = origin.partition("://")[2] == host
        return is_own or any(allowed in (origin, "*") for allowed in self._config.cors_origins)

    def authenticate(self, request: Request) -> str:
        """Return the caller's tenant, which is a name for its key, or raise a `Refusal`."""
        if not self._key_digests:
            if _arrived_on(request) == "network" and not self._config.no_auth:
                raise Refusal(403, "the server has no API key, so it answers only on a loopback address")
            return ""
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        digest = _digest(key.strip())
        # Every key is compared, so that the time does not show which one matched.
        matches = [hmac.compare_digest(digest, known) for known in self._key_digests]
        if not any(matches) or scheme.lower() != "bearer":
            message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"
            raise Refusal(401, message, code="invalid_api_key", headers={"www-authenticate": "Bearer"})
        return digest

    def is_admin(self, tenant: str) -> bool:
        """Return whether this tenant may see everybody's sessions. A server without keys has only one tenant."""
        return not self._key_digests or tenant == self._admin_digest
