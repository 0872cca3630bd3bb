"""Finding moments that follow one another in a given order."""

import bisect
import itertools
from collections.abc import Sequence

import numpy as np

from framebank.index.moments.appearances import Moments

SOFTNESS = 0.02
"""A sequence scores a soft minimum of its clauses: their mean where they differ by much less than this."""
NEARLY_AS_GOOD = 0.01
"""A shorter sequence is preferred to one that scores at most this much more, so that repeats are found apart."""
# Sums in another order differ by less.
_ROUNDING = 1e-6


def sequences(clauses: Sequence[Moments], within: float) -> Moments:
    """Return the best spans that hold one moment of each clause in turn, at most `within` seconds apart.

    Each clause's moments must be in the order of time and must not overlap. Nor do the spans that are returned.
    """
    # A chain is a moment of each clause so far. It is kept under its last moment, with the start of its first.
    chains = clauses[0]
    for length, (previous, following) in enumerate(itertools.pairwise(clauses), start=1):
        links = _links(previous, chains.scores, following, within)
        # The link -1 picks what is appended.
        start, so_far = np.append(chains.start, np.nan)[links], np.append(chains.scores, -np.inf)[links]
        weakness = np.logaddexp(np.log(length) - so_far / SOFTNESS, -following.scores / SOFTNESS) - np.log(length + 1)
        chains = Moments(start, following.end, -SOFTNESS * weakness)
    return _without_overlap(_earliest_ends(chains.take(np.isfinite(chains.scores))))


def ceilings_of(best_scores: np.ndarray) -> np.ndarray:
    """Return a score that no moment or sequence of each video exceeds, given each clause's best as clauses x videos."""
    lowest = best_scores.min(0)
    return lowest - SOFTNESS * np.log(np.exp((lowest - best_scores) / SOFTNESS).mean(0)) + _ROUNDING


def _links(previous: Moments, chain_scores: np.ndarray, following: Moments, within: float) -> np.ndarray:
    """Return for each following moment the previous one to link it to, or -1.

    That is the latest whose chain is nearly as good as the best in reach. Two texts may put a cut a row apart, so
    a moment counts as earlier if the two overlap by less than half of each.
    """
    reach_from = previous.end.searchsorted(following.start - within - 1e-6)
    reach_to = np.minimum(
        ((previous.start + previous.end) / 2).searchsorted(following.start),
        previous.end.searchsorted((following.start + following.end) / 2),
    )
    costs, links, seen = (-chain_scores).tolist(), [], 0
    # The moments that no later one beats: a sliding window's minimum, with rising costs from `front` on.
    unbeaten: list[int] = []
    for first, stop in zip(reach_from.tolist(), reach_to.tolist(), strict=True):
        for moment in range(seen, stop):
            while unbeaten and costs[unbeaten[-1]] >= costs[moment]:
                unbeaten.pop()
            unbeaten.append(moment)
        seen, front = stop, bisect.bisect_left(unbeaten, first)
        if front == len(unbeaten):
            links.append(-1)
        else:
            limit = costs[unbeaten[front]] + NEARLY_AS_GOOD
            links.append(unbeaten[bisect.bisect_right(unbeaten, limit, front, key=costs.__getitem__) - 1])
    return np.array(links, int)


def _earliest_ends(chains: Moments) -> Moments:
    """Drop each chain that is hardly better than one that has the same start and ends sooner."""
    _, groups = np.unique(chains.start, return_inverse=True)
    best = np.full(len(groups), -np.inf)
    np.maximum.at(best, groups, chains.scores)
    good = np.flatnonzero(chains.scores >= best[groups] - NEARLY_AS_GOOD)
    return chains.take(good[np.unique(groups[good], return_index=True)[1]])


def _without_overlap(chains: Moments) -> Moments:
    """Keep each chain that overlaps no better one that is kept. The chains must be in the order of their starts."""
    kept: list[int] = []
    for chain in np.argsort(-chains.scores, kind="stable").tolist():
        place = bisect.bisect(kept, chain)
        neighbours = [*kept[max(0, place - 1) : place], chain, *kept[place : place + 1]]
        if all(chains.end[one] <= chains.start[other] for one, other in itertools.pairwise(neighbours)):
            kept.insert(place, chain)
    return chains.take(np.array(kept, int))
