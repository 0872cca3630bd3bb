"""Reading features that were written elsewhere. No file's code is run, and no file's content leads to another file."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from framebank.errors import FramebankError, UsageError
from framebank.pipeline.exchange.description import TRANSCRIPTS, UNFINISHED, Description, description_of
from framebank.pipeline.exchange.reading.array_files import exported_items, foreign_items, read_times
from framebank.pipeline.exchange.reading.folder_files import HDF5_SUFFIXES, feature_files
from framebank.pipeline.exchange.reading.hdf5_items import hdf5_folder_items, hdf5_items
from framebank.pipeline.exchange.reading.item_batches import ItemArrays, Items, NotTogether, gathered_items, rows_at
from framebank.pipeline.exchange.reading.named_arrays import ArrayReader
from framebank.pipeline.exchange.reading.npz import ARRAY_SUFFIXES
from framebank.pipeline.exchange.reading.torch_files import TORCH_SUFFIXES
from framebank.pipeline.formats.escaping import unescaped
from framebank.pipeline.formats.tables import read_lines
from framebank.pipeline.sequences import taken
from framebank.spelling import option

_ITEMS_COMPARED = 16
_LEAST_TRANSPOSED_DIM = 128


def read_export(path: Path, has_rate: bool, transposes: bool = False) -> tuple[Description, Iterator[Items]]:
    """Return an export's description and its items, in which the shots of a video come one after the other.

    The description is empty unless framebank wrote the file. `has_rate` says that the user gave a frame rate, so that
    another program's BigFile holds a row per frame. With `transposes`, its arrays are dim x time.
    """
    if not path.exists():
        raise FramebankError(f"{path}: no such file or folder")
    if (path / UNFINISHED).exists():
        raise FramebankError(f"{path}: is an export that has not finished; run that export again")
    description = {} if path.is_file() and path.suffix.lower() in TORCH_SUFFIXES else description_of(path)
    if transposes and (description or (path / "feature.bin").is_file()):
        raise UsageError(f"{path}: has a row for each moment already, so leave out {option('transpose')}")
    if description.get("format") == "moment-detr":
        raise FramebankError(f"{path}: is a hand-over for Moment-DETR; its rows are in {path / 'clip'}")
    if description.get("spec") == TRANSCRIPTS:
        raise FramebankError(
            f"{path}: holds transcripts, and no vectors; `framebank copy` takes words to another store"
        )
    if (path / "feature.bin").is_file():
        per_frame = not description.get("pool") if description else has_rate or path.parent.name == "frame"
        return description, _bigfile(path, per_frame)
    if description and path.is_dir():
        return description, exported_items(path, description)
    items = _items(path, bool(description), ArrayReader(path, has_rate, transposes))
    return description, items if description or transposes else _unless_transposed(path, items)


def _items(path: Path, is_ours: bool, reader: ArrayReader) -> Iterator[Items]:
    """Yield the items of a file, or of a folder that another program wrote."""
    is_folder = path.is_dir()
    files = feature_files(path) if is_folder else [path]
    if not files or (suffix := files[0].suffix.lower()) in (*ARRAY_SUFFIXES, *TORCH_SUFFIXES):
        yield from foreign_items(path, files, reader)
    elif suffix in HDF5_SUFFIXES if is_folder else h5py.is_hdf5(path):
        yield from hdf5_folder_items(path, files, reader) if is_folder else hdf5_items(path, reader)
    else:
        from framebank.pipeline.exchange.reading.parquet_items import parquet_items, parts_items

        yield from parts_items(path, files, reader) if is_folder else parquet_items(path, is_ours, reader)


def _unless_transposed(path: Path, items: Iterator[Items]) -> Iterator[Items]:
    """Yield the items, and raise once the first few show that each array has a column for each moment."""
    shapes, looked_at = [], 0
    for batch in items:
        for item in itertools.islice(batch.in_slices_of(1), _ITEMS_COMPARED - looked_at):
            with suppress(Exception):  # reading the item reports its fault
                shapes.append(item.locate().features.shape)
        yield batch
        if (looked_at := looked_at + len(batch)) >= _ITEMS_COMPARED:
            break
    heights, widths = ({shape[axis] for shape in shapes if len(shape) == 2} for axis in (0, 1))
    if len(heights) == 1 and min(heights) >= _LEAST_TRANSPOSED_DIM and len(widths) > max(1, len(shapes) / 2):
        cause = f"its arrays all have {min(heights):,} rows and differ in width, so they seem to be dim x time"
        raise FramebankError(f"{path}: {cause}; add {option('transpose')}")
    yield from items


def _bigfile(folder: Path, per_frame: bool) -> Iterator[Items]:
    """Yield the items of a BigFile folder. With `per_frame`, its rows are named VIDEO_NUMBER."""
    shape, names = ("".join(read_lines(folder / name, None)).split() for name in ("shape.txt", "id.txt"))
    file, times = folder / "feature.bin", read_times(folder)
    if len(shape) != 2 or not all(map(str.isdecimal, shape)):
        raise FramebankError(f"{folder / 'shape.txt'}: must hold two numbers, the rows and their length")
    count, dim = map(int, shape)
    if not count == len(names) == len(set(names)) or file.stat().st_size != 4 * count * dim:
        sizes = f"{len(names):,} ids ({len(set(names)):,} distinct) and {file.stat().st_size:,} bytes"
        raise FramebankError(f"{folder}: {count:,} rows of {dim} do not fit its {sizes}")
    ids, frames = _frames(folder / "id.txt", names) if per_frame else (names, np.zeros(count, int))
    ids = list(map(unescaped, ids))
    videos = [times[name].get("video", name) if name in times else name for name in ids] if times else ids
    values = np.memmap(file, "<f4", "r", shape=(count, dim))

    def read(rows: np.ndarray, counts: np.ndarray) -> ItemArrays:
        records = [times.get(name, {}) for name in taken(ids, rows[np.cumsum(counts) - 1])] if times else [{}]
        start, end = (_joined_times([record.get(key) for record in records], counts) for key in ("start", "end"))
        return ItemArrays(rows_at(values, rows), start, end, frames[rows])

    yield from gathered_items(ids, videos, file, read, frames).in_batches(4 * dim)


def _frames(file: Path, names: list[str]) -> tuple[list[str], np.ndarray]:
    """Split the names of a BigFile's rows into ids and frame numbers."""
    ids, numbers = ([name.rpartition("_")[side] for name in names] for side in (0, 2))
    if not (all(ids) and all(map(str.isdecimal, numbers))):
        name = next(
            name for name, *halves in zip(names, ids, numbers, strict=True) if not (halves[0] and halves[1].isdecimal())
        )
        raise FramebankError(f"{file}: {name!r} is not a frame's id, which is VIDEO_NUMBER")
    return ids, np.array(list(map(int, numbers)))


def _joined_times(lists: list[Any], counts: np.ndarray) -> Any:
    """Join what times.jsonl has for items with these numbers of rows."""
    if len(lists) == 1:
        return lists[0]
    if list(map(len, lists)) != counts.tolist():
        raise NotTogether
    return list(itertools.chain.from_iterable(lists))
