"""Finding the cheapest search parameters with which an index finds what exact search does.

It takes one exact search, and one deep search of every list. That shows for each true hit how far down the lists its
best window lies, and how far short that window's approximate score falls.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from framebank.index.ann.description import SearchParameters
from framebank.index.ann.probing import Ranked, ranked
from framebank.index.ann.searcher import Searcher
from framebank.index.scoring.exact import Scanner
from framebank.index.scoring.hits import Matches
from framebank.index.scoring.rule import Rule

TUNED_TOP = 100
# The shares of the true hits that may be lost, by cause. Together they are below the 0.01 that is aimed at, since
# real queries differ from any sample. A loss to the unit's margin is always served, with the wrong score and span.
_LOST_TO_MARGIN, _LOST_TO_UNIT_MARGIN, _LOST_TO_LISTS = 0.0015, 0.0003, 0.004
# A unit of several windows may also be served when the list of its best is not visited, so that loss counts more.
_WEIGHT_OF_LONG_UNITS = 2.5
# This share of the queries gets all candidates that are within the margin at the first attempt.
_SETTLED_AT_ONCE = 0.9
_DEEP_PER_HIT, _DEEPEST_PER_HIT = 64, 1024
# The deep search has twice as many units as hits, unless that takes too many candidates.
_DEEP_UNITS = 2
_QUERIES_AT_ONCE = 16
_LEAST_RECALL, _MOST_WIDENINGS = 0.99, 4
_SAME_SCORE = 1e-6


class _Needs(NamedTuple):
    """A row for each candidate that would propose a true hit's best window, with what it takes to be rescored."""

    hits: np.ndarray
    """The number of that hit among those of all queries."""
    below_cutoff: np.ndarray
    below_unit: np.ndarray
    list_ranks: np.ndarray


def tuned(searcher: Searcher, queries: np.ndarray, rule: Rule, units: int) -> SearchParameters:
    """Find the cheapest parameters that reach the target recall in an index of so many units, and measure them."""
    scanner, top = searcher.scanner(queries.shape[1], rule), min(TUNED_TOP, max(1, units // 4))
    assert scanner
    truth, windows = zip(*scanner.best_windows(queries, rule, top, searcher.indexed), strict=True)
    parameters = _read_off(searcher, scanner, queries, rule, np.array([of_query[:top] for of_query in windows]))
    # Very short codes can put a hit beyond the deep search, which then cannot tell what it needs.
    for _ in range(_MOST_WIDENINGS):
        if (measured := _measured(searcher, scanner, queries, rule, parameters, truth)).recall >= _LEAST_RECALL:
            break
        parameters = replace(
            parameters.deeper(4), margin=1.5 * parameters.margin, unit_margin=1.5 * parameters.unit_margin
        )
    return measured


def _read_off(
    searcher: Searcher, scanner: Scanner, queries: np.ndarray, rule: Rule, best_windows: np.ndarray
) -> SearchParameters:
    """Return the parameters with which the index proposes nearly all of these windows, which are queries x hits."""
    table, top, all_needs, depths = rule.windows(scanner.table), best_windows.shape[1], [], []
    for number, (found, list_ranks) in enumerate(_deep(searcher, scanner, queries, rule, top)):
        firsts, wanted = found.candidates.firsts(table, searcher.description.per_row), best_windows[number, :, None]
        hits, proposing = np.nonzero((firsts == wanted) | (found.candidates.lasts == wanted))
        depths.append(found.cutoff - found.candidates.scores)
        all_needs.append(
            (number * top + hits, depths[-1][proposing], found.below_unit[proposing], list_ranks[proposing])
        )
    needs, even = _Needs(*map(np.concatenate, zip(*all_needs, strict=True))), np.ones(best_windows.size)
    is_long = table.unit_windows[table.unit_of_window[best_windows.ravel()]] > 1

    margin = _least(needs.hits, needs.below_cutoff, even, _LOST_TO_MARGIN)
    # Units of one row need none, but longer ones may be added without a new tuning.
    unit_margin = max(margin, _least(needs.hits, needs.below_unit, even, _LOST_TO_UNIT_MARGIN))
    kept = (needs.below_cutoff <= margin) & (needs.below_unit <= unit_margin)
    weights = np.where(is_long, _WEIGHT_OF_LONG_UNITS, 1)
    lists = 1 + int(_least(needs.hits[kept], needs.list_ranks[kept], weights, _LOST_TO_LISTS))
    count = np.quantile([np.count_nonzero(depth <= margin) for depth in depths], _SETTLED_AT_ONCE)
    return SearchParameters(top, lists, max(2 * top, math.ceil(count)), margin, unit_margin)


def _measured(
    searcher: Searcher,
    scanner: Scanner,
    queries: np.ndarray,
    rule: Rule,
    parameters: SearchParameters,
    truth: Sequence[Matches],
) -> SearchParameters:
    """Search with some parameters, and return them with the rows that were rescored and the recall."""
    top, table = parameters.top, rule.windows(scanner.table)
    proposals = searcher.proposals(scanner, queries, rule, parameters)
    found = {n: scanner.best_in(queries[n], rule, top, windows) for n, windows in proposals.items()}
    rows = [table.window_rows[proposals[n]].sum() if n in found else searcher.indexed_rows for n in range(len(truth))]
    recall, misplaced = agreement([found.get(n, true) for n, true in enumerate(truth)], truth, top)
    return replace(parameters, rows=round(np.mean(rows)), recall=round(recall, 4), misplaced=round(misplaced, 4))


def agreement(found: Sequence[Matches], truth: Sequence[Matches], top: int) -> tuple[float, float]:
    """Return the mean share of the true hits that was found, and that of the hits that lack their best window.

    A hit that ties with the last true one counts as found. A true hit with less than its exact score does not.
    """
    recalls, misplaced = [], []
    for matches, true in zip(found, truth, strict=True):
        score_of = dict(zip(true.keys.tolist(), true.scores.tolist(), strict=True))
        best = matches.take(np.argsort(-matches.scores)[:top])
        is_misplaced = best.scores < np.array([score_of.get(key, -np.inf) for key in best.keys.tolist()]) - _SAME_SCORE
        is_found = (best.scores >= true.scores.min() - _SAME_SCORE) & ~is_misplaced
        recalls.append(is_found.sum() / min(top, len(true.scores)))
        misplaced.append(is_misplaced.mean())
    return float(np.mean(recalls)), float(np.mean(misplaced))


def _deep(
    searcher: Searcher, scanner: Scanner, queries: np.ndarray, rule: Rule, top: int
) -> Iterator[tuple[Ranked, np.ndarray]]:
    """Yield each query's many candidates from all lists of all sub-indexes, and the rank of each one's list."""
    table, probes, count = rule.windows(scanner.table), searcher.probes(scanner, rule), _DEEP_PER_HIT * top
    for group in np.split(queries, range(_QUERIES_AT_ONCE, len(queries), _QUERIES_AT_ONCE)):
        projected, list_scores = searcher.index.projected(group, rule)
        while True:
            by_subindex = [
                probe.candidates(projected, list_scores, searcher.description.lists, count) for probe in probes
            ]
            by_query = [[candidates for candidates, _ in found] for found in zip(*by_subindex, strict=True)]
            rankings = [ranked(table, found, top) for found in by_query]
            units = np.median([ranking.units for ranking in rankings])
            if units >= _DEEP_UNITS * top or count >= _DEEPEST_PER_HIT * top:
                break
            count *= 4
        for scores, found, ranking in zip(list_scores, by_query, rankings, strict=True):
            ranks = [probe.list_ranks(scores, candidates) for probe, candidates in zip(probes, found, strict=True)]
            yield ranking, np.concatenate(ranks)


def _least(hits: np.ndarray, needs: np.ndarray, weights: np.ndarray, lost_share: float) -> float:
    """Return the least setting of a parameter that loses at most `lost_share` of the hits, which have these weights.

    Candidate n proposes the hit `hits[n]` if the setting is at least `needs[n]`. A hit that no candidate proposes does
    not count, since it is lost in any case.
    """
    of_hits = np.full(len(weights), np.inf)
    np.minimum.at(of_hits, hits, np.maximum(needs, 0))
    order = np.argsort(-of_hits)[np.count_nonzero(np.isinf(of_hits)) :]
    is_met = np.cumsum(weights[order]) > lost_share * len(weights)
    return float(of_hits[order[is_met.argmax()]]) if len(order) else 0.0
