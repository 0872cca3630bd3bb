"""The items in an HDF5 file, in framebank's layout or that of another program."""

import functools
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from framebank.errors import FramebankError
from framebank.pipeline.exchange.description import DESCRIPTION_KEY
from framebank.pipeline.exchange.reading.array_grouping import NamesByRole, array_sets
from framebank.pipeline.exchange.reading.array_names import names_companion, names_features, names_role
from framebank.pipeline.exchange.reading.item_batches import (
    ItemArrays,
    Items,
    NotTogether,
    check_size,
    failing_item,
    rows_at,
)
from framebank.pipeline.exchange.reading.named_arrays import ArrayReader, Arrays
from framebank.pipeline.store.blocks import runs

_EXPORTED = {"ids", "videos", "offsets", "features", "start", "end"}


def hdf5_items(path: Path, has_rate: bool) -> Iterator[Items]:
    """Yield the items of an HDF5 file, which stays open until the last has been taken."""
    with h5py.File(path, "r", locking=False) as file:
        is_ours = DESCRIPTION_KEY in file.attrs or all(name in file for name in _EXPORTED)
        yield from _exported(path, file) if is_ours else _foreign(path, file, ArrayReader(path, has_rate))


def _exported(path: Path, file: h5py.File) -> Iterator[Items]:
    ids, videos = (_internal_object(file, name).asstr()[:].tolist() for name in ("ids", "videos"))
    columns = [_internal_object(file, name) for name in ("features", "start", "end")]
    offsets, row_bytes = _internal_object(file, "offsets")[:].astype(np.int64), columns[0][:1].nbytes
    if not len(ids) == len(videos) == len(offsets) - 1:
        raise FramebankError(f"{path}: its ids, videos and offsets differ in their number")
    if len(set(ids)) < len(ids):
        for (item_id, _), uses in Counter(zip(ids, videos, strict=True)).most_common(1):
            if uses > 1:
                raise FramebankError(f"{path}: has the id {item_id!r} twice")
    counts = np.diff(offsets)

    def find(numbers: np.ndarray) -> ItemArrays:
        check_size(int(counts[numbers].sum()) * row_bytes)
        if len(numbers) == 1:
            return ItemArrays(*(column[offsets[numbers[0]] : offsets[numbers[0] + 1]] for column in columns))
        if counts[numbers].min() < 1:
            raise NotTogether
        return ItemArrays(*(rows_at(column, runs(offsets[numbers], counts[numbers])) for column in columns))

    yield from Items(ids, videos, path, find, np.arange(len(ids)), counts).in_batches(row_bytes)


def _foreign(path: Path, file: h5py.File, reader: ArrayReader) -> Iterator[Items]:
    """Yield a video for each group or dataset, or the items of one matrix with its ids beside it."""
    groups = [name for name in file if _is_group(file, name)]
    names = sorted(set(file).difference(groups))
    # Groups such as `features` and `labels`, or `rgb` and `flow`, each have a dataset for every video.
    if len(kinds := list(filter(names_role, groups))) > 1:
        groups = [name for name in groups if name not in kinds]
        names += [f"{kind}/{name}" for kind in kinds for name in file[kind]]

    def look(name: str) -> Any:
        with suppress(ValueError):  # its item reports a link
            return _dataset(file, name)

    def find(by_role: NamesByRole) -> Arrays:
        return {role: _dataset(file, name) for role, name in by_role.items()}

    found, strays = array_sets(names, look)
    if groups:
        strays += [array_set.id for array_set in found if len(array_set.by_role) == 1 and names_companion(array_set.id)]
        found = [array_set for array_set in found if array_set.id not in strays]
    if strays:
        reader.warn(f"passed over {len(strays):,} datasets of ids, times or labels, such as {min(strays)!r}")
    for name, by_role, problem in sorted(found, key=lambda array_set: array_set.id):
        if problem:
            yield failing_item(name, path, ValueError(problem))
            continue
        is_whole_file = not name or (len(found) == 1 and not groups and (names_features(name) or name == "data"))
        yield from reader.items(path.stem if is_whole_file else name, path, functools.partial(find, by_role))
    for name in groups:
        yield from reader.items(name, path, functools.partial(_group_arrays, file[name]))


def _is_group(group: h5py.Group, name: str) -> bool:
    return isinstance(group.get(name, getlink=True), h5py.HardLink) and group.get(name, getclass=True) is h5py.Group


def _group_arrays(group: h5py.Group) -> Arrays:
    """Return a video's datasets. A subgroup may hold annotations, and is passed over."""
    if arrays := {name: _dataset(group, name) for name in group if not _is_group(group, name)}:
        return arrays
    raise ValueError("its group holds no dataset" + (", only other groups" if len(group) else ""))


def _dataset(group: h5py.Group, name: str) -> h5py.Dataset:
    found = _internal_object(group, name)
    if not isinstance(found, h5py.Dataset) or found.shape is None:
        raise ValueError(f"{name} is not an array")
    return found


def _internal_object(group: h5py.Group, name: str) -> Any:
    """Return an object in an HDF5 group, refusing links and datasets whose values lie elsewhere."""
    found = group[name] if isinstance(group.get(name, getlink=True), h5py.HardLink) else None
    if found is None or (isinstance(found, h5py.Dataset) and (found.external or found.is_virtual)):
        raise ValueError(f"{name} is missing, or refers to something outside it")
    return found
