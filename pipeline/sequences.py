"""Working on long lists and arrays that have a value for each row, shot or video, with no loop in Python."""

import itertools
from collections.abc import Hashable, Sequence
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")


def taken(values: list[T], which: slice | np.ndarray) -> list[T]:
    """Return the values at these positions."""
    return values[which] if isinstance(which, slice) else list(map(values.__getitem__, which.tolist()))


def bounds_of(counts: np.ndarray) -> np.ndarray:
    """Return where each of several consecutive runs with these lengths begins, and then where the last one ends."""
    bounds = np.zeros(len(counts) + 1, np.int64)
    counts.cumsum(out=bounds[1:])
    return bounds


def run_bounds(*columns: np.ndarray | Sequence[Any]) -> np.ndarray:
    """Return the bounds of the runs of positions in which no column changes."""
    is_bound = np.zeros(len(columns[0]) + 1, bool)
    is_bound[0] = is_bound[-1] = True
    for column in columns:
        values = column if isinstance(column, np.ndarray) else np.fromiter(column, object, len(column))
        is_bound[1:-1] |= values[1:] != values[:-1]
    return is_bound.nonzero()[0]


def codes_of(values: Sequence[Hashable]) -> np.ndarray:
    """Return for each value the position at which it first occurs."""
    return np.fromiter(map(dict[Hashable, int]().setdefault, values, itertools.count()), np.int64, len(values))
