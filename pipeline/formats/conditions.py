"""The tests that `--where` takes, such as `year>=2020`. Numbers and dates are compared as such."""

import datetime
import itertools
import operator
import re
import unicodedata
from collections.abc import Callable, Collection, Container, Iterable, Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any

from framebank.errors import FramebankError, UsageError
from framebank.pipeline.formats.cells import values_in

Where = str | Iterable[str] | None
"""One test, or several that must all hold."""

Row = tuple[str, Mapping[str, str]]
"""What a message calls a video, and the video's cells by column."""

Predicate = Callable[[Mapping[str, str]], bool]
"""Tells whether a video with these cells passes."""

_OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    "!=": operator.ne,
    "<=": operator.le,
    ">=": operator.ge,
    "==": operator.eq,
    "=": operator.eq,
    "<": operator.lt,
    ">": operator.gt,
}
_TEST = re.compile(rf"([^<>=]+?)\s*({'|'.join(_OPERATORS)})(?![<>=])(.*)", re.DOTALL)
# In `1,000` the comma may mark thousands or decimals, so that is no number here.
_NUMBER = re.compile(r"(?![+-]?[1-9]\d{0,2},\d{3}$)[+-]?(\d+([.,]\d*)?|\.\d+)([eE][+-]?\d{1,3})?")
_CLOCK_TIME = re.compile(r"(?:(\d{1,9}):)?(\d{1,9}):([0-5]\d(?:\.\d+)?)")
_YEAR_FIRST = re.compile(r"(?P<year>\d{4})[-/.](?P<month>\d\d?)(?:[-/.](?P<day>\d\d?)(?:[T ](?P<time>.+))?)?")
_DAY_FIRST = re.compile(r"(?P<day>\d\d?)\.(?P<month>\d\d?)\.(?P<year>\d{4})(?: (?P<time>.+))?")
_DIGITS_ONLY = re.compile(r"(?P<year>\d{4})(?:(?P<month>\d\d)(?P<day>\d\d))?")
_COLUMNS_IN_MESSAGE = 100


class Condition:
    """One test of one column."""

    def __init__(self, text: str) -> None:
        parts = _TEST.fullmatch(text.strip())
        if not parts:
            raise UsageError(f"--where takes COLUMN=VALUE, or one of !=, <, <=, > and >= for the =, not {text!r}")
        self.text, self.column, self._value = text, parts[1], parts[3].strip()
        if len(self._value) > 1 and self._value[0] == self._value[-1] in "\"'":
            self._value = self._value[1:-1]
        self._compare = _OPERATORS[parts[2]]
        self._is_order = self._compare not in (operator.eq, operator.ne)
        self._number, self._date = _number(self._value), _date(self._value)
        if self._is_order and self._number is None and self._date is None and _looks_numeric(self._value):
            raise UsageError(f"--where {text}: write a number like 1000 or 12.5, and a date like 2024-03-05")

    def holds(self, columns: Mapping[str, str], video: str) -> bool:
        """Tell whether a video's columns pass. A list passes `!=` if all its items do, and other tests if any does."""
        results = (self._holds_for(item, video) for item in values_in(cell_of(columns, self.column)) or [""])
        return all(results) if self._compare is operator.ne else any(results)

    def _holds_for(self, cell: str, video: str) -> bool:
        """Test one value. An absent cell is an empty one, which has no place in any order."""
        number = _number(cell)
        if self._number is not None and number is not None:
            return self._compare(number, self._number)
        if self._date and (date := _date(cell)):
            return self._compare(*_at_one_precision(date, self._date))
        if not self._is_order:
            return self._compare(_comparable(cell), _comparable(self._value))
        if self._number is None and self._date is None:
            return bool(cell) and self._compare(_comparable(cell), _comparable(self._value))
        if re.search(r"\d", cell):
            form = "a date like 2024-03-05" if self._number is None else "a number like 1000 or 12.5"
            raise FramebankError(f"--where {self.text}: {video} has {cell[:100]!r} there, which is not {form}")
        return False  # such as `n/a`


class Filter:
    """Tests that must all hold. It is false if there are none."""

    def __init__(self, texts: Iterable[str]) -> None:
        self.texts = tuple(texts)
        """The tests as they were typed."""
        self._conditions = [Condition(text) for text in self.texts]

    def __bool__(self) -> bool:
        return bool(self.texts)

    def bind(
        self,
        rows: Iterable[Row],
        holder: object,
        known_columns: Callable[[], Iterable[str]] = tuple,
        quotable: Container[str] | None = None,
    ) -> Predicate:
        """Check the tests against a whole table, which is read once, and return the predicate on a row's columns.

        Whatever is wrong is raised here. `holder` is what a message calls the table. `known_columns` names columns that
        exist although no row may have them. A message quotes only the rows named in `quotable`, if that is given.
        """
        names = itertools.chain((columns for _, columns in rows), (list(known()) for known in [known_columns]))
        require_columns((condition.column for condition in self._conditions), names, holder)
        return lambda columns: all(condition.holds(columns, "a video") for condition in self._conditions)


def parse_where(where: Where) -> Filter:
    """Read the tests, and raise `UsageError` if one is malformed."""
    return Filter([where] if isinstance(where, str) else where or ())


def equality(column: str, value: str) -> str:
    """Return the text of the test that passes exactly the cells, or the items of lists, that are `value`."""
    return f'{column}="{value}"'


def cell_of(columns: Mapping[str, str], name: str) -> str:
    """Return a column's cell, or "" if it has none. The name's letter case matters only if two columns differ in it."""
    if name in columns:
        return columns[name]
    return next((cell for other, cell in columns.items() if _plain(other) == _plain(name)), "")


def require_columns(wanted: Iterable[str], rows: Iterable[Collection[str]], holder: object) -> None:
    """Raise `UsageError` unless each wanted column is in some row. It reads no more rows than it has to."""
    unseen, known = {_plain(name): name for name in wanted}, dict[str, None]()
    for row in rows:
        for name in row:
            if name not in known:
                known[name] = None
                unseen.pop(_plain(name), None)
        if not unseen:
            return
    if unseen:
        names = ", ".join(list(known)[:_COLUMNS_IN_MESSAGE])
        hint = f"the columns are {names}" if known else "there are none, since no manifest has had other columns"
        raise UsageError(f"{holder}: has no column {next(iter(unseen.values()))!r}; {hint}")


def _plain(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _comparable(text: str) -> str:
    """Even out what programs spell differently: accents, spaces, and the letter case of true and false."""
    return text.lower() if text.lower() in ("true", "false") else " ".join(unicodedata.normalize("NFC", text).split())


def _looks_numeric(text: str) -> bool:
    return bool(re.fullmatch(r"[\d\s.,:/+-]*", text))


def _number(text: str) -> Decimal | None:
    """Read `12.5`, `12,5`, `1e3`, or a length of time such as `1:30` in seconds. Long integers stay exact."""
    if _NUMBER.fullmatch(text):
        return Decimal(text.replace(",", "."))
    if clock := _CLOCK_TIME.fullmatch(text):
        return 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + Decimal(clock[3])
    return None


_Date = tuple[datetime.datetime, int]
"""A moment, and how many of year, month, day and time were written."""


def _date(text: str) -> _Date | None:
    """Read a date whose order is beyond doubt, which that of `03/05/2024` is not."""
    if parts := _YEAR_FIRST.fullmatch(text) or _DAY_FIRST.fullmatch(text) or _DIGITS_ONLY.fullmatch(text):
        written = parts.groupdict()
        with suppress(ValueError):
            day = datetime.date(int(written["year"]), int(written["month"] or 1), int(written["day"] or 1))
            time = datetime.time.fromisoformat(re.sub(r"^(\d:)", r"0\1", written.get("time") or "00:00"))
            moment = datetime.datetime.combine(day, time, time.tzinfo or datetime.UTC)
            return moment, sum(part is not None for part in written.values())
    return None


def _at_one_precision(cell: _Date, value: _Date) -> tuple[Any, Any]:
    """Return two dates in comparable form. A value that is a day, a month or a year stands for all of it."""
    (cell_moment, _), (value_moment, precision) = cell, value
    if precision > 3:
        return cell_moment, value_moment
    return cell_moment.timetuple()[:precision], value_moment.timetuple()[:precision]
