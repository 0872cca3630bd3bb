"""The one scoring rule, for exact search, the index, fusion, `locate` and evaluation.

A window's score is 0.6 x its best row's cosine + 0.4 x the cosine of the mean of its unit-length rows, less its penalty
if the query is a text. A unit's score is that of its best window.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from framebank.index.scoring.bank import QueryBank
from framebank.index.scoring.products import products
from framebank.index.scoring.vectors import unit_length
from framebank.index.scoring.windowing import table_of
from framebank.index.scoring.windows import Runs, WindowTable
from framebank.pipeline.store.blocks import Block, runs
from framebank.pipeline.store.row_reader import PickedRows

BEST_ROW_WEIGHT = 0.6
PENALISED_POOLS = ("blend", "peak", "row")
_BEST_ROW_WEIGHTS = {"blend": BEST_ROW_WEIGHT, "mean": 0.0, "max": 1.0, "peak": 1.0, "row": 1.0}
COSINES_AT_ONCE = 1 << 21
"""So many cosines are in memory at once. They stay in the processor's cache while they are reduced."""
QUERIES_AT_ONCE = 512

RowSource = Callable[[np.ndarray], Iterable[PickedRows]]
"""Gives the table's rows with these ascending numbers."""


class Rule(NamedTuple):
    """How rows make a score, and the bank if there are penalties.

    Beside the pools that users name, `peak` scores a window by its best row, for reranking, and under `row` each row is
    a window, for `locate`.
    """

    pool: str = "blend"
    bank: QueryBank | None = None

    @property
    def best_row_weight(self) -> float:
        return _BEST_ROW_WEIGHTS[self.pool]

    def windows(self, table: WindowTable) -> WindowTable:
        """Return the table whose windows this rule scores."""
        view = {"mean": "by_unit", "row": "by_row", "peak": "by_peak"}.get(self.pool)
        return getattr(table, view) if view else table


class Scope:
    """Ascending windows of a table in groups, ready to be scored for any queries. A group scores as its best window.

    `bounds` has the position in `windows` at which each group begins, and then their number.
    """

    def __init__(self, table: WindowTable, windows: np.ndarray, bounds: np.ndarray, source: RowSource) -> None:
        self.table, self.windows, self.groups = table, windows, Runs.between(bounds)
        counts = table.window_rows[windows]
        stops = table.window_firsts[windows] + counts
        # A row that two windows share is read once.
        new_rows = np.minimum(counts, np.diff(stops, prepend=0))
        self._rows = runs(stops - new_rows, new_rows)
        self._runs = Runs(np.cumsum(new_rows) - counts, counts)
        self._pieces, self._row_scales = source(self._rows), table.row_scales[self._rows, :, None]
        self._scales, self._penalties = table.window_scales[windows, None], table.window_penalties[windows, None]

    def scores(self, queries: np.ndarray, rule: Rule) -> "Scores":
        """Score every window for the queries, which must have unit length."""
        vectors = max(1, self._row_scales.shape[1] - 1)
        cosines = products(self._pieces, len(self._rows), vectors, queries)
        cosines *= self._row_scales[:, :vectors]
        # A row may hold several vectors, as BLIP-2's queries are. It scores by the best, and has their mean direction.
        of_rows, weight = cosines[:, 0] if vectors == 1 else cosines.max(1), rule.best_row_weight
        if weight == 1 or (self._runs.are_single and vectors == 1):
            of_windows = self._runs.maxima(of_rows)
        else:
            if vectors == 1:
                best, sums = self._runs.maxima_and_sums(of_rows)
            else:
                best, sums = self._runs.maxima(of_rows), self._runs.sums(cosines.sum(1) * self._row_scales[:, -1])
            # In this form a window of one row gets that row's very cosine, as it does above.
            of_windows = best + (1 - weight) * (sums * self._scales - best)
        if rule.bank:
            of_windows = of_windows - self._penalties
        return Scores(self, of_windows, self.groups.maxima(of_windows), of_rows)

    def best_places(self, scores: "Scores", groups: np.ndarray, queries: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return, for each pair of a group and a query, the best window's unit, that window and its best row."""
        best = self.groups.best_rows(scores.of_windows, groups, queries)
        rows = self._rows[self._runs.best_rows(scores.of_rows, best, queries)]
        return self.table.unit_of_window[self.windows[best]], self.windows[best], rows


class Scores(NamedTuple):
    """The scores of a scope's windows and groups, and the plain cosines of its rows, each with a column per query."""

    scope: Scope
    of_windows: np.ndarray
    of_groups: np.ndarray
    of_rows: np.ndarray


def scopes(
    table: WindowTable, windows: np.ndarray, bounds: np.ndarray, source: RowSource, queries: int
) -> Iterator[Scope]:
    """Divide groups of windows, as `Scope` takes them, into scopes that are small enough for so many queries."""
    cosines = (
        np.cumsum(table.window_rows[windows], dtype=np.int64)[bounds[1:] - 1] * table.row_scales.shape[1] * queries
    )
    cuts = [0, *(np.flatnonzero(np.diff(cosines // COSINES_AT_ONCE)) + 1).tolist(), len(bounds) - 1]
    for first, stop in itertools.pairwise(cuts) if len(windows) else ():
        yield Scope(table, windows[bounds[first] : bounds[stop]], bounds[first : stop + 1] - bounds[first], source)


def unit_scores(block: Block, queries: np.ndarray, rule: Rule) -> np.ndarray:
    """Return the scores of a block that is in memory, as queries x units."""
    return _scores_in_memory(block, queries, rule, "of_groups")


def row_scores(block: Block, queries: np.ndarray, bank: QueryBank | None = None) -> np.ndarray:
    """Return a block's scores as queries x rows: each cosine, less the row's penalty if there is a bank."""
    return _scores_in_memory(block, queries, Rule("row", bank), "of_windows")


def query_groups(queries: np.ndarray) -> list[np.ndarray]:
    """Scale the queries to unit length, and divide them into groups to score at once."""
    unit_queries = unit_length(queries)
    return [unit_queries[first : first + QUERIES_AT_ONCE] for first in range(0, len(queries), QUERIES_AT_ONCE)]


def _scores_in_memory(block: Block, queries: np.ndarray, rule: Rule, level: str) -> np.ndarray:
    table, groups = rule.windows(table_of(block, queries.shape[1], rule.bank)), query_groups(queries)
    matrix, windows = np.require(block.rows.features, np.float16, ("C", "W")), np.arange(len(table.window_rows))
    prepared = list(
        scopes(table, windows, table.unit_window_bounds, lambda rows: [PickedRows(matrix, rows)], len(groups[0]))
    )
    return np.block([[getattr(scope.scores(group, rule), level).T for scope in prepared] for group in groups])
