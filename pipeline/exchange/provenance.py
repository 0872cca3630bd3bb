"""What an export's description says of where its rows came from: which videos, which files and which weights.

With that, an import tells an update from a namesake, and can store the rows as the extracted feature that they were.
No path is named: the receiving store knows each file by its content, as it knows a file that has moved.
"""

import base64
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from framebank.pipeline.exchange.description import Description
from framebank.pipeline.shots.tables import AUTO
from framebank.pipeline.store.catalogue import positions_in
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.format.entries import ENTRY
from framebank.pipeline.store.store import read_label
from framebank.pipeline.store.video_ids import digests_of

_FILE_FIELDS = ("id_digest", "size", "fingerprint", "sampled", "clip_start", "clip_end", "duration", "shots_digest")
_FILE_RECORD = np.dtype([(name, ENTRY[name]) for name in _FILE_FIELDS])
# Parquet's readers refuse a text of more than 100 MB in a file's metadata.
MAX_VIDEOS_IN_PARQUET = 500_000


def _fits_in_description(video_count: int, format: str) -> bool:
    """Tell whether a description in this format has room for a record of each video."""
    return format != "parquet" or video_count <= MAX_VIDEOS_IN_PARQUET


def _encoded_records(feature: Feature, numbers: np.ndarray, dtype: np.dtype, fields: Mapping[str, ArrayLike]) -> str:
    """Return the text that `_VideoRecords` reads: a record for each of these videos, in the order of `id_digest`."""
    records = np.zeros(len(numbers), dtype)
    records["id_digest"] = feature.id_digests()[numbers]
    for name, values in fields.items():
        records[name] = values
    return base64.b64encode(records[np.argsort(records["id_digest"])].tobytes()).decode()


class _VideoRecords:
    """A table in a description, with a record for each video, which is found by the digest of the video's id."""

    def __init__(self, text: str, unknown: np.ndarray) -> None:
        """`unknown` is the record of every video that the table lacks. It goes last, where position -1 finds it."""
        self._records = np.frombuffer(base64.b64decode(text) + unknown.tobytes(), unknown.dtype)
        self._id_digests = self._records["id_digest"][:-1].copy()

    def of(self, id_digests: np.ndarray) -> np.ndarray:
        """Return the record for each of these digests of ids."""
        return self._records.take(self._positions(id_digests))

    def _positions(self, id_digests: np.ndarray) -> np.ndarray:
        return positions_in(self._id_digests, id_digests)


def described_files(feature: Feature, wanted: set[str] | None, format: str) -> Description:
    """Return the key of a description that `Fingerprints` reads, or nothing unless whole videos are exported."""
    numbers = np.arange(len(feature)) if wanted is None else feature.numbers_of_ids(digests_of(wanted))
    if feature.spec.imported or (numbers < 0).any() or not _fits_in_description(len(numbers), format):
        return {}
    heads = feature.first_entries[numbers]
    fields = {name: feature.entries[name][heads] for name in _FILE_FIELDS if name != "id_digest"}
    return {"fingerprints": _encoded_records(feature, numbers, _FILE_RECORD, fields)}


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
        super().__init__(description["fingerprints"], np.zeros(1, _FILE_RECORD))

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
    """The generation of its rows."""
    columns_as_of: int = 0
    """The generation at which its newest cell was set."""


_SENT_RECORD = np.dtype([(name, "<i8") for name in ("id_digest", *SentVideo._fields)])


def described_videos(
    feature: Feature, numbers: np.ndarray, columns_as_of: np.ndarray | int, format: str
) -> Description:
    """Return the key of a description that `SentVideos` reads, for the videos with these numbers."""
    if not _fits_in_description(len(numbers), format):
        return {}
    entries = feature.entries[feature.first_entries[numbers]]
    fields = {
        "origin": entries["origin"],
        "size": entries["size"],
        "fingerprint": np.where(entries["sampled"] | feature.spec.imported, 0, entries["fingerprint"]),
        "rows_as_of": entries["generation"],
        "columns_as_of": columns_as_of,
    }
    return {"videos": _encoded_records(feature, numbers, _SENT_RECORD, fields)}


class SentVideos(_VideoRecords):
    """An export's videos, as records with the fields of `SentVideo`. A video that is not listed has the defaults."""

    def __init__(self, description: Description) -> None:
        super().__init__(description.get("videos", ""), np.array([(0, *SentVideo())], _SENT_RECORD))


def sent_video(record: np.void) -> SentVideo:
    """Return one of the records that `SentVideos` gives as an object."""
    return SentVideo(*record.item()[1:])
