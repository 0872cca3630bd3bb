"""The items in .npy, .npz and .pt files: one of framebank's exports, or the layout of another program."""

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
from framebank.pipeline.exchange.reading.folder_files import is_apple_double
from framebank.pipeline.exchange.reading.id_tables import IdTables
from framebank.pipeline.exchange.reading.item_batches import ItemArrays, Items, failing_item, one_item
from framebank.pipeline.exchange.reading.named_arrays import ArrayReader, Arrays
from framebank.pipeline.exchange.reading.npz import mapped_array, packed_arrays
from framebank.pipeline.exchange.reading.torch_files import TORCH_SUFFIXES, torch_arrays
from framebank.pipeline.formats.tables import read_lines
from framebank.pipeline.limits import MAX_ID_BYTES

log = logging.getLogger("framebank")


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


def foreign_items(path: Path, in_folder: list[Path], reader: ArrayReader) -> Iterator[Items]:
    """Yield the items of the files in a folder that another program wrote, or of one file and its companions."""
    folder, times = path if path.is_dir() else path.parent, read_times(path)
    names = [file.relative_to(folder).as_posix() for file in sorted(in_folder)] if path.is_dir() else _neighbours(path)
    files = _files_by_id(folder, names, {})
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
        files[description.get("ids", {}).get(name, name.rpartition(".")[0])].append(folder / name)
    return dict(files)


def _array_names(folder: Path, description: Description) -> list[str]:
    """List an export's .npy and .npz files, and log those that are missing."""
    names = []
    for file in sorted(folder.rglob("*.[nN][pP][yYzZ]"), key=lambda file: file.parts):
        name = file.relative_to(folder).as_posix()
        # An interrupted export can leave links that lead nowhere, for ids that are not part of it.
        is_leftover = not file.exists() and name not in description.get("files", {})
        if not (file.is_dir() or is_leftover or is_apple_double(file)):
            names.append(name)
    if missing := description.get("files", {}).keys() - {*names, TIMES}:
        log.warning("%s: lacks %d files that were exported, such as %s", folder, len(missing), min(missing))
    return names


def _neighbours(file: Path) -> list[str]:
    """List a file and the files of one array beside it, which may hold its ids, its times or its other stream."""
    stem, is_unnamed = re.sub(r"[_.-][^_.-]*$", "", file.stem), names_features(file.stem)
    suffix = file.suffix if file.suffix.lower() in TORCH_SUFFIXES else ".npy"
    others = (other for other in file.parent.glob(f"*{suffix}") if other.stem != file.stem)
    related = (other for other in others if other.stem.startswith(stem) or (is_unnamed and names_role(other.stem)))
    return sorted({file.name, *(other.name for other in related)})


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

    A file's only array is called `name`. So are the features among its named arrays, if the video has other files too.
    """
    if len(files) > 1:
        raise _same_id(files)
    if files[0].name.lower().endswith(".npy"):
        return {name: mapped_array(files[0])}
    arrays = (torch_arrays if files[0].suffix.lower() in TORCH_SUFFIXES else packed_arrays)(files[0])
    if not isinstance(arrays, dict):
        return {name: arrays}
    if not is_alone:
        arrays[name] = arrays.pop(feature_names(arrays)[0] if len(arrays) > 1 else min(arrays))
    return arrays


def _exported_arrays(files: list[Path], times: dict[str, Any]) -> ItemArrays:
    arrays = times | _arrays_in(files, "features")
    return ItemArrays(arrays[feature_names(arrays)[0]], arrays.get("start"), arrays.get("end"))
