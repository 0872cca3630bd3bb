"""What one test says about one cell: yes, no, or doubt.

The rest of the column can turn an answer into doubt or a refusal, but not yes into no. So a filter does not come to
mean something else once the videos that passed it are removed. The exception is a column that is left with nothing but
numbers such as 20240305, which is then taken for dates.
"""

import bisect
import functools
import itertools
import operator
import re
from collections.abc import Callable, Iterable
from decimal import Decimal

import numpy as np

from framebank.errors import UsageError
from framebank.pipeline.filters.column_types import (
    Column,
    Type,
    exact,
    has_leading_zero,
    is_missing,
    loose,
    whole_number,
)
from framebank.pipeline.filters.quantities import Quantity
from framebank.pipeline.filters.where_syntax import Among, Condition, Value, Within, quoted, refusal, shortened
from framebank.pipeline.sequences import taken

NO, DOUBT, YES = 0, 1, 2
"""In this order, `and` is the minimum and `or` the maximum."""

_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_NULLS = ("null", "none", "nan", "nil", "undefined")
_VERSION = re.compile(r"(\d++)\.[1-9]\d?")
_DIGIT = re.compile(r"\d")
_MONTH_OR_TIME_STAMP = re.compile(r"(?:19|20)\d\d(?:0[1-9]|1[0-2])|[1-9]\d{8}\d?(?:\d{3}){0,3}(?:\.\d+)?")
_TEMPLATE = re.compile(r"\{[\w\s.]*+\}|\{[{%]|\$[{(A-Za-z_]|%(?:\(\w++\))?[sd]\b|^(?:<\w++>|%\w++%|:\w++|\$\d|\?)$")
_OTHER_SYNTAX = re.compile(
    r"""\*|%$|^[%~!<>=^{"'`“”„«‘’]|["`”]$|^(?:not|in|like)\s|(?:^|\s)(?:and|or|&&?|\|\|?)$|^(?:and|or)\s""",  # noqa: RUF001
    re.IGNORECASE,
)
_SIGN = re.compile(r"[<>=≠≤≥]")
_JOINER = re.compile(r"\s(?:and|or)[\s(]|&&|\|\||\s[&|]\s", re.IGNORECASE)
_FURTHER_TEST = re.compile(rf"(?:{_JOINER.pattern})[\s(]{{0,50}}+(\w++)\s*+(?:!=|{_SIGN.pattern})", re.IGNORECASE)
_WORD_END = re.compile(r"(?<=\S)(?=[\s,)\]]|\Z)")
_WORD_OPERATOR = re.compile(r"\s(?:in|between|is|like)\b", re.IGNORECASE)
_SEPARATOR = re.compile(r"""\b(?:and|or|not|nor|xor|but)\b|[,;|&/+()\[\]<>=!≠≤≥#"']""", re.IGNORECASE)


class CellTest:
    """A test, bound to its column. Making one refuses a test that does not suit the column."""

    def __init__(self, test: Condition, column: Column) -> None:
        self.test, self._column, self._name = test, column, shortened(test.column.text)

    def judge(self, cell: str) -> int:
        verdict = self._judge(cell)
        return YES - verdict if self.test.is_negated else verdict

    def judge_all(self, codes: np.ndarray) -> np.ndarray:
        """Judge the cells at these positions among the column's distinct ones."""
        return np.fromiter(map(self.judge, taken(self._column.distinct, codes)), np.int8, len(codes))

    def doubt(self, cell: str) -> str:
        """Say why a cell is in doubt, and what to write instead."""
        raise NotImplementedError

    def _judge(self, cell: str) -> int:
        raise NotImplementedError

    def _mismatch(self, value: str, advice: str = "") -> UsageError:
        reason = f"{shortened(value)!r} cannot be compared with the column {self._name!r}"
        examples = {Type.NUMBER: ". Write a number like 1000 or 12.5", Type.DATE: ". Write a date like 2024-03-05"}
        advice = advice or examples.get(self._column.type, "")
        return refusal(self.test.text, f"{reason}, which holds {self._column.type.value}{advice}")

    def _check_scale(self, value: str) -> None:
        """Refuse a number that is plainly not on the scale of a column of numbers."""
        column = self._column
        if column.type is not Type.NUMBER:
            return
        kind = column.type_of(value)
        if kind is None and all(map(_MONTH_OR_TIME_STAMP.fullmatch, column.items)):
            advice = f" that may be months or time stamps. Write it as they are written, or {value}.0 for the number"
            raise self._mismatch(value, advice)
        if kind is Type.DATE and all(column.type_of(item) is None for item in column.items):
            raise self._mismatch(value, " that look like years. Write a year")
        if value.count(":") == 1 and all(item.count(":") == 2 for item in column.items):
            with_hours = sum(not item.startswith(("0:", "00:")) for item in column.items)
            if 2 * with_hours > len(column.items):
                raise self._mismatch(value, f" with hours, minutes and seconds. Write {value}:00 or 0:{value:0>5}")


def comparison(test: Condition, column: Column, is_column: Callable[[str], bool]) -> CellTest:
    if isinstance(test, Among):
        return _Equality(test, column, is_column)
    return _Ordering(test, column) if isinstance(test, Within) else _Absence(test, column)


class _Absence(CellTest):
    def _judge(self, cell: str) -> int:
        items = self._column.items_of(cell)
        if not all(map(is_missing, items)):
            return NO
        # Among texts, `NA` can be Namibia.
        return YES if not items or self._column.type in (Type.NUMBER, Type.DATE, Type.TRUTH) else DOUBT

    def doubt(self, cell: str) -> str:
        both = f'{self._name} in ("", {quoted(shortened(cell))})'
        return f'which may be a value or the lack of one. Write {self._name}="" for empty cells alone, or {both}'


class _Ordering(CellTest):
    def __init__(self, test: Within, column: Column) -> None:
        super().__init__(test, column)
        self._bounds = []
        for sign, value in test.bounds if column.type is not Type.NOTHING else ():
            if column.type in (Type.TEXT, Type.TRUTH):
                raise self._mismatch(value, ". Only numbers and dates have an order; use =, != or `in`")
            if not (bound := column.quantity(value)):
                raise self._mismatch(value)
            self._check_scale(value)
            self._check_version(value)
            # A moment is compared in UTC. A day is the day that the cell names, whatever its zone.
            is_moment = column.type is Type.DATE and bound.low == bound.high
            bound = bound.in_utc()
            self._bounds.append((_ORDERS[sign], bound.low if sign in ("<", ">=") else bound.high, is_moment))

    def judge_all(self, codes: np.ndarray) -> np.ndarray:
        if self._column.type is not Type.NUMBER or not self._bounds:
            return super().judge_all(codes)
        # Rounding keeps the order, so floats decide wherever they differ.
        numbers = self._column.plain_numbers[codes]
        holds, is_open = np.ones(len(codes), bool), np.isnan(numbers)
        for compare, limit, _ in self._bounds:
            rounded = float(Decimal(limit))
            holds &= compare(numbers, rounded)
            is_open |= numbers == rounded
        verdicts = np.where(holds != self.test.is_negated, YES, NO).astype(np.int8)
        verdicts[is_open] = super().judge_all(codes[is_open])
        return verdicts

    def _check_version(self, value: str) -> None:
        """Refuse `<1.9` where 1.10 stands beside 1.2, since a program that writes numbers would not spell them so."""
        version, items = _VERSION.fullmatch(value), self._column.items
        if version and f"{version[1]}.10" in items and any(f"{version[1]}.{minor}" in items for minor in range(2, 10)):
            raise self._mismatch(
                value, f" that may be versions. List those with `in`, or write {value}00 for the number"
            )

    def _judge(self, cell: str) -> int:
        verdicts = [self._judge_item(item) for item in self._column.items_of(cell) if not is_missing(item)]
        # Under `not`, SQL leaves a missing value out and pandas takes it in.
        return max(verdicts) if verdicts else DOUBT if self.test.is_negated else NO

    def _judge_item(self, item: str) -> int:
        if not (self._bounds and (quantity := self._column.quantity(item))):
            return DOUBT
        verdict = YES
        for compare, limit, is_moment in self._bounds:
            offset = quantity.utc_offset if is_moment else 0
            low, high = (quantity.low - offset, quantity.high - offset) if offset else quantity[:2]
            verdict = min(verdict, compare(low, limit) + compare(high, limit))
        return verdict

    def doubt(self, cell: str) -> str:
        items = [item for item in self._column.items_of(cell) if not is_missing(item)]
        if not items:
            advice = f"Add `and {self._name} is not null`, or `or {self._name} is null`"
            return f"which `not` may take in or leave out. {advice}"
        problem = "could lie on either side of the value"
        if not all(map(self._column.quantity, items)):
            problem = "is not a date" if self._column.type is Type.DATE else "is not a number"
        return f"which {problem}. Correct the cell, or leave it out with `and {self._name}!={quoted(shortened(cell))}`"


class _Equality(CellTest):
    """A value in quotes is exactly that text. One without is also the same whole number, or the same date."""

    def __init__(self, test: Among, column: Column, is_column: Callable[[str], bool]) -> None:
        super().__init__(test, column)
        self._is_column = is_column
        self._takes_empty = any(not value.text for value in test.values)
        values = [value for value in test.values if value.text]
        absent = [value for value in values if not self._is_held(value)]
        self._check_ends(values)
        for value in absent:
            self._check_absent(value)
        self._exact = {exact(value.text) for value in values if value.is_quoted}
        self._alike = _Alike((value.text for value in values if not value.is_quoted), column)
        # A value that no cell has may be meant in another spelling, so cells with such a spelling are in doubt.
        self._alike_absent = _Alike((value.text for value in absent if value.is_quoted), column)
        self._absent_numbers = {
            number: value.text for value in absent for number in (column.number(value.text) or ())[:2]
        }
        self._may_mean_empty = any(not value.is_quoted and value.text.lower() in _NULLS for value in absent)

    def _judge(self, cell: str) -> int:
        items = self._column.items_of(cell)
        if items != (cell,) and cell and (exact(cell) in self._exact or loose(cell) in self._alike.texts):
            return YES
        if not items:
            return YES if self._takes_empty else DOUBT if self._may_mean_empty else NO
        return max(map(self._judge_item, items))

    def _judge_item(self, item: str) -> int:
        if exact(item) in self._exact:
            return YES
        return self._alike.judge(item) or min(self._alike_absent.judge(item), DOUBT) or self._judge_spelling(item)

    def _judge_spelling(self, item: str) -> int:
        """Doubt an item that is a wanted number in another spelling: `12.50` is the price 12.5, but not the version.

        With a leading zero it is a code and differs, except under `!=`, where that reading would pass every row.
        """
        for number in (self._column.number(item) or ())[:2] if self._absent_numbers else ():
            value = self._absent_numbers.get(number)
            if value and (self.test.is_negated or not (has_leading_zero(item) or has_leading_zero(value))):
                return DOUBT
        return NO

    def doubt(self, cell: str) -> str:
        sign = "!=" if self.test.is_negated else "="
        item = next((item for item in self._column.items_of(cell) if self._judge_item(item) == DOUBT), "")
        return (
            f"which may or may not be what is meant. {self._name}{sign}{quoted(shortened(item))} is exactly that, "
            "and `between` compares numbers and dates however they are spelt"
        )

    def _is_held(self, value: Value) -> bool:
        return self._column.holds(value.text, is_exact=value.is_quoted)

    def _check_ends(self, values: list[Value]) -> None:
        """Refuse a value that was ended at a comma or an `and`, where a cell goes on as the filter does."""
        most_words = None if len(values) <= 100 else 4  # which keeps a long list quick
        for value in values:
            for end in itertools.islice(_WORD_END.finditer(value.onward, len(value.text) + 1), most_words):
                longer = value.onward[: end.end()]
                if self._is_held(Value(longer)):
                    advice = f"Put the value in quotes: {quoted(shortened(longer))} or {quoted(shortened(value.text))}"
                    raise refusal(self.test.text, f"it is unclear where the value for {self._name!r} ends. {advice}")

    def _check_absent(self, value: Value) -> None:
        """Refuse a value that no cell has, if it is of another type or looks like more than a value."""
        column, text = self._column, value.text
        lacks = f"the column {self._name!r} has no cell {shortened(text)!r}"
        if not value.is_quoted and (other := column.in_any_case.get(text.casefold())):
            raise refusal(
                self.test.text, f"{lacks}, but has {shortened(other)!r}. Write that, or {quoted(shortened(text))}"
            )
        if _TEMPLATE.search(text):
            raise refusal(self.test.text, f"{lacks}, which looks like a template that was not filled in")
        if self.test.is_negated and not value.is_quoted and text.lower() in _NULLS:
            raise refusal(self.test.text, f"{lacks}. For cells that are not empty, write `{self._name} is not null`")
        if not value.is_quoted and (further := _FURTHER_TEST.search(text)) and not self._is_column(further[1]):
            raise refusal(self.test.text, f"there is no column {shortened(further[1])!r}, and {lacks}")
        if not (value.is_quoted or column.date(text)) and self._is_more_than_a_value(text):
            sign = "not in" if self.test.is_negated else "in"
            raise refusal(
                self.test.text,
                f"{lacks}. Write `{self._name} {sign} A,B` for several values, join whole tests with `and` or `or`, "
                f"or put a text in quotes: {quoted(shortened(text))}. There are no wildcards",
            )
        if column.type in (Type.NUMBER, Type.DATE):
            quantity = column.quantity(text)
            # Among 12, 13 and A5, it is fair to ask for B7.
            is_fair = column.has_text and not self.test.is_negated and not quantity
            if (not quantity or quantity.is_ambiguous) and not is_fair:
                raise self._mismatch(text, f". For empty cells, write `{self._name} is null`" * is_missing(text))
            self._check_scale(text)
        elif column.type is not Type.NOTHING:
            is_truth = column.type_of(text) is Type.TRUTH
            if not column.has_truths if is_truth else column.type is Type.TRUTH:
                raise self._mismatch(text)

    def _is_more_than_a_value(self, text: str) -> bool:
        """Tell whether a text looks like several values, a further test, or another language's syntax."""
        if _OTHER_SYNTAX.search(text) or (_SIGN.search(text) and len(text.split()) > 1):
            return True
        if _JOINER.search(text) and _WORD_OPERATOR.search(text):
            return True
        fragments = [fragment for fragment in map(str.strip, _SEPARATOR.split(text)) if fragment]
        has_separators = fragments != [text]
        if has_separators and self._column.type in (Type.NUMBER, Type.DATE) and not self._column.number(text):
            return True
        words = {word for fragment in fragments for word in fragment.split()}
        held = {word for word in words.union(fragments) if self._is_held(Value(word))}
        names = set(filter(self._is_column, words.union(fragments)))
        if has_separators or self.test.is_negated:
            return bool(held or names)
        # `label=hot dog` is a fair question beside the label `dog`, and the worst that it can do is pass nothing.
        return text in names or words <= held or bool(held and names)


class _Alike:
    """Finds the items that are one of some values, but for spaces, a whole number's `.0`, or a date's spelling."""

    def __init__(self, values: Iterable[str], column: Column) -> None:
        self._column = column
        self.texts = set(map(loose, values))
        self._whole_numbers = set(filter(None, map(whole_number, self.texts)))
        self._dates = {text: date for text in self.texts if (date := column.date(text)) and not date.is_ambiguous}

    def judge(self, item: str) -> int:
        if not self.texts:
            return NO
        if loose(item) in self.texts:
            return YES
        column = self._column
        if self._whole_numbers and whole_number(item) in self._whole_numbers:
            return YES if column.type in (Type.NUMBER, Type.DATE) and not column.has_codes else DOUBT
        if not self._dates or (column.type is Type.NUMBER and column.number(item)):
            return NO
        if date := column.date(item):
            periods, moments = self._edges
            verdict = max(_lies_in(date, periods), _lies_in(date.in_utc(), moments))
            return verdict if column.type is Type.DATE else DOUBT if verdict == YES else NO
        return DOUBT if column.type is Type.DATE and _DIGIT.search(item) else NO

    @functools.cached_property
    def _edges(self) -> tuple[list[Decimal | int], list[Decimal | int]]:
        dates = self._dates.values()
        periods = _edges_of(date for date in dates if date.low < date.high)
        return periods, _edges_of(date.in_utc() for date in dates if date.low == date.high)


def _edges_of(dates: Iterable[Quantity]) -> list[Decimal | int]:
    """Return the start and the end of each stretch of time that these dates cover, as one sorted list."""
    edges: list[Decimal | int] = []
    for date in sorted(dates):
        if edges and date.low <= edges[-1]:
            edges[-1] = max(edges[-1], date.high + 1)
        else:
            edges += [date.low, date.high + 1]
    return edges


def _lies_in(date: Quantity, edges: list[Decimal | int]) -> int:
    passed = bisect.bisect_right(edges, date.low)
    return DOUBT if passed != bisect.bisect_right(edges, date.high) else YES if passed % 2 else NO
