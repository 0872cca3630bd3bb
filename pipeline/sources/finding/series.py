"""Which of a folder's images are the frames of one video, and in what order. Only their names are looked at.

A series has a pattern, in which `*` stands for a number and `**` for a time.
"""

import itertools
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from framebank.pipeline.sources.finding.name_times import TIME, are_times, seconds_of

Fields = list[str]
"""A name, split up: text at the even places, and a number or a time at the odd ones."""

_NUMBER = re.compile(r"([0-9]+)")
# In frame_20_10.40s.jpg, what looks like a clock is a number and seconds. The second reading is for such names.
_READINGS = (re.compile(f"({TIME})"), re.compile(r"([0-9]+(?:[.,][0-9]{1,18}(?![0-9]))?)"))
_WILDCARD = re.compile(r"(\*\*?)")
_ENDS_IN_CAMERA = re.compile(r"(?<![a-z])(cam|camera|view|ch|channel)[-_]?$", re.IGNORECASE)
_SECONDS_UNIT = re.compile(r"s(ec)?(?![a-z])")
# Times that lie further apart, each followed by numbers, are when separate recordings began.
_LONGEST_STEP_SECONDS = 2


class Series(NamedTuple):
    """The images of one folder whose names differ only in the frame's number or time."""

    pattern: str
    names: list[str]

    @property
    def label(self) -> str:
        """Return what tells this series from the folder's other series, such as `flow_x`."""
        stem, _, extension = self.pattern.rpartition(".")
        return "_".join(filter(None, (text.strip("_-. ()") for text in stem.split("*")))) or extension


def series_among(names: Iterable[str], is_key: Callable[[str], bool] = lambda _: False) -> list[Series]:
    """Return the series of two or more among the names of one folder's images.

    `is_key` tells whether the start of a name is known to name a video, as one that has a sidecar does.
    """
    alike: dict[tuple[str, ...], list[Fields]] = defaultdict(list)
    for name in names:
        fields = _NUMBER.split(name)
        alike[tuple(fields[::2])].append(fields)
    found, groups = list[Series](), list(alike.values())
    if any(len(texts) > 2 for texts in alike):  # most names have one number, and need no more than that
        refuted: set[tuple[str, ...]] = set()
        for reading in _READINGS:
            timed, groups = _timed_series(groups, reading, is_key, refuted)
            found += timed
    found += itertools.chain.from_iterable(map(_numbered_series, groups))
    return sorted(found, key=lambda series: series.pattern.split("*"))


def in_order(pattern: str, names: Iterable[str]) -> list[str]:
    """Return the names that a pattern matches, in the order of their numbers and times."""
    matches = list(filter(None, map(_matcher(pattern), names)))
    texts = zip(*(match.groups("0") for match in matches), strict=True)
    keys = zip(*map(seconds_of, texts), (match.groups("0") for match in matches), strict=True)
    return [match.string for _, match in sorted(zip(keys, matches, strict=True), key=lambda pair: pair[0])]


def _matcher(pattern: str) -> Callable[[str], re.Match[str] | None]:
    sections = _WILDCARD.split(pattern)
    wildcards = [f"({TIME})" if wildcard == "**" else "([0-9]+)" for wildcard in sections[1::2]]
    # Any wildcard but the last may also be a literal `*` in the names.
    sections[1::2] = [*(rf"(?:{wildcard}|\*+)" for wildcard in wildcards[:-1]), *wildcards[-1:]]
    sections[::2] = map(re.escape, sections[::2])
    return re.compile("".join(sections)).fullmatch


def _numbered_series(group: list[Fields]) -> Iterator[Series]:
    """Yield the series in which the frame's number is the last that differs among the names."""
    if places := _varying(group):
        at = ([place for place in places if not _ENDS_IN_CAMERA.search(group[0][place - 1])] or places)[-1]
        names = defaultdict(list)
        for fields in group:
            names["".join((*fields[:at], "*", *fields[at + 1 :]))].append("".join(fields))
        yield from (Series(pattern, frames) for pattern, frames in names.items() if len(frames) > 1)


def _timed_series(
    groups: Iterable[list[Fields]],
    reading: re.Pattern[str],
    is_key: Callable[[str], bool],
    refuted: set[tuple[str, ...]],
) -> tuple[list[Series], list[list[Fields]]]:
    """Return the series in which a time or several numbers change, and the groups that hold no such series.

    `refuted` gathers the texts around the fields that gave none, so that another reading need not try them again.
    """
    # Names with unlike numbers can have like times, as 1.jpg and 1.5.jpg do.
    alike: dict[tuple[str, ...], list[tuple[list[Fields], list[Fields]]]] = defaultdict(list)
    found, rest = list[Series](), []
    for group in groups:
        is_new = tuple(reading.split("".join(group[0]))[::2]) not in refuted
        timed = [reading.split("".join(fields)) for fields in group] if is_new else []
        if len(texts := {tuple(fields[::2]) for fields in timed}) == 1:
            alike[texts.pop()].append((group, timed))
        else:
            rest.append(group)
    for around, pairs in alike.items():
        if series := _recordings([fields for _, timed in pairs for fields in timed], is_key):
            found += series
        else:
            rest += [group for group, _ in pairs]
            refuted.add(around)
    return found, rest


def _recordings(group: list[Fields], is_key: Callable[[str], bool]) -> list[Series]:
    """Split alike names into recordings, or return none if no split works.

    The first fields name a recording, and the others must count its frames. As few fields as possible name it.
    """
    varying = _varying(group)
    places = [place for place in varying if not _ENDS_IN_CAMERA.search(group[0][place - 1])]
    for running in (places[first:] for first in range(len(places))):
        if len(running) == 1 and all(fields[running[0]].isdigit() for fields in group):
            break
        fixed, by_fixed = [place for place in varying if place not in running], defaultdict(list)
        for fields in group:
            by_fixed[tuple(fields[place] for place in fixed)].append(fields)
        recordings = [frames for frames in by_fixed.values() if len(frames) > 1]
        if recordings and all(_runs_on(frames, running, is_key) for frames in recordings):
            return [_series_of(frames, running) for frames in recordings]
    return []


def _runs_on(group: list[Fields], places: list[int], is_key: Callable[[str], bool]) -> bool:
    """Tell whether the fields at these places count the frames of one recording."""
    at = places[0]
    leading, *others = ([fields[place] for fields in group] for place in places)
    is_number = all(map(str.isdigit, leading))
    if not is_number:
        before, after = "".join(group[0][:at]), group[0][at + 1]
        has_unit = bool(_SECONDS_UNIT.match(after))
        # In clip7.0.jpg and clip7.8.jpg, the 7 belongs to the word.
        is_one_word = before[-1:].isalpha() and len({re.sub(r"\.\d+$", "", text) for text in leading}) == 1
        has_keys = any(is_key(before + text.rstrip("0123456789")[:-1]) for text in leading[:1] + leading[-1:])
        if has_keys or (is_one_word and not has_unit) or not are_times(leading, has_unit):
            return False
    values = seconds_of(leading)
    # Seconds since 1970, or a date and a clock in one number, have ten digits or more.
    is_time = not is_number or len(leading[0]) >= 10
    if len(set(values)) == len(group):
        rows = sorted(zip(values, *map(seconds_of, others), strict=True))
        return is_time or all(earlier[1:] <= later[1:] for earlier, later in itertools.pairwise(rows))
    return is_time and len(others) == 1 and _divides_seconds(values, others[0], len(leading[0]) > 10)


def _divides_seconds(times: list[float], numbers: list[str], is_dated: bool) -> bool:
    """Tell whether the numbers after times are frames or fractions of each second, as in a timecode."""
    steps = [later - earlier for earlier, later in itertools.pairwise(sorted(set(times)))]
    if not all(map(str.isdigit, numbers)) or (steps and statistics.median(steps) > _LONGEST_STEP_SECONDS):
        return False
    # In 01_02_03_0001.jpg, which has no date, the last number counts the frames of the take 01_02_03.
    is_counter = len(numbers[0]) > 2 and max(map(int, numbers)) <= len(numbers)
    return bool(steps) and (is_dated or not is_counter)


def _series_of(group: list[Fields], places: list[int]) -> Series:
    names, fields = ["".join(fields) for fields in group], list(group[0])
    for place in places:
        fields[place] = "*" if all(other[place].isdigit() for other in group) else "**"
    series = Series("".join(fields), names)
    # A pattern with one `*` is preferred where it gives the same order, since a store may already hold that path.
    numbers = list(map(_NUMBER.split, names))
    if len(set(map(len, numbers))) == 1 and len(_varying(numbers)) == 1:
        for narrow in _numbered_series(numbers):
            if in_order(narrow.pattern, names) == in_order(series.pattern, names):
                return narrow
    return series


def _varying(group: list[Fields]) -> list[int]:
    first = group[0]
    return [place for place in range(1, len(first), 2) if any(fields[place] != first[place] for fields in group)]
