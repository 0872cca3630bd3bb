"""The step that finds a video's shots, and reading them back from the store.

Its rows are planned like any others, one for every two seconds, so that a long video is shared among workers and
resumed. A row lists the boundaries in its span. Each is its microseconds from the row's start, as a quotient and a
remainder of 2048, which fp16 holds exactly. The rest of the row is -1.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from framebank.errors import VideoError
from framebank.pipeline.shots.tables import Shot, qualified_shot_id
from framebank.pipeline.steps.step import Scan, Step
from framebank.pipeline.store.format.entries import Rows
from framebank.pipeline.store.spec import FeatureSpec, Sampling
from framebank.pipeline.store.store import Store

if TYPE_CHECKING:
    import torch

FINDING = "shots"
# It stands where a model's digest would. A detector that finds other boundaries needs a new one.
_DETECTOR_VERSION = "2"
_SHORTEST_SHOT_SECONDS = 0.06
_BOUNDARIES_PER_ROW = 16
_BASE = 2048


@dataclass(frozen=True)
class ShotFinding(Step):
    spec: FeatureSpec = FeatureSpec("auto", _DETECTOR_VERSION, Sampling("fps", 0.5), step=FINDING)  # noqa: RUF009

    def load(self, device: torch.device) -> Scan:
        from framebank.pipeline.shots.detector import CONTEXT_SECONDS

        return Scan(_rows_of_boundaries, CONTEXT_SECONDS)

    def needs_cpu(self) -> bool:
        return True


class FoundShots:
    """The shots that `ShotFinding` has put into a store.

    With `may_lack`, as in a dry run, a video whose shots are still to be found has none.
    """

    def __init__(self, store: Store, may_lack: bool = False) -> None:
        self._feature = feature = store.with_spec(ShotFinding.spec)
        self._all_versions = [store[name] for name, label in store.all_labels.items() if label.spec.step == FINDING]
        self._may_lack = may_lack
        self._errors = {(entry.identity.id, entry.source): entry.error for entry in feature.failures()}

    def by_any_version(self, video: str) -> list[list[Shot]]:
        """Return the shots that each version of the detector has found in a video."""
        return [shots_in(feature[video], video) for feature in self._all_versions if video in feature]

    def has_failed(self, video: str, source: str) -> bool:
        return (video, source) in self._errors

    def of(self, video: str, source: str) -> list[Shot]:
        # Shots that are stored beside a failure may be those of a file that has been replaced.
        error = self._errors.get((video, source))
        if error is None and video in self._feature:
            return shots_in(self._feature[video], video)
        if self._may_lack:
            return []
        raise VideoError(error or "it appeared after the shots were found; run the command again")


def _rows_of_boundaries(thumbnails: np.ndarray, times: np.ndarray, start: np.ndarray, end: np.ndarray) -> np.ndarray:
    from framebank.pipeline.shots.detector import boundaries

    found = boundaries(thumbnails, times)
    rows = np.full((len(start), _BOUNDARIES_PER_ROW, 2), -1, np.float16)
    for row, first, stop in zip(rows, start, end, strict=True):
        microseconds = np.round((found[(found >= first) & (found < stop)][: len(row)] - first) * 1e6)
        row[: len(microseconds)] = np.transpose(np.divmod(microseconds, _BASE))
    return rows.reshape(len(rows), -1)


def shots_in(rows: Rows, video: str) -> list[Shot]:
    """Return shots that cover the rows' time. A boundary that would leave a mere flicker of a shot is dropped."""
    microseconds = rows.features.astype(np.int64).reshape(len(rows.start), -1, 2) @ [_BASE, 1]
    found = (rows.start[:, None] + microseconds / 1e6)[microseconds >= 0]
    start, end = rows.start[0], rows.end[-1]
    is_kept = np.minimum(np.diff(found, prepend=start), end - found) >= _SHORTEST_SHOT_SECONDS
    spans = itertools.pairwise(np.round([start, *found[is_kept], end], 6).tolist())
    return [Shot(*span, qualified_shot_id(video, number)) for number, span in enumerate(spans, start=1)]
