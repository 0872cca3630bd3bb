"""Reading a text as a number or a date."""

import calendar
import datetime
import re
from decimal import Decimal
from typing import NamedTuple

_NUMBER = re.compile(r"[+-]?(?:\d++(?:[.,]\d++|\.)?|\.\d++)(?:[eE][+-]?\d{1,3})?", re.ASCII)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}(?:,\d{3})++(?:\.\d++)?", re.ASCII)
_CLOCK_TIME = re.compile(r"(?:(\d{1,9}):)?(\d{1,9}):([0-5]\d(?:\.\d++)?)", re.ASCII)

_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTHS = {name[:size]: number for number, name in enumerate(_MONTH_NAMES.split(), 1) for size in (3, 4, None)}
_YEAR = r"(?P<year>(?:18|19|20)\d\d)"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]{0,6},? )?"
_TIME = r"(?:(?:T|,? )(?P<time>\d.{0,40}))?"
_DATE_FORMS = [
    re.compile(pattern, re.ASCII | re.IGNORECASE)
    for pattern in (
        rf"(?P<year>\d{{4}})(?P<mark>[-/.]|:(?=\d\d:\d\d ))(?P<month>\d\d?)(?P=mark)(?P<day>\d\d?){_TIME}",
        # pandas writes `20240305.0` in a column that has empty cells.
        rf"{_YEAR}(?:(?P<month>\d\d)(?P<day>\d\d)(?:\.0|[T_ ]?(?P<time>\d\d:?\d\d.{{0,30}}))?)?",
        rf"{_YEAR}[-/](?P<month>\d\d?)",
        rf"(?P<month>\d\d?)[-/]{_YEAR}",
        rf"(?P<day>\d\d?)\.(?P<month>\d\d?)\.(?P<year>\d{{4}}){_TIME}",
        rf"(?P<first>\d\d?)(?P<mark>[-/])(?P<second>\d\d?)(?P=mark)(?P<year>\d{{4}}|\d\d){_TIME}",
        rf"{_WEEKDAY}(?P<day>\d\d?)(?:st|nd|rd|th|\.)?[ -](?P<month>[a-z]{{3,9}})[.,]?[ -](?P<year>\d{{4}}){_TIME}",
        rf"{_WEEKDAY}(?P<month>[a-z]{{3,9}})\.? (?:(?P<day>\d\d?)(?:st|nd|rd|th)?,? )?(?P<year>\d{{4}}){_TIME}",
    )
]
# This spares most numbers and words the patterns above.
_NO_DATE = re.compile(r"(?!(?:18|19|20)\d\d)\d*+\.?\d*+|\D*+")
_TIME_OF_DAY = re.compile(r"(\d[\d:.,]*+) ?(?:([AP])M)? ?(?:UTC|GMT)?(Z|[+-][\d:]++)?", re.ASCII | re.IGNORECASE)
_SECOND = 1_000_000
_DAY = 86_400 * _SECOND


class Quantity(NamedTuple):
    """The lowest and the highest value that a text can stand for. Those of a date are microseconds of local time."""

    low: Decimal | int
    high: Decimal | int
    is_ambiguous: bool = False
    """The text has two readings, as `1,000` and `03/05/2024` have. A month has one, although it spans many days."""
    utc_offset: int = 0

    def in_utc(self) -> "Quantity":
        return Quantity(self.low - self.utc_offset, self.high - self.utc_offset, self.is_ambiguous)


def read_number(text: str) -> Quantity | None:
    """Read `12.5`, `12,5`, `1e3`, `1,000,000`, or a length of time such as `1:30` in seconds. Digits stay exact."""
    number = Decimal(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None
    if "," in text and _THOUSANDS.fullmatch(text):
        grouped = Decimal(text.replace(",", ""))
        if number is not None:
            return Quantity(min(number, grouped), max(number, grouped), is_ambiguous=True)
        number = grouped
    elif number is None and (clock := _CLOCK_TIME.fullmatch(text)):
        number = 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + Decimal(clock[3])
    return None if number is None else Quantity(number, number)


def read_date(text: str) -> Quantity | None:
    """Read a year, a month, a day or a moment."""
    if _NO_DATE.fullmatch(text):
        return None
    for form in _DATE_FORMS:
        if match := form.fullmatch(text):
            fields = match.groupdict()
            dates = [date for order in _orders(fields) if (date := _date(*order, fields.get("time")))]
            if len(set(dates)) > 1:
                return Quantity(min(dates).low, max(dates).high, True, dates[0].utc_offset)
            return dates[0] if dates else None
    return None


def _orders(fields: dict[str, str]) -> list[tuple[str, str | None, str | None]]:
    """Return each year, month and day that the parts of a date can be."""
    year = fields["year"]
    if "first" not in fields:
        return [(year, fields["month"], fields.get("day"))]
    first, second = fields["first"], fields["second"]
    orders = [(year, first, second), (year, second, first)]
    if len(year) == 4:
        return [*orders]
    orders.append((first.zfill(2), second, year))
    return [(century + short, month, day) for century in ("19", "20") for short, month, day in orders]


def _date(year: str, month: str | None, day: str | None, time: str | None) -> Quantity | None:
    try:
        month_number = _MONTHS.get((month or "").lower()) or int(month or 1)
        start = datetime.date(int(year), month_number, int(day or 1)).toordinal() * _DAY
        if time:
            clock = _time_of_day(time)
            moment = start + ((clock.hour * 60 + clock.minute) * 60 + clock.second) * _SECOND + clock.microsecond
            offset = clock.utcoffset()
            return (
                Quantity(moment, moment, False, int(offset.total_seconds()) * _SECOND if offset else 0) if day else None
            )
    except ValueError:
        return None
    days = 1 if day else calendar.monthrange(int(year), month_number)[1] if month else 365 + calendar.isleap(int(year))
    return Quantity(start, start + days * _DAY - 1)


def _time_of_day(text: str) -> datetime.time:
    """Read ISO's times, and also `9:30`, `9:30 PM` and `09:30:00 UTC`."""
    fields = _TIME_OF_DAY.fullmatch(text)
    # Python takes `12.30` for a fraction of a second past twelve.
    if not fields or "." in fields[1][:6] or "," in fields[1][:6]:
        raise ValueError(text)
    digits, half, zone = fields.groups("")
    clock = datetime.time.fromisoformat(("0" if digits[1:2] in ("", ":") else "") + digits + zone.upper())
    return clock.replace(hour=clock.hour % 12 + 12 * (half in "Pp")) if half else clock
