"""What the name of another program's array says: whether it holds features, or their ids, times or labels."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from framebank.pipeline.formats.headings import ID, PATH, SHOT, VIDEO, plain_heading
from framebank.pipeline.formats.time_headings import instant_column, time_heading

STREAMS = ("rgb", "flow")
"""The halves of a two-stream model's rows, in the order in which they are joined."""
LAST_RESORT_IDS = ("name", "key")
FRAME_NUMBER = re.compile(r"frames?(id|idx|ind|index|indice|indexe|no|num|number)?s?")

_PLURAL = re.compile(r"(?i:(start|end|time|stamp|duration|id|path|file|name|key|video|url))s(?![a-z])")
_FEATURE_WORD = re.compile(r"(?<![a-z])(feat(ure)?|emb(ed|edding)?|vec(tor)?)s?(?![a-z])")
_ANNOTATION = re.compile(
    r"(gt|class|frame)?(label|target|class|classe|score|mask|box|boxe|bbox|bboxe|caption|length|index|indice)s?"
    r"|fps|framerate|(n|num)frames"
)
_ID_ENDING = re.compile(r"(?i)(?<![a-z])(uu?)?ids?$")
_IDS_OF_NO_VIDEO = re.compile(r"(?i)frame|class|label|categor|action|speaker|track|object|token|cluster|scene|segment")
_WORD = re.compile(r"[^\W_]+")


def singular(name: str) -> str:
    """Return the heading of one cell of an array: `video_id` for `video_ids`."""
    return _PLURAL.sub(r"\1", name)


def names_features(name: str) -> bool:
    """Tell whether a name has a word such as `features` or `emb`."""
    return bool(_FEATURE_WORD.search(name.lower()))


def stream_in(name: str) -> str | None:
    """Return the stream that a name such as `rgb` or `flow_features` stands for."""
    return next((word for word in _WORD.findall(name.lower()) if word in STREAMS), None)


def names_ids(name: str) -> bool:
    """Tell whether a name is that of ids or paths."""
    return plain_heading(singular(name)) in (*ID, *PATH, *VIDEO, *SHOT, *LAST_RESORT_IDS)


@functools.lru_cache(maxsize=4096)
def names_companion(name: str) -> bool:
    """Tell whether a name is that of ids, times or labels, which accompany features."""
    heading, plain = singular(name), plain_heading(name)
    meaning = time_heading(heading)
    is_time = instant_column(heading) or (meaning and meaning.role in ("start", "end", "duration"))
    return bool(
        is_time
        or names_ids(name)
        or _ID_ENDING.search(name)
        or _ANNOTATION.fullmatch(plain)
        or FRAME_NUMBER.fullmatch(plain)
    )


@functools.lru_cache(maxsize=4096)
def names_role(name: str) -> bool:
    """Tell whether a name only says what an array is, as `rgb`, `features` and `timestamps_ms` do."""
    words = _WORD.findall(name.lower())
    return names_companion(name) or (bool(words) and all(word in STREAMS or names_features(word) for word in words))


def may_hold_ids(name: str, array: Any) -> bool:
    """Tell whether an array with a cell for each row may name them, although the rule for headings passes it over."""
    if _IDS_OF_NO_VIDEO.search(name):
        return False
    if _ID_ENDING.search(name):
        return True
    if array.dtype.kind not in "SU" and not (array.dtype.metadata or {}).get("vlen"):  # the latter is HDF5's text
        return False
    cells = [] if names_companion(name) else np.asarray(array).ravel().tolist()
    return len(set(cells)) == len(cells) > 1 and all(len(cell.split()) == 1 for cell in cells)


def is_companion(name: str, array: Any) -> bool:
    """Tell whether an array accompanies features. Real numbers under a name such as `video` are features."""
    plain = plain_heading(singular(name))
    names_footage = plain in (*PATH, *SHOT) or name == "frames"
    return names_companion(name) and not (names_footage and array.dtype.kind == "f")


def feature_names(arrays: Mapping[str, Any]) -> list[str]:
    """Return the name of the array that holds the features, or those of two streams. Raise ValueError if unclear."""
    if "features" in arrays:
        return ["features"]
    names = [name for name, array in arrays.items() if not is_companion(name, array)]
    preferences: list[Callable[[str], object]] = [
        lambda name: arrays[name].dtype.kind in "fiu" and arrays[name].shape,
        lambda name: names_features(name) or stream_in(name),
        lambda name: len(arrays[name].shape or ()) > 1,
        lambda name: arrays[name].dtype.kind == "f",
    ]
    for preference in preferences:
        names = list(filter(preference, names)) or names
    if len(names) == 2 and set(map(stream_in, names)) == set(STREAMS):
        return sorted(names, key=lambda name: stream_in(name) != STREAMS[0])
    if len(names) > 1:
        listed = ", ".join(map(repr, names[:5]))
        advice = "Rename one or, if each is a video, save each as <id>.npy"
        raise ValueError(f"it has no array named 'features', and {len(names)} that could be them: {listed}. {advice}")
    if not names:
        raise ValueError(
            f"it has no features, only what is named as ids, times or labels: {', '.join(list(arrays)[:5])}"
        )
    return names
