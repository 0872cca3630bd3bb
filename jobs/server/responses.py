"""Answers and refusals: JSON for programs, and a page for a person whose browser asked."""

import asyncio
import json
import math
import re
from collections.abc import Callable, Mapping
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response

from framebank.jobs.server.service import Service

STATIC = Path(__file__).with_name("static")
_NOTICE_POLICY = (
    "default-src 'none'; img-src data:; style-src 'unsafe-inline'; form-action 'self'; frame-ancestors 'none'"
)
_TOKEN_FORM = """<form method="post" class="row">
<input type="password" name="token" aria-label="Token" placeholder="Token" required autofocus>
<button class="primary">Open</button></form>"""
# All of an absolute path or a URL but its last name.
_FOLDERS = re.compile(r"""(?<![^\s('"=])(?:\w+://|/)(?:[^/:"\n]+(?::\d+)?/)+""")
# A library's own words for a file that it cannot decode mean nothing to a visitor.
_DECODER_ERROR = re.compile(r"cannot be decoded: \w+: .*", re.DOTALL)
_VERB = re.compile(r"(has|holds|is|cannot)\b")


async def json_response(value: Any) -> Response:
    # As ASCII, since a file's name need not be valid UTF-8.
    return Response(await run_in_threadpool(json.dumps, value), media_type="application/json")


async def json_from_service(service: Service, work: Callable[[], Any]) -> Response:
    """Run `work` in the service's thread, and return its result as JSON."""
    return await json_response(await asyncio.wrap_future(service.call(work)))


def json_numbers(values: np.ndarray) -> list[float | None]:
    """Round values to six decimals, with None for NaN, which JSON lacks."""
    return [None if math.isnan(value) else round(value, 6) for value in values.tolist()]


def for_visitors(message: str, store: str) -> str:
    """Reword an error for a visitor, who is not to learn the server's folders."""
    if message.startswith(f"{store}: "):
        message = message.removeprefix(f"{store}: ")
        message = f"the store {message}" if _VERB.match(message) else message
    if message.startswith("the image: "):
        message = _DECODER_ERROR.sub("is damaged or cut short. Save it again, or choose another", message)
    return _FOLDERS.sub("", message).encode(errors="replace").decode()


def is_from_a_person(request: Request) -> bool:
    """Tell whether a browser would show the answer as a page. Some programs too say that they accept HTML."""
    return "text/html" in request.headers.get("accept", "") and not request.scope["path"].startswith("/api/")


def refusal(
    request: Request, status: int, message: str, headers: Mapping[str, str] | None = None, asks_token: bool = False
) -> Response:
    """Return an error in the form that suits whoever asked."""
    if not is_from_a_person(request):
        return JSONResponse({"detail": message}, status, headers)
    page = (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1"><title>framebank</title>'
        '<link rel="icon" href="data:,">'
        f'<style>{(STATIC / "style.css").read_text()}</style><main class="notice"><h1>framebank</h1>'
        f'<p role="alert">{escape(message)}</p>{_TOKEN_FORM if asks_token else ""}</main>'
    )
    return HTMLResponse(page, status, {**(headers or {}), "content-security-policy": _NOTICE_POLICY})
