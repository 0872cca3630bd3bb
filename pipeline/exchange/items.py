"""An export's items: the videos or shots in it, whose arrays are read on demand."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from framebank.pipeline.limits import MAX_ROWS

_MAX_ITEM_BYTES = 4 << 30
_MAX_DIM = 1 << 16
MAX_CELL_BYTES = 4096
"""How much an array of ids or times may hold for each row."""


class ItemArrays(NamedTuple):
    """The rows of one video or shot, with their times in seconds if the file gives them."""

    features: Any
    start: Any = None
    end: Any = None
    numbers: np.ndarray | None = None
    """Each row's frame number, where the file gives those instead of times."""


class ExportItem(NamedTuple):
    """One video or shot in an export. A whole video's `id` equals its `video`."""

    id: str
    video: str
    source: Path
    locate: Callable[[], ItemArrays]
    """Gives arrays that may still be on the disk."""

    def read(self, dim: int | None = None) -> ItemArrays:
        """Read the arrays. Their shapes are checked first, since a small file can hold a huge compressed one."""
        values = self.locate()
        count, width = rows_shape(values.features, dim)
        if dim and width != dim:
            raise ValueError(f"its rows have {width} values, and those of the feature {dim}")
        if any(getattr(times, "nbytes", 0) > 128 * count for times in (values.start, values.end)):
            raise ValueError("its times do not fit its rows")
        start, end = (None if times is None else np.asarray(times) for times in (values.start, values.end))
        return ItemArrays(np.asarray(values.features).reshape(count, width), start, end, values.numbers)


def failing_item(name: str, source: Path, error: Exception) -> ExportItem:
    """Return an item that raises `error` when it is read, so that the fault costs one video."""

    def fail() -> ItemArrays:
        raise error

    return ExportItem(name, name, source, fail)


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
        advice = "; pool its crops or patches first" if array.dtype.kind in "fiu" and len(shape) > 2 else ""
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
