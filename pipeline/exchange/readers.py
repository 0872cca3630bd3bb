"""Reading features that were written elsewhere. Nothing is unpickled, and no file's content leads to another file."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import h5py
import numpy as np

from framebank.errors import FramebankError
from framebank.pipeline.exchange.array_files import exported_items, foreign_items, read_times
from framebank.pipeline.exchange.description import UNFINISHED, Description, description_of
from framebank.pipeline.exchange.hdf5_items import hdf5_items
from framebank.pipeline.exchange.items import ExportItem, ItemArrays
from framebank.pipeline.exchange.npz import ARRAY_SUFFIXES
from framebank.pipeline.formats.escaping import unescaped
from framebank.pipeline.formats.tables import read_lines

__all__ = ["ExportItem", "ItemArrays", "read_export"]

_ITEMS_COMPARED = 16
_LEAST_TRANSPOSED_DIM = 128


def read_export(path: Path, has_rate: bool) -> tuple[Description, Iterator[ExportItem]]:
    """Return an export's description and its items, in which the shots of a video come one after the other.

    The description is empty unless framebank wrote the file. `has_rate` says that the user gave a frame rate, so that
    another program's BigFile holds a row per frame.
    """
    if not path.exists():
        raise FramebankError(f"{path}: no such file or folder")
    if (path / UNFINISHED).exists():
        raise FramebankError(f"{path}: is an export that has not finished; run that export again")
    description = description_of(path)
    if description.get("format") == "moment-detr":
        raise FramebankError(f"{path}: is a hand-over for Moment-DETR; its rows are in {path / 'clip'}")
    if (path / "feature.bin").is_file():
        per_frame = not description.get("pool") if description else has_rate or path.parent.name == "frame"
        return description, _bigfile(path, per_frame)
    if path.is_dir() or path.suffix.lower() in ARRAY_SUFFIXES:
        items = exported_items(path, description) if description else foreign_items(path, has_rate)
    elif h5py.is_hdf5(path):
        items = hdf5_items(path, has_rate)
    else:
        from framebank.pipeline.exchange.parquet_items import parquet_items

        items = parquet_items(path, bool(description), has_rate)
    return description, items if description else _unless_transposed(path, items)


def _unless_transposed(path: Path, items: Iterator[ExportItem]) -> Iterator[ExportItem]:
    """Yield the items, and raise once the first few show that each array has a column for each moment."""
    shapes = []
    for item in itertools.islice(items, _ITEMS_COMPARED):
        with suppress(Exception):  # reading the item reports its fault
            shapes.append(item.locate().features.shape)
        yield item
    heights, widths = ({shape[axis] for shape in shapes if len(shape) == 2} for axis in (0, 1))
    if len(heights) == 1 and min(heights) >= _LEAST_TRANSPOSED_DIM and len(widths) > max(1, len(shapes) / 2):
        cause = f"its arrays all have {min(heights):,} rows and differ in width, so they seem to be dim x time"
        raise FramebankError(f"{path}: {cause}; transpose them")
    yield from items


def _bigfile(folder: Path, per_frame: bool) -> Iterator[ExportItem]:
    """Yield the items of a BigFile folder. With `per_frame`, its rows are named VIDEO_NUMBER."""
    shape, names = ("".join(read_lines(folder / name, None)).split() for name in ("shape.txt", "id.txt"))
    file, times = folder / "feature.bin", read_times(folder)
    if len(shape) != 2 or not all(map(str.isdecimal, shape)):
        raise FramebankError(f"{folder / 'shape.txt'}: must hold two numbers, the rows and their length")
    count, dim = map(int, shape)
    if not count == len(names) == len(set(names)) or file.stat().st_size != 4 * count * dim:
        sizes = f"{len(names):,} ids ({len(set(names)):,} distinct) and {file.stat().st_size:,} bytes"
        raise FramebankError(f"{folder}: {count:,} rows of {dim} do not fit its {sizes}")
    frames = defaultdict(list)
    for row, name in enumerate(names):
        item_id, _, number = name.rpartition("_") if per_frame else (name, "", "0")
        if not (item_id and number.isdecimal()):
            raise FramebankError(f"{folder / 'id.txt'}: {name!r} is not a frame's id, which is VIDEO_NUMBER")
        frames[unescaped(item_id)].append((int(number), row))
    values = np.memmap(file, "<f4", "r", shape=(count, dim))

    def read(item_id: str) -> ItemArrays:
        numbers, rows = np.array(sorted(frames[item_id])).T
        item_times = times.get(item_id, {})
        return ItemArrays(values[rows], item_times.get("start"), item_times.get("end"), numbers)

    items = (
        ExportItem(item_id, times.get(item_id, {}).get("video", item_id), file, functools.partial(read, item_id))
        for item_id in frames
    )
    yield from sorted(items, key=lambda item: item.video)
