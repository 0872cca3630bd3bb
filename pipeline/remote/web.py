"""Files on web servers. Only GET is used, since a presigned URL allows nothing else and some servers lack HEAD.

An `address` may hold secrets. Errors name it without them, and quote nothing from httpx, which would repeat it.

Some servers give one content several ETags or dates. Ranges are joined only if their answers agree in those. One
answer with the whole file cannot mix two versions, so it need only have the size that was found.
"""

import errno
import functools
import io
import logging
import os
import re
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, TYPE_CHECKING, NamedTuple

import xxhash

from framebank.pipeline.remote.network import (
    ObjectChanged,
    Silence,
    Transient,
    Unreachable,
    changed,
    is_transient,
    missing,
    timeout_seconds,
    with_retries,
)
from framebank.pipeline.remote.signatures import denial_cause, expiry_cause
from framebank.pipeline.remote.urls import without_secrets

if TYPE_CHECKING:
    import httpx

# A server that states no length may be sending a live stream.
MAX_UNSTATED_BYTES = 4 << 30
_DIGEST = "digest of content: "
# A video up to this size is read in one answer, and known by its bytes.
_ONE_ANSWER_BYTES = 1 << 20
# Each try has a new connection, which may reach another of a host's mirrors.
_TRIES_AT_MIRRORS = 8
# A host that has kept to one version for this many files is not tested further.
_STEADY_FILES = 4
_SAME_MOMENT_SECONDS = 2
_client_lock = threading.Lock()
_steady_files, _varying_hosts = Counter[str](), set[str]()


class RemoteInfo(NamedTuple):
    """What is known of a remote file before it is read."""

    size: int
    version: str
    """A text that changes when the content does: its ETag, or else its date, or else a digest."""
    has_ranges: bool = True


def look_up(address: str) -> RemoteInfo:
    """Ask for a file's first byte. Where that does not tell its size and a version that lasts, read it all."""
    host = "/".join(without_secrets(address).split("/")[:3])
    # These outlast a failed attempt, since a server that limits its rate may never give them all in a row.
    looks: list[RemoteInfo] = []

    def attempt() -> RemoteInfo:
        first = looks[0] if looks else _first_look(address)
        if first is None:
            return _by_content(address)
        is_trusted = host not in _varying_hosts and _steady_files[host] >= _STEADY_FILES
        if is_trusted or first.size <= _ONE_ANSWER_BYTES or first.version.startswith(_DIGEST):
            return first
        # If a large file's version differed between answers, each rerun would take it for a new file.
        looks[:1] = [first]
        while len(looks) <= _TRIES_AT_MIRRORS and looks[-1] == first:
            with _get(address, "0-0") as answer:  # leaving the body unread closes the connection
                looks.append(first._replace(version=_version(answer)))
        if looks[-1] != first:
            _varying_hosts.add(host)
            return _by_content(address)
        _steady_files[host] += 1
        return first

    return with_retries(address, attempt)


def look_up_by_content(address: str) -> RemoteInfo:
    """Read a whole file, for its size and a digest as its version."""
    return with_retries(address, lambda: _by_content(address))


def _first_look(address: str) -> RemoteInfo | None:
    """Return what one request tells of a file, or None if that is a range without the size or a version."""
    with _get(address, "0-0") as answer:
        if answer.status_code == 416:
            return RemoteInfo(0, _version(answer))
        is_range = answer.status_code == 206
        if (size := _stated_size(answer)) is not None and (version := _version(answer)):
            if is_range:
                answer.read()  # which leaves the connection fit for the next request
            return RemoteInfo(size, version, is_range)
        return None if is_range else _receive(answer, address, len)


def _by_content(address: str) -> RemoteInfo:
    with _get(address) as answer:
        return _receive(answer, address, len)


def read(address: str, start: int, stop: int, found: RemoteInfo) -> bytes:
    """Return a range of the bytes of a file that must still be as it was found."""
    data = io.BytesIO()
    if (start, stop) == (0, found.size):
        download(address, data, found)
    else:
        with_retries(address, lambda: _append_range(address, data, start, stop, found), data.tell)
    return data.getvalue()


def try_reading(address: str) -> None:
    """Ask once for a file's first byte, with no retry."""
    with _get(address, "0-0"):
        pass


def download(address: str, file: IO[bytes], found: RemoteInfo | None = None) -> None:
    """Copy a whole file into an empty, seekable one. With `found`, the file must still have that size or digest."""
    is_found_version = False

    def attempt() -> None:
        nonlocal is_found_version
        if found is not None and found.has_ranges and is_found_version and file.tell():
            with suppress(ObjectChanged):  # the rest cannot be had, so the download begins again
                return _append_range(address, file, 0, found.size, found)
        with _get(address) as answer:
            by_digest = found is not None and found.version.startswith(_DIGEST)
            if found is not None and not by_digest:
                _check_size(answer, address, found)
                is_found_version = _version(answer) == found.version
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
    other_versions = 0
    while (first := start + file.tell()) < stop:
        with _get(address, f"{first}-{stop - 1}") as answer:
            _check_size(answer, address, found)
            if _version(answer) != found.version:
                if (other_versions := other_versions + 1) < _TRIES_AT_MIRRORS:
                    continue
                raise changed(without_secrets(address), ", or the server gives it another ETag or date each time")
            other_versions = 0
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
    """Return the ETag, or else the file's date. A date that is that of the answer itself says nothing."""
    if etag := answer.headers.get("etag"):
        return etag.removeprefix("W/")
    modified = answer.headers.get("last-modified", "")
    return "" if abs((_unix_time(modified) or 0) - _server_time(answer)) <= _SAME_MOMENT_SECONDS else modified


def _unix_time(http_date: str) -> float | None:
    from email.utils import mktime_tz, parsedate_tz

    with suppress(ValueError, OverflowError):
        return mktime_tz(parsed) if (parsed := parsedate_tz(http_date)) else None
    return None


def _server_time(answer: "httpx.Response") -> float:
    return _unix_time(answer.headers.get("date", "")) or time.time()


def _stated_size(answer: "httpx.Response") -> int | None:
    """Return the size of the whole file, if the headers tell it."""
    if answer.headers.get("content-encoding", "identity") != "identity":
        return None
    header = "content-range" if answer.status_code == 206 else "content-length"
    size = re.fullmatch(r"(?:.*/)?(\d{1,18})", answer.headers.get(header, ""))
    return int(size[1]) if size else None


def _retry_after_seconds(answer: "httpx.Response") -> float:
    """Return how long the server asks to be left alone. It gives seconds, or a date on its own clock."""
    if re.fullmatch(r"\d{1,18}", text := answer.headers.get("retry-after", "")):
        return int(text)
    return max(0, (_unix_time(text) or 0) - _server_time(answer))


def _check_size(answer: "httpx.Response", address: str, found: RemoteInfo) -> None:
    if found.size and _stated_size(answer) not in (None, found.size):
        raise changed(without_secrets(address))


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
            # Google answers 400, and nginx 410, which would pass for a file that is gone.
            if status in (400, 401, 403, 410) and (cause := expiry_cause(address, _server_time(answer))):
                raise PermissionError(errno.EACCES, cause, url)
            if status in (404, 410):
                raise missing(url)
            if status in (401, 403):
                raise PermissionError(errno.EACCES, denial_cause(address, status), url)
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
