"""Gathering a video's rows that look alike into scenes, which are what an index is asked for."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from framebank.index.duplicates.tracks import Tracks, blocks
from framebank.index.scoring.vectors import unit_length

_SCENE_COSINE = 0.85
_SCENE_ROWS_AT_ONCE = 256
_SCENES_AT_ONCE = 1024


class Scenes(NamedTuple):
    """For each of some scenes: its first row in the tracks, its mean direction, and its video's number."""

    first_rows: np.ndarray
    vectors: np.ndarray
    videos: np.ndarray


def scenes_of(tracks: Tracks) -> Iterator[Scenes]:
    """Yield the scenes of all tracks in their order, in batches of a fixed size."""
    scenes = _first_rows_and_sums(tracks)
    while batch := list(itertools.islice(scenes, _SCENES_AT_ONCE)):
        first_rows, sums = map(np.array, zip(*batch, strict=True))
        yield Scenes(first_rows, unit_length(sums), tracks.numbers[tracks.tracks_at(first_rows)])


def _first_rows_and_sums(tracks: Tracks) -> Iterator[tuple[int, np.ndarray]]:
    for first, stop in itertools.pairwise(tracks.bounds.tolist()):
        for block in blocks(first, stop, _SCENE_ROWS_AT_ONCE):
            vectors = tracks.vectors(block)
            if len(vectors) == 1:
                yield block.start, vectors[0]
                continue
            is_alike, is_free = vectors @ vectors.T >= _SCENE_COSINE, np.ones(len(vectors), bool)
            first_rows = []
            for row in range(len(vectors)):
                if is_free[row]:
                    first_rows.append(row)
                    is_alike[row] &= is_free
                    is_free ^= is_alike[row]
            yield from zip((block.start + row for row in first_rows), is_alike[first_rows] @ vectors, strict=True)
