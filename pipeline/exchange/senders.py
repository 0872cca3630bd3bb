"""Which video of the exporting store each id of an export is, so that an import tells an update from a namesake."""

from typing import NamedTuple

import numpy as np

from framebank.pipeline.exchange.description import Description
from framebank.pipeline.exchange.fingerprints import VideoRecords, encoded_records, fits_in_description
from framebank.pipeline.store.feature import Feature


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
    if not fits_in_description(len(numbers), format):
        return {}
    entries = feature.entries[feature.heads[numbers]]
    fields = {
        "origin": entries["origin"],
        "size": entries["size"],
        "fingerprint": np.where(entries["sampled"] | feature.spec.imported, 0, entries["fingerprint"]),
        "rows_as_of": entries["generation"],
        "columns_as_of": columns_as_of,
    }
    return {"videos": encoded_records(feature, numbers, _SENT_RECORD, fields)}


class SentVideos(VideoRecords):
    """An export's videos, as records with the fields of `SentVideo`. A video that is not listed has the defaults."""

    def __init__(self, description: Description) -> None:
        super().__init__(description.get("videos", ""), np.array([(0, *SentVideo())], _SENT_RECORD))


def sent_video(record: np.void) -> SentVideo:
    """Return one of the records that `SentVideos` gives as an object."""
    return SentVideo(*record.item()[1:])
