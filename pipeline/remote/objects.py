"""Objects in buckets, named by full URLs: `s3://`, `gs://` and `az://`.

| a function raises | if |
|---|---|
| FileNotFoundError | the object is missing |
| `ObjectChanged`, an OSError | it does not have the `etag` that was asked for |
| any other OSError | a fault outlasted the retries, or the object is archived |
| `BucketError`, a FramebankError | the bucket, access, credentials or the extra are missing |

No message quotes a server's answer, which can hold a key.
"""

import errno
import functools
import itertools
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from framebank.pipeline.remote.clients import (
    AccessDenied,
    BucketError,
    KeysRefused,
    client_for,
    follow_to_region,
    forget_clients,
    split,
)
from framebank.pipeline.remote.network import (
    Result,
    Silence,
    Transient,
    Unreachable,
    changed,
    is_transient,
    missing,
    with_retries,
)

KEYS_PER_PAGE = 1000
_PART_BYTES = 8 << 20
# S3 takes 10,000 parts.
_MAX_PARTS = 9000
_PARTS_AT_ONCE = 4
_CHUNK_BYTES = 1 << 18
# A write of less is over as quickly as a read, so it needs no longer time limit.
_UPLOAD_BYTES = 256 << 10
_ARCHIVED = ("InvalidObjectState", "BlobArchived", "BlobBeingRehydrated")
_MISSING_BUCKET = ("NoSuchBucket", "ContainerNotFound", "InvalidBucketName")
_BAD_CREDENTIALS = (
    "ExpiredToken",
    "InvalidToken",
    "InvalidAccessKeyId",
    "TokenRefreshRequired",
    "SignatureDoesNotMatch",
)
_WRONG_REGION = ("PermanentRedirect", "AuthorizationHeaderMalformed", "IllegalLocationConstraintException")

_known_buckets: set[str] = set()


class ObjectInfo(NamedTuple):
    url: str
    size: int
    etag: str
    """In quotation marks, however the server wrote it. It is empty if the server gives none."""
    modified_ns: int
    """A listing may give this more precisely than `head` does."""


def head(url: str) -> ObjectInfo:
    """Look up one object."""
    bucket, _ = split(url)
    try:
        return _info(bucket, _request(url, lambda client, key: client.head(key)))
    except FileNotFoundError:
        # An answer to HEAD has no body, so it does not say whether the object or the bucket is missing.
        if bucket not in _known_buckets:
            with suppress(AccessDenied):
                next(listing(url), None)
        raise


def listing(prefix_url: str, after: str | None = None) -> Iterator[ObjectInfo]:
    """Yield all objects under a prefix, at any depth, or those whose URLs come `after` one.

    A prefix is a whole folder name, with or without its slash. A folder's marker is listed as an empty object.
    """
    return itertools.chain.from_iterable(listing_pages(prefix_url, after))


def listing_pages(prefix_url: str, after: str | None = None) -> Iterator[list[ObjectInfo]]:
    """Yield the objects of `listing`, a request's worth at a time."""
    bucket, prefix = split(prefix_url)
    offset, pages = after and split(after)[1], None

    def next_page(client: Any, key: str) -> list[Any]:
        nonlocal pages
        # A stream that has failed cannot go on, so a retry begins a new one after the last key.
        stream, pages = pages or client.list(key or None, offset=offset or None, chunk_size=KEYS_PER_PAGE), None
        page: list[Any] = next(stream, [])
        pages = stream
        return page

    while True:
        page = _request(prefix_url, next_page)
        yield [_info(bucket, entry) for entry in page if entry["path"] != prefix.strip("/")]
        if len(page) < KEYS_PER_PAGE:
            return
        offset = page[-1]["path"]


def children(prefix_url: str) -> tuple[list[ObjectInfo], list[str]]:
    """Return the objects right under a prefix, and the URLs of the prefixes there, without a closing slash."""
    bucket, prefix = split(prefix_url)
    found = _request(prefix_url, lambda client, key: client.list_with_delimiter(key or None))
    objects = [_info(bucket, entry) for entry in found["objects"] if entry["path"] != prefix.strip("/")]
    return objects, [f"{bucket}/{path}" for path in found["common_prefixes"]]


def read(url: str, start: int = 0, stop: int | None = None, etag: str | None = None) -> bytes:
    """Return an object's bytes, or those from `start` up to `stop`, which may be past its end."""
    if stop is not None and stop <= start:
        return b""
    span = {"range": (start, stop)} if stop is not None else {"range": {"offset": start}} if start else {}

    def attempt(client: Any, key: str) -> bytes:
        answer = _get(client, key, url, etag, span)
        first, end = answer.range
        data = bytes(answer.bytes())
        _check_length(len(data), end - first)
        return data

    return _request(url, attempt)


def download(url: str, file: IO[bytes] | str | os.PathLike[str], etag: str | None = None) -> ObjectInfo:
    """Copy a whole object into an empty, seekable file, or to a path, where nothing is left if this fails.

    A download that breaks off is resumed, and raises `ObjectChanged` if the object was replaced meanwhile.
    """
    if isinstance(file, str | os.PathLike):
        try:
            with open(file, "wb") as stream:
                return download(url, stream, etag)
        except BaseException:
            Path(file).unlink(missing_ok=True)
            raise

    info: ObjectInfo | None = None

    def attempt(client: Any, key: str) -> ObjectInfo:
        nonlocal info
        if info and info.etag and 0 < file.tell() < info.size:
            answer = _get(client, key, url, info.etag, {"range": {"offset": file.tell()}})
        else:
            file.seek(0)
            answer = _get(client, key, url, etag, {})
            info = _info(split(url)[0], answer.meta)
        file.writelines(answer.stream(_CHUNK_BYTES))
        _check_length(file.tell(), info.size)
        file.truncate()
        file.flush()
        return info

    return with_retries(url, functools.partial(_attempt, url, attempt), file.tell)


def try_reading(url: str) -> None:
    """Ask once for an object's first byte, with no retry."""
    _attempt(url, lambda client, key: client.get_range(key, start=0, end=1))


def try_listing(url: str) -> None:
    """Ask once for the first objects under a prefix, with no retry."""
    _attempt(url, lambda client, key: next(client.list(key or None, chunk_size=1), None))


def write(url: str, content: bytes | str | os.PathLike[str], if_absent: bool = False) -> str:
    """Put bytes, or the file at a path, into an object that appears whole or not at all. Return its ETag.

    With `if_absent`, an object that exists raises FileExistsError, and the content goes in one request (S3: 5 GB).
    """
    data = Path(content) if isinstance(content, str | os.PathLike) else content
    size = data.stat().st_size if isinstance(data, Path) else len(data)
    options = {"chunk_size": max(_PART_BYTES, size // _MAX_PARTS), "max_concurrency": _PARTS_AT_ONCE}
    attempts = 0

    def attempt(client: Any, key: str) -> str:
        nonlocal attempts
        attempts += 1
        return _quoted(client.put(key, data, mode="create" if if_absent else "overwrite", **options)["e_tag"])

    try:
        return _request(
            url, attempt, for_upload=size > _UPLOAD_BYTES, retries_parts=size > _PART_BYTES and not if_absent
        )
    except FileExistsError:
        # An earlier attempt may have arrived, and only its answer been lost.
        if attempts > 1 and read(url) == (data.read_bytes() if isinstance(data, Path) else data):
            return head(url).etag
        raise


def delete(url: str) -> None:
    """Remove an object, if it exists."""
    with suppress(FileNotFoundError):
        _request(url, lambda client, key: client.delete(key))


def _get(client: Any, key: str, url: str, etag: str | None, options: dict[str, Any]) -> Any:
    answer = client.get(key, options=options | ({"if_match": _quoted(etag)} if etag else {}))
    # Some servers ignore the condition.
    if etag and _quoted(answer.meta["e_tag"] or etag) != _quoted(etag):
        raise changed(url)
    return answer


def _check_length(received: int, promised: int) -> None:
    if received != promised:
        raise Transient("the server's answer ended early")


def _info(bucket: str, entry: dict[str, Any]) -> ObjectInfo:
    modified_ns = round(entry["last_modified"].timestamp() * 1000) * 1_000_000
    return ObjectInfo(f"{bucket}/{entry['path']}", entry["size"], _quoted(entry["e_tag"]), modified_ns)


def _quoted(etag: str | None) -> str:
    return f'"{etag}"' if etag and not etag.endswith('"') else etag or ""


def _request(url: str, call: Callable[[Any, str], Result], **purpose: bool) -> Result:
    """Make `_attempt` with retries."""
    return with_retries(url, functools.partial(_attempt, url, call, **purpose))


def _attempt(url: str, call: Callable[[Any, str], Result], **purpose: bool) -> Result:
    """Call obstore with the URL's client and key, and translate its errors. `purpose` is for `client_for`."""
    bucket, key = split(url)
    client = client_for(bucket, **purpose)
    try:
        result = call(client, key)
    except Exception as error:
        is_obstores = type(error).__module__.split(".")[0] in ("obstore", "pyo3_object_store")
        if is_obstores or "Debug source:" in str(error) or "Could not parse path" in str(error):
            raise _translated(error, url, client) from None
        raise
    _known_buckets.add(bucket)
    return result


def _translated(error: Exception, url: str, client: Any) -> Exception:
    """Translate an error of obstore's. Those have no attributes, so the HTTP status and code come from the text."""
    bucket, text, kind = split(url)[0], str(error), type(error).__name__
    status = int(found[1]) if (found := re.search(r"status code: (\d{3})", text)) else 0
    code = found[1] if (found := re.search(r"<Code>(\w+)</Code>", text)) else ""
    answer = " ".join(filter(None, (str(status or ""), code)))
    if re.search(r"source: (TokenRequest|Credential) ?[{(]|credentials cannot be loaded", text):
        # Until the bucket has answered, a token server that cannot be reached means that this is no cloud machine.
        if is_transient(status) or (not status and bucket in _known_buckets):
            return Transient("the credentials cannot be renewed")
        return BucketError(f"{bucket}: no credentials were found, or they cannot be renewed")
    if code in _MISSING_BUCKET:
        return BucketError(f"{bucket}: there is no such bucket")
    if code in _ARCHIVED:
        return OSError(errno.EIO, "the object is archived; restore it first", url)
    if is_transient(status) or code in (
        "RequestTimeout",
        "ConditionalRequestConflict",
        "OperationAborted",
        "InternalError",
        "SlowDown",
    ):
        return Transient(f"the server answered {answer}")
    if isinstance(error, FileNotFoundError):
        return missing(url)
    # obstore gives this kind to every 409, whatever was asked for.
    if kind == "AlreadyExistsError" and not re.search(r"Error performing (GET|HEAD|DELETE)", text):
        return FileExistsError(errno.EEXIST, "the object exists", url)
    if kind == "PreconditionError":
        return changed(url)
    if kind in ("InvalidPathError", "ValueError"):
        key = found[0] if (found := re.search(r'(?<=Path )"[^\n]*"', text)) else "a key"
        return OSError(errno.EINVAL, f"{key} has an empty part, a part . or .., or a control character", url)
    # An answer to HEAD has no code, and is 400 both in the wrong region and for a token that has expired.
    is_bare_400 = status == 400 and not code
    if code in _WRONG_REGION or "redirect without LOCATION" in text or is_bare_400:
        if follow_to_region(bucket, client):
            return Transient(f"the server answered {answer or 'with a redirect'}")
        if not is_bare_400:
            return BucketError(f"{bucket}: is in another region; set AWS_REGION to it")
    denial = f"{url}: access is denied ({answer}); check the credentials and what they may do"
    if code in _BAD_CREDENTIALS:
        forget_clients()
        return KeysRefused(denial)
    if status in (401, 403) or kind == "UnauthenticatedError" or (is_bare_400 and "Error performing HEAD" in text):
        return AccessDenied(denial)
    if status:
        return OSError(errno.EIO, f"the server answered {answer}", url)
    if "InvalidCertificate" in text:
        return BucketError(f"{bucket}: the server's certificate is not trusted; see AWS_CA_BUNDLE or SSL_CERT_FILE")
    if re.search(r"kind: Timeout|TimedOut", text):
        return Silence()
    return Unreachable() if "kind: Connect" in text else Transient("the connection broke")
