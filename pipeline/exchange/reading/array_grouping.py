"""Which of a folder's files, or of an HDF5 file's datasets, belong together."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from framebank.pipeline.exchange.reading.array_names import (
    STREAMS,
    is_companion,
    names_companion,
    names_features,
    names_ids,
    names_role,
    stream_in,
)

NamesByRole = dict[str, str]
"""Each array's full name, by its role: the words in that name, such as `rgb` or `labels`, that say what it holds."""
Look = Callable[[str], Any]
"""Gives the array with a full name, for its shape and type, or None if it is damaged."""

_SEPARATOR = re.compile(r"(?<=.)[_.-](?=.)")
_MOST_WORDS_IN_A_ROLE = 3
_FEW_ARRAYS = 4
# video_features writes no other file beside the first three, so only the ending tells that it is no part of the id.
_LONE_ENDING = re.compile(r"(.+)(?:_(r21d|s3d|vggish)|/(features|feats|embeddings))")


class ArraySet(NamedTuple):
    """Arrays that belong together: features, and maybe their ids, times and labels."""

    id: str
    """The video's id, or empty if the arrays take the name of their file or folder."""
    by_role: NamesByRole
    problem: str = ""


def array_sets(names: Collection[str], look: Look) -> tuple[list[ArraySet], list[str]]:
    """Group arrays by their names. Also return the strays: ids, times or labels that belong to no set of features.

    `a_clip` goes with `a_timestamps_ms`, `a/features` with `a/labels`, and `rgb/a` with `flow/a`.
    """
    by_stem: dict[str, NamesByRole] = defaultdict(dict)
    for name in names:
        for stem, role in _splits(name):
            by_stem[stem].setdefault(role, name)
    by_stem = {stem: by_role for stem, by_role in by_stem.items() if not stem or any(map(names_role, by_role))}
    has_two_streams = any(len(_streams(by_role)) == len(STREAMS) for by_role in by_stem.values())
    free, found, strays = set(names), [], list[str]()
    for stem in sorted(by_stem, key=len, reverse=True):
        by_role = {role: name for role, name in by_stem[stem].items() if name in free}
        if stem in free:
            by_role = {"features": stem} | {role: name for role, name in by_role.items() if names_companion(role)}
        features, companions = _divided(by_role, look)
        if not _is_folder(stem, by_role):
            features = _likeliest(features)
        streams = _streams(features)
        if len(streams) == len(STREAMS):
            array_set = ArraySet(stem, streams | companions)
        elif streams and has_two_streams:
            array_set = ArraySet(
                stem, streams | companions, f"it has only its {min(streams)} stream, and others have two"
            )
        elif not companions:
            continue
        elif stem not in free and _is_folder(stem, by_role):
            if not (shared := _of_a_folder(stem, features, companions, look)):
                strays += companions.values()
                free -= set(companions.values())
                continue
            array_set = shared
        else:
            array_set = ArraySet(stem, features | companions)
        found.append(array_set)
        free -= set(array_set.by_role.values())
    endings = sorted(_endings(found), key=len, reverse=True)
    for name in (name for name in names if name in free):
        ending = next((ending for ending in endings if name.endswith(ending)), "")
        # This video lacks its features or its companions, as the last of an interrupted job may.
        if names_companion(ending[1:]) and len(getattr(look(name), "shape", ())) < (1 if ending == "_fps" else 2):
            strays.append(name)
        else:
            stem = name if names_companion(ending[1:]) else name.removesuffix(ending)
            found.append(ArraySet(_lone_id(stem), {"features": name}))
    return found, strays


def _endings(found: list[ArraySet]) -> set[str]:
    """Return the endings, such as `_clip` and `_fps`, that most sets have after their id."""
    uses = Counter(
        name.removeprefix(array_set.id)
        for array_set in found
        for name in array_set.by_role.values()
        if array_set.id and name.startswith(f"{array_set.id}_")
    )
    return {"_timestamps_ms", "_fps"} | {ending for ending, count in uses.items() if 2 * count > len(found)}


def _is_folder(stem: str, by_role: NamesByRole) -> bool:
    return all(name.rpartition("/")[::2] == (stem, role) for role, name in by_role.items())


def _likeliest(features: NamesByRole) -> NamesByRole:
    """Prefer `a_clip` to `a_b_clip` as the features of `a`, since the latter may be those of the video `a_b`."""
    return {role: name for role, name in features.items() if role.isalnum() or names_role(role)} or features


def _splits(name: str) -> Iterator[tuple[str, str]]:
    """Split a name in every way into a stem, which may be an id, and a role, which may say what the array is."""
    *folders, base = name.split("/")
    above = name[: -len(base)]
    yield above.removesuffix("/"), base
    cuts = [separator.start() for separator in _SEPARATOR.finditer(base)]
    for cut in cuts[-_MOST_WORDS_IN_A_ROLE:]:
        # The ending may be any model's name, as in `a_clip`, but a number is part of an id.
        if base[cut + 1].isalpha():
            yield above + base[:cut], base[cut + 1 :]
    for cut in cuts[:2]:
        if names_role(base[:cut]):
            yield above + base[cut + 1 :], base[:cut]
    for depth, folder in enumerate(folders):
        if names_role(role := stream_in(folder) or folder):
            yield "/".join([*folders[:depth], *folders[depth + 1 :], base]), role


def _streams(by_role: NamesByRole) -> NamesByRole:
    """Return the arrays that are streams, each under the stream's name."""
    return {stream: name for role, name in by_role.items() if names_role(role) and (stream := stream_in(role))}


def _divided(by_role: NamesByRole, look: Look) -> tuple[NamesByRole, NamesByRole]:
    """Divide arrays into features and companions.

    A video may well be called `race_start`, so an array with a companion's name and the features' shape is in neither.
    """
    features = {role: name for role, name in by_role.items() if not names_companion(role)}
    if len(by_role) <= _FEW_ARRAYS:  # text is no features under any name, but looking opens each file
        features = {role: name for role, name in features.items() if not _is_text(look(name))}
    if len(features) in (0, len(by_role)) or (model := look(next(iter(features.values())))) is None:
        return features, {}

    def accompanies(role: str, array: Any) -> bool:
        if array is None or array.dtype.kind not in "fiu":
            return True
        is_alike = len(array.shape) == len(model.shape) and array.shape[-1:] == model.shape[-1:]
        return is_companion(role, array) and not is_alike

    others = ((role, name) for role, name in by_role.items() if role not in features)
    return features, {role: name for role, name in others if accompanies(role, look(name))}


def _is_text(array: Any) -> bool:
    return array is not None and array.dtype.kind in "OSU"


def _of_a_folder(folder: str, features: NamesByRole, companions: NamesByRole, look: Look) -> ArraySet | None:
    """Return a folder's arrays as one set if they are about the same rows, and None if they are a video each."""
    if len(known := {role: name for role, name in features.items() if names_role(role)}) == 1:
        return ArraySet(folder, known | companions)
    if len(features) == 1:
        [(role, name)] = features.items()
        return ArraySet(folder if folder and names_features(role) else name, features | companions)

    def length(name: str) -> object:
        return getattr(look(name), "shape", ())[:1]

    counts = [length(name) for role, name in companions.items() if names_ids(role)]
    # As many ids as files are a list of those files.
    has_ids = (len(features),) not in counts and all(length(name) in counts for name in features.values())
    return ArraySet(folder, features | companions) if has_ids else None


def _lone_id(name: str) -> str:
    ending = _LONE_ENDING.fullmatch(name)
    return ending[1] if ending else name
