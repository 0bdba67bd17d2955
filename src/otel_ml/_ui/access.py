"""Who may read the page, and the headers that keep it to itself."""

import hmac
import ipaddress
import re
import secrets

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from otel_ml._base.errors import ConfigError
from otel_ml._ui import assets

TOKEN_VARIABLE = "OTEL_ML_UI_TOKEN"

_TOKEN = re.compile(r"[!-~]{16,}")
_HOST = re.compile(r"(?:\[(?P<six>[0-9a-fA-F:]+)\]|(?P<name>[^:\[\]]+))(?::[0-9]+)?")
_POLICY = assets.policy("'self'", images="'self'", connect="'self'")
_HEADERS = {
    "Content-Security-Policy": f"{_POLICY}; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def choose_token(host: str, given: str | None, *, on_terminal: bool) -> str | None:
    """A made-up token has to be printed, so one is made up only where no log would keep it."""
    if given:
        if not _TOKEN.fullmatch(given):
            raise ConfigError(f"{TOKEN_VARIABLE} needs 16 or more ASCII characters, and no spaces.")
        return given
    if is_loopback(host):
        return None
    if not on_terminal:
        raise ConfigError(
            f"Other machines can reach {host}, so the page needs a token. "
            f"Set one, as in: export {TOKEN_VARIABLE}=$(openssl rand -hex 16)"
        )
    return secrets.token_urlsafe(24)


class Guard:
    """With a token, data needs it. Without, the Host header must name loopback.

    Any web site can point a name of its own at 127.0.0.1, and would then be the page's origin.
    """

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app, self._token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        app = self._app
        if refusal := self._refusal(scope["path"], Headers(scope=scope)):
            app = JSONResponse({"error": refusal[1]}, refusal[0])
        await app(scope, receive, send_with_headers)

    def _refusal(self, path: str, headers: Headers) -> tuple[int, str] | None:
        public = path == "/" or path.startswith("/static/")
        if self._token is None:
            host = _HOST.fullmatch(headers.get("host", ""))
            if not (host and is_loopback(host["six"] or host["name"])):
                return 403, f"Open this page as localhost, or set {TOKEN_VARIABLE} and restart."
        elif not public and not hmac.compare_digest(
            headers.get("authorization", "").encode(), f"Bearer {self._token}".encode()
        ):
            return 401, "This page needs its token."
        if not public and headers.get("sec-fetch-site") in ("cross-site", "same-site"):
            return 403, "Other sites may not read this page's data."
        return None
