"""Who may call the server."""

import hashlib
import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import Scope

from pyllm.server.failures import Failure
from pyllm.server.settings import Settings
from pyllm.server.wire import path_of

# Probes bring no key, and the page is where a person types one.
_OPEN_PATHS = {"/", "/page.js", "/page.css", "/health", "/v1/health"}


class Access:
    """Any page in a browser can reach a local port: under its own origin, or by pointing its own name there."""

    def __init__(self, settings: Settings) -> None:
        self._digests = [_digest(key) for key in settings.api_keys]
        self._hosts = {_name_of(host) or host for host in settings.allowed_hosts}
        self.origins = [origin.lower().removesuffix("/") for origin in settings.allowed_origins]

    def check(self, scope: Scope) -> None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", "localhost"), headers.get("origin")
        if not self._allows_host(_name_of(host), scope):
            raise Failure(f"the host {host[:100]!r} is not this server's name; --allowed-host adds one", 403)
        if origin is not None and not self._allows_origin(origin.lower(), host.lower()):
            raise Failure(f"pages of {origin[:100]!r} may not call this server; --allowed-origin adds a site", 403)
        if self._digests and path_of(scope) not in _OPEN_PATHS and not self._has_key(headers):
            raise Failure("the API key is missing or wrong", 401, code="invalid_api_key")

    def _allows_host(self, name: str, scope: Scope) -> bool:
        if {name, "*"} & self._hosts or name == "localhost" or name.endswith(".localhost") or _address(name):
            return True
        own, _ = scope.get("server") or ("", None)
        address = _address(own)
        return not self._hosts and not (address and address.is_loopback)

    def _allows_origin(self, origin: str, host: str) -> bool:
        return origin in (f"http://{host}", f"https://{host}", *self.origins) or "*" in self.origins

    def _has_key(self, headers: Headers) -> bool:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = [_digest(token.strip() if scheme.lower() == "bearer" else ""), _digest(headers.get("x-api-key", ""))]
        # Digests have one length, and a sum does not stop at the first match.
        return sum(hmac.compare_digest(each, known) for each in offered for known in self._digests) > 0


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


def _name_of(host: str) -> str:
    try:
        return (urlsplit(f"//{host}").hostname or "").removesuffix(".")
    except ValueError:
        return ""


def _address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(text.removeprefix("::ffff:"))
    except ValueError:
        return None
