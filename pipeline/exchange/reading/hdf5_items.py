"""The items in an HDF5 file, in framebank's layout or that of another program, and in a folder of the latter."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from framebank.errors import FramebankError
from framebank.pipeline.exchange.description import DESCRIPTION_KEY
from framebank.pipeline.exchange.reading.array_grouping import NamesByRole, array_sets
from framebank.pipeline.exchange.reading.array_names import (
    STREAMS,
    feature_names,
    names_companion,
    names_features,
    names_ids,
    names_role,
)
from framebank.pipeline.exchange.reading.item_batches import (
    ItemArrays,
    Items,
    NotTogether,
    check_size,
    rows_at,
)
from framebank.pipeline.exchange.reading.named_arrays import ArrayReader, Arrays
from framebank.pipeline.store.blocks import runs

_EXPORTED = {"ids", "videos", "offsets", "features", "start", "end"}
_STREAM_IN_NAME = re.compile(rf"(?i)[_.-](?:{'|'.join(STREAMS)})(?![^\W_])|(?<![^\W_])(?:{'|'.join(STREAMS)})[_./-]")

_Finders = dict[str, Callable[[], Arrays]]
"""For each video or matrix of a file, by its name, what gives its arrays."""


def hdf5_items(path: Path, reader: ArrayReader) -> Iterator[Items]:
    """Yield the items of an HDF5 file, which stays open until the last has been taken."""
    with h5py.File(path, "r", locking=False) as file:
        if _is_export(file):
            yield from _exported(path, file)
            return
        for name, find in _finders(file, path.stem, reader):
            yield from reader.items(name, path, find)


def hdf5_folder_items(folder: Path, paths: list[Path], reader: ArrayReader) -> Iterator[Items]:
    """Yield the items of a folder's files, which hold a video each or many. Two may be streams, as `rgb_val.h5` is."""
    files = _by_name_and_stream(folder, paths)
    tops = [_top_names(next(iter(streams.values()))) for streams in list(files.values())[:2]]
    # Files of many videos differ in their datasets' names, and those of one video each do not.
    has_one_video_each = len(tops) > 1 and tops[0] == tops[1]
    has_pairs = any(len(streams) > 1 for streams in files.values())
    for own_name, streams in files.items():
        source, by_video = next(iter(streams.values())), defaultdict[str, _Finders](dict)
        for stream, path in streams.items():
            try:
                file = _foreign_file(path)  # which is closed when its last dataset is dropped
                found = _finders(file, own_name, reader, has_one_video_each)
            except OSError as error:
                found = [(own_name, _failing(f"{path.name} cannot be read as HDF5: {error}"))]
            for name, find in found:
                by_video[name][stream] = find
        for name, finders in by_video.items():
            if has_pairs and "" not in finders:
                yield from reader.items(name, source, functools.partial(_both_streams, finders))
            else:
                yield from reader.items(name, source, finders[""])


def _by_name_and_stream(folder: Path, paths: list[Path]) -> dict[str, dict[str, Path]]:
    """Group files whose names differ only in their stream. Where no two do, each has its whole name and no stream."""
    alone, paired = dict[str, dict[str, Path]](), defaultdict[str, dict[str, Path]](dict)
    for path in paths:
        name = path.relative_to(folder).with_suffix("").as_posix()
        if earlier := alone.get(name):
            raise FramebankError(f"{folder}: {earlier[''].name} and {path.name} have one name; remove one")
        alone[name] = {"": path}
        if word := _STREAM_IN_NAME.search(f"{name}."):
            rest = (name[: word.start()] + name[word.end() :]).rstrip("/")
            paired[rest or folder.name][word[0].strip("_./-").lower()] = path
    if all(len(streams) < len(STREAMS) for streams in paired.values()):
        return alone
    used = {path for streams in paired.values() for path in streams.values()}
    others = {name: streams for name, streams in alone.items() if streams[""] not in used}
    if clashing := others.keys() & paired.keys():
        raise FramebankError(f"{others[min(clashing)]['']}: has the name of two streams beside it; remove it or them")
    return paired | others


def _top_names(path: Path) -> set[str] | None:
    with suppress(OSError), h5py.File(path, "r", locking=False) as file:
        return set(file)
    return None


def _foreign_file(path: Path) -> h5py.File:
    file = h5py.File(path, "r", locking=False)
    if "format_version" in file.attrs and "spec" in file.attrs:
        raise FramebankError(f"{path}: is a shard of a store; use `copy` or `export` on the store")
    if _is_export(file):
        raise FramebankError(f"{path}: is an export of framebank's; import it by its own path")
    return file


def _both_streams(finders: _Finders) -> Arrays:
    """Return each stream's features under the stream's name, and the ids and times of the first."""
    streams = {stream: finders[stream]() for stream in STREAMS if stream in finders}
    if len(streams) < len(STREAMS):
        raise ValueError(f"it has only its {min(streams)} stream, and others have two")
    features = {stream: feature_names(arrays)[0] for stream, arrays in streams.items()}
    rgb, flow = ({n: array for n, array in streams[stream].items() if n != features[stream]} for stream in STREAMS)
    if any(not np.array_equal(rgb[name], flow[name]) for name in filter(names_ids, rgb.keys() & flow.keys())):
        raise ValueError("its two streams differ in their ids")
    return rgb | {stream: streams[stream][name] for stream, name in features.items()}


def _failing(problem: str) -> Callable[[], Arrays]:
    def fail() -> Arrays:
        raise ValueError(problem)

    return fail


def _is_export(file: h5py.File) -> bool:
    return DESCRIPTION_KEY in file.attrs or all(name in file for name in _EXPORTED)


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


def _finders(
    file: h5py.File, own_name: str, reader: ArrayReader, is_one_video: bool = False
) -> list[tuple[str, Callable[[], Arrays]]]:
    """Name each group or dataset as a video. What the file holds as a whole, such as one matrix, has `own_name`."""
    groups = [name for name in file if _is_group(file, name)]
    if is_one_video and not groups:
        return [(own_name, functools.partial(_group_arrays, file))]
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
    finders = []
    for name, by_role, problem in sorted(found, key=lambda array_set: array_set.id):
        is_whole_file = not name or (len(found) == 1 and not groups and (names_features(name) or name == "data"))
        finder = _failing(problem) if problem else functools.partial(find, by_role)
        finders.append((own_name if is_whole_file and not problem else name, finder))
    return finders + [(name, functools.partial(_group_arrays, file[name])) for name in groups]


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
