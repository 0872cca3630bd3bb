"""Merging shards, which is safe beside readers, writers, crashes and other compactions.

The rule for deleting a shard
-----------------------------
Order the copies of one row of one video by (generation, length of the chunk that holds it, rank of its shard), where
only complete generations outrank others and `listing.rank` is a fixed total order of shard names. Removals, moves and
failures are ordered in the same way. A shard may be deleted only if, for everything in it, the deleter has seen or has
itself written a committed copy that is *strictly* higher in this order.

`_merge` keeps the rule. An entry that `Catalogue.needed` leaves out has a newer complete generation, lies inside a
longer chunk, or has an equal in a later shard, and `Feature` sorts shards by rank. Every other entry is copied, into
the same or a longer chunk, to a shard that outranks all the merged ones and is synced before the first deletion.

Proof that nothing is lost
--------------------------
At any moment finitely many shards have ever been committed, so each row has a highest copy among them. Deleting that
copy's shard would need a strictly higher committed copy, and there is none. So it still exists. The argument uses only
shards that the deleter has seen. It therefore holds however stale or incomplete the deleter's listing is, however
many run at once, and wherever one crashes. It needs no lock and no rename: only that a file appears whole.
"""

import time
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from framebank.pipeline.sequences import bounds_of, taken
from framebank.pipeline.store.backends.paths import StorePath
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.format.header_cache import prune_header_caches
from framebank.pipeline.store.format.listing import announce_deletions, writer_outranking
from framebank.pipeline.store.format.receipts import update_receipts
from framebank.pipeline.store.format.shard import RECEIPTS, TEXT_DATASETS, Shard, receipt_path
from framebank.pipeline.store.format.shard_writing import EntryTable, encode_shard, publish_shard
from framebank.system.atomic import TEMPORARY_SUFFIX

SHARD_BYTES = 128 << 20
# A job merges the small shards that it wrote, and other jobs' too once there are this many.
_TOO_MANY_SMALL = 16
_ABANDONED_SECONDS = 3600


def merge_shards(features: list[Feature]) -> list[Feature]:
    """Merge the features' small shards, and those with entries that no longer count. Return the features reopened."""
    for feature in features:
        needed, bounds = _needed(feature), feature.shard_bounds
        is_all_needed = np.logical_and.reduceat(needed, bounds[:-1]) if len(needed) else needed
        _merge(feature, [n for n, shard in enumerate(feature.shards) if _is_small(shard) or not is_all_needed[n]])
    compacted = [feature.reopened() for feature in features]
    for feature in compacted:
        update_receipts(feature)
        prune_header_caches(feature.folder, len(feature.shards))
    return compacted


def tidy(feature: Feature, run: str, others_too: bool) -> None:
    """Merge the small shards that a run has written and, if there are many, those of other runs."""
    feature = as_of_now(feature)
    small = [number for number, shard in enumerate(feature.shards) if _is_small(shard)]
    of_this_run = [number for number in small if feature.shards[number].path.name.startswith(run)]
    _merge(feature, small if others_too and len(small) - len(of_this_run) >= _TOO_MANY_SMALL else of_this_run)
    if others_too:
        update_receipts(as_of_now(feature))


def as_of_now(feature: Feature) -> Feature:
    """Return a snapshot with all shards that there are now, which is this one if nothing has changed."""
    return feature if feature.is_current() else feature.reopened()


def _merge(feature: Feature, shard_numbers: list[int]) -> None:
    needed, bounds = _needed(feature), feature.shard_bounds
    for group in _groups(feature, shard_numbers):
        positions = np.concatenate([np.arange(bounds[number], bounds[number + 1]) for number in group])
        if len(group) == 1 and needed[positions].all():
            continue
        try:
            table = _load(feature, positions[needed[positions]])
        except FileNotFoundError:
            continue  # another compaction has taken these
        paths = [feature.shards[number].path for number in group]
        if len(table.entries):
            writer = writer_outranking([path.name for path in paths])
            publish_shard(
                feature.folder, encode_shard(feature.spec, _with_chunks_joined(table), is_merged=True), writer
            )
        announce_deletions(feature.folder)
        feature.folder.each(_delete_shard, paths)
    for folder in (feature.folder, feature.folder / RECEIPTS, feature.folder.parent):
        _delete_abandoned_files(folder)


def _delete_shard(path: StorePath) -> None:
    receipt_path(path).delete()
    path.delete()


def _delete_abandoned_files(folder: StorePath) -> None:
    """Delete the temporary files of writers that were killed long ago."""
    for name in folder.names():
        if name.startswith(".") and name.endswith(TEMPORARY_SUFFIX):
            with suppress(FileNotFoundError):
                if time.time() - (folder / name).modified_ns() / 1e9 > _ABANDONED_SECONDS:
                    (folder / name).delete()


def _is_small(shard: Shard) -> bool:
    return shard.size_bytes < SHARD_BYTES // 2


def _needed(feature: Feature) -> np.ndarray:
    needed = np.zeros(len(feature.entries), bool)
    needed[feature.catalogue.needed()] = True
    return needed


def _groups(feature: Feature, shard_numbers: list[int]) -> Iterator[list[int]]:
    """Divide shards into groups that each fit one merged shard."""
    group: list[int] = []
    size = 0
    for number in shard_numbers:
        if group and size + feature.shards[number].size_bytes > SHARD_BYTES:
            yield group
            group, size = [], 0
        group.append(number)
        size += feature.shards[number].size_bytes
    if group:
        yield group


def _load(feature: Feature, positions: np.ndarray) -> EntryTable:
    """Read the entries at these positions, sorted by id, origin, generation and first row."""
    ids = feature.texts_at("ids", positions)
    ranks = {video: rank for rank, video in enumerate(sorted(set(ids)))}
    keys = [feature.entries[field][positions] for field in ("first_row", "generation", "origin")]
    positions = positions[np.lexsort([*keys, np.fromiter(map(ranks.__getitem__, ids), int)])]
    entries = feature.entries.take(positions)
    texts = {name: feature.texts_at(name, positions) for name in TEXT_DATASETS}
    with_rows = positions[entries["count"] > 0]
    rows = feature.rows_at(with_rows) if len(with_rows) else None
    if rows and feature.spec.has_records:
        # Records that format 2 stored as fp16 have been converted to JSON, which changes their checksums.
        entries["checksum"] = np.where(entries["count"], rows.checksums(bounds_of(entries["count"])), 0)
    return EntryTable(entries, texts, rows)


def _with_chunks_joined(table: EntryTable) -> EntryTable:
    """Make one entry of a video's chunks that follow one another."""
    before, after = table.entries[:-1], table.entries[1:]
    continues = (
        (before["count"] > 0) & (after["count"] > 0) & (before["first_row"] + before["count"] == after["first_row"])
    )
    continues &= (before["origin"] == after["origin"]) & (before["generation"] == after["generation"])
    if not (table.rows and continues.any()):
        return table
    firsts = np.flatnonzero(np.append(True, ~continues))
    entries, bounds = table.entries.take(firsts), table.bounds[np.append(firsts, -1)]
    entries["count"] = np.diff(bounds)
    # A run may have seen any of the chunks without the others, so the joined entry counts as written now.
    written = table.entries["written"]
    entries["written"][np.minimum.reduceat(written, firsts) != np.maximum.reduceat(written, firsts)] = 0
    entries["checksum"] = np.where(entries["count"], table.rows.checksums(bounds), 0)
    return EntryTable(entries, {name: taken(texts, firsts) for name, texts in table.texts.items()}, table.rows)
