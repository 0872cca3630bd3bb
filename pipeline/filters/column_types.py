"""The one type of a column, which all of its cells decide together."""

import enum
import functools
import itertools
import math
import re
import unicodedata
from collections import Counter

import numpy as np

from framebank.pipeline.filters.quantities import Quantity, read_date, read_number
from framebank.pipeline.formats.metadata_cells import values_in
from framebank.pipeline.sequences import taken

_MISSING = frozenset(
    ("", "n/a", "#n/a", "na", "<na>", "nan", "nat", "none", "null", "\\n", "-", "--", "?", "unknown", "missing")
)
_TRUTHS = ("true", "false")
_WHOLE_NUMBER = re.compile(r"(0|-?[1-9][0-9]*+)(?:\.0*+)?")
# Four digits that begin as a year does may be a date.
_PLAIN_NUMBER = re.compile(r"(?!(?:18|19|20)[0-9]{2})-?[0-9]{1,18}+(?:\.[0-9]{1,18}+)?")
_LEADING_ZERO = re.compile(r"0[0-9]++")


class Type(enum.Enum):
    """The values are what messages say that a column holds."""

    NOTHING = "nothing"
    NUMBER = "numbers"
    DATE = "dates"
    TRUTH = "true and false"
    TEXT = "text"


def is_missing(item: str) -> bool:
    """Tell whether a text is one that tables have in place of a number or a date."""
    return item.lower() in _MISSING


def exact(text: str) -> str:
    """Normalise only the encoding of accents, which nobody can see or type."""
    return unicodedata.normalize("NFC", text)


def loose(text: str) -> str:
    """Normalise what programs spell differently: accents, spaces, and the letter case of true and false."""
    return text.lower() if text.lower() in _TRUTHS else " ".join(exact(text).split())


def whole_number(text: str) -> str | None:
    """Return `5` for `5` and for `5.0`, as pandas writes it in a column that has empty cells."""
    return match[1] if (match := _WHOLE_NUMBER.fullmatch(text)) else None


def has_leading_zero(text: str) -> bool:
    return bool(_LEADING_ZERO.fullmatch(text))


class Column:
    """The distinct cells of a column. Each property is worked out only if a test needs it."""

    def __init__(self, cells: list[str]) -> None:
        self._cells = dict(zip(dict.fromkeys(cells), itertools.count()))
        self.distinct = list(self._cells)
        self.codes = np.fromiter(map(self._cells.__getitem__, cells), np.int64, len(cells))
        """For each row, the position of its cell in `distinct`."""
        self.items_of = functools.cache(lambda cell: tuple(filter(None, values_in(cell))))
        self.number = functools.cache(read_number)
        self.date = functools.cache(read_date)

    @functools.cached_property
    def plain_numbers(self) -> np.ndarray:
        """For each of `distinct`, the nearest float if the cell is a number that can be nothing else, or else NaN."""
        return np.array([float(cell) if _PLAIN_NUMBER.fullmatch(cell) else math.nan for cell in self.distinct])

    @functools.cached_property
    def _plain_cells(self) -> set[str]:
        return set(taken(self.distinct, np.flatnonzero(~np.isnan(self.plain_numbers))))

    @functools.cached_property
    def items(self) -> set[str]:
        """The cells, with each list's items in place of the list, less the missing values."""
        others = taken(self.distinct, np.flatnonzero(np.isnan(self.plain_numbers)))
        return self._plain_cells.union(item for cell in others for item in self.items_of(cell) if not is_missing(item))

    def holds(self, text: str, is_exact: bool) -> bool:
        """Tell whether a cell, or an item of one, is this text."""
        return text in self._cells or (
            exact(text) in self._exact_texts if is_exact else loose(text) in self._loose_texts
        )

    @functools.cached_property
    def in_any_case(self) -> dict[str, str]:
        """One spelling of each item, by its text without letter case."""
        return {item.casefold(): item for item in sorted(self.items)} if self.type is Type.TEXT else {}

    @functools.cached_property
    def _exact_texts(self) -> set[str]:
        return {exact(text) for cell in self._cells for text in (cell, *self.items_of(cell))}

    @functools.cached_property
    def _loose_texts(self) -> set[str]:
        return set(map(loose, self._exact_texts))

    @functools.cached_property
    def type(self) -> Type:
        """The type of most of the distinct values. Dates win a tie, and text loses one."""
        counts = self._counts
        dates, years, numbers = counts[Type.DATE], counts[None], counts[Type.NUMBER]
        texts = counts[Type.TEXT] + counts[Type.TRUTH]
        if dates and dates >= numbers and dates + years >= texts:
            return Type.DATE
        if numbers + years >= max(texts, 1):
            return Type.NUMBER
        return Type.TEXT if counts[Type.TEXT] else Type.TRUTH if texts else Type.NOTHING

    @property
    def has_text(self) -> bool:
        return self._counts[Type.TEXT] > 0

    @property
    def has_truths(self) -> bool:
        return self._counts[Type.TRUTH] > 0

    @functools.cached_property
    def has_codes(self) -> bool:
        """Tell whether the spelling of a number matters here, as `007`, or `1.1` beside `1.10`, shows."""
        numbers = [number for item in self.items if not whole_number(item) and (number := self.number(item))]
        return len(set(numbers)) < len(numbers) or any(map(has_leading_zero, self.items))

    def quantity(self, text: str) -> Quantity | None:
        """Read a text as a date in a column of dates, and otherwise as a number."""
        return self.date(text) if self.type is Type.DATE else self.number(text)

    def type_of(self, item: str) -> Type | None:
        """Return the type that one text looks like, or None for a year, which suits numbers and dates alike."""
        if self.date(item):
            return None if len(item) == 4 else Type.DATE
        return Type.NUMBER if self.number(item) else Type.TRUTH if item.lower() in _TRUTHS else Type.TEXT

    @functools.cached_property
    def _counts(self) -> Counter[Type | None]:
        counts = Counter(map(self.type_of, self.items - self._plain_cells))
        counts[Type.NUMBER] += len(self._plain_cells)
        return counts
