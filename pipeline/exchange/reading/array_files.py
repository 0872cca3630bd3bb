"""The items in .npy and .npz files: one of framebank's exports, or the layout of another program."""

import functools
import json
import logging
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from framebank.errors import FramebankError
from framebank.pipeline.exchange.description import TIMES, Description
from framebank.pipeline.exchange.reading.array_grouping import NamesByRole, array_sets
from framebank.pipeline.exchange.reading.array_names import feature_names, names_features, names_role
from framebank.pipeline.exchange.reading.id_tables import IdTables
from framebank.pipeline.exchange.reading.item_batches import ItemArrays, Items, failing_item, one_item
from framebank.pipeline.exchange.reading.named_arrays import ArrayReader, Arrays
from framebank.pipeline.exchange.reading.npz import mapped_array, packed_arrays
from framebank.pipeline.formats.tables import read_lines
from framebank.pipeline.limits import MAX_ID_BYTES

log = logging.getLogger("framebank")

# How the `._<name>` files begin, in which macOS keeps a file's attributes on other systems' disks.
_APPLE_DOUBLE = b"\x00\x05\x16\x07"
_UNREAD_KINDS = {
    "HDF5 files; import each by its own path, or export first if the folder is a store": (".h5", ".hdf5"),
    "Parquet files; import each by its own path": (".parquet",),
    "PyTorch files or pickles, which are not read; save the arrays with numpy.save": (".pt", ".pth", ".pkl"),
}


def read_times(folder: Path) -> dict[str, dict[str, Any]]:
    """Read a folder's times.jsonl, if it has one, into each id's video, starts and ends."""
    lines = (json.loads(line) for line in read_lines(folder / TIMES, None) if line.strip())
    return {str(record.pop("id")): record for record in lines} if (folder / TIMES).is_file() else {}


def exported_items(folder: Path, description: Description) -> Iterator[Items]:
    """Yield an item for each file of an export that framebank wrote."""
    times, items = read_times(folder), []
    has_shots = description.get("spec", {}).get("shots", False)
    for item_id, files in _files_by_id(folder, _array_names(folder, description), description).items():
        item_times = times.get(item_id, {})
        video = _video_in(files[0]) if has_shots and not item_times else item_times.get("video", item_id)
        items.append(one_item(item_id, video, files[0], functools.partial(_exported_arrays, files, item_times)))
    yield from sorted(items, key=lambda item: item.videos)


def foreign_items(path: Path, has_rate: bool) -> Iterator[Items]:
    """Yield the items in a folder that another program wrote, or in one file and those that accompany it."""
    folder, reader, times = path if path.is_dir() else path.parent, ArrayReader(path, has_rate), read_times(path)
    files = _files_by_id(folder, _array_names(folder, {}) if path.is_dir() else _neighbours(path), {})
    if not files:
        _explain_absence(folder)
    _drop_text_embeddings(files, reader)

    def look(name: str) -> Any:
        with suppress(Exception):  # its item reports a damaged file
            arrays = _arrays_in(files[name], "features")
            return arrays[feature_names(arrays)[0]]

    found, strays = array_sets(files, look)
    if not path.is_dir():
        if path.stem in strays:
            raise FramebankError(f"{path}: is named as ids, times or labels are, and not as features")
        found = [array_set for array_set in found if path.stem in array_set.by_role.values()]
    elif strays:
        reader.warn(f"passed over {len(strays):,} arrays of ids, times or labels, such as {files[min(strays)][0].name}")
    uses = defaultdict(list)
    for array_set in found:
        uses[array_set.id or folder.name].append(array_set)
    tables = IdTables()

    def find(name: str, by_role: NamesByRole, source: Path) -> Arrays:
        arrays = {key: np.array(cells) for key, cells in times.get(name, {}).items() if key != "video"}
        for role, array_name in by_role.items():
            arrays |= _arrays_in(files[array_name], role, is_alone=len(by_role) == 1 or role == "features")
        return tables.beside(source, arrays[feature_names(arrays)[0]].shape) | arrays

    for name in sorted(uses, key=lambda name: (str(times.get(name, {}).get("video", name)), name)):
        sources = [files[next(iter(array_set.by_role.values()))][0] for array_set in uses[name]]
        _, by_role, problem = uses[name][0]
        if problem or len(sources) > 1:
            yield failing_item(name, sources[0], ValueError(problem) if problem else _same_id(sources))
            continue
        for items in reader.items(name, sources[0], functools.partial(find, name, by_role, sources[0])):
            pairs = zip(items.ids, items.videos, strict=True)
            videos = (str(times.get(item_id, {}).get("video", video)) for item_id, video in pairs)
            yield replace(items, videos=list(videos)) if times else items


def _files_by_id(folder: Path, names: list[str], description: Description) -> dict[str, list[Path]]:
    files = defaultdict(list)
    for name in names:
        files[description.get("ids", {}).get(name, name[: -len(".npy")])].append(folder / name)
    return dict(files)


def _array_names(folder: Path, description: Description) -> list[str]:
    """List a folder's .npy and .npz files, and log those that are passed over or missing."""
    names, hidden = [], []
    for file in sorted(folder.rglob("*.[nN][pP][yYzZ]"), key=lambda file: file.parts):
        name = file.relative_to(folder).as_posix()
        # An interrupted export can leave links that lead nowhere, for ids that are not part of it.
        is_leftover = description and not file.exists() and name not in description.get("files", {})
        if file.is_dir() or is_leftover or _is_apple_double(file):
            continue
        if not description and any(folder_name.startswith(".") for folder_name in Path(name).parts[:-1]):
            hidden.append(name)
        else:
            names.append(name)
    if hidden:
        log.warning("%s: passed over %d files in hidden folders, such as %s", folder, len(hidden), hidden[0])
    if missing := description.get("files", {}).keys() - {*names, TIMES}:
        log.warning("%s: lacks %d files that were exported, such as %s", folder, len(missing), min(missing))
    return names


def _neighbours(file: Path) -> list[str]:
    """List a file and the .npy files beside it, which may hold its ids, its times or its other stream."""
    stem, is_unnamed = re.sub(r"[_.-][^_.-]*$", "", file.stem), names_features(file.stem)
    others = (other for other in file.parent.glob("*.npy") if other.stem != file.stem)
    related = (other for other in others if other.stem.startswith(stem) or (is_unnamed and names_role(other.stem)))
    return sorted({file.name, *(other.name for other in related)})


def _is_apple_double(file: Path) -> bool:
    """Tell whether a file holds only macOS's attributes of another file."""
    if not (file.name.startswith("._") and file.is_file()):
        return False
    with file.open("rb") as stream:
        return stream.read(len(_APPLE_DOUBLE)) == _APPLE_DOUBLE


def _explain_absence(folder: Path) -> None:
    """Raise if a folder without arrays holds features in files of another kind."""
    suffixes = {file.suffix.lower() for file in folder.rglob("*")}
    for kind, kind_suffixes in _UNREAD_KINDS.items():
        if not suffixes.isdisjoint(kind_suffixes):
            raise FramebankError(f"{folder}: has no .npy or .npz files, but {kind}")


def _drop_text_embeddings(files: dict[str, list[Path]], reader: ArrayReader) -> None:
    """Leave out the embeddings of captions, which clip-retrieval writes beside those of the pictures."""
    for name in [name for name in files if re.search(r"(^|/)text_emb/text_emb_\d+$", name)]:
        if name.replace("text_emb", "img_emb") in files:
            del files[name]
            reader.warn("passed over text_emb, which holds the captions' embeddings")


def _video_in(file: Path) -> str:
    """Return the id of the video that a shot's .npz file belongs to."""
    video = packed_arrays(file).get("video")
    # NumPy keeps text in 4 bytes a character.
    if video is None or video.nbytes > 4 * MAX_ID_BYTES:
        raise FramebankError(f"{file}: is in an export of shots, and has no array 'video' with its video's id")
    return str(np.asarray(video))


def _same_id(files: list[Path]) -> ValueError:
    return ValueError(f"{' and '.join(file.name for file in files)} both have this id; remove one")


def _arrays_in(files: list[Path], name: str, is_alone: bool = True) -> dict[str, Any]:
    """Open the arrays of the one file that has an id. Raise ValueError if several files have that id.

    An .npy file's array is called `name`. So are an .npz file's features, if the video has other files too.
    """
    if len(files) > 1:
        raise _same_id(files)
    if files[0].name.lower().endswith(".npy"):
        return {name: mapped_array(files[0])}
    arrays = packed_arrays(files[0])
    if not is_alone:
        arrays[name] = arrays.pop(feature_names(arrays)[0] if len(arrays) > 1 else min(arrays))
    return arrays


def _exported_arrays(files: list[Path], times: dict[str, Any]) -> ItemArrays:
    arrays = times | _arrays_in(files, "features")
    return ItemArrays(arrays[feature_names(arrays)[0]], arrays.get("start"), arrays.get("end"))
