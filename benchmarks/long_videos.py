"""Ten-minute videos made of scattered pieces of MSR-VTT clips, composed from stored rows."""

import itertools
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.workloads import DATA
from framebank.pipeline.store.format.entries import Entry, Identity, Kind, Rows, digest
from framebank.pipeline.store.format.shard_writing import write_shard
from framebank.pipeline.store.store import Store

CAPTIONS = DATA / "msrvtt/test_videodatainfo_500.json"
_VIDEO_SECONDS = 600
_MIN_PIECE_SECONDS = 3


class Piece(NamedTuple):
    """A part of a clip, with its place in a long video."""

    clip: str
    video: str
    start: int
    end: int


def halves() -> tuple[list[str], list[str]]:
    """Return the clips to choose settings on, and those to report. Clips of one YouTube video stay together."""
    videos = json.loads(CAPTIONS.read_bytes())["videos"]
    reported = set(sorted({video["url"] for video in videos})[1::2])
    tuning, rest = ([v["video_id"] for v in videos if (v["url"] in reported) == side] for side in (False, True))
    return tuning, rest


def scatter(
    source: Path, out: Path, clips: Sequence[str], seed: int = 0, *, whole: bool = False, short: Sequence[str] = ()
) -> list[Piece]:
    """Write a store of long videos with every feature of `source`, and return where each piece went.

    A clip is cut at whole seconds into two or three pieces. They go into one video, and never side by side. With
    `whole`, the clips are joined uncut. The clips in `short` are added as they are, each as a video of its own.
    """
    random, clip_store, long_store = np.random.default_rng(seed), Store(source), Store(out, create=True)
    seconds = {clip: int(min(feature[clip].end[-1] for feature in clip_store.features)) for clip in clips}
    video_count = max(1, round(sum(seconds.values()) / _VIDEO_SECONDS))
    pieces, offsets = [], []
    for number, own in enumerate(np.array_split(random.permutation(clips), video_count)):
        spans = {clip: [(0, seconds[clip])] if whole else _cut(seconds[clip], random) for clip in own.tolist()}
        cuts = [(clip, *span) for clip in spans for span in spans[clip]]
        while any(one[0] == following[0] for one, following in itertools.pairwise(cuts)):
            random.shuffle(cuts)
        reached = 0
        for clip, start, end in cuts:
            pieces.append(Piece(clip, f"long{number:02}", reached, reached + end - start))
            offsets.append(reached - start)
            reached += end - start
    pieces += [Piece(clip, clip, 0, math.ceil(clip_store.features[0][clip].end[-1])) for clip in short]
    offsets += [0] * len(short)

    for feature in clip_store.features:
        parts: dict[str, list[Rows]] = {}
        for piece, offset in zip(pieces, offsets, strict=True):
            rows = feature[piece.clip]
            moved = rows._replace(start=rows.start + offset, end=rows.end + offset)
            parts.setdefault(piece.video, []).append(
                moved.take((moved.start >= piece.start) & (moved.start < piece.end))
            )
        entries = [_entry(video, Rows.joined(own)) for video, own in parts.items()]
        write_shard(long_store.claim(clip_store.labels[feature.name]).folder, feature.spec, entries, "scattered")
    return pieces


def _cut(seconds: int, random: np.random.Generator) -> list[tuple[int, int]]:
    """Cut a clip's length into two or three spans."""
    count = min(random.integers(2, 4), seconds // _MIN_PIECE_SECONDS)
    spare = np.sort(random.integers(seconds - count * _MIN_PIECE_SECONDS + 1, size=count - 1))
    return list(itertools.pairwise([0, *(spare + _MIN_PIECE_SECONDS * np.arange(1, count)).tolist(), seconds]))


def _entry(video: str, rows: Rows) -> Entry:
    identity = Identity(video, digest(video), 1)
    return Entry(Kind.ROWS, 1, identity, video, duration=rows.end[-1], rows=rows, total_rows=len(rows.start))
