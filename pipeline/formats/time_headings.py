"""The one rule that finds the times among a table's headings: a start, an end or a duration, and its unit."""

import functools
import re
from collections.abc import Iterable
from typing import NamedTuple

from framebank.pipeline.formats.headings import plain_heading

_ROLES = {
    "start": "start|begin|beginning|onset|inpoint",
    "end": "end|stop|finish|outpoint",
    "duration": "duration|dur",
}
_UNITS = {
    1.0: "s|secs?|seconds?",
    1e3: "ms|msecs?|millis|millisecs?|milliseconds?",
    1e6: "us|µs|usecs?|micros|microseconds?",
    1e9: "ns|nanos|nanoseconds?",
}
_FILLER = "(?:clip|segment|seg|shot|scene|timestamp|timecode|time|ts|tc|t|at|in)"
_CLEAR = re.compile(
    f"{_FILLER}{{0,2}}(?P<role>{'|'.join(_ROLES.values())}|length){_FILLER}{{0,2}}?"
    f"(?P<unit>{'|'.join(_UNITS.values())})?"
)
_PREFERRED = (
    *("start", "starttime", "startsec", "startseconds", "begin"),
    *("end", "endtime", "endsec", "endseconds", "stop"),
)
_BOUND_WORD = re.compile(r"(time|frame|video)?(start|begin|end|stop|onset|offset|finish)(s|frames?|times?|idx|pts)?")
_BOUND_HEADING = re.compile(
    f"{_FILLER}?(from|to|until|in|out|t[012]|time[12]|(first|last)frame|timestamps|times|segments?|spans?|ranges?"
    f"|intervals?|(relevant)?windows?|seek|ss){_FILLER}?({'|'.join(_UNITS.values())}|frames?)?"
)
_INSTANT = re.compile(
    f"(?:frame|pts|clip|segment|feature)?(?:timestamp|timecode|time|ts|t|(?=sec|ms|milli))(?:in)?"
    f"(?P<unit>{'|'.join(_UNITS.values())})?"
)
_LENGTH_WORD = re.compile(r"duration|dur|length|len")
_TIME_WORD = re.compile(r"times?|timestamps?|timecodes?|secs?|seconds?|ms|msec|milliseconds|pts|ts|t")


class TimeHeading(NamedTuple):
    """The meaning of a heading that suggests a time."""

    role: str
    """`start`, `end` or `duration` where that is clear. Otherwise `bound` for what may be a start or an end,
    `length` for what may be a duration, and `other` for any other time."""
    per_second: float | None = None
    """How many of the column's units make a second, if the heading names a unit."""
    rank: int = 0
    """Of two columns with one role, the lower rank is read."""


class TimeColumn(NamedTuple):
    """A column that is read as times."""

    heading: str
    per_second: float | None


class SpanColumns(NamedTuple):
    """How a table's columns of times are read."""

    used: dict[str, TimeColumn]
    """The column that is read for each role: start, end or duration."""
    unclear: list[str]
    """Columns that may hold a start or an end that the used ones lack."""
    unused: list[str]


@functools.lru_cache(maxsize=4096)
def time_heading(heading: str) -> TimeHeading | None:
    """Return what the heading means, or None if nothing in it suggests a time."""
    # `hh:mm` is left as it is, and so unclear: its cells would be read as minutes and seconds.
    heading = re.sub(r"(?i)[(\[](h+:)?m+:s+([.,]\w+)?[)\]]", "(s)", heading[:200])
    words = _words(heading)
    if clear := _CLEAR.fullmatch("".join(words)):
        role = next((role for role, names in _ROLES.items() if clear["role"] in names.split("|")), "duration")
        per_second = _per_second(clear["unit"])
        if clear["role"] == "length" and per_second is None:
            return TimeHeading("length")  # as often frames as seconds
        plain = plain_heading(heading)
        if plain in _PREFERRED and per_second in (None, 1):
            return TimeHeading(role, per_second, _PREFERRED.index(plain))
        return TimeHeading(role, per_second, len(_PREFERRED) + [*_UNITS, None].index(per_second))
    if _BOUND_HEADING.fullmatch("".join(words)) or any(
        _BOUND_WORD.fullmatch(word.rstrip("0123456789")) for word in words
    ):
        return TimeHeading("other" if {"date", "day", "year"}.intersection(words) else "bound")
    if any(map(_LENGTH_WORD.fullmatch, words)):
        return TimeHeading("other" if {"video", "total", "file"}.intersection(words) else "length")
    return TimeHeading("other") if any(map(_TIME_WORD.fullmatch, words)) else None


def instant_column(heading: str) -> TimeColumn | None:
    """Return the column if its heading names one moment for each row, as `timestamp` and `time_ms` do."""
    instant = _INSTANT.fullmatch("".join(_words(heading[:200])))
    return TimeColumn(heading, _per_second(instant["unit"])) if instant else None


def span_columns(headings: Iterable[str]) -> SpanColumns:
    """Decide which columns give a row's span, and raise ValueError if the headings are ambiguous."""
    meanings = {heading: meaning for heading in headings if (meaning := time_heading(heading))}
    used = {role: column for role in _ROLES if (column := _column_for_role(meanings, role))}
    unclear_roles = set() if "start" in used and used.keys() & {"end", "duration"} else {"bound"}
    if "end" in used or "start" not in used:
        # With no start, a duration is usually the whole video's. Beside an end alone it could be the clip's.
        used.pop("duration", None)
    if len(used) == 1:
        unclear_roles |= {"length", "duration"}
    require_alike_units(used.values())
    unused = [heading for heading in meanings if all(heading != column.heading for column in used.values())]
    return SpanColumns(used, [heading for heading in unused if meanings[heading].role in unclear_roles], unused)


def require_alike_units(columns: Iterable[TimeColumn]) -> None:
    """Raise ValueError if one of a span's columns names no unit, and the other one that is not the second."""
    units = dict(columns)
    if None in units.values() and set(units.values()) - {None, 1}:
        raise ValueError(f"of the columns {' and '.join(map(repr, units))}, only one names its unit")


def unclear_time(heading: str) -> str:
    """Return the message that refuses a column whose meaning would have to be guessed."""
    advice = "Head the times start and end, or start_ms and end_ms; rename or delete a column that is no time"
    return f"the column {heading!r} may be a time, but its meaning is unclear. {advice}"


def _column_for_role(meanings: dict[str, TimeHeading], role: str) -> TimeColumn | None:
    """Return the best-ranked column with a role, or None if there is none. A tie is never guessed."""
    ranked = sorted((meaning.rank, heading) for heading, meaning in meanings.items() if meaning.role == role)
    if len(ranked) > 1 and ranked[0][0] == ranked[1][0]:
        if role == "duration":
            return None  # refused later, if a duration is needed
        raise ValueError(f"both {ranked[0][1]!r} and {ranked[1][1]!r} may be the {role}; keep one")
    return TimeColumn(ranked[0][1], meanings[ranked[0][1]].per_second) if ranked else None


def _words(heading: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", heading).lower())


def _per_second(unit: str | None) -> float | None:
    return next((count for count, names in _UNITS.items() if re.fullmatch(names, unit or "")), None)
