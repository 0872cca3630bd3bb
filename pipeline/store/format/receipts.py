"""Noticing lost shards.

Each shard has a receipt, written after the shard, that repeats the entries without their rows. A missing shard is
harmless if other shards hold or outrank every entry in its receipt. Any other entry in the receipt is lost.
"""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from framebank.pipeline.store.backends.paths import StorePath
from framebank.pipeline.store.catalogue import Catalogue
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.format.entries import Entry, Kind
from framebank.pipeline.store.format.shard import RECEIPT_SUFFIX, RECEIPTS, DamagedShard, Shard, receipt_path
from framebank.pipeline.store.format.shard_writing import write_receipt, write_shard
from framebank.pipeline.store.store import Store


@dataclass(frozen=True)
class MissingShard:
    path: StorePath
    lost: list[Entry]
    """The entries that would count if the shard were there. They carry no rows."""
    has_damaged_receipt: bool = False


def missing_shards(feature: Feature) -> list[MissingShard]:
    """Return the shards that have a receipt and are gone, each with what was lost with it."""
    receipts, damaged = {}, []
    for name in sorted(_receipted_names(feature) - {shard.path.name for shard in feature.shards}):
        try:
            receipts[name] = _read_receipt(feature.folder / name)
        except FileNotFoundError:
            pass  # a compaction has merged the shard since the listing
        except DamagedShard:
            damaged.append(MissingShard(feature.folder / name, [], has_damaged_receipt=True))
    if not receipts:
        return damaged
    # A snapshot that is younger than the receipts holds their entries, unless those are really lost.
    feature = feature.reopened()
    present = {shard.path.name for shard in feature.shards}
    is_lost = _are_lost(np.concatenate([receipt.entries for receipt in receipts.values()]), feature)
    per_receipt = np.split(is_lost, np.cumsum([len(receipt.entries) for receipt in receipts.values()])[:-1])
    return damaged + [
        MissingShard(feature.folder / name, [receipt.entry(number) for number in np.flatnonzero(lost).tolist()])
        for (name, receipt), lost in zip(receipts.items(), per_receipt, strict=True)
        if name not in present
    ]


def lost_entries(feature: Feature) -> list[Entry]:
    return [entry for shard in missing_shards(feature) for entry in shard.lost]


def restore_from_receipts(store: Store, feature_name: str, writer: str) -> list[Entry]:
    """Write again the lost entries that had no rows, which a receipt holds in full. Return the other lost entries."""
    feature = store[feature_name]
    lost = lost_entries(feature)
    if restorable := [entry for entry in lost if not entry.total_rows]:
        write_shard(feature.folder, feature.spec, restorable, writer)
        store.refresh()
    moved_to = {entry.identity.origin: entry.source for entry in lost if entry.kind == Kind.MOVED}
    with_rows = (entry for entry in lost if entry.total_rows)
    return [replace(entry, source=moved_to.get(entry.identity.origin, entry.source)) for entry in with_rows]


def update_receipts(feature: Feature) -> None:
    """Give every shard a receipt, and delete the receipts of missing shards with which nothing was lost."""
    receipted = _receipted_names(feature)
    for shard in feature.shards:
        if shard.path.name not in receipted:
            with suppress(FileNotFoundError):
                write_receipt(shard)
    for missing in missing_shards(feature):
        if not missing.lost and not missing.has_damaged_receipt:
            receipt_path(missing.path).delete()


def _receipted_names(feature: Feature) -> set[str]:
    names = (feature.folder / RECEIPTS).names()
    stems = (name.removesuffix(RECEIPT_SUFFIX) for name in names if name.endswith(RECEIPT_SUFFIX))
    return {f"{stem}.h5" for stem in stems if not stem.startswith(".")}


def _read_receipt(shard_path: StorePath) -> Shard:
    receipt = Shard(receipt_path(shard_path))
    receipt.entry(0)  # reads its texts now, before a compaction can delete it
    return receipt


def _are_lost(listed: np.ndarray, feature: Feature) -> np.ndarray:
    """Tell which listed entries the catalogue would choose over all that the feature still has."""
    # Of equal entries the catalogue chooses the later, so the listed ones go first.
    catalogue = Catalogue(np.concatenate([listed, feature.entries]))
    chosen = np.concatenate([catalogue.chunks, catalogue.locations, catalogue.removals])
    is_lost = np.zeros(len(listed), bool)
    is_lost[chosen[chosen < len(listed)]] = True
    return is_lost
