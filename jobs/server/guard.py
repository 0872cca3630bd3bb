"""Who may ask. Without a token: this machine's own pages and programs. With one: whoever has it."""

import ipaddress
import secrets
from urllib.parse import parse_qs

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from framebank.jobs.server.responses import is_from_a_person, refusal
from framebank.jobs.server.service import REQUEST_SPELLING
from framebank.pipeline.store.format.entries import digest
from framebank.spelling import spelled

_POLICY = (
    "default-src 'self'; img-src 'self' data: blob:; media-src 'self' blob:; frame-ancestors 'none'; base-uri 'none'"
)
# Swagger UI starts from an inline script.
_POLICY_FOR_DOCS = f"{_POLICY}; script-src 'self' 'unsafe-inline'; style-src 'self' 'unsafe-inline'"
_HEADERS = {
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cross-origin-resource-policy": "same-origin",
}
_MAX_FORM_BYTES = 4096
_WRONG_TOKEN_SECONDS = 10


def is_loopback(host: str) -> bool:
    """Tell whether a host name or an IP address, without a port, is this machine's loopback."""
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False


class Guard:
    """Middleware that refuses requests from those who may not ask, and gives every response its default headers."""

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app, self._token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                headers.setdefault("content-security-policy", _POLICY_FOR_DOCS if scope["path"] == "/docs" else _POLICY)
                # Left to itself, a browser reuses a file for a tenth of its age without asking.
                headers.setdefault("cache-control", "no-store" if scope["path"].startswith("/api/") else "no-cache")
            await send(message)

        answer = await self._intercept(Request(scope, receive)) if scope["type"] == "http" else None
        with spelled(REQUEST_SPELLING):
            await (answer or self._app)(scope, receive, with_headers)

    async def _intercept(self, request: Request) -> Response | None:
        """Return a refusal, or the redirect that sets the token's cookie. None lets the request through."""
        host, path = request.headers.get("host", ""), request.scope["path"]
        is_api = path.startswith("/api/")
        if is_api and request.headers.get("sec-fetch-site") in ("cross-site", "same-site"):
            return refusal(request, 403, "other sites' pages may not call this API")
        if self._token is None:
            # Otherwise any site could point one of its names at this machine, and read the answers.
            host_name = host if host.endswith("]") else host.rpartition(":")[0] or host
            if is_loopback(host_name):
                return None
            advice = "Open it as localhost, or start the server with a token"
            return refusal(request, 421, f"the Host header must name this machine's loopback. {advice}")
        # Browsers share cookies between the ports of a host.
        cookie_name = f"framebank-{digest(host):x}"
        wrong_token_cookie = f"{cookie_name}-wrong"
        given = None if is_api else await _given_token(request)
        has_form = is_from_a_person(request)
        # A wrong token is redirected too, so that the history holds no POST or token for Back to send again.
        if self._is_token(given) or (has_form and given is not None):
            rest = request.url.remove_query_params("token").query
            response = RedirectResponse(f"./{'docs' if path == '/docs' else ''}?{rest}", 303)
            if self._is_token(given):
                response.set_cookie(cookie_name, self._token, httponly=True, samesite="lax")
            else:
                response.set_cookie(wrong_token_cookie, "1", _WRONG_TOKEN_SECONDS, httponly=True, samesite="lax")
            return response
        bearer = request.headers.get("authorization", "").removeprefix("Bearer ")
        is_known = self._is_token(bearer) or self._is_token(request.cookies.get(cookie_name))
        if path == "/health" or (is_known and given is None):
            return None
        # Back would otherwise show the form from the cache, after the token has been accepted.
        headers = {"www-authenticate": "Bearer", "cache-control": "no-store"}
        if not has_form:
            message = "open the page and enter the token, or send the header `Authorization: Bearer TOKEN`"
            return refusal(request, 401, message, headers)
        was_wrong = wrong_token_cookie in request.cookies
        cause = "That is not this server's token." if was_wrong else "This server needs a token."
        message = f"{cause} Whoever started it has it, as FRAMEBANK_TOKEN."
        form = refusal(request, 401, message, headers, asks_token=True)
        form.delete_cookie(wrong_token_cookie)
        return form

    def _is_token(self, given: str | None) -> bool:
        """Compare a text with the token in constant time."""
        return secrets.compare_digest((given or "").encode(), str(self._token).encode())


async def _given_token(request: Request) -> str | None:
    """Return the token that a person has put into the address or the form, if any."""
    length = request.headers.get("content-length", "")
    if request.method != "POST" or not length.isdecimal() or int(length) > _MAX_FORM_BYTES:
        values = request.query_params.getlist("token")
    else:
        values = parse_qs((await request.body()).decode(errors="replace")).get("token", [""])
    # Joined, several values are never the token.
    return ",".join(values).strip() if values else None
