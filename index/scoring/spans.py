"""Scoring spans of videos that a caller names, such as the places where words are said."""

from collections.abc import Sequence

import numpy as np

from framebank.index.scoring.exact import Scanner
from framebank.index.scoring.hits import Hit
from framebank.index.scoring.rule import Rule
from framebank.pipeline.sequences import bounds_of
from framebank.pipeline.store.blocks import runs

# A span that reaches fewer seconds into a row only touches it.
_ROUNDING = 0.001
_ROWS_AT_ONCE = 1 << 16


def span_scores(
    scanner: Scanner, query: np.ndarray, rule: Rule, best_row_weight: float, numbers: np.ndarray, spans: Sequence[Hit]
) -> np.ndarray:
    """Score each span, which is in the video with that number, as a moment: by its best row and its rows' mean score.

    `rule` scores single rows. No other rows are read, and a span that has none gets -inf.
    """
    table, positions = scanner.table, np.append(scanner.positions, -1)[numbers]
    firsts, stops = np.zeros((2, len(spans)), np.int64)
    for number in np.flatnonzero(positions >= 0).tolist():
        first, stop = table.video_row_bounds[positions[number] : positions[number] + 2]
        if not np.isnan(table.start[first]):
            # A still image's row has no length.
            slack = _ROUNDING if table.end[stop - 1] > table.start[first] else -_ROUNDING
            firsts[number] = first + table.end[first:stop].searchsorted(spans[number].start + slack)
            stops[number] = first + table.start[first:stop].searchsorted(spans[number].end - slack)
    scores, has_rows = np.full(len(spans), -np.inf), stops > firsts
    if has_rows.any():
        counts = (stops - firsts)[has_rows]
        rows, repeats = np.unique(runs(firsts[has_rows], counts), return_inverse=True)
        groups = np.split(rows, range(_ROWS_AT_ONCE, len(rows), _ROWS_AT_ONCE))
        of_rows = np.concatenate([scanner.row_scores(query[None], rule, group)[0] for group in groups])[repeats]
        bounds = bounds_of(counts)[:-1]
        best, means = np.maximum.reduceat(of_rows, bounds), np.add.reduceat(of_rows, bounds, dtype=float) / counts
        scores[has_rows] = best_row_weight * best + (1 - best_row_weight) * means
    return scores
