"""Finding the times by which two videos may be apart: each pair of steps that agree votes for the time between them."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from framebank.index.duplicates.tracks import Tracks, blocks

MIN_COSINE = 0.75
"""Rows with a lower cosine do not show the same picture."""
CHANCE_AGREEMENT = 0.05
"""A pair of steps is evidence by as much as their cosine exceeds this, and counts against by what it falls short."""
_MIN_VOTES = 1.0
_OFFSETS_TRIED = 3
# Votes for one offset come from all blocks of a long video, so each block passes on more offsets than are tried.
_OFFSETS_PER_BLOCK = 16
# In a longer track, only the steps around each seed vote.
_MOST_ROWS_THAT_ALL_VOTE = 128
_SEED_ROWS = np.arange(-12, 20)


def likely_offsets(
    tracks: Tracks, seekers: np.ndarray, seeds: np.ndarray, others: Tracks, other: int
) -> Iterator[tuple[int, float]]:
    """Yield the offsets with the most votes between some tracks and one other, each with its place in `seekers`.

    The time t of a track is t + offset in the other. `seeds` has for each track some rows to vote from.
    """
    polls = [_Poll(tracks, *seeker, others, other) for seeker in zip(seekers.tolist(), seeds, strict=True)]
    for block in blocks(others.bounds[other], others.bounds[other + 1] - 1):
        vectors = others.vectors(slice(block.start, block.stop + 1))
        for poll in polls:
            poll.take_votes(vectors, others.step_scales[block], others.middles[block])
    return ((place, offset) for place, poll in enumerate(polls) for offset in poll.winners())


class _Poll:
    """The votes for the offsets between two tracks, in bins of a row's length."""

    def __init__(self, tracks: Tracks, track: int, seeds: np.ndarray, others: Tracks, other: int) -> None:
        self._tracks = tracks
        first, stop = tracks.bounds[track : track + 2].tolist()
        if stop - first <= _MOST_ROWS_THAT_ALL_VOTE:
            self._voters = np.arange(first, stop - 1)
            self._rows: slice | np.ndarray = slice(first, stop)
            self._places: slice | np.ndarray = slice(None)
        else:
            self._voters = np.unique(np.add.outer(seeds, _SEED_ROWS).clip(first, stop - 2))
            self._rows = np.union1d(self._voters, self._voters + 1)
            self._places = self._rows.searchsorted(self._voters)
        self._bin_seconds = max(1, tracks.seconds[track] / (stop - first), others.seconds[other] / others.counts[other])
        self._centring_bin = (others.centres[other] - tracks.centres[track]) / self._bin_seconds
        self._votes, self._weighted_offsets = defaultdict[int, float](float), defaultdict[int, float](float)

    def take_votes(self, vectors: np.ndarray, step_scales: np.ndarray, middles: np.ndarray) -> None:
        """Count the votes of a block of the other track's steps. `vectors` also has the row where the last ends."""
        tracks, voters = self._tracks, self._voters
        cosines = tracks.vectors(self._rows) @ vectors.T
        is_vote = cosines[:-1][self._places, :-1] >= MIN_COSINE
        if not is_vote.any():
            return
        # The inner product of two steps follows from those of the rows at their ends.
        by_step = (cosines[1:] - cosines[:-1])[self._places]
        agreement = by_step[:, 1:] - by_step[:, :-1]
        agreement *= tracks.step_scales[voters, None]
        agreement *= step_scales
        is_vote &= agreement > CHANCE_AGREEMENT
        cells = np.flatnonzero(is_vote)
        if not len(cells):
            return
        weights = agreement.take(cells) - np.float64(CHANCE_AGREEMENT)
        offsets = (middles - tracks.middles[voters, None]).take(cells)
        bins = np.rint(offsets / self._bin_seconds).astype(int)
        bins -= (lowest := int(bins.min()))
        votes, weighted_offsets = np.bincount(bins, weights), np.bincount(bins, weights * offsets)
        voted = np.flatnonzero(votes)
        for number in voted[self._best_first(voted + lowest, votes[voted])[:_OFFSETS_PER_BLOCK]].tolist():
            self._votes[number + lowest] += votes[number]
            self._weighted_offsets[number + lowest] += weighted_offsets[number]

    def winners(self) -> list[float]:
        """Return the mean offset of each of the best bins."""
        bins = [number for number, votes in self._votes.items() if votes >= _MIN_VOTES]
        order = self._best_first(np.array(bins), np.array([self._votes[number] for number in bins]))
        return [self._weighted_offsets[bins[n]] / self._votes[bins[n]] for n in order[:_OFFSETS_TRIED]]

    def _best_first(self, bins: np.ndarray, votes: np.ndarray) -> np.ndarray:
        """Footage that repeats gives many offsets equal votes. Then the one at which the videos overlap most leads."""
        return np.argsort(1e-3 * np.log1p(np.abs(bins - self._centring_bin)) - votes)
