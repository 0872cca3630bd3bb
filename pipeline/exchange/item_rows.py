"""Turning the arrays of an export's items into the rows that a store keeps."""

from typing import NamedTuple

import numpy as np

from framebank.pipeline.exchange.reading.item_batches import TIMES_MISFIT, ItemArrays, Items
from framebank.pipeline.exchange.reading.row_times import OUT_OF_ORDER
from framebank.pipeline.store.blocks import Block
from framebank.pipeline.store.format.entries import Rows, are_finite
from framebank.pipeline.store.id_lists import first_id_problem


class Rate(NamedTuple):
    """The times that the user gives for rows without any: row i begins at `offset` + i / `fps` seconds."""

    fps: float | None = None
    offset: float = 0.0


def item_rows(items: Items, dim: int | None, has_shots: bool, rate: Rate) -> Block:
    """Read items as fp16 rows of `dim` values, raising ValueError with the cause if they cannot be stored."""
    values, bounds = items.read(dim)
    if not all(items.ids):
        raise ValueError("some rows have no id")
    are_videos = items.ids == items.videos
    if problem := first_id_problem(items.ids if are_videos else items.ids + items.videos):
        raise ValueError(problem)
    if not (are_videos or has_shots):
        raise ValueError("it is a shot, and the first was a whole video")
    with np.errstate(over="ignore"):
        features = np.array(values.features, np.float16, order="C")
    if not are_finite(features):
        raise ValueError("a value is not finite, or is past 65,504")
    shots = np.repeat(np.array(items.ids, object), np.diff(bounds)) if has_shots else None
    return Block(items.ids, items.videos, bounds, Rows(features, *_times(values, bounds, rate), shots))


def _times(values: ItemArrays, bounds: np.ndarray, rate: Rate) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's start and end in seconds: from the file, else from the rate, else NaN."""
    count, firsts, lasts = bounds[-1], bounds[:-1], bounds[1:] - 1
    start, end = (
        np.full(count, np.nan) if seconds is None else np.array(seconds, float).ravel()
        for seconds in (values.start, values.end)
    )
    if not len(start) == len(end) == count or (end < start).any() or np.isinf(start + end).any():
        raise ValueError(TIMES_MISFIT)
    goes_back = start[1:] < start[:-1]
    goes_back[lasts[:-1]] = False
    if goes_back.any():
        raise ValueError(OUT_OF_ORDER)
    if not rate.fps:
        return start, end
    counts = bounds[1:] - firsts
    numbers = np.arange(count) - firsts.repeat(counts) if values.numbers is None else values.numbers
    following = np.concatenate([numbers[1:], numbers[:1]])
    # An item's last row is as long as the one before it.
    following[lasts] = numbers[lasts] + np.where(counts > 1, numbers[lasts] - numbers[lasts - 1], 1)
    has_no_times = np.logical_and.reduceat(np.isnan(start), firsts).repeat(counts)
    for seconds, edges in ((start, numbers), (end, following)):
        np.copyto(seconds, np.maximum(rate.offset + edges / rate.fps, 0), where=has_no_times)
    return start, end
