"""Who may call: the checks on Host, Origin and API key."""

import hashlib
import hmac
import ipaddress

from starlette.requests import Request

from prism.serve.refusals import Refusal
from prism.serve.settings import Settings


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


class Guard:
    """It goes by the address at which each connection arrived, so it holds wherever the application is mounted."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._keys = [_digest(key) for key in settings.api_keys]  # of one length, so comparing them tells nothing
        self._admin = None if settings.admin_key is None else _digest(settings.admin_key)
        if self._admin:
            self._keys.append(self._admin)

    def check_source(self, request: Request) -> None:
        """Refuse what a web page could send from a visitor's browser, by DNS rebinding or across sites."""
        address, port = request.scope.get("server") or ("", None)
        host, origin = request.headers.get("host", "").lower(), request.headers.get("origin", "").lower()
        name = host if host.endswith("]") else host.rsplit(":", 1)[0]
        local = port is not None and is_loopback(address)
        if local and not is_loopback(name) and not {name, host, "*"} & set(self._settings.allowed_hosts):
            raise Refusal(403, "this Host is not allowed; the server can be given it with --allowed-host")
        if origin and origin.partition("://")[2] != host and not {origin, "*"} & set(self._settings.cors_origins):
            raise Refusal(403, "this Origin is not allowed; the server can be given it with --cors-origin")

    def tenant(self, request: Request) -> str:
        """A name for the caller's key, under which its prefixes are kept."""
        if not self._keys:
            address, port = request.scope.get("server") or ("", None)
            if port is None or is_loopback(address) or self._settings.no_auth:
                return ""
            raise Refusal(403, "the server has no API key, so it answers only on a loopback address")
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        given = _digest(key.strip())
        if not sum(hmac.compare_digest(given, known) for known in self._keys) or scheme.lower() != "bearer":
            message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"
            raise Refusal(401, message, code="invalid_api_key", headers={"www-authenticate": "Bearer"})
        return given

    def is_admin(self, tenant: str) -> bool:
        """Whether this caller may see everybody's sessions. A server without keys has only one caller."""
        return not self._keys or tenant == self._admin
