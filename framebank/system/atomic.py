"""Writing files and folders that appear whole or not at all."""

import os
import re
import secrets
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from framebank.errors import FramebankError

TEMPORARY_SUFFIX = ".partial"
_FLUSHES_AT_ONCE = 16


@contextmanager
def renamed_when_whole(path: Path) -> Iterator[Path]:
    """Yield a temporary name beside `path` to write a file or folder under, and rename that unless writing fails.

    Nothing is synced, which suits what has a checksum and can be made again.
    """
    temporary = path.with_name(f".{secrets.token_hex(8)}{TEMPORARY_SUFFIX}")
    try:
        yield temporary
        os.replace(temporary, path)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)
        with suppress(OSError):
            temporary.unlink()


@contextmanager
def published(path: Path) -> Iterator[Path]:
    """Write as `renamed_when_whole` does, and sync, so that the file or folder also survives a loss of power."""
    try:
        with renamed_when_whole(path) as temporary:
            yield temporary
            sync_tree(temporary)
        sync(path.parent)
    except OSError as error:
        raise FramebankError(f"{path}: cannot be written: {error.strerror or error}") from error


def is_temporary(path: Path) -> bool:
    """Tell whether `renamed_when_whole` chose this name."""
    return bool(re.fullmatch(rf"\.[0-9a-f]{{16}}{re.escape(TEMPORARY_SUFFIX)}", path.name))


def write_atomically(path: Path, data: bytes | memoryview) -> None:
    with published(path) as temporary:
        temporary.write_bytes(data)


def sync_tree(path: Path) -> None:
    """Flush a file, or a folder and all that is in it. A disk commits all waiting flushes at once, so threads help."""
    inside = list(path.rglob("*")) if path.is_dir() else []
    if len(inside) > _FLUSHES_AT_ONCE:
        with ThreadPoolExecutor(_FLUSHES_AT_ONCE) as pool:
            shares = [inside[first::_FLUSHES_AT_ONCE] for first in range(_FLUSHES_AT_ONCE)]
            list(pool.map(_sync_each, shares))
    else:
        _sync_each(inside)
    sync(path)


def _sync_each(paths: list[Path]) -> None:
    for path in paths:
        sync(path)


def sync(path: Path) -> None:
    """Flush a file's content, or a folder's names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)
