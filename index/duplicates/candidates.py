"""Choosing, from what an index finds for a video's scenes, the videos to line it up with."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from framebank.index.duplicates.scenes import NEIGHBOURS, Answer, Scenes, scenes_of
from framebank.index.duplicates.tracks import Tracks
from framebank.pipeline.store.blocks import runs

# A long video gets one more candidate for every so many scenes, since it may be made of many others.
_SCENES_PER_EXTRA_CANDIDATE = 4
_SEED_SCENES = 4
# In a longer track many scenes rank a video first, so the scenes that are nearest to that video are seeds too.
_MOST_ROWS_SEEDED_BY_RANK = 1024
_FIND = np.dtype([("row", "i4"), ("video", "i4"), ("rank", "i2"), ("distance", "f2")])


class CandidatePairs(NamedTuple):
    """Pairs of a track and the number of a video that may share a stretch with it."""

    tracks: np.ndarray
    videos: np.ndarray
    seeds: np.ndarray
    """For each pair, the first rows of the scenes that found the video best. They may repeat."""


def candidates_of(tracks: Tracks, ask: Callable[[Scenes], Sequence[Answer]]) -> CandidatePairs:
    """Return the videos that each track's scenes find most often and nearest. `ask` gives each index's answer."""
    finds, scene_counts = [np.zeros(0, _FIND)], np.zeros(len(tracks), int)
    for scenes in scenes_of(tracks):
        finds += [_finds(scenes.first_rows, answer) for answer in ask(scenes)]
        np.add.at(scene_counts, tracks.tracks_at(scenes.first_rows), 1)
    rows, videos, ranks, distances = (np.concatenate([some[name] for some in finds]) for name in _FIND.names or ())
    keys = tracks.tracks_at(rows) << 32 | videos
    order = np.lexsort((rows, ranks, keys))
    firsts = np.flatnonzero(np.diff(keys[order], prepend=-1))
    votes = np.add.reduceat(NEIGHBOURS**2 // (ranks[order] + 1), firsts, dtype=int)
    seekers = keys[order[firsts]] >> 32
    # Of videos with equal votes, the one that was found first leads.
    best_first = np.lexsort((np.minimum.reduceat(order, firsts), -votes, seekers))
    found_counts = np.bincount(seekers, minlength=len(tracks))
    counts = np.minimum(found_counts, NEIGHBOURS + scene_counts // _SCENES_PER_EXTRA_CANDIDATE)
    chosen = best_first[runs(np.cumsum(found_counts) - found_counts, counts)]
    lasts = np.append(firsts[1:], len(order)) - 1
    leading = np.minimum(firsts[chosen, None] + np.arange(_SEED_SCENES), lasts[chosen, None])
    by_rank = nearest = order[leading]
    if (is_long := tracks.counts[seekers[chosen]] > _MOST_ROWS_SEEDED_BY_RANK).any():
        nearest = np.where(is_long[:, None], np.lexsort((ranks, distances, keys))[leading], by_rank)
    return CandidatePairs(seekers[chosen], videos[by_rank[:, 0]], rows[np.hstack([by_rank, nearest])])


def _finds(first_rows: np.ndarray, answer: Answer) -> np.ndarray:
    """Return a `_FIND` for each distinct video that each scene found."""
    videos = answer.videos
    is_find = (videos >= 0) & ~np.tril(videos[:, :, None] == videos[:, None, :], -1).any(2)
    finds = np.empty(is_find.sum(), _FIND)
    finds["row"], finds["video"] = first_rows.repeat(is_find.sum(1)), videos[is_find]
    finds["rank"], finds["distance"] = is_find.cumsum(1)[is_find] - 1, answer.distances[is_find]
    return finds
