"""Naming a feature's shards, and listing them so that a compaction cannot hide any rows."""

import errno
import re
import secrets
import time
from collections.abc import Callable

from framebank.pipeline.store.backends.paths import StorePath

DERIVED = "derived"
"""The store's folder for all that can be made again."""
_SHARD_NAME = re.compile(r"[^.].*-[0-9a-f]{12}\.h5")
_MERGED_NAME = re.compile(r"merged(\d+)-")
# The merge mark is a file that gets new random content before shards are deleted. Its name sorts after the shards'
# names, so that a listing of a bucket comes to it last.
_MERGE_MARK = "zz-last-merge"


def new_run_name() -> str:
    """Return a name for one run of a command. Such names sort by time."""
    return f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{secrets.token_hex(3)}"


def new_shard_name(writer: str) -> str:
    return f"{writer}-{secrets.token_hex(6)}.h5"


def rank(shard_name: str) -> tuple[int, str]:
    """Return a shard's place in a fixed total order: how many merges deep it is, and then its name."""
    merged = _MERGED_NAME.match(shard_name)
    return int(merged[1]) if merged else 0, shard_name


def writer_outranking(shard_names: list[str]) -> str:
    """Return the writer's name that makes a new shard rank above all of these."""
    depth, _ = max(map(rank, shard_names))
    return f"merged{depth + 1:06}"


def announce_deletions(folder: StorePath) -> None:
    """Tell readers that shards are about to be deleted. Whatever replaces those must already be on disk."""
    (folder / _MERGE_MARK).publish(secrets.token_hex(16).encode())


def shard_names(folder: StorePath) -> set[str]:
    """List shards that together hold, or outrank, every entry that was committed before the call.

    A listing is not atomic: it can miss both a shard that is deleted meanwhile and the new one that replaces it. But
    if the merge mark is the same before and after, every deletion during the listing was announced before the listing
    began, and so relies only on shards that were there from the start. By the proof in compaction.py, the best copy
    of each entry among those was not deleted, and a listing shows every file that exists throughout.
    """
    while True:
        mark = _read_mark(folder)
        names = folder.names()
        if _read_mark(folder) == mark:
            return set(filter(_SHARD_NAME.fullmatch, names))


def list_store(store: StorePath, is_store_folder: Callable[[str], bool]) -> None:
    """List a whole store at once where that spares requests. `is_store_folder` knows the store's folders by name."""
    store.list_all(is_store_folder, _MERGE_MARK)


def listed_shard_names(folder: StorePath) -> set[str]:
    """List shards that hold, or outrank, every entry that was committed before the last `list_store`.

    That call's listing is used, which spares three requests, if it proves that the merge mark did not change while the
    shards were listed. Otherwise the folder is listed again.
    """
    if (names := folder.names_listed_before(_MERGE_MARK)) is not None:
        shards = set(filter(_SHARD_NAME.fullmatch, names))
        if all(name < _MERGE_MARK for name in shards):
            return shards
    return shard_names(folder)


def _read_mark(folder: StorePath) -> bytes:
    try:
        return (folder / _MERGE_MARK).read_bytes()
    except FileNotFoundError:
        return b""
    except OSError as error:
        if error.errno != errno.ESTALE:
            raise
        return secrets.token_bytes(16)  # NFS: another node has just replaced it
