"""Times in files' names: seconds with a fraction, a clock, a date, or a date and a clock."""

import datetime
import itertools
import re
import statistics
from collections.abc import Sequence

_YEAR = r"(?:19|20)\d\d"
_SEPARATED_DATES = (rf"{_YEAR}{mark}\d\d?{mark}\d\d?|\d\d?{mark}\d\d?{mark}{_YEAR}" for mark in ("-", "_", r"\."))
_DATE = "|".join((*_SEPARATED_DATES, rf"{_YEAR}[01]\d[0-3]\d"))
_FRACTION = r"(?:[.,]\d{1,18})?"
_HALF_DAY = r"(?:[ _\u202f]?[AaPp][Mm](?![A-Za-z]))?"
_CLOCK = rf"\d\d?(?:[-_.:h][0-5]\d[-_.:m]|[-_:m])[0-5]\d{_FRACTION}{_HALF_DAY}"
# A date before it makes more spellings recognisable: 125801, 1258, 12.58, 12h58, 12-8-1 and 12.
_CLOCK_AFTER_DATE = rf"(?:\d\d?[-_.:h][0-5]?\d(?:[-_.:m][0-5]?\d)?|[0-2]\d(?:[0-5]\d){{0,2}}){_FRACTION}{_HALF_DAY}"
TIME = rf"(?a:(?:(?:{_DATE})(?:(?:[-_. T]{{1,3}}| at ){_CLOCK_AFTER_DATE})?|{_CLOCK}|\d+{_FRACTION})(?!\d))"
"""A regular expression for whatever may be a time, a plain number included."""

_TIME_FIELDS = re.compile(
    rf"(?:(?P<date>{_DATE})(?!\d)\D*|)(?P<clock>.*?)(?P<fraction>[.,]\d+)?(?:\W?_?(?P<half>[ap])m)?", re.IGNORECASE
)
_DOTTED_CLOCK = re.compile(r"\d\d?\.\d\d?\.\d\d?")
_DECIMALS = re.compile(r"(?:\d+(?:\.\d+)?(?:/|$))++")
_NUMBER = re.compile(r"[0-9]+")
_DAY_SECONDS = 86_400
# A clock without a date that jumps further has passed midnight.
_LONGEST_PAUSE_SECONDS = 18 * 3600
# A step across a full second or minute may be this many times the usual step.
_UNEVENNESS = 1.75


def seconds_of(times: Sequence[str]) -> list[float]:
    """Return the value of each of a series' times. A plain number stays an integer, which is exact at any size."""
    if all(map(str.isdigit, times)):
        return list(map(int, times))
    if _DECIMALS.fullmatch("/".join(times)):
        return list(map(float, times))
    dates, clocks = zip(*map(_date_and_clock, times), strict=True)
    if any(dates):
        # Of 01-02-2024, either number may be the day. The reading that keeps the series together is the one meant.
        readings = [[_day(date, is_day_first) for date in dates] for is_day_first in (True, False)]
        days = min(readings, key=lambda days: (days.count(0), max(days) - min(days)))
        return [day * _DAY_SECONDS + clock for day, clock in zip(days, clocks, strict=True)]
    if len(_NUMBER.findall(times[0])) >= 3 and max(clocks) < _DAY_SECONDS:
        for earlier, later in itertools.pairwise(sorted(clocks)):
            if later - earlier > _LONGEST_PAUSE_SECONDS:
                return [clock + _DAY_SECONDS * (clock < later) for clock in clocks]
    return list(clocks)


def are_times(texts: Sequence[str], unit_follows: bool) -> bool:
    """Tell whether texts that `TIME` matches are times, and not a video's number and then its frame's, as 07.3 may be.

    Times run on evenly where a frame's number would start again.
    """
    texts = list(dict.fromkeys(texts))
    values = seconds_of(texts)
    if len(set(values)) < len(texts):  # as 7.1 and 7.10
        return False
    order = sorted(range(len(texts)), key=values.__getitem__)
    first, heads = texts[order[0]], [text.rstrip("0123456789") or text for text in texts]
    date = re.match(_DATE, first)
    numbers = _NUMBER.findall(first[date.end() :] if date else first)
    is_since_1970 = not date and len(numbers[0]) == 10 and first[0] == "1"
    if unit_follows or is_since_1970 or re.search("[:hmM]", first) or (date and len(numbers) != 1):
        return True
    runs = [list(run) for _, run in itertools.groupby(order, heads.__getitem__)]
    counts = [[int(texts[at][len(heads[at]) :] or 0) for at in run] for run in runs]
    if not date and len(numbers) == 2 and re.match(r"0\d", first) and counts == [list(range(len(runs[0])))] * len(runs):
        return len(runs[0]) == 1  # 0007.0 to 0007.9, and 0008.0 to 0008.9, run on evenly too
    firsts = [count[0] for count in counts]
    counts_up = all(count == list(range(count[0], count[0] + len(count))) for count in counts)
    if max(firsts) > 1 and len(set(firsts)) == len(runs) and not counts_up:
        return True  # the runs neither begin alike nor count up by one, as frames' numbers would
    within = [values[later] - values[earlier] for run in runs for earlier, later in itertools.pairwise(run)]
    across = [values[later[0]] - values[earlier[-1]] for earlier, later in itertools.pairwise(runs)]
    if len(within) < len(across) / 2 or not across or (date and any(count[0] > 1 for count in counts)):
        return True
    return statistics.median(across) < _UNEVENNESS * statistics.median(within)


def _date_and_clock(time: str) -> tuple[str, float]:
    fields = _TIME_FIELDS.fullmatch(time)
    assert fields
    date, clock, fraction = fields["date"] or "", fields["clock"], fields["fraction"] or ""
    if _DOTTED_CLOCK.fullmatch(clock + fraction) or (date and len(clock) <= 2):
        clock, fraction = clock + fraction, ""
    numbers = list(map(int, re.findall(r"\d\d?" if date else r"\d+", clock)))
    if date:
        numbers += [0] * (3 - len(numbers))
    if fields["half"]:
        numbers[0] = numbers[0] % 12 + 12 * (fields["half"] in "pP")
    seconds = sum(number * 60**place for place, number in enumerate(reversed(numbers)))
    return date, seconds + float(f"0.{fraction[1:]}")


def _day(date: str, is_day_first: bool) -> int:
    """Return the number of a date's day, or 0 if there is no such day."""
    numbers = re.findall(r"\d+", date) if not date.isdigit() else [date[:4], date[4:6], date[6:]]
    if numbers and len(numbers[0]) < 4:
        numbers = numbers[::-1] if is_day_first else [numbers[2], *numbers[:2]]
    try:
        return datetime.date(*map(int, numbers)).toordinal()
    except (TypeError, ValueError):
        return 0
