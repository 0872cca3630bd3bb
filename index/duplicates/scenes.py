"""Gathering a video's rows that look alike into scenes, and finding the videos that have a scene like a given one."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import faiss
import numpy as np

from framebank.index.duplicates.offsets import MIN_COSINE
from framebank.index.duplicates.tracks import Tracks, blocks
from framebank.index.scoring.vectors import unit_length
from framebank.system.threads import limit_faiss_threads

_SCENE_COSINE = 0.85
_SCENE_ROWS_AT_ONCE = 256
SCENES_AT_ONCE = 1024
"""So many scenes are compared with each other exactly, and then added to the graph together."""
NEIGHBOURS = 12
_KEPT_DIM = 128
_LINKS = 16
_SEARCH_BREADTH = 48
# Squared distances, which between unit vectors are 2 - 2 x the cosine.
_FARTHEST = 2 - 2 * MIN_COSINE
_SAME_PICTURE = 0.02


class Scenes(NamedTuple):
    """For each of some scenes: its first row in the tracks, its mean direction, and its video's number."""

    first_rows: np.ndarray
    vectors: np.ndarray
    videos: np.ndarray


def scenes_of(tracks: Tracks) -> Iterator[Scenes]:
    """Yield the scenes of all tracks in their order, in batches of a fixed size."""
    scenes = _first_rows_and_sums(tracks)
    while batch := list(itertools.islice(scenes, SCENES_AT_ONCE)):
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


class Answer(NamedTuple):
    """For each scene, about `NEIGHBOURS` videos' numbers, the nearest first. They may repeat, and -1 is padding."""

    videos: np.ndarray
    distances: np.ndarray
    """Equal for all, if an index does not give them."""


class SceneGraph:
    """A temporary HNSW index of scenes, which needs no training. They are cut down by a random projection."""

    def __init__(self, dim: int) -> None:
        limit_faiss_threads()
        kept_dim = min(dim, _KEPT_DIM)
        directions = np.linalg.qr(np.random.default_rng(0).normal(size=(dim, kept_dim)))[0]
        self._projection = (directions * math.sqrt(dim / kept_dim)).astype(np.float32)
        self._index = faiss.index_factory(kept_dim, f"IDMap,HNSW{_LINKS},SQfp16")
        faiss.ParameterSpace().set_index_parameter(self._index, "efSearch", _SEARCH_BREADTH)

    def search(self, scenes: np.ndarray) -> Answer:
        """Search all scenes that have been added."""
        distances, videos = self._index.search(scenes @ self._projection, NEIGHBOURS)
        return Answer(np.where(distances <= _FARTHEST, videos, -1), distances)

    def add(self, scenes: np.ndarray, videos: np.ndarray) -> Answer:
        """Add a batch of scenes of these videos, and search for each among those of the videos that came before."""
        points = scenes @ self._projection
        in_batch = faiss.pairwise_distances(points, points)
        in_batch[~np.tri(len(points), dtype=bool) | (videos[:, None] == videos)] = np.inf
        nearest = np.argpartition(in_batch, min(NEIGHBOURS, len(points)) - 1, axis=1)[:, :NEIGHBOURS]
        distances, found = self._index.search(points, NEIGHBOURS)
        distances = np.hstack([distances, np.take_along_axis(in_batch, nearest, 1)])
        order = np.argsort(distances, axis=1, kind="stable")[:, :NEIGHBOURS]
        distances, found = (
            np.take_along_axis(side, order, 1) for side in (distances, np.hstack([found, videos[nearest]]))
        )
        # A picture that fills a whole answer already is left out: searches get lost among thousands of black frames.
        is_new = distances[:, -1] > _SAME_PICTURE
        self._index.add_with_ids(points[is_new], videos[is_new])
        return Answer(np.where(distances <= _FARTHEST, found, -1), distances)
