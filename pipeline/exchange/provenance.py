"""What an export's description says of where its rows came from: which videos, which files and which weights.

With that, an import tells an update from a namesake, and can store the rows as the extracted feature that they were.
No path is named: the receiving store knows each file by its content, as it knows a file that has moved.
"""

import base64
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from framebank.pipeline.exchange.description import Description
from framebank.pipeline.shots.tables import AUTO
from framebank.pipeline.store.catalogue import positions_in
from framebank.pipeline.store.decisions.metadata import Metadata
from framebank.pipeline.store.decisions.removals import Removals
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.format.entries import ENTRY
from framebank.pipeline.store.store import Store, read_label
from framebank.pipeline.store.video_ids import digests_of

_FILE_FIELDS = ("id_digest", "size", "fingerprint", "sampled", "clip_start", "clip_end", "duration", "shots_digest")
_FILE_RECORD = np.dtype([(name, ENTRY[name]) for name in _FILE_FIELDS])


def _encoded(records: np.ndarray) -> str:
    return base64.b64encode(records.tobytes()).decode()


class _VideoRecords:
    """A table in a description, with a record for each video, which is found by the digest of the video's id."""

    def __init__(self, records: np.ndarray, unknown: np.ndarray) -> None:
        """`unknown` is the record of every video that the table lacks. It goes last, where position -1 finds it."""
        self._records, self._id_digests = np.concatenate([records, unknown]), records["id_digest"].copy()

    def of(self, id_digests: np.ndarray) -> np.ndarray:
        """Return the record for each of these digests of ids."""
        return self._records.take(self._positions(id_digests))

    def _positions(self, id_digests: np.ndarray) -> np.ndarray:
        return positions_in(self._id_digests, id_digests)


def described_files(feature: Feature, numbers: np.ndarray) -> Description:
    """Return the key of a description that `Fingerprints` reads, for the videos with these numbers."""
    id_digests = feature.id_digests()[numbers]
    order = np.argsort(id_digests)
    records = feature.entries[feature.first_entries[numbers[order]]][list(_FILE_FIELDS)].astype(_FILE_RECORD)
    records["id_digest"] = id_digests[order]
    return {"fingerprints": _encoded(records)}


def described_hints(feature: Feature) -> Description:
    """Return the key of a description that `imported_hints` reads."""
    label = read_label(feature.folder, as_listed=True)
    return {"hints": _without_paths(label.hints if label else {})}


def imported_hints(description: Description) -> dict[str, str]:
    """Return the hints for the feature that takes an export in."""
    return _without_paths(description.get("hints", {}))


def _without_paths(hints: dict[str, str]) -> dict[str, str]:
    """Keep the hints that hold on any machine: the weights' commit on the hub, and that shots are to be found."""
    is_commit = re.fullmatch(r"[0-9a-f]{40}", hints.get("revision", ""))
    return ({"revision": hints["revision"]} if is_commit else {}) | (
        {"shots": AUTO} if hints.get("shots") == AUTO else {}
    )


class Fingerprints(_VideoRecords):
    """The files that an export's videos were extracted from."""

    def __init__(self, description: Description) -> None:
        records = np.frombuffer(base64.b64decode(description["fingerprints"]), _FILE_RECORD)
        super().__init__(records, np.zeros(1, _FILE_RECORD))

    def has_all(self, ids: Iterable[str]) -> bool:
        """Tell whether all of these ids name whole videos of the export, and none a shot."""
        return bool((self._positions(digests_of(ids)) >= 0).all())

    def fill(self, records: np.ndarray, videos: list[str]) -> None:
        """Copy each file's size, fingerprint, clip and duration into its video's record of `ENTRY`."""
        positions = self._positions(records["id_digest"])
        if positions.min() < 0:
            raise ValueError(f"its description does not have the video {videos[positions.argmin()]!r}")
        records[list(_FILE_FIELDS)] = self._records[positions]


class SentVideo(NamedTuple):
    """A video as the store that exported it knew it."""

    origin: int = 0
    size: int = -1
    """The size of the video's file in bytes, or -1 if unknown."""
    fingerprint: int = 0
    """The fingerprint of the video's file, or 0 if unknown."""
    rows_as_of: int = 0
    """When its rows, or their removal, were written."""
    columns_as_of: int = 0
    """When its columns, or those of one of its shots, were last written."""
    claimed: int = 0
    """The generation in which it got its id, or 0 if it may have had an earlier one, before it was restored."""

    @classmethod
    def of(cls, record: np.void) -> "SentVideo":
        """Return a record of `SENT` as an object."""
        return cls(*record.item()[1:])


SENT = np.dtype([(name, "<i8") for name in ("id_digest", *SentVideo._fields)])
# The claims have a key of their own, so that earlier releases can read the rest.
_SENT_WITHOUT_CLAIM = np.dtype(SENT.descr[:-1])


def sent_records(store: Store, feature: Feature, numbers: np.ndarray) -> np.ndarray:
    """Return a record of `SENT` for each of these videos."""
    entries, records = feature.entries[feature.first_entries[numbers]], np.zeros(len(numbers), SENT)
    records["id_digest"] = feature.id_digests()[numbers]
    records["origin"], records["size"] = entries["origin"], entries["size"]
    records["fingerprint"] = np.where(entries["sampled"] | feature.spec.imported, 0, entries["fingerprint"])
    # A generation would not do, since a copy keeps the other store's.
    records["rows_as_of"] = entries["written"]
    records["columns_as_of"] = _columns_written_at(Metadata(store), entries["origin"], records["id_digest"])
    is_restored = np.isin(entries["origin"], Removals(store).feature.entries["claimed"])
    records["claimed"] = np.where(is_restored, 0, entries["claimed"])
    return records


def _columns_written_at(metadata: Metadata, origins: np.ndarray, id_digests: np.ndarray) -> np.ndarray:
    """Return for each video a time that grows whenever its columns or its shots' change, or are removed."""
    columns, times = metadata.feature, np.zeros(len(origins), np.int64)
    if not (len(columns.entries) and len(origins)):
        return times
    positions = np.append(columns.first_entries, columns.catalogue.removals)
    # A shot's entry has its video as `stamp`, and one of format 2 has only the digest of the id.
    stamps, claims = columns.entries["stamp"], columns.entries["claimed"]
    owners = np.where(stamps, stamps, np.where(claims, claims, columns.entries["id_digest"]))[positions]
    import pyarrow as pa
    import pyarrow.compute as pc

    aliases, of_alias = metadata.aliases_of(origins)
    keys, videos = np.concatenate([origins, id_digests, aliases]), np.arange(len(origins))
    found = pc.index_in(owners, pa.array(keys)).fill_null(-1).to_numpy()
    videos = np.concatenate([videos, videos, of_alias])[found[found >= 0]]
    np.maximum.at(times, videos, columns.entries["written"][positions[found >= 0]])
    # An entry that appears after a later one still makes the time grow.
    return times + np.bincount(videos, minlength=len(origins))


def described_videos(records: np.ndarray) -> Description:
    """Return the keys of a description that `SentVideos` reads, for these records of `SENT`."""
    records = records[np.argsort(records["id_digest"])]
    without_claim = records[list(SENT.names or ())[:-1]].astype(_SENT_WITHOUT_CLAIM)
    return {"videos": _encoded(without_claim), "claims": _encoded(records["claimed"])}


class SentVideos(_VideoRecords):
    """An export's videos, as records of `SENT`. A video that is not listed has the defaults of `SentVideo`."""

    def __init__(self, description: Description) -> None:
        listed = np.frombuffer(base64.b64decode(description.get("videos", "")), _SENT_WITHOUT_CLAIM)
        records = np.zeros(len(listed), SENT)
        records[list(listed.dtype.names or ())] = listed
        if "claims" in description:
            records["claimed"] = np.frombuffer(base64.b64decode(description["claims"]), "<i8")
        super().__init__(records, np.array([(0, *SentVideo())], SENT))


class SentRemoval(NamedTuple):
    """A video that has left the exported feature. A description has a list of these as `removals`."""

    id: str
    video: SentVideo
    is_everywhere: bool = False
    """Whether the id is no longer this video's in any feature, so that another may have it."""


def sent_removals(description: Description) -> list[SentRemoval]:
    listed = description.get("removals", ())
    return [SentRemoval(video, SentVideo(*fields), is_everywhere) for video, fields, is_everywhere in listed]
