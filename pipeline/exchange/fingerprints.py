"""What an export says of the files that its rows were made from, so that they can become the same feature again.

It names no path. A store that takes the rows in knows each file by its content, as it knows one that has moved.
"""

import base64
import re
from collections.abc import Iterable

import numpy as np

from framebank.pipeline.exchange.description import Description
from framebank.pipeline.shots.tables import AUTO
from framebank.pipeline.store.catalogue import positions_in
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.format.entries import ENTRY
from framebank.pipeline.store.store import read_label
from framebank.pipeline.store.videos import digests_of

_FIELDS = ("id_digest", "size", "fingerprint", "sampled", "clip_start", "clip_end", "duration", "shots_digest")
_RECORD = np.dtype([(name, ENTRY[name]) for name in _FIELDS])
# Parquet's readers refuse a text of more than 100 MB in a file's metadata.
MAX_VIDEOS_IN_PARQUET = 500_000


def described_files(feature: Feature, wanted: set[str] | None, format: str) -> Description:
    """Return the part of a description that `Fingerprints` reads. It is empty unless whole videos are exported."""
    numbers = np.arange(len(feature)) if wanted is None else feature.numbers_of_ids(digests_of(wanted))
    if feature.spec.imported or (numbers < 0).any() or (format == "parquet" and len(numbers) > MAX_VIDEOS_IN_PARQUET):
        return {}
    records = np.zeros(len(numbers), _RECORD)
    for name in _FIELDS:
        records[name] = feature.entries[name][feature.heads[numbers]]
    records["id_digest"] = feature.id_digests()[numbers]
    return {"fingerprints": base64.b64encode(records[np.argsort(records["id_digest"])].tobytes()).decode()}


def described_hints(feature: Feature) -> Description:
    """Return the part of a description that `imported_hints` reads."""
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


class Fingerprints:
    """The files of an export's videos, by id."""

    def __init__(self, description: Description) -> None:
        self._records = np.frombuffer(base64.b64decode(description["fingerprints"]), _RECORD)
        self._id_digests = self._records["id_digest"].copy()

    def has_all(self, ids: Iterable[str]) -> bool:
        """Tell whether each of these ids is a whole video's."""
        return bool((positions_in(self._id_digests, digests_of(ids)) >= 0).all())

    def fill(self, records: np.ndarray, videos: list[str]) -> None:
        """Put into the videos' records of `ENTRY` what is known of their files."""
        positions = positions_in(self._id_digests, records["id_digest"])
        if positions.min() < 0:
            raise ValueError(f"its description does not have the video {videos[positions.argmin()]!r}")
        records[list(_FIELDS)] = self._records[positions]
