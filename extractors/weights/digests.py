"""The SHA-256 of weight files. A large file's digest is cached until the file changes."""

import hashlib
import re
import time
from pathlib import Path

from framebank.system.cache import Cache, stamp_of

CACHED_FROM_BYTES = 8 << 20
"""The digest of a smaller file is not cached, since hashing that file takes a few milliseconds."""
SETTLED_SECONDS = 2
"""Nor is that of a younger file: a file system's clock can tick this slowly, and hide a second write within a tick."""
_SAMPLE_BYTES = 1 << 16
_SHA256 = re.compile("[0-9a-f]{64}")


def sha256_of(path: Path) -> str:
    """Return a file's SHA-256, reading all of the file only if the digest is not cached."""
    path = path.resolve()
    # The hub's cache names large files by their SHA-256.
    if path.parent.name == "blobs" and _SHA256.fullmatch(path.name):
        return path.name
    status = path.stat()
    if status.st_size < CACHED_FROM_BYTES:
        return _hashed(path)
    version = _version(path)
    note = Cache("digests").file(str(path), version)
    if noted := note.read():
        return noted.decode()
    is_settled = time.time() - max(status.st_mtime, status.st_ctime) > SETTLED_SECONDS
    digest = _hashed(path)
    if is_settled and _version(path) == version:
        note.write(digest.encode())
    return digest


def _hashed(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _version(path: Path) -> str:
    """Digest a file's stamp and a sample of its content, since container images may give all files one time."""
    with path.open("rb") as file:
        file.seek(path.stat().st_size // 2)
        return hashlib.sha256(repr(stamp_of(path)).encode() + file.read(_SAMPLE_BYTES)).hexdigest()
