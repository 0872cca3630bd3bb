"""Choosing, from what an index finds for a video's scenes, the videos to line it up with."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from framebank.index.duplicates.neighbours import NEIGHBOURS
from framebank.index.duplicates.scenes import Scenes, scenes_of
from framebank.index.duplicates.tracks import Tracks, runs

# A long video has a candidate more for this many scenes, since it may be made of many others.
_SCENES_PER_EXTRA_CANDIDATE = 4
_SEED_SCENES = 4


class Candidates(NamedTuple):
    """Pairs of a track and the number of a video that may share a stretch with it."""

    tracks: np.ndarray
    videos: np.ndarray
    seeds: np.ndarray
    """For each pair, the first rows of the scenes that found the video nearest. They may repeat."""


def candidates_of(tracks: Tracks, ask: Callable[[Scenes], Sequence[np.ndarray]]) -> Candidates:
    """Return the videos that each track's scenes find most often and nearest. `ask` gives each index's answer."""
    finds, scene_counts = [np.zeros((3, 0), np.int32)], np.zeros(len(tracks), int)
    for scenes in scenes_of(tracks):
        finds += [_finds(scenes.first_rows, answer) for answer in ask(scenes)]
        np.add.at(scene_counts, tracks.tracks_at(scenes.first_rows), 1)
    rows, videos, ranks = np.hstack(finds)
    keys = tracks.tracks_at(rows) << 32 | videos
    order = np.lexsort((rows, ranks, keys))
    firsts = np.flatnonzero(np.diff(keys[order], prepend=-1))
    votes = np.add.reduceat(NEIGHBOURS**2 // (ranks[order] + 1), firsts)
    seekers = keys[order[firsts]] >> 32
    # Of videos with equal votes, the one that was found first leads.
    best_first = np.lexsort((np.minimum.reduceat(order, firsts), -votes, seekers))
    found_counts = np.bincount(seekers, minlength=len(tracks))
    counts = np.minimum(found_counts, NEIGHBOURS + scene_counts // _SCENES_PER_EXTRA_CANDIDATE)
    chosen = best_first[runs(np.cumsum(found_counts) - found_counts, counts)]
    lasts = np.append(firsts[1:], len(order)) - 1
    nearest = order[np.minimum(firsts[chosen, None] + np.arange(_SEED_SCENES), lasts[chosen, None])]
    return Candidates(seekers[chosen], videos[nearest[:, 0]], rows[nearest])


def _finds(first_rows: np.ndarray, answer: np.ndarray) -> np.ndarray:
    """Return for each distinct video that a scene found: the scene's first row, the video, and its rank there."""
    is_repeat = np.tril(answer[:, :, None] == answer[:, None, :], -1).any(2)
    is_find = (answer >= 0) & ~is_repeat
    return np.array([first_rows.repeat(is_find.sum(1)), answer[is_find], is_find.cumsum(1)[is_find] - 1], np.int32)
