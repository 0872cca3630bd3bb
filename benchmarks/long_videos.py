"""Ten-minute videos made of scattered excerpts of MSR-VTT clips, composed from stored rows."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from framebank.pipeline.store.format.entries import Entry, Identity, Kind, Rows, digest
from framebank.pipeline.store.format.shard_writing import write_shard
from framebank.pipeline.store.store import Store

VIDEO_SECONDS = 600
_MIN_EXCERPT_SECONDS = 3


class Excerpt(NamedTuple):
    """A span of a clip, with its place in a long video."""

    clip: str
    video: str
    start: int
    end: int


def scatter(
    source: Path,
    out: Path,
    clips: Sequence[str],
    seed: int = 0,
    *,
    whole: bool = False,
    short: Sequence[str] = (),
    video_seconds: float = VIDEO_SECONDS,
) -> list[Excerpt]:
    """Write a store of long videos with every feature of `source`, and return where each excerpt went.

    A clip is cut at whole seconds into two or three excerpts. They go into one video, and never side by side. With
    `whole`, the clips are joined uncut. The clips in `short` are added as they are, each as a separate video.
    """
    random, clip_store, long_store = np.random.default_rng(seed), Store(source), Store(out, create=True)
    seconds = {clip: int(min(feature[clip].end[-1] for feature in clip_store.features)) for clip in clips}
    video_count = max(1, round(sum(seconds.values()) / video_seconds))
    excerpts, offsets = [], []
    for number, joined in enumerate(np.array_split(random.permutation(clips), video_count)):
        spans = {clip: [(0, seconds[clip])] if whole else _cut(seconds[clip], random) for clip in joined.tolist()}
        cuts = [(clip, *span) for clip in spans for span in spans[clip]]
        while any(one[0] == following[0] for one, following in itertools.pairwise(cuts)):
            random.shuffle(cuts)
        reached = 0
        for clip, start, end in cuts:
            excerpts.append(Excerpt(clip, f"long{number:02}", reached, reached + end - start))
            offsets.append(reached - start)
            reached += end - start
    excerpts += [Excerpt(clip, clip, 0, math.ceil(clip_store.features[0][clip].end[-1])) for clip in short]
    offsets += [0] * len(short)

    for feature in clip_store.features:
        rows_of: dict[str, list[Rows]] = {}
        for excerpt, offset in zip(excerpts, offsets, strict=True):
            rows = feature[excerpt.clip]
            moved = rows._replace(start=rows.start + offset, end=rows.end + offset)
            rows_of.setdefault(excerpt.video, []).append(
                moved.take((moved.start >= excerpt.start) & (moved.start < excerpt.end))
            )
        entries = [_entry(video, Rows.joined(rows)) for video, rows in rows_of.items()]
        write_shard(long_store.claim(clip_store.labels[feature.name]).folder, feature.spec, entries, "scattered")
    return excerpts


def _cut(seconds: int, random: np.random.Generator) -> list[tuple[int, int]]:
    """Cut a clip's length into two or three spans."""
    count = min(random.integers(2, 4), seconds // _MIN_EXCERPT_SECONDS)
    spare = np.sort(random.integers(seconds - count * _MIN_EXCERPT_SECONDS + 1, size=count - 1))
    return list(itertools.pairwise([0, *(spare + _MIN_EXCERPT_SECONDS * np.arange(1, count)).tolist(), seconds]))


def _entry(video: str, rows: Rows) -> Entry:
    identity = Identity(video, digest(video), 1)
    return Entry(Kind.ROWS, 1, identity, video, duration=rows.end[-1], rows=rows, total_rows=len(rows.start))
