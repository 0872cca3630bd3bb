"""What an export says about which video each id is, whatever was done to its rows. It names no path."""

import base64
from typing import NamedTuple

import numpy as np

from framebank.pipeline.exchange.description import Description
from framebank.pipeline.exchange.fingerprints import MAX_VIDEOS_IN_PARQUET
from framebank.pipeline.store.catalogue import positions_in
from framebank.pipeline.store.feature import Feature


class SentVideo(NamedTuple):
    """A video as the store that exported it knew it."""

    origin: int = 0
    size: int = -1
    """Of the video's file."""
    fingerprint: int = 0
    """Of the video's file."""
    rows_as_of: int = 0
    """The generation of its rows."""
    columns_as_of: int = 0
    """The generation at which its newest cell was set."""


_RECORD = np.dtype([(name, "<i8") for name in ("id_digest", *SentVideo._fields)])


def described_videos(
    feature: Feature, numbers: np.ndarray, columns_as_of: np.ndarray | int, format: str
) -> Description:
    """Return the part of a description that `SentVideos` reads, for the videos with these numbers."""
    if format == "parquet" and len(numbers) > MAX_VIDEOS_IN_PARQUET:
        return {}
    entries, records = feature.entries[feature.heads[numbers]], np.zeros(len(numbers), _RECORD)
    records["id_digest"], records["columns_as_of"] = feature.id_digests()[numbers], columns_as_of
    records["origin"], records["size"], records["rows_as_of"] = (
        entries["origin"],
        entries["size"],
        entries["generation"],
    )
    records["fingerprint"] = np.where(entries["sampled"] | feature.spec.imported, 0, entries["fingerprint"])
    return {"videos": base64.b64encode(records[np.argsort(records["id_digest"])].tobytes()).decode()}


class SentVideos:
    """An export's videos by id. Of one that the export says nothing about, all fields are unknown."""

    def __init__(self, description: Description) -> None:
        # The last record is that of every unknown video.
        unknown = np.array([(0, *SentVideo())], _RECORD).tobytes()
        self._records = np.frombuffer(base64.b64decode(description.get("videos", "")) + unknown, _RECORD)
        self._id_digests = self._records["id_digest"][:-1].copy()

    def of(self, id_digests: np.ndarray) -> np.ndarray:
        """Return a record with the fields of `SentVideo` for each of these digests of ids."""
        return self._records.take(positions_in(self._id_digests, id_digests))


def sent_video(record: np.void) -> SentVideo:
    """Return one of the records that `SentVideos` gives as an object."""
    return SentVideo(*record.item()[1:])
