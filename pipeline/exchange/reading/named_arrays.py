"""The items in a set of named arrays, which may be an .npz file, a group in HDF5, or files side by side."""

import functools
import logging
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from framebank.errors import FramebankError
from framebank.pipeline.exchange.reading.array_names import (
    LAST_RESORT_IDS,
    feature_names,
    is_companion,
    may_hold_ids,
    names_ids,
    singular,
    stream_in,
)
from framebank.pipeline.exchange.reading.item_batches import (
    MAX_CELL_BYTES,
    ItemArrays,
    Items,
    NotTogether,
    check_size,
    failing_item,
    gathered_items,
    one_item,
    rows_at,
    rows_shape,
)
from framebank.pipeline.exchange.reading.npz import PackedArray
from framebank.pipeline.exchange.reading.row_ids import named, naming_columns
from framebank.pipeline.exchange.reading.row_times import RowTimes
from framebank.pipeline.formats.headings import plain_heading
from framebank.pipeline.sources.finding.video_names import VIDEO_SUFFIXES

log = logging.getLogger("framebank")

_PADDING = re.compile(r"\w*(mask|length|len|numframe|nframe)s?")

Arrays = Mapping[str, Any]
"""Arrays by name. Each has a shape and a type, and its values may still be on the disk."""


class ArrayReader:
    """Makes the items of one import from named arrays, and warns once about each array that is passed over.

    With `transposes`, each video's array has a column for each moment, and not a row.
    """

    def __init__(self, path: Path, has_rate: bool, transposes: bool = False) -> None:
        self._path, self.transposes = path, transposes
        self._sources: dict[str, Path] = {}
        self.warn = functools.cache(lambda message: log.warning("%s: %s", path, message))
        self.times_in = functools.lru_cache(256)(lambda names: RowTimes(names, has_rate, self.warn))

    def items(self, name: str, source: Path, find: Callable[[], Arrays]) -> Iterator[Items]:
        """Yield each item that an array of ids names, or else the one video `name`, whose faults fail only itself."""
        try:
            arrays = find()
            features = feature_names(arrays)
            columns = _id_columns(name, arrays, features)
        except Exception as error:  # a damaged file fails in any layer of its reader
            yield failing_item(name, source, error)
            return
        if others := _other_matrices(arrays, features):
            self.warn(f"the features are {features[0]!r}; passed over {', '.join(map(repr, others[:5]))}")
        if columns:
            try:
                items, batches = self._rows_by_id(source, arrays, features, columns)
            except ValueError as error:
                raise FramebankError(f"{source}: {error}") from error
        else:
            items = one_item(name, name, source, functools.partial(self.arrays_of, arrays, features))
            batches = iter([items])
        for item_id, video in zip(items.ids, items.videos, strict=True):
            if item_id == video and (earlier := self._sources.get(item_id)):
                given_by = f", counting those in {' and '.join(columns.values())}" if columns else ""
                raise FramebankError(f"{self._path}: {earlier} and {source} both have the id {item_id!r}{given_by}")
            self._sources[item_id] = source
        yield from batches

    def arrays_of(self, arrays: Arrays, features: list[str], counts: np.ndarray | None = None) -> ItemArrays:
        """Return the rows and times of an item, or of several that have `counts` rows of the arrays each."""
        if self.transposes and counts is not None and len(counts) > 1:
            raise NotTogether
        rows = _joined([_transposed(arrays[name]) if self.transposes else arrays[name] for name in features])
        if len(features) > 1:
            self.warn(f"each row is {features[0]!r} followed by {features[1]!r}")
        if len(rows.shape) == 1 and rows.dtype.kind in "iu" and rows.dtype.itemsize > 2:
            raise ValueError(f"its array is a list of whole numbers ({rows.dtype}), as labels and ids are")
        times = self.times_in(tuple(name for name in arrays if name not in features))
        if counts is not None and len(counts) > 1:
            return _of_several(rows, arrays, times, counts)
        if not times.columns:
            return ItemArrays(rows)
        # Rows that are matrices may yet be flattened, and then the first axis counts them.
        has_one_time = all(math.prod(arrays[name].shape) == 1 for name in times.columns)
        is_stack = len(rows.shape) == 3 and (min(rows.shape) > 1 or (rows.shape[0] == 1 and has_one_time))
        count = rows.shape[0] if is_stack else rows_shape(rows)[0]
        start, end = times.read(arrays, count)
        # video_features stamps each of I3D's windows with the time of its last frame, and the first begins at 0.
        if stream_in(features[0]) and {"fps", "timestamps_ms"} <= arrays.keys() and start is not None and start[0]:
            start, end = start - start[0], start
        return ItemArrays(rows, start, end)

    def _rows_by_id(
        self, source: Path, arrays: Arrays, features: list[str], columns: dict[str, str]
    ) -> tuple[Items, Iterator[Items]]:
        """Divide arrays that have a row for each id, or several for a repeated id. Return all items, and batches."""
        shape = arrays[features[0]].shape
        count, times = shape[0], self.times_in(tuple(name for name in arrays if name not in features))
        cells = [np.asarray(arrays[name]).ravel().tolist() for name in columns.values()]
        is_padded = len(shape) == 3 and any(map(_PADDING.fullmatch, map(plain_heading, arrays)))

        @functools.cache
        def whole(name: str) -> Any:
            if not isinstance(arrays[name], PackedArray):
                return arrays[name]
            check_size(arrays[name].nbytes)
            return np.asarray(arrays[name])

        def rows_of(name: str, rows: np.ndarray, is_one_item: bool) -> Any:
            if arrays[name].shape[:1] == (count,):
                return rows_at(whole(name), rows)
            if arrays[name].shape and not is_one_item:
                raise NotTogether
            return arrays[name]

        def read(rows: np.ndarray, counts: np.ndarray) -> ItemArrays:
            if any(arrays[name].shape[:1] != (count,) for name in features):
                raise ValueError("its streams differ in their number of rows")
            selected = {name: rows_of(name, rows, len(counts) == 1) for name in features + times.columns}
            values = self.arrays_of(selected, features, counts)
            return _without_padding(values) if is_padded and len(rows) == 1 else values

        items = gathered_items(*named(columns, cells, count, times), source, read)
        has_vectors = all(sum(length > 1 for length in arrays[name].shape[1:]) == 1 for name in features)
        if is_padded or not (has_vectors or (len(shape) == 3 and len(features) == 1 and not times.columns)):
            return items, items.in_slices_of(1)
        return items, items.in_batches(sum(arrays[name].nbytes for name in features) // max(count, 1))


def _of_several(rows: Any, arrays: Arrays, times: RowTimes, counts: np.ndarray) -> ItemArrays:
    """Return the rows of several items, each of which has some vectors or else one matrix."""
    if "timestamps_ms" in arrays and "fps" in arrays:  # `arrays_of` may shift each item's times
        raise NotTogether
    if len(rows.shape) == 3 and min(rows.shape) > 1 and not times.columns:
        return ItemArrays(rows.reshape(-1, rows.shape[2]), counts=np.full(len(rows), rows.shape[1]))
    return ItemArrays(rows, *times.read_several(arrays, counts)) if times.columns else ItemArrays(rows)


def _other_matrices(arrays: Arrays, features: list[str]) -> list[str]:
    """Return the names of the arrays that are as wide as the features, and so may be features too."""
    width = (arrays[features[0]].shape or ())[-1:]
    unused = {name: array for name, array in arrays.items() if name not in features and not is_companion(name, array)}
    return [name for name, array in unused.items() if len(array.shape or ()) > 1 and array.shape[-1:] == width]


def _without_padding(values: ItemArrays) -> ItemArrays:
    """Drop the rows of zeros that fill a video's matrix up to the length of the longest."""
    rows = np.reshape(values.features, rows_shape(values.features))
    count = len(np.trim_zeros(np.count_nonzero(rows, axis=1), "b"))
    return ItemArrays(*(None if array is None else array[:count] for array in (rows, values.start, values.end)))


def _transposed(array: Any) -> np.ndarray:
    check_size(array.nbytes)
    return np.asarray(array).squeeze().T


def _joined(streams: list[Any]) -> Any:
    """Return the only array, or the rows of two streams side by side."""
    if len(streams) == 1:
        return streams[0]
    shapes = list(map(rows_shape, streams))
    if shapes[0][0] != shapes[1][0]:
        cause = f"its rgb stream has {shapes[0][0]:,} rows, and its flow stream {shapes[1][0]:,}"
        raise ValueError(f"{cause}; cut them to one length, or import each stream from a path of its own")
    return np.hstack([np.asarray(stream).reshape(shape) for stream, shape in zip(streams, shapes, strict=True)])


def _id_columns(video: str, arrays: Arrays, features: list[str]) -> dict[str, str]:
    """Return the arrays that name each row, or none if the rows are one video's. Raise ValueError if unclear."""
    shape = arrays[features[0]].shape
    if len(shape) < 2:
        return {}
    lists = {
        name: array
        for name, array in arrays.items()
        if name not in features and array.shape and (array.dtype.kind != "f" or is_companion(name, array))
    }
    if not lists:
        return {}
    per_row = [name for name, array in lists.items() if math.prod(array.shape) == array.shape[0] == shape[0]]
    columns = naming_columns(per_row)
    for name, array in lists.items():
        plain = plain_heading(singular(name))
        if name in columns.values() and array.nbytes > MAX_CELL_BYTES * shape[0]:
            raise ValueError(f"its {name!r} is too large to be ids")
        if columns or math.prod(array.shape) < 2:
            continue
        if names_ids(name) and plain not in LAST_RESORT_IDS:
            raise ValueError(f"its {name!r}, of shape {array.shape}, does not name each of its {shape[0]:,} rows")
        is_small = array.nbytes <= MAX_CELL_BYTES * shape[0]
        if name in per_row and is_small and may_hold_ids(name, array) and not _names_frames(video, np.asarray(array)):
            raise ValueError(f"its {name!r} may hold the rows' ids; rename it `ids`, or delete it")
    return {} if len(columns) == 1 and _names_frames(video, np.asarray(arrays[min(columns.values())])) else columns


def _names_frames(video: str, names: np.ndarray) -> bool:
    """Tell whether names are those of one video's frames, such as `a/0001.jpg` or `a_0001.jpg` for the video `a`."""
    if names.dtype.kind not in "OSU":
        return False
    stem = video.rpartition("/")[2]
    paths = (os.fsdecode(name) if isinstance(name, bytes) else str(name) for name in names.ravel())
    return all(
        (os.path.basename(folder) == stem or file.startswith((f"{stem}_", f"{stem}-")))
        and not file.lower().endswith(VIDEO_SUFFIXES)
        for folder, file in map(os.path.split, paths)
    )
