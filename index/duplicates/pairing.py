"""Finding the pairs of videos that share a stretch: an index proposes them, and their rows are lined up."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from framebank.index.ann.searcher import BaseSearcher
from framebank.index.duplicates.alignment import Stretch, shared_stretch
from framebank.index.duplicates.indexed import from_index
from framebank.index.duplicates.neighbours import NEIGHBOURS, SceneGraph
from framebank.index.duplicates.tracks import Track, tracks_of
from framebank.pipeline.encoders import vector_dim
from framebank.pipeline.store.feature import Feature

# A long video has a candidate more for this many scenes, since it may be made of many others.
_SCENES_PER_EXTRA_CANDIDATE = 4
# An alignment is sought from the rows around the scenes that found the candidate.
_SEED_SCENES = 4
_SEED_ROWS = np.arange(-12, 20)
# Unrelated pictures lie this far apart with CLIP, as 1 - cosine. A small collection cannot say how far its own do.
_USUAL_SPREAD = 0.5
_LEAST_SPREAD = 0.15
_FEWEST_FOR_SPREAD = 20
_MOST_FOR_SPREAD = 200
_STILL_SHARE_OF_SPREAD = 0.1


class Videos(NamedTuple):
    """Some videos of a feature, and the searcher of an index that holds no others, if one is to be used."""

    feature: Feature
    numbers: np.ndarray
    searcher: BaseSearcher | None = None


class Side(NamedTuple):
    """One video of a pair: the span that it shares, and its own length. Times count rows unless `is_timed`."""

    video: str
    start: float
    end: float
    video_seconds: float
    is_timed: bool


class Pair(NamedTuple):
    """Two videos that share a stretch, and the mean cosine of their rows in it."""

    one: Side
    other: Side
    score: float


class _Scenes:
    """The scenes of a batch of tracks, side by side."""

    def __init__(self, tracks: list[Track]) -> None:
        self.tracks = tracks
        self.first_rows, vectors = zip(*(track.scenes() for track in tracks), strict=True)
        self.vectors = np.concatenate(vectors)
        self.counts = [len(rows) for rows in self.first_rows]
        self.videos = np.repeat([track.number for track in tracks], self.counts)


def pairs_within(videos: Videos) -> list[Pair]:
    """Return the pairs among these videos, each once, with the lower id first."""
    graph, still_distance = SceneGraph(vector_dim(videos.feature)), _still_distance(videos)
    unindexed = _unindexed(videos)
    pairs: dict[tuple[str, str], Pair] = {}
    for numbers in (unindexed, np.setdiff1d(videos.numbers, unindexed)):
        for scenes in map(_Scenes, tracks_of(videos.feature, numbers)):
            neighbours = [graph.add(scenes.vectors, scenes.videos)] if numbers is unindexed else []
            if videos.searcher:
                neighbours.append(from_index(videos.searcher, videos.feature, scenes.vectors))
            neighbours = [np.where(found == scenes.videos[:, None], -1, found) for found in neighbours]
            for pair in _confirmed(scenes, neighbours, videos.feature, still_distance):
                one, other = sorted(pair[:2])
                pairs.setdefault((one.video, other.video), Pair(one, other, pair.score))
    return list(pairs.values())


def pairs_between(videos: Videos, others: Videos) -> list[Pair]:
    """Return the pairs of one of `videos` and one of `others`, in that order."""
    graph, still_distance = SceneGraph(vector_dim(others.feature)), _still_distance(others)
    for scenes in map(_Scenes, tracks_of(others.feature, _unindexed(others))):
        graph.add(scenes.vectors, scenes.videos)
    pairs: list[Pair] = []
    for scenes in map(_Scenes, tracks_of(videos.feature, videos.numbers)):
        neighbours = [graph.search(scenes.vectors)]
        if others.searcher:
            neighbours.append(from_index(others.searcher, others.feature, scenes.vectors))
        pairs += _confirmed(scenes, neighbours, others.feature, still_distance)
    return pairs


def _unindexed(videos: Videos) -> np.ndarray:
    return videos.searcher.unindexed if videos.searcher else videos.numbers


def _confirmed(
    scenes: _Scenes, neighbours: list[np.ndarray], feature: Feature, still_distance: float
) -> Iterator[Pair]:
    """Line each track up with its candidates. `neighbours` has each index's answer, as numbers in `feature`."""
    seekers = defaultdict(list)
    answers = (np.split(found, np.cumsum(scenes.counts)[:-1]) for found in neighbours)
    for track, first_rows, *found in zip(scenes.tracks, scenes.first_rows, *answers, strict=True):
        for candidate, seeds in _candidates(track, first_rows, found):
            seekers[candidate].append((track, seeds))
    for others in tracks_of(feature, np.fromiter(seekers, int)):
        for other in others:
            for track, seeds in seekers[other.number]:
                if stretch := shared_stretch(track, other, seeds, still_distance):
                    yield _pair(track, other, stretch)


def _candidates(track: Track, first_rows: np.ndarray, answers: list[np.ndarray]) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the videos that a track's scenes found most often and nearest, each with rows to start aligning from."""
    finds, votes = defaultdict(list), Counter[int]()
    for answer in answers:
        for row, videos in zip(first_rows.tolist(), answer.tolist(), strict=True):
            for rank, video in enumerate(video for video in dict.fromkeys(videos) if video >= 0):
                finds[video].append((rank, row))
                votes[video] += NEIGHBOURS**2 // (rank + 1)
    seeds = np.arange(len(track.vectors))
    for video, _ in votes.most_common(NEIGHBOURS + len(first_rows) // _SCENES_PER_EXTRA_CANDIDATE):
        if len(track.vectors) > _SEED_SCENES * len(_SEED_ROWS):
            rows = [row for _, row in sorted(finds[video])[:_SEED_SCENES]]
            seeds = np.unique(np.add.outer(rows, _SEED_ROWS).clip(0))
        yield video, seeds


def _pair(track: Track, other: Track, stretch: Stretch) -> Pair:
    return Pair(
        Side(track.video, *stretch.span, track.seconds, track.is_timed),
        Side(other.video, *stretch.other_span, other.seconds, other.is_timed),
        stretch.score,
    )


def _still_distance(videos: Videos) -> float:
    """Return how far apart two copies of a still picture may lie: less for a model that puts all pictures close."""
    spread = _USUAL_SPREAD
    if len(videos.numbers) >= _FEWEST_FOR_SPREAD:
        sample = videos.numbers[:: 1 + len(videos.numbers) // _MOST_FOR_SPREAD]
        mean = np.mean([track.vectors.mean(0) for batch in tracks_of(videos.feature, sample) for track in batch], 0)
        spread = float(np.clip(1 - mean @ mean, _LEAST_SPREAD, _USUAL_SPREAD))
    return _STILL_SHARE_OF_SPREAD * spread
