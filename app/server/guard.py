"""Who may ask: the checks on Host, Origin and the API key that come before any route."""

import hmac
import ipaddress
import socket
from collections.abc import Callable
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from app.server.errors import ApiError
from app.server.options import Options
from app.server.responses import error_response


def guarded(app: ASGIApp, options: Options, *, on_loopback: bool) -> ASGIApp:
    checks = _Checks(options, on_loopback=on_loopback)
    app = _Gate(app, checks.key)
    if checks.origins:  # A browser asks without the key whether it may send one.
        app = CORSMiddleware(
            app,
            allow_origins=checks.origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            allow_private_network=True,
        )
    return _Gate(app, checks.sender)


class _Gate:
    def __init__(self, app: ASGIApp, check: Callable[[str, Headers], ApiError | None]) -> None:
        self._app, self._check = app, check

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._check(scope["path"], Headers(scope=scope))
        await (error_response(refusal) if refusal else self._app)(scope, receive, send)


class _Checks:
    def __init__(self, options: Options, *, on_loopback: bool) -> None:
        self._key = options.api_key
        self._on_loopback = on_loopback
        machine = socket.gethostname()
        own = () if on_loopback else (machine, f"{machine.partition('.')[0]}.local")
        names = ("localhost", options.host, *own, *options.allowed_hosts)
        self._hosts = {_host_name(name) for name in names} - {""}
        self.origins = [origin.lower().rstrip("/") for origin in options.allowed_origins]

    def sender(self, _: str, headers: Headers) -> ApiError | None:
        """A web page can reach loopback: by its address, or by pointing its own name at it."""
        host, origin = headers.get("host", ""), headers.get("origin")
        if not self._is_ours(_host_name(host)):
            message = "This server does not answer to that Host. Start it with --allow-host NAME."
            return ApiError(message, code="host_not_allowed", status=403)
        if origin is None:
            from_page = headers.get("sec-fetch-site") in ("cross-site", "same-site")
        else:
            from_page = not {origin.lower(), "*"} & {*self.origins, f"http://{host.lower()}"}
        if from_page:
            message = "Web pages may not use this server. To allow one, use --allow-origin ORIGIN."
            return ApiError(message, code="origin_not_allowed", status=403)
        return None

    def _is_ours(self, name: str) -> bool:
        try:
            return (
                ipaddress.ip_address(name).is_loopback
                or not self._on_loopback
                or name in self._hosts
            )
        except ValueError:
            return name in self._hosts

    def key(self, path: str, headers: Headers) -> ApiError | None:
        if self._key is None or path == "/health":
            return None
        scheme, _, given = headers.get("authorization", "").partition(" ")
        matches = hmac.compare_digest(given.strip().encode("latin-1"), self._key.encode())
        if scheme.lower() == "bearer" and matches:
            return None
        message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
        return ApiError(message, code="invalid_api_key", status=401)


def _host_name(host: str) -> str:
    """Leave out the port, which a tunnel or a container changes."""
    try:
        address = urlsplit(f"//{host}")
    except ValueError:
        return ""
    is_plain = address.netloc == host and "@" not in host
    return (address.hostname or "").removesuffix(".") if is_plain else ""
