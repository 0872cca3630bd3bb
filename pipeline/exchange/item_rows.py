"""Turning the arrays of an export's item into the rows that a store keeps."""

from typing import NamedTuple

import numpy as np

from framebank.pipeline.exchange.items import ExportItem, ItemArrays
from framebank.pipeline.exchange.row_times import OUT_OF_ORDER
from framebank.pipeline.store.entries import Rows
from framebank.pipeline.store.id_lists import id_problem


class Rate(NamedTuple):
    """The times that the user gives for rows without any: row i begins at `offset` + i / `fps` seconds."""

    fps: float | None = None
    offset: float = 0.0


def item_rows(item: ExportItem, dim: int | None, has_shots: bool, rate: Rate) -> Rows:
    """Read an item as fp16 rows of `dim` values, raising ValueError with the cause if they cannot be stored."""
    values = item.read(dim)
    if not item.id:
        raise ValueError("some rows have no id")
    if problem := id_problem(item.id) or id_problem(item.video):
        raise ValueError(problem)
    if item.id != item.video and not has_shots:
        raise ValueError("it is a shot, and the first was a whole video")
    with np.errstate(over="ignore"):
        features = np.array(values.features, np.float16, order="C")
    if not np.isfinite(features).all():
        raise ValueError("a value is not finite, or is past 65,504")
    start, end = _times(values, len(features), rate)
    return Rows(features, start, end, np.full(len(features), item.id, object) if has_shots else None)


def _times(values: ItemArrays, count: int, rate: Rate) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's start and end in seconds: from the file, else from the rate, else NaN."""
    start, end = (
        np.full(count, np.nan) if seconds is None else np.array(seconds, float).ravel()
        for seconds in (values.start, values.end)
    )
    if not len(start) == len(end) == count or (end < start).any() or np.isinf(start + end).any():
        raise ValueError("its times do not fit its rows")
    if (np.diff(start) < 0).any():
        raise ValueError(OUT_OF_ORDER)
    if rate.fps and np.isnan(start).all():
        numbers = np.arange(count) if values.numbers is None else values.numbers
        # The last row is as long as the one before it.
        last_step = numbers[-1] - numbers[-2] if count > 1 else 1
        edges = np.append(numbers, numbers[-1] + last_step)
        edges = np.maximum(rate.offset + edges / rate.fps, 0)
        return edges[:-1], edges[1:]
    return start, end
