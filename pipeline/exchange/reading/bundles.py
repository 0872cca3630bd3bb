"""Which of a folder's files, or of an HDF5 file's datasets, belong together."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from framebank.pipeline.exchange.reading.array_names import (
    STREAMS,
    is_companion,
    is_known_part,
    names_companion,
    names_features,
    names_ids,
    stream_in,
)

Members = dict[str, str]
"""Each array's full name, by the part of it that says what the array is."""
Look = Callable[[str], Any]
"""Gives the array with a full name, for its shape and type, or None if it is damaged."""

_SEPARATOR = re.compile(r"(?<=.)[_.-](?=.)")
_MOST_WORDS_IN_A_PART = 3
_FEW_ARRAYS = 4
# video_features writes no other file beside the first three, so only the ending tells that it is no part of the id.
_LONE_ENDING = re.compile(r"(.+)(?:_(r21d|s3d|vggish)|/(features|feats|embeddings))")


class Bundle(NamedTuple):
    """Arrays that belong together: features, and maybe their ids, times and labels."""

    id: str
    """Empty if only the file or folder as a whole names them."""
    members: Members
    problem: str = ""


def bundles(names: Collection[str], look: Look) -> tuple[list[Bundle], list[str]]:
    """Group arrays by their names, and also return those that accompany a whole folder and no one array in it.

    `a_clip` goes with `a_timestamps_ms`, `a/features` with `a/labels`, and `rgb/a` with `flow/a`.
    """
    by_stem: dict[str, Members] = defaultdict(dict)
    for name in names:
        for stem, part in _splits(name):
            by_stem[stem].setdefault(part, name)
    by_stem = {stem: members for stem, members in by_stem.items() if not stem or any(map(is_known_part, members))}
    has_two_streams = any(len(_streams(members)) == len(STREAMS) for members in by_stem.values())
    free, found, strays = set(names), [], list[str]()
    for stem in sorted(by_stem, key=len, reverse=True):
        members = {part: name for part, name in by_stem[stem].items() if name in free}
        if stem in free:
            members = {"features": stem} | {part: name for part, name in members.items() if names_companion(part)}
        features, companions = _divided(members, look)
        if not _is_folder(stem, members):
            features = _likeliest(features)
        streams = _streams(features)
        if len(streams) == len(STREAMS):
            bundle = Bundle(stem, streams | companions)
        elif streams and has_two_streams:
            bundle = Bundle(stem, streams | companions, f"it has only its {min(streams)} stream, and others have two")
        elif not companions:
            continue
        elif stem not in free and _is_folder(stem, members):
            if not (shared := _of_a_folder(stem, features, companions, look)):
                strays += companions.values()
                free -= set(companions.values())
                continue
            bundle = shared
        else:
            bundle = Bundle(stem, features | companions)
        found.append(bundle)
        free -= set(bundle.members.values())
    endings = sorted(_endings(found), key=len, reverse=True)
    for name in (name for name in names if name in free):
        ending = next((ending for ending in endings if name.endswith(ending)), "")
        # This video lacks its features or its companions, as the last of an interrupted job may.
        if names_companion(ending[1:]) and len(getattr(look(name), "shape", ())) < (1 if ending == "_fps" else 2):
            strays.append(name)
        else:
            stem = name if names_companion(ending[1:]) else name.removesuffix(ending)
            found.append(Bundle(_lone_id(stem), {"features": name}))
    return found, strays


def _endings(found: list[Bundle]) -> set[str]:
    """Return the endings, such as `_clip` and `_fps`, that most bundles have after their id."""
    uses = Counter(
        name.removeprefix(bundle.id)
        for bundle in found
        for name in bundle.members.values()
        if bundle.id and name.startswith(f"{bundle.id}_")
    )
    return {"_timestamps_ms", "_fps"} | {ending for ending, count in uses.items() if 2 * count > len(found)}


def _is_folder(stem: str, members: Members) -> bool:
    return all(name.rpartition("/")[::2] == (stem, part) for part, name in members.items())


def _likeliest(features: Members) -> Members:
    """Prefer `a_clip` to `a_b_clip` as the features of `a`, since the latter may be those of the video `a_b`."""
    return {part: name for part, name in features.items() if part.isalnum() or is_known_part(part)} or features


def _splits(name: str) -> Iterator[tuple[str, str]]:
    """Split a name in every way into a stem, which may be an id, and a part, which may say what the array is."""
    *folders, base = name.split("/")
    above = name[: -len(base)]
    yield above.removesuffix("/"), base
    cuts = [separator.start() for separator in _SEPARATOR.finditer(base)]
    for cut in cuts[-_MOST_WORDS_IN_A_PART:]:
        # The ending may be any model's name, as in `a_clip`, but a number is part of an id.
        if base[cut + 1].isalpha():
            yield above + base[:cut], base[cut + 1 :]
    for cut in cuts[:2]:
        if is_known_part(base[:cut]):
            yield above + base[cut + 1 :], base[:cut]
    for depth, folder in enumerate(folders):
        if is_known_part(part := stream_in(folder) or folder):
            yield "/".join([*folders[:depth], *folders[depth + 1 :], base]), part


def _streams(members: Members) -> Members:
    """Return the members that are streams, each under the stream's name."""
    return {stream: name for part, name in members.items() if is_known_part(part) and (stream := stream_in(part))}


def _divided(members: Members, look: Look) -> tuple[Members, Members]:
    """Divide arrays into features and companions.

    A video may well be called `race_start`, so one that is shaped like the features is neither.
    """
    features = {part: name for part, name in members.items() if not names_companion(part)}
    if len(members) <= _FEW_ARRAYS:  # text is no features under any name, but looking opens each file
        features = {part: name for part, name in features.items() if not _is_text(look(name))}
    if len(features) in (0, len(members)) or (model := look(next(iter(features.values())))) is None:
        return features, {}

    def accompanies(part: str, array: Any) -> bool:
        if array is None or array.dtype.kind not in "fiu":
            return True
        is_alike = len(array.shape) == len(model.shape) and array.shape[-1:] == model.shape[-1:]
        return is_companion(part, array) and not is_alike

    others = ((part, name) for part, name in members.items() if part not in features)
    return features, {part: name for part, name in others if accompanies(part, look(name))}


def _is_text(array: Any) -> bool:
    return array is not None and array.dtype.kind in "OSU"


def _of_a_folder(folder: str, features: Members, companions: Members, look: Look) -> Bundle | None:
    """Return a folder's arrays as one bundle if they are about the same rows, and None if they are a video each."""
    if len(known := {part: name for part, name in features.items() if is_known_part(part)}) == 1:
        return Bundle(folder, known | companions)
    if len(features) == 1:
        [(part, name)] = features.items()
        return Bundle(folder if folder and names_features(part) else name, features | companions)

    def length(name: str) -> object:
        return getattr(look(name), "shape", ())[:1]

    counts = [length(name) for part, name in companions.items() if names_ids(part)]
    # As many ids as files are a list of those files.
    has_ids = (len(features),) not in counts and all(length(name) in counts for name in features.values())
    return Bundle(folder, features | companions) if has_ids else None


def _lone_id(name: str) -> str:
    ending = _LONE_ENDING.fullmatch(name)
    return ending[1] if ending else name
