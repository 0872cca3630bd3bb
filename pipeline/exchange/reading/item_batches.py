"""Batches of items, whose arrays are read on demand. An item is one video or shot in a file that is imported."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from framebank.pipeline.limits import MAX_ROWS
from framebank.pipeline.sequences import bounds_of, codes_of, run_bounds, taken
from framebank.pipeline.store.blocks import runs

_MAX_ITEM_BYTES = 4 << 30
_BATCH_BYTES = 8 << 20
BATCH_ITEMS = 16384
"""The most items in a batch, however small they are."""
_MAX_DIM = 1 << 16
MAX_CELL_BYTES = 4096
"""How much an array of ids or times may hold for each row."""
TIMES_MISFIT = "its times do not fit its rows"
_POOLING_ADVICE = (
    "pool its crops or patches first. For files of rows x crops x dim, this writes their means into pooled/: "
    'mkdir pooled && python -c "import sys, os, numpy as np; '
    "[np.save('pooled/' + os.path.basename(f), np.load(f).mean(1)) for f in sys.argv[1:]]\" *.npy"
)
_ONLY = np.zeros(1, int)


class ItemArrays(NamedTuple):
    """The rows of videos or shots, with their times in seconds if the file gives them."""

    features: Any
    start: Any = None
    end: Any = None
    numbers: np.ndarray | None = None
    """Each row's frame number, where the file gives those instead of times."""
    counts: np.ndarray | None = None
    """How many rows each of several items has, if each was a matrix in one row of the file."""


class NotTogether(ValueError):
    """Several items cannot be read as one array, though each alone may be sound."""


@dataclass(frozen=True)
class Items:
    """Videos or shots of one file, which are read at once. A whole video has its id in `videos` too.

    Only the error of a single item says what is wrong, so a batch that fails must be read again in smaller ones.
    """

    ids: list[str]
    videos: list[str]
    source: Path
    find: Callable[[np.ndarray], ItemArrays]
    """Gives the rows of the items with some of `numbers`, one item after the other."""
    numbers: np.ndarray
    counts: np.ndarray
    """How many of the file's rows each item has. In a batch of one item the count is not used."""

    def __len__(self) -> int:
        return len(self.ids)

    def take(self, which: slice | np.ndarray) -> "Items":
        """Return the items at these positions."""
        ids, videos = (taken(names, which) for names in (self.ids, self.videos))
        return Items(ids, videos, self.source, self.find, self.numbers[which], self.counts[which])

    def in_slices_of(self, size: int) -> Iterator["Items"]:
        """Yield the items, `size` at a time."""
        return (self.take(slice(first, first + size)) for first in range(0, len(self), size))

    def in_batches(self, row_bytes: int) -> Iterator["Items"]:
        """Yield the items, as many at a time as are read quickly and in little memory."""
        return (self.take(span) for span in batch_spans(self.counts, row_bytes))

    def locate(self) -> ItemArrays:
        """Return arrays that may still be on the disk."""
        return self.find(self.numbers)

    def read(self, dim: int | None = None) -> tuple[ItemArrays, np.ndarray]:
        """Read the arrays, and the bounds of each item's rows in them.

        The shapes are checked first, since a small file can hold a huge compressed array.
        """
        values = self.locate()
        count, width = rows_shape(values.features, dim)
        counts = self.counts if values.counts is None else values.counts
        if len(self) > 1 and (count != counts.sum() or counts.min() < 1 or len(counts) != len(self)):
            raise NotTogether
        if dim and width != dim:
            raise ValueError(f"its rows have {width} values, and those of the feature {dim}")
        if any(getattr(times, "nbytes", 0) > 128 * count for times in (values.start, values.end)):
            raise ValueError(TIMES_MISFIT)
        start, end = (None if times is None else np.asarray(times) for times in (values.start, values.end))
        arrays = ItemArrays(np.asarray(values.features).reshape(count, width), start, end, values.numbers)
        return arrays, bounds_of(counts) if len(self) > 1 else np.array([0, count])


def one_item(item_id: str, video: str, source: Path, locate: Callable[[], ItemArrays]) -> Items:
    """Return a batch of one item, which shares its arrays with no other."""
    return Items([item_id], [video], source, lambda _: locate(), _ONLY, _ONLY)


def failing_item(name: str, source: Path, error: Exception) -> Items:
    """Return an item that raises `error` when it is read, so that the fault costs one video."""

    def fail() -> ItemArrays:
        raise error

    return one_item(name, name, source, fail)


def items_among(batches: Iterable[Items], is_wanted: Callable[[str, str], bool]) -> Iterator[Items]:
    """Keep the items for whose id and video `is_wanted` is true."""
    for items in batches:
        if len(kept := np.flatnonzero(list(map(is_wanted, items.ids, items.videos)))):
            yield items.take(kept)


def batch_spans(counts: np.ndarray, row_bytes: int) -> Iterator[slice]:
    """Divide items with these numbers of rows into batches."""
    batch_of_item = np.cumsum(np.maximum(counts * float(row_bytes), _BATCH_BYTES / BATCH_ITEMS)) // _BATCH_BYTES
    return itertools.starmap(slice, itertools.pairwise(run_bounds(batch_of_item).tolist()))


def gathered_items(
    ids: list[str],
    videos: list[str],
    source: Path,
    read: Callable[[np.ndarray, np.ndarray], ItemArrays],
    row_order: np.ndarray | None = None,
) -> Items:
    """Return the items of a matrix that has an id and a video for each row, with the shots of a video together.

    `read` is given row numbers, and how many of them are each item's. `row_order` sorts the rows within an item.
    """
    id_codes = codes_of(ids)
    video_codes = id_codes if videos is ids else codes_of(videos)
    rows = np.lexsort((id_codes, video_codes) if row_order is None else (row_order, id_codes, video_codes))
    bounds = run_bounds(id_codes[rows], video_codes[rows])
    firsts, counts = rows[bounds[:-1]], np.diff(bounds)

    def find(numbers: np.ndarray) -> ItemArrays:
        return read(rows[runs(bounds[numbers], counts[numbers])], counts[numbers])

    return Items(taken(ids, firsts), taken(videos, firsts), source, find, np.arange(len(counts)), counts)


def rows_at(array: Any, rows: np.ndarray) -> np.ndarray:
    """Read these rows of an array in memory, a mapped file or an HDF5 dataset."""
    check_size(array.nbytes // array.shape[0] * len(rows))
    bounds = run_bounds(rows - np.arange(len(rows)))
    if len(bounds) > 2 and isinstance(array, np.ndarray):
        return array[rows]
    slices = [array[rows[first] : rows[stop - 1] + 1] for first, stop in itertools.pairwise(bounds.tolist())]
    return slices[0] if len(slices) == 1 else np.concatenate(slices)


def rows_shape(array: Any, dim: int | None = None) -> tuple[int, int]:
    """Return the number and the width of an array's rows, and raise ValueError if they cannot be stored.

    Axes of length one do not count. Rows that are matrices are flattened only where that gives the feature's `dim`.
    """
    shape: tuple[int, ...] = array.shape
    if len(shape) == 3 and shape[1] * shape[2] == dim:
        shape = (shape[0], dim)
    elif len(shape) > 2:
        shape = tuple(length for length in shape if length != 1) or (1,)
    if array.dtype.kind not in "fiu" or len(shape) not in (1, 2) or 0 in shape:
        advice = f"; {_POOLING_ADVICE}" if array.dtype.kind in "fiu" and len(shape) > 2 else ""
        raise ValueError(f"its array is {array.dtype} of shape {array.shape}, and not rows of numbers{advice}")
    count, width = shape if len(shape) == 2 else (1, *shape)
    if count > MAX_ROWS or width > _MAX_DIM:
        raise ValueError(f"it has more than {MAX_ROWS:,} rows, or more than {_MAX_DIM:,} values in one")
    check_size(math.prod(shape) * array.dtype.itemsize)
    return count, width


def check_size(size_bytes: int) -> None:
    """Raise ValueError if an array is too large to be read at once."""
    if size_bytes > _MAX_ITEM_BYTES:
        raise ValueError(f"it is larger than {_MAX_ITEM_BYTES >> 30} GiB")
