"""What a store remembers of the videos that exports have brought or removed, and applying an export's removals.

The `details` of a video's newest entry, or of its removal, say which of a sender's videos it is, and as of when.
"""

import json
from collections.abc import Sequence

import numpy as np

from framebank.pipeline.exchange.provenance import SENT, SentRemoval
from framebank.pipeline.store.decisions.removals import (
    WHOLE_STORE,
    Removals,
    finish_removals,
    record_removals,
    removal_key,
    scope_of,
)
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.format.entries import ENTRY, WHOLE, Kind, digest
from framebank.pipeline.store.format.shard_writing import EntryTable
from framebank.pipeline.store.store import Store
from framebank.pipeline.store.video_ids import digests_of

_KEYS = {
    "origin": "sent_as",
    "rows_as_of": "as_of",
    "columns_as_of": "columns_as_of",
    "claimed": "claim",
    "fingerprint": "file",
}
_DETAILS = "{" + ", ".join(f'"{key}": %d' for key in _KEYS.values()) + "}"


def details_of(sent: np.ndarray) -> list[str]:
    """Return the `details` that record each of these records of `SENT`. One without an origin needs none."""
    return [_DETAILS % values if values[0] else "" for values in sent[list(_KEYS)].tolist()]


def as_received(feature: Feature, numbers: np.ndarray) -> np.ndarray:
    """Return a record of `SENT` for each video, as last imported. It is zero for -1, or if no export has brought it."""
    records, found = np.zeros(len(numbers), SENT), numbers >= 0
    try:
        texts = feature.texts_at("details", feature.catalogue.locations[numbers[found]])
    except FileNotFoundError:  # a compaction has replaced a shard
        later = feature.reopened()
        return as_received(later, later.numbers_of_origins(np.append(feature.origins, -1)[numbers]))
    if any(texts):
        details = json.loads(f"[{','.join(text or '{}' for text in texts)}]")
        for field, key in _KEYS.items():
            records[field][found] = [one.get(key, 0) for one in details]
    return records


def are_one_video(received: np.ndarray, sent: np.ndarray) -> np.ndarray:
    """Tell for records of `SENT` whether they are of one sender's video.

    Two sites that keep a file at one path give it one origin, so the claim or the file must agree too.
    """
    is_same_claim = (received["claimed"] == sent["claimed"]) | (np.minimum(received["claimed"], sent["claimed"]) == 0)
    is_same_file = (received["fingerprint"] == sent["fingerprint"]) & (sent["fingerprint"] != 0)
    return (received["origin"] == sent["origin"]) & (sent["origin"] != 0) & (is_same_claim | is_same_file)


def as_of(records: np.ndarray) -> np.ndarray:
    """Return when the sender last changed each video, which puts its exports in order."""
    return np.maximum(records["rows_as_of"], records["columns_as_of"])


def origin_text(video: str, source: str, sent_origin: int) -> str:
    """Return what an imported video's origin is made of. An export's video has the same one from any path."""
    return f"imported\0{video}\0{'' if sent_origin else source}\0{sent_origin}"


def apply_removals(store: Store, feature: Feature, removals: Sequence[SentRemoval], source: str) -> list[str]:
    """Remove the videos that an export has brought and this one takes back, and return their ids.

    Each removal is recorded for the feature even if it lacks the video, so that no older export brings it later.
    """
    ids, sent = [removal.id for removal in removals], np.array([(0, *removal.video) for removal in removals], SENT)
    sent["id_digest"], is_everywhere = digests_of(ids), np.array([removal.is_everywhere for removal in removals])
    entries = np.zeros(len(ids), ENTRY)
    entries["origin"] = digests_of(origin_text(removal.id, "", removal.video.origin) for removal in removals)
    entries["id_digest"], entries["source_digest"], entries["size"] = sent["id_digest"], digest(source), sent["size"]
    entries["clip_start"], entries["clip_end"] = WHOLE
    entries["fingerprint"], entries["generation"] = sent["fingerprint"], store.new_generation()

    features, is_due, stays = list(store.video_features()), dict[str, np.ndarray](), np.zeros(len(ids), bool)
    for other in features:
        numbers = other.numbers_of_ids(sent["id_digest"])
        received = as_received(other, numbers)
        is_same = are_one_video(received, sent)
        entries["origin"][is_same] = other.origins[numbers[is_same]]
        is_due[other.name] = is_same & (as_of(received) < as_of(sent)) & (is_everywhere | (other.name == feature.name))
        stays |= (numbers >= 0) & ~is_due[other.name] & (other.name in store.labels)
    goes = np.any(list(is_due.values()), 0)

    scopes = {scope_of(other): is_due[other.name] for other in features} | {WHOLE_STORE: goes & ~stays}
    listed, scope = Removals(store).feature, scope_of(feature)
    earlier = listed.numbers_of_origins(np.array([removal_key(origin, scope) for origin in entries["origin"].tolist()]))
    recorded = as_received(listed, earlier)
    # A removal that was made in this store keeps its record, since no export may undo it.
    is_news = (earlier < 0) | (recorded["origin"] != 0) & (as_of(recorded) < as_of(sent))
    scopes[scope] = scopes[scope] | is_news & (feature.numbers_of_origins(entries["origin"]) < 0)
    which = np.concatenate([np.flatnonzero(is_meant) for is_meant in scopes.values()])
    if len(which):
        of_each = [scope for scope, is_meant in scopes.items() for _ in range(is_meant.sum())]
        texts = {"ids": [ids[n] for n in which], "sources": [source] * len(which), "details": details_of(sent[which])}
        record_removals(store, entries[which], of_each, **texts)
        finish_removals(store)
    return sorted({ids[n] for n in np.flatnonzero(goes)})


def renewed_entries(feature: Feature, numbers: np.ndarray, texts: dict[str, list[str]]) -> EntryTable:
    """Return entries that move these videos to where they are, so as to give them these `ids` and `details`."""
    locations = feature.locations(numbers)
    entries = feature.entries[feature.catalogue.locations[numbers]]
    entries["kind"], entries["generation"] = Kind.MOVED, entries["generation"] + 1
    for field in ("count", "first_row", "total_rows", "checksum"):
        entries[field] = 0
    return EntryTable(entries, texts | {"sources": [location.source if location else "" for location in locations]})
