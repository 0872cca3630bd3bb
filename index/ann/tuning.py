"""Finding the least effort at which an index finds what exact search does.

It takes one exact search, and one deep search of every list. That shows for each true hit how far down the lists its
best window lies, and how far short that window's approximate score falls.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from framebank.index.ann.effort import Effort
from framebank.index.ann.probing import Candidates, Probe
from framebank.index.ann.searcher import Searcher, ranked
from framebank.index.ann.vectors import first_windows, last_windows
from framebank.index.scoring.exact import Scanner, _best_of
from framebank.index.scoring.hits import Matches
from framebank.index.scoring.rule import Rule, Scope
from framebank.index.scoring.vectors import unit_length

TUNED_TOP = 100
# The shares of the true hits that may be lost to the margin and to the lists. Together they are well below the 0.01
# that is aimed at, since real queries differ from any sample.
_LOST_TO_MARGIN, _LOST_TO_LISTS = 0.002, 0.002
# A unit of several windows may still be served if it loses its best, with the wrong score and span, so it counts more.
_WEIGHT_OF_LONG_UNITS = 2
# This share of the queries gets all candidates that are within the margin at the first attempt.
_SETTLED_AT_ONCE = 0.9
_DEEP_PER_HIT, _DEEPEST_PER_HIT = 64, 1024
_QUERIES_AT_ONCE = 16
_SAME_SCORE = 1e-6


def tuned(searcher: Searcher, queries: np.ndarray, rule: Rule, units: int) -> Effort:
    """Find the least effort that reaches the target recall in an index of so many units, and measure it."""
    scanner, top = searcher.scanner(queries.shape[1], rule), min(TUNED_TOP, max(1, units // 4))
    assert scanner
    table, probes = rule.windows(scanner.table), searcher.probes(scanner, rule)
    truth = best_windows(scanner, queries, rule, top, searcher.indexed)
    needs, depths = [], []
    for (_, windows), (by_part, list_ranks) in zip(truth, _deep(searcher, probes, queries, rule, top), strict=True):
        candidates, shortfalls, cutoff = ranked(table, by_part, top)
        proposed = np.array([candidates.firsts(table, searcher.manifest.per_row), candidates.lasts])
        for window in windows[:top].tolist():
            own = np.flatnonzero((proposed == window).any(0))
            needs.append((table.unit_windows[table.unit_of_window[window]], shortfalls[own], list_ranks[own]))
        depths.append(cutoff - candidates.scores)

    weights = np.array([_WEIGHT_OF_LONG_UNITS if count > 1 else 1 for count, _, _ in needs])
    margin = _least([shortfalls.min(initial=np.inf) for _, shortfalls, _ in needs], weights, _LOST_TO_MARGIN)
    ranks = [ranks[shortfalls <= margin].min(initial=np.inf) for _, shortfalls, ranks in needs]
    count = np.quantile([np.count_nonzero(depth <= margin) for depth in depths], _SETTLED_AT_ONCE)
    effort = Effort(top, 1 + int(_least(ranks, weights, _LOST_TO_LISTS)), max(2 * top, math.ceil(count)), margin)

    proposals = searcher.proposals(scanner, queries, rule, effort)
    found = {n: scanner.best_in(queries[n], rule, top, windows) for n, windows in proposals.items()}
    rows = [table.window_rows[proposals[n]].sum() if n in found else searcher.indexed_rows for n in range(len(truth))]
    recall, misplaced = agreement([found.get(n, own) for n, (own, _) in enumerate(truth)], [t for t, _ in truth], top)
    return replace(effort, rows=round(np.mean(rows)), recall=round(recall, 4), misplaced=round(misplaced, 4))


def agreement(found: Sequence[Matches], truth: Sequence[Matches], top: int) -> tuple[float, float]:
    """Return the mean share of the true hits that was found, and that of the hits that lack their best window.

    A hit that ties with the last true one counts as found. A true hit with a lower score than its own does not.
    """
    recalls, misplaced = [], []
    for matches, true in zip(found, truth, strict=True):
        score_of = dict(zip(true.keys.tolist(), true.scores.tolist(), strict=True))
        own = matches.take(np.argsort(-matches.scores)[:top])
        is_misplaced = own.scores < np.array([score_of.get(key, -np.inf) for key in own.keys.tolist()]) - _SAME_SCORE
        is_found = (own.scores >= true.scores.min() - _SAME_SCORE) & ~is_misplaced
        recalls.append(is_found.sum() / min(top, len(true.scores)))
        misplaced.append(is_misplaced.mean())
    return float(np.mean(recalls)), float(np.mean(misplaced))


def _deep(
    searcher: Searcher, probes: list[Probe], queries: np.ndarray, rule: Rule, top: int
) -> Iterator[tuple[list[Candidates], np.ndarray]]:
    """Yield each query's many candidates from all lists of each part, and the rank of each one's list."""
    count, lists = _DEEP_PER_HIT * top, searcher.manifest.lists
    for group in np.split(queries, range(_QUERIES_AT_ONCE, len(queries), _QUERIES_AT_ONCE)):
        projected, list_scores = searcher.index.projected(group, rule)
        while True:
            by_part = [[own for own, _ in probe.candidates(projected, list_scores, lists, count)] for probe in probes]
            by_query = [list(found) for found in zip(*by_part, strict=True)]
            fewest = min(
                sum(len(np.unique(p.units(own))) for p, own in zip(probes, found, strict=True)) for found in by_query
            )
            if fewest >= 2 * top or count >= _DEEPEST_PER_HIT * top:
                break
            count *= 4
        for scores, found in zip(list_scores, by_query, strict=True):
            ranks = (np.argsort(np.argsort(-probe.promises(scores))) for probe in probes)
            of_parts = zip(ranks, probes, found, strict=True)
            yield (
                found,
                np.concatenate([rank[probe.part.contents.lists[own.ids]] for rank, probe, own in of_parts]).astype(
                    float
                ),
            )


def _least(needs: Sequence[float], weights: np.ndarray, lost_share: float) -> float:
    """Return the least value that meets all needs but this share of them. An infinite need is lost in any case."""
    values = np.array(needs, float)
    order = np.argsort(-values)
    order = order[np.isfinite(values[order])]
    is_met = np.cumsum(weights[order]) > lost_share * len(values)
    return float(values[order[is_met.argmax()]]) if len(order) else 0.0


def best_windows(
    scanner: Scanner, queries: np.ndarray, rule: Rule, top: int, videos: np.ndarray
) -> list[tuple[Matches, np.ndarray]]:
    """Return each query's exact matches in these videos, and the best window of each."""
    table, queries = rule.windows(scanner.table), unit_length(queries)
    found = _best_of(scanner._scopes(rule, scanner.units(None, videos), size=len(queries)), queries, rule, top)
    results = []
    for number, matches in enumerate(scanner._matches(found, len(queries))):
        rows = np.sort(found.rows[found.queries == number])
        lasts = last_windows(table, rows)
        windows = np.union1d(first_windows(table, rows, lasts), lasts)
        bounds = np.flatnonzero(np.diff(table.unit_of_window[windows], prepend=-1, append=-1))
        scope = Scope(table, windows, bounds, scanner._rows)
        groups = np.arange(len(rows))
        results.append(
            (
                matches,
                windows[scope.groups.best_rows(scope.scores(queries[[number]], rule).of_windows, groups, 0 * groups)],
            )
        )
    return results
