"""Files on web servers. Only GET is used, since a presigned URL allows nothing else and some servers lack HEAD.

An `address` may hold secrets. Errors name it without them, and quote nothing from httpx, which would repeat it.
"""

import errno
import functools
import io
import logging
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, TYPE_CHECKING, NamedTuple

import xxhash

from framebank.pipeline.remote.network import (
    Silence,
    Transient,
    Unreachable,
    changed,
    is_transient,
    missing,
    timeout_seconds,
    with_retries,
)
from framebank.pipeline.remote.urls import without_secrets

if TYPE_CHECKING:
    import httpx

# A server that states no length may be sending a live stream.
MAX_UNSTATED_BYTES = 4 << 30
_DIGEST = "digest of content: "
_client_lock = threading.Lock()


class RemoteInfo(NamedTuple):
    """What is known of a remote file before it is read."""

    size: int
    version: str
    """A text that changes when the content does: its ETag, or else its date, or else a digest."""
    has_ranges: bool = True


def look_up(address: str) -> RemoteInfo:
    """Ask for a file's first byte. Where that does not tell its size and version, read it all."""

    def attempt() -> RemoteInfo:
        with _get(address, "0-0") as answer:
            if answer.status_code == 416:
                return RemoteInfo(0, _version(answer))
            is_range = answer.status_code == 206
            if (size := _stated_size(answer)) is not None and (version := _version(answer)):
                if is_range:
                    answer.read()  # which leaves the connection fit for the next request
                return RemoteInfo(size, version, is_range)
            if not is_range:
                return _receive(answer, address, len)
        with _get(address) as answer:
            return _receive(answer, address, len)

    return with_retries(address, attempt)


def read(address: str, start: int, stop: int, found: RemoteInfo) -> bytes:
    """Return a range of the bytes of a file that must still be as it was found."""
    data = io.BytesIO()
    with_retries(address, lambda: _append_range(address, data, start, stop, found), data.tell)
    return data.getvalue()


def try_reading(address: str) -> None:
    """Ask once for a file's first byte, with no retry."""
    with _get(address, "0-0"):
        pass


def download(address: str, file: IO[bytes], found: RemoteInfo | None = None) -> None:
    """Copy a whole file into an empty, seekable one. With `found`, the file must still be that version."""

    def attempt() -> None:
        if found is not None and found.has_ranges and file.tell():
            return _append_range(address, file, 0, found.size, found)
        with _get(address) as answer:
            by_digest = found is not None and found.version.startswith(_DIGEST)
            if found is not None and not by_digest:
                _check_unchanged(answer, address, found)
            file.seek(0)
            received = _receive(answer, address, file.write)
        if found is not None and (received.size != found.size or (by_digest and received.version != found.version)):
            file.seek(0)
            raise Transient("the server's answer ended early, or is not the file that was found")

    with_retries(address, attempt, file.tell)
    file.truncate()
    file.flush()


def _append_range(address: str, file: IO[bytes], start: int, stop: int, found: RemoteInfo) -> None:
    """Add to a file what it still lacks of a range. A server may send only the beginning of what it is asked for."""
    while (first := start + file.tell()) < stop:
        with _get(address, f"{first}-{stop - 1}") as answer:
            _check_unchanged(answer, address, found)
            sent = re.match(rf"bytes {first}-(\d{{1,18}})/", answer.headers.get("content-range", ""))
            if not sent or not first < (end := int(sent[1]) + 1) <= stop:
                raise Transient("the server did not send the range that was asked for")
            for chunk in answer.iter_bytes():
                if start + file.tell() + len(chunk) > end:
                    file.seek(first - start)
                    raise Transient("the server sent more than the range that it announced")
                file.write(chunk)
        if start + file.tell() < end:
            raise Transient("the server's answer ended early")


def _receive(answer: "httpx.Response", address: str, take: Callable[[bytes], int]) -> RemoteInfo:
    """Pass a whole body to `take`, and return its size and digest."""
    size, state, limit = 0, xxhash.xxh3_128(), _stated_size(answer) or MAX_UNSTATED_BYTES
    for chunk in answer.iter_bytes():
        if (size := size + len(chunk)) > limit:
            cause = f"the server states no length, and sends more than the limit of {MAX_UNSTATED_BYTES >> 30} GiB"
            raise OSError(errno.EFBIG, cause, without_secrets(address))
        take(chunk)
        state.update(chunk)
    return RemoteInfo(size, _DIGEST + state.hexdigest(), has_ranges=False)


def _version(answer: "httpx.Response") -> str:
    return (answer.headers.get("etag") or answer.headers.get("last-modified") or "").removeprefix("W/")


def _stated_size(answer: "httpx.Response") -> int | None:
    """Return the size of the whole file, if the headers tell it."""
    if answer.headers.get("content-encoding", "identity") != "identity":
        return None
    header = "content-range" if answer.status_code == 206 else "content-length"
    size = re.fullmatch(r"(?:.*/)?(\d{1,18})", answer.headers.get(header, ""))
    return int(size[1]) if size else None


def _retry_after_seconds(answer: "httpx.Response") -> float:
    """Return how long the server asks to be left alone. It gives seconds, or a date on its own clock."""
    from email.utils import mktime_tz, parsedate_tz

    if re.fullmatch(r"\d{1,18}", text := answer.headers.get("retry-after", "")):
        return int(text)
    until, now = parsedate_tz(text), parsedate_tz(answer.headers.get("date", ""))
    try:
        return max(0, mktime_tz(until) - (mktime_tz(now) if now else time.time())) if until else 0
    except (ValueError, OverflowError):
        return 0


def _check_unchanged(answer: "httpx.Response", address: str, found: RemoteInfo) -> None:
    if _version(answer) != found.version or (found.size and _stated_size(answer) not in (None, found.size)):
        raise changed(without_secrets(address), ", or the server gives it another ETag or date with each answer")


@contextmanager
def _get(address: str, span: str | None = None) -> Iterator["httpx.Response"]:
    """Begin a request, and translate whatever goes wrong until its body has been read."""
    import httpx

    url, headers = without_secrets(address), {"range": f"bytes={span}"} if span else {}
    with _client_lock:
        client = _client(os.getpid())
    try:
        with client.stream("GET", address, headers=headers, timeout=timeout_seconds()) as answer:
            status = answer.status_code
            if status in (404, 410):
                raise missing(url)
            if status in (401, 403):
                raise PermissionError(errno.EACCES, f"access is denied ({status}); a signature may have expired", url)
            if is_transient(status):
                raise Transient(f"the server answered {status}", _retry_after_seconds(answer))
            if status not in ((200, 206, 416) if span else (200,)):
                raise OSError(errno.EIO, f"the server answered {status}", url)
            yield answer
    except httpx.TimeoutException:
        raise Silence from None
    except (httpx.UnsupportedProtocol, httpx.InvalidURL, UnicodeError):
        raise OSError(errno.EINVAL, "it is not a valid http(s) URL, or redirects to one that is not", url) from None
    except httpx.TooManyRedirects:
        raise OSError(errno.ELOOP, "it redirects too many times", url) from None
    except httpx.ConnectError as error:
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            raise OSError(errno.EIO, "the server's certificate is not trusted; see SSL_CERT_FILE", url) from None
        raise Unreachable from None
    except httpx.HTTPError:
        raise Transient("the connection broke") from None


@functools.cache
def _client(_process: int) -> "httpx.Client":
    """Return a client for one process, since a fork must not share connections."""
    import httpx

    def hide_secrets(record: logging.LogRecord) -> bool:
        if isinstance(record.args, tuple):
            record.args = tuple(without_secrets(str(a)) if isinstance(a, httpx.URL) else a for a in record.args)
        return True

    # httpx logs each request's URL.
    logging.getLogger("httpx").addFilter(hide_secrets)
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=64)
    return httpx.Client(follow_redirects=True, headers={"accept-encoding": "identity"}, limits=limits)
