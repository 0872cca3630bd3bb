"""When the shots of some videos begin and end, read without any vector."""

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from framebank.pipeline.sequences import run_bounds
from framebank.pipeline.store.blocks import runs
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.video_ids import digests_of

GAP_SECONDS = 0.05
"""Shots that are further apart have had another between them."""


class ShotSpans(NamedTuple):
    """One video's shots, in the order of time."""

    ids: np.ndarray
    start: np.ndarray
    end: np.ndarray

    def overlaps(self, start: float, end: float) -> np.ndarray:
        """Return the seconds that each shot shares with a span, or less than 0 by the gap between them."""
        return np.minimum(self.end, end) - np.maximum(self.start, start)

    def unbroken_around(self, position: int) -> tuple[float, float]:
        """Return the stretch around a shot that no removed shot interrupts."""
        gaps = np.flatnonzero(self.start[1:] - self.end[:-1] > GAP_SECONDS)
        before, after = gaps[gaps < position], gaps[gaps >= position]
        return float(self.start[before[-1] + 1]) if len(before) else 0, float(self.end[after[0]]) if len(
            after
        ) else np.inf


def shot_spans(feature: Feature, videos: Collection[str]) -> dict[str, ShotSpans]:
    """Return the shots of those of the videos that a feature with shots has."""
    names, numbers = np.array(list(videos), object), feature.numbers_of_ids(digests_of(videos))
    names, numbers = names[numbers >= 0], numbers[numbers >= 0]
    counts = np.diff(feature.catalogue.bounds)[numbers]
    positions = feature.catalogue.chunks[runs(feature.catalogue.bounds[numbers], counts)]
    order = np.argsort(positions)
    positions, names = positions[order], names.repeat(counts)[order]
    shards, parts = feature.shard_bounds.searchsorted(positions, "right") - 1, defaultdict(list)
    bounds = run_bounds(shards)
    try:
        for span in map(slice, bounds[:-1], bounds[1:]):
            shard, entries = feature.shards[shards[span][0]], feature.entries[positions[span]]
            firsts, row_counts = entries["offset"], entries["count"].astype(np.int64)
            shots = shard.texts("shot_ids")[shard.shot_of_row[runs(firsts, row_counts)]]
            columns = (shots, *shard.unchecked(["start", "end"], firsts, row_counts))
            for name, *chunk in zip(
                names[span], *(np.split(c, row_counts.cumsum()[:-1]) for c in columns), strict=True
            ):
                parts[name].append(chunk)
    except FileNotFoundError:  # a compaction has replaced a shard
        if feature.is_current():
            raise
        return shot_spans(feature.reopened(), videos)
    return {name: _of_rows(*map(np.concatenate, zip(*chunks, strict=True))) for name, chunks in parts.items()}


def _of_rows(shots: np.ndarray, start: np.ndarray, end: np.ndarray) -> ShotSpans:
    order = np.argsort(start, kind="stable")
    firsts = run_bounds(shots[order])[:-1]
    return ShotSpans(shots[order][firsts], start[order][firsts], np.maximum.reduceat(end[order], firsts))
