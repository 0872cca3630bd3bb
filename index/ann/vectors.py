"""The vectors that stand for rows or windows in an index, and the way back from a vector to its windows.

Tables here are those of `Rule.windows`. A unit's best inner product with a query is near its score. With a bank, a
vector ends in one more value, the negated penalty, for which a text has 1 and a picture 0.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from framebank.index.scoring.exact import Scanner
from framebank.index.scoring.rule import Rule
from framebank.index.scoring.vectors import unit_length
from framebank.index.scoring.windows import WindowTable
from framebank.pipeline.store.blocks import runs

_ROWS_AT_ONCE = 8192


class VectorBatch(NamedTuple):
    """The vectors of some videos."""

    versions: np.ndarray
    counts: np.ndarray
    """Per video, the number of its vectors."""
    vectors: np.ndarray
    directions: np.ndarray
    """Per row, at unit length."""


def batches(scanner: Scanner, videos: np.ndarray, rule: Rule, per_row: bool) -> Iterator[VectorBatch]:
    """Read those of the videos with these numbers that are still stored, a few at a time, and yield their vectors."""
    feature, positions = scanner.feature, np.sort(scanner.positions[videos])
    rows = np.cumsum(feature.row_counts[scanner.numbers[positions]])
    for group in np.split(positions, np.flatnonzero(np.diff(rows // _ROWS_AT_ONCE)) + 1):
        numbers = scanner.numbers[group]
        # After a compaction, `read` gives a replaced video's new rows. Their vectors go by the old version, so none
        # is ever used, but they must fit the table.
        read = zip(group.tolist(), feature.read(numbers), feature.row_counts[numbers].tolist(), strict=True)
        if kept := {at: video[1].features for at, video, count in read if video and len(video[1].start) == count}:
            table = rule.windows(scanner.table.take(np.array(list(kept))))
            directions = _directions(np.concatenate(list(kept.values())), table)
            counts = np.diff(video_bounds(table, per_row)).astype(np.int32)
            yield VectorBatch(table.versions, counts, _vectors(directions, table, rule, per_row), directions)


def video_bounds(table: WindowTable, per_row: bool) -> np.ndarray:
    """Return the first row, or else the first window, of each of a table's videos, and then their number."""
    return table.video_row_bounds if per_row else table.unit_window_bounds[table.video_unit_bounds]


def last_windows(table: WindowTable, rows: np.ndarray) -> np.ndarray:
    """Return the later of the one or two windows that each row is in."""
    return rows if len(table.window_rows) == len(table.start) else table.window_firsts.searchsorted(rows, "right") - 1


def first_windows(table: WindowTable, rows: np.ndarray, lasts: np.ndarray) -> np.ndarray:
    """Return the earlier of the one or two windows that each row is in, given the `last_windows`."""
    before = np.maximum(lasts - 1, 0)
    return np.where(table.window_firsts[before] + table.window_rows[before] > rows, before, lasts)


def with_kind(queries: np.ndarray, is_penalised: bool) -> np.ndarray:
    """Append 1 to queries that are penalised, and else 0. It multiplies the negated penalty that ends each vector."""
    return np.concatenate([queries, np.full((len(queries), 1), is_penalised, queries.dtype)], 1)


def _directions(features: np.ndarray, table: WindowTable) -> np.ndarray:
    """Return each row at unit length, or the mean direction of its vectors if it has several."""
    count = max(1, table.row_scales.shape[1] - 1)
    vectors = torch.from_numpy(features).float().numpy().reshape(len(features), count, -1)
    vectors *= table.row_scales[:, :count, None]
    return vectors[:, 0] if count == 1 else vectors.sum(1) * table.row_scales[:, -1:]


def _vectors(directions: np.ndarray, table: WindowTable, rule: Rule, per_row: bool) -> np.ndarray:
    """Return each window's mean direction, or each row's blend with that of its windows.

    A blend of two cosines is one inner product, so in a unit of one window the best row's product is the unit's score.
    """
    vectors, penalties = directions, table.window_penalties
    if table.window_rows.max() > 1:
        rows, starts = runs(table.window_firsts, table.window_rows), np.cumsum(table.window_rows) - table.window_rows
        window_rows, weights, offsets = map(torch.from_numpy, (rows, directions, starts))
        vectors = unit_length(torch.nn.functional.embedding_bag(window_rows, weights, offsets, mode="sum").numpy())
        if per_row:
            rows = np.arange(len(directions))
            lasts = last_windows(table, rows)
            firsts, weight = first_windows(table, rows, lasts), rule.best_row_weight
            vectors = (vectors[firsts] + vectors[lasts]) * ((1 - weight) / 2) + weight * directions
            penalties = (penalties[firsts] + penalties[lasts]) / 2
    return np.c_[vectors, -penalties] if rule.bank else vectors
