"""Finding the pairs of videos that share a stretch: an index proposes them, and their rows are lined up."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from framebank.index.duplicates.alignment import shared_stretches
from framebank.index.duplicates.candidates import candidates_of
from framebank.index.duplicates.scenes import Answer, SceneGraph, Scenes, scenes_of
from framebank.index.duplicates.tracks import Tracks, blocks, from_tracks
from framebank.pipeline.queries.encoders import vector_dim
from framebank.pipeline.store.feature import Feature

if TYPE_CHECKING:
    from framebank.index.ann.searcher import BaseSearcher

# Unrelated pictures lie this far apart with CLIP, as 1 - cosine. A small collection has too few to measure it.
_USUAL_DISTANCE = 0.5
_LEAST_DISTANCE = 0.15
_FEWEST_TO_MEASURE = 20
_MOST_TO_MEASURE = 200
_STILL_SHARE_OF_DISTANCE = 0.1


class ComparedVideos(NamedTuple):
    """Some videos of a feature, and the searcher of their index, if it is used. The index holds no others."""

    feature: Feature
    numbers: np.ndarray
    searcher: "BaseSearcher | None" = None


class Side(NamedTuple):
    """One video of a pair: the span that it shares, and its whole length. Times count rows unless `is_timed`."""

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


def pairs_within(videos: ComparedVideos) -> list[Pair]:
    """Return the pairs among these videos, each once, with the lower id first."""
    graph, still_distance = SceneGraph(vector_dim(videos.feature)), _still_distance(videos)

    def ask_index(scenes: Scenes) -> list[Answer]:
        return [_without_self(scenes, found) for found in _stored_answers(videos, scenes)]

    def ask_both(scenes: Scenes) -> list[Answer]:
        return [_without_self(scenes, graph.add(scenes.vectors, scenes.videos)), *ask_index(scenes)]

    unindexed = _unindexed(videos)
    pairs: dict[tuple[str, str], Pair] = {}
    for numbers, ask in ((unindexed, ask_both), (np.setdiff1d(videos.numbers, unindexed), ask_index)):
        for pair in _pairs(ComparedVideos(videos.feature, numbers), ask, videos.feature, still_distance):
            one, other = sorted(pair[:2])
            pairs.setdefault((one.video, other.video), Pair(one, other, pair.score))
    return list(pairs.values())


def pairs_between(videos: ComparedVideos, others: ComparedVideos) -> list[Pair]:
    """Return the pairs of one of `videos` and one of `others`, in that order."""
    graph = SceneGraph(vector_dim(others.feature))

    def add(tracks: Tracks) -> tuple[()]:
        for scenes in scenes_of(tracks):
            graph.add(scenes.vectors, scenes.videos)
        return ()

    def ask(scenes: Scenes) -> list[Answer]:
        return [graph.search(scenes.vectors), *_stored_answers(others, scenes)]

    from_tracks(others.feature, _unindexed(others), add)
    return _pairs(videos, ask, others.feature, _still_distance(others))


def _unindexed(videos: ComparedVideos) -> np.ndarray:
    return videos.searcher.unindexed if videos.searcher else videos.numbers


def _stored_answers(videos: ComparedVideos, scenes: Scenes) -> list[Answer]:
    if not videos.searcher:
        return []
    # Most stores are compared without their index, and so without importing its code.
    from framebank.index.duplicates.indexed import from_index

    found = from_index(videos.searcher, videos.feature, scenes.vectors)
    return [Answer(found, np.full(found.shape, np.inf))]


def _without_self(scenes: Scenes, found: Answer) -> Answer:
    return found._replace(videos=np.where(found.videos == scenes.videos[:, None], -1, found.videos))


def _pairs(
    videos: ComparedVideos, ask: Callable[[Scenes], Sequence[Answer]], feature: Feature, still_distance: float
) -> list[Pair]:
    """Line each video up with its candidates. `ask` gives each index's answer, as numbers in `feature`."""

    def pairs_of(tracks: Tracks) -> list[Pair]:
        candidates = candidates_of(tracks, ask)

        def pairs_with(others: Tracks) -> Iterator[Pair]:
            is_here = np.isin(candidates.videos, others.numbers)
            seekers, sought_videos, seeds = (values[is_here] for values in candidates)
            order = np.argsort(others.numbers)
            sought = order[others.numbers.searchsorted(sought_videos, sorter=order)]
            for pair, stretch in shared_stretches(tracks, seekers, seeds, others, sought, still_distance).items():
                one, other = _side(tracks, seekers[pair], stretch.span), _side(others, sought[pair], stretch.other_span)
                yield Pair(one, other, stretch.score)

        if feature is not videos.feature:
            return from_tracks(feature, np.unique(candidates.videos), pairs_with)
        return [*from_tracks(feature, np.setdiff1d(candidates.videos, tracks.numbers), pairs_with), *pairs_with(tracks)]

    return from_tracks(videos.feature, videos.numbers, pairs_of)


def _side(tracks: Tracks, track: int, span: tuple[float, float]) -> Side:
    return Side(tracks.ids[track], *span, float(tracks.seconds[track]), bool(tracks.is_timed[track]))


def _still_distance(videos: ComparedVideos) -> float:
    """Return how far apart two copies of a still picture may lie: less for a model that puts all pictures close."""
    distance = _USUAL_DISTANCE
    if len(videos.numbers) >= _FEWEST_TO_MEASURE:
        sample = videos.numbers[:: 1 + len(videos.numbers) // _MOST_TO_MEASURE]
        mean = np.mean(from_tracks(videos.feature, sample, _mean_rows), 0)
        distance = float(np.clip(1 - mean @ mean, _LEAST_DISTANCE, _USUAL_DISTANCE))
    return _STILL_SHARE_OF_DISTANCE * distance


def _mean_rows(tracks: Tracks) -> Iterator[np.ndarray]:
    for first, count in zip(tracks.bounds.tolist(), tracks.counts.tolist(), strict=False):
        yield np.sum([tracks.vectors(block).sum(0) for block in blocks(first, first + count)], 0) / count
