"""The step that finds a video's shots, and reading them back from the store.

Its rows are planned like any others, one for every two seconds, so that a long video is shared among workers and
resumed. Each boundary in a row's span is a record of no length.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from framebank.errors import VideoError
from framebank.pipeline.shots.tables import qualified_shot_id
from framebank.pipeline.steps.step import Scan, Step
from framebank.pipeline.store.decisions.removed_shots import have_same_times
from framebank.pipeline.store.format.entries import Record, Rows, Shot
from framebank.pipeline.store.spec import FeatureSpec, Sampling
from framebank.pipeline.store.store import Store

if TYPE_CHECKING:
    import torch

FINDING = "shots"
# It stands where a model's digest would. A detector that finds other boundaries needs a new one.
_DETECTOR_VERSION = "2"
_SHORTEST_SHOT_SECONDS = 0.06
_MOST_BOUNDARIES_PER_ROW = 16
_SPEC = FeatureSpec("auto", _DETECTOR_VERSION, Sampling("fps", 0.5), step=FINDING, row_type="records")
QUEUE_BYTES = 128 << 20
"""The memory for the frames that the scan has last decoded, where they may serve other steps."""
KEPT_BYTES = 144 << 20
"""The memory for those that are then kept, resized. It holds a thousand of 224 x 224."""


@dataclass(frozen=True)
class ShotFinding(Step):
    spec: FeatureSpec = _SPEC

    def load(self, device: torch.device) -> Scan:
        from framebank.pipeline.shots.detector import CONTEXT_SECONDS

        return Scan(_rows_of_boundaries, CONTEXT_SECONDS)

    def memory_bytes(self) -> int:
        return QUEUE_BYTES + KEPT_BYTES

    def needs_cpu(self) -> bool:
        return True


class FoundShots:
    """The shots that `ShotFinding` has put into a store.

    With `may_lack`, as in a dry run, a video whose shots are still to be found has none. With `retries`, the same pass
    finds whatever is missing, so stored failures do not count.
    """

    def __init__(self, store: Store, may_lack: bool = False, retries: bool = False) -> None:
        self._feature = feature = store.with_spec(ShotFinding.spec)
        self._all_versions = [store[name] for name, label in store.all_labels.items() if label.spec.step == FINDING]
        self._may_lack = may_lack
        failures = [] if retries else feature.failures()
        self._errors = {(entry.identity.id, entry.source): entry.error for entry in failures}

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


def _rows_of_boundaries(
    thumbnails: np.ndarray, times: np.ndarray, start: np.ndarray, end: np.ndarray
) -> Iterator[list[Record]]:
    from framebank.pipeline.shots.detector import boundaries

    found = boundaries(thumbnails, times)
    for first, stop in zip(start, end, strict=True):
        in_row = found[(found >= first) & (found < stop)][:_MOST_BOUNDARIES_PER_ROW]
        yield [Record(seconds, seconds) for seconds in (np.round((in_row - first) * 1e6) / 1e6).tolist()]


def shots_in(rows: Rows, video: str) -> list[Shot]:
    """Return shots that cover the rows' time."""
    return shots_between([rows.start[0], *(record.start for record in rows.records), rows.end[-1]], video)


def shots_between(edges: Iterable[float], video: str) -> list[Shot]:
    """Return the shots from the first of these times to the last, which meet at the others.

    A boundary that would leave a mere flicker of a shot is dropped.
    """
    times = np.sort(list(edges))
    start, found, end = times[0], times[1:-1], times[-1]
    is_kept = np.minimum(np.diff(found, prepend=start), end - found) >= _SHORTEST_SHOT_SECONDS
    spans = itertools.pairwise(np.round([start, *found[is_kept], end], 6).tolist())
    return [Shot(*span, qualified_shot_id(video, number)) for number, span in enumerate(spans, start=1)]


def clear_of(shots: list[Shot], decided: Sequence[Shot]) -> list[Shot]:
    """Rename found shots so that each `decided` shot of the file's earlier content keeps its id for its own times."""
    taken, renamed = {shot.id for shot in decided}, []
    for shot in shots:
        names = itertools.chain([shot.id], (f"{shot.id}~{number}" for number in itertools.count(2)))
        same = (earlier.id for earlier in decided if have_same_times(earlier, shot))
        renamed.append(shot._replace(id=next(same, None) or next(itertools.filterfalse(taken.__contains__, names))))
    return renamed
