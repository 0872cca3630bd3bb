"""The filters that `where` takes, such as `year>=2020 and team in ads,news`, and testing a table's rows with them."""

import functools
import itertools
import re
from collections.abc import Callable, Collection, Container, Iterable, Mapping
from typing import Any

import numpy as np

from framebank.arguments import Where
from framebank.errors import UsageError
from framebank.pipeline.filters.column_types import Column, exact
from framebank.pipeline.filters.comparisons import DOUBT, YES, comparison
from framebank.pipeline.filters.where_syntax import (
    Condition,
    Group,
    check_syntax,
    conditions_in,
    lacks_a_value,
    parse,
    quoted,
    refusal,
    shortened,
)
from framebank.spelling import option

Row = tuple[str, Mapping[str, str]]
"""What a message calls a video, and the video's cells by column."""

Predicate = Callable[[Mapping[str, str]], bool]
"""Tells whether a video with these cells passes."""

_COLUMNS_IN_MESSAGE = 100
_ROWS_AT_ONCE = 4096


class Filter:
    """Tests that must all hold. It is false if there are none."""

    def __init__(self, texts: Iterable[str]) -> None:
        self.texts = tuple(texts)
        """The tests as they were typed."""
        for text in self.texts:
            if not isinstance(text, str):
                raise UsageError(f"{option('where')} takes texts such as 'year>=2020', not {text!r}")
            check_syntax(text)

    def __bool__(self) -> bool:
        return bool(self.texts)

    def require_values(self) -> None:
        """Refuse `team=` and `team!=`, which are what `team!=$TEAM` becomes if the variable is not set."""
        for text in self.texts:
            if lacks_a_value(text):
                raise refusal(text, 'a value is missing. To test for an empty cell, write "" after the sign')

    @property
    def has_negation(self) -> bool:
        """Whether a test may be one that a mistyped value turns into passing everything."""
        return any(re.search(r"!|<>|≠|\bnot\b", text, re.IGNORECASE) for text in self.texts)

    def bind(
        self,
        rows: Iterable[Row],
        holder: object,
        known_columns: Callable[[], Iterable[str]] = tuple,
        quotable: Container[str] | None = None,
    ) -> "BoundFilter":
        """Check the tests against a whole table, which is read once, and return the predicate on a row's columns.

        Whatever is wrong is raised here. `holder` is what a message calls the table. `known_columns` names columns that
        exist although no row may have them. If only some rows will be tested, `quotable` has their names: the others
        count towards the columns' types, but no message quotes them, and their doubtful cells are not refused.
        """
        return BoundFilter(self.texts, Table(rows, self.texts, holder, known_columns), quotable)


def parse_where(where: Where) -> Filter:
    """Read the tests, and raise `UsageError` if one is malformed whatever the columns are called."""
    if isinstance(where, Mapping):
        raise UsageError(f"{option('where')} takes texts such as 'year>=2020', not a mapping")
    return Filter([where] if isinstance(where, str) else where or ())


def equality(column: str, value: str) -> str:
    """Return the text of the test that passes exactly the cells, or the items of lists, that are `value`."""
    is_plain = re.fullmatch(r"(?!\d)\w{1,100}", column)
    return f"{column if is_plain else quoted(column)}={quoted(value)}"


def may_mention(texts: Iterable[str]) -> Callable[[str], bool]:
    """Return the function that is true of each column that these tests name, and maybe of some others."""
    letters = _letters(" ".join(texts))
    return lambda name: _letters(name) in letters


class Table:
    """The names of a table's rows, and the cells of those columns that some texts may mention."""

    def __init__(
        self, rows: Iterable[Row], texts: Iterable[str], holder: object, known_columns: Callable[[], Iterable[str]]
    ) -> None:
        self.row_names: list[str] = []
        self._holder, self._known_columns = holder, functools.cache(lambda: list(known_columns()))
        self._cells: dict[str, list[str]] = {}
        self._seen: dict[str, None] = {}
        self._columns: dict[tuple[str, ...], Column] = {}
        is_mentioned, rows = may_mention(texts), iter(rows)
        while batch := list(itertools.chain.from_iterable(itertools.islice(rows, _ROWS_AT_ONCE))):
            names: list[Any] = batch[::2]
            all_columns: list[Any] = batch[1::2]
            for name in dict.fromkeys(itertools.chain.from_iterable(all_columns)):
                if name not in self._seen and is_mentioned(name):
                    self._cells[name] = [""] * len(self.row_names)
                self._seen[name] = None
            for name, cells in self._cells.items():
                cells += [columns.get(name, "") for columns in all_columns]
            self.row_names += names
        self._plain_names = set(map(_plain, self._seen))

    def serves(self, texts: Iterable[str]) -> bool:
        """Tell whether the table has the cells of every column that these texts may mention."""
        return all(name in self._cells for name in filter(may_mention(texts), self._seen))

    def column(self, spellings: tuple[str, ...]) -> Column:
        if spellings not in self._columns:
            self._columns[spellings] = Column(self._cells_of(spellings))
        return self._columns[spellings]

    def has_column(self, name: str) -> bool:
        return _plain(name) in self._plain_names or _plain(name) in self._plain_known_names

    @functools.cached_property
    def _plain_known_names(self) -> set[str]:
        return set(map(_plain, self._known_columns()))

    def spellings(self, test: Condition) -> tuple[str, ...]:
        """Return the names that a test's column has in the table, the one that was typed first.

        Two manifests may spell one column as `Split` and `split`. A name in quotes is only that spelling, if it exists.
        """
        typed = test.column.text
        if not self.has_column(typed):
            raise _no_column(self._holder, typed, {**self._seen, **dict.fromkeys(self._known_columns())})
        names = sorted((name for name in self._cells if _plain(name) == _plain(typed)), key=lambda name: name != typed)
        if test.column.is_quoted and (typed in self._seen or typed in self._known_columns()):
            return (typed,)
        if len(names) > 1:
            is_filled = np.array([list(map(bool, self._cells[name])) for name in names])
            are_distinct = (is_filled.sum(0) > 1).any()
            if are_distinct and (names[0] != typed or (is_filled.any(0) & ~is_filled[0]).any()):
                choices = " and ".join(map(quoted, names))
                raise refusal(test.text, f"there are the columns {choices}. Write the name of one in those quotes")
        return tuple(names) or (typed,)

    def _cells_of(self, spellings: tuple[str, ...]) -> list[str]:
        columns = [self._cells.get(name) or [""] * len(self.row_names) for name in spellings]
        if len(columns) == 1:
            return columns[0]
        return [next(filter(None, cells), "") for cells in zip(*columns, strict=True)]


class BoundFilter:
    """A filter that suits a table. It is a `Predicate`, and each distinct cell is judged once."""

    def __init__(self, texts: Iterable[str], table: Table, tested: Container[str] | None) -> None:
        self._tree = Group(True, [parse(text, table.has_column) for text in texts])
        self._spellings = {test: table.spellings(test) for test in conditions_in(self._tree)}
        self._columns = {spellings: table.column(spellings) for spellings in self._spellings.values()}
        self._comparisons = {
            test: comparison(test, self._columns[spellings], table.has_column)
            for test, spellings in self._spellings.items()
        }
        self._judges = {test: functools.cache(bound.judge) for test, bound in self._comparisons.items()}

        names, rows = table.row_names, np.arange(len(table.row_names))
        if tested is not None and not all(is_tested := list(map(tested.__contains__, names))):
            names, rows = list(itertools.compress(names, is_tested)), np.flatnonzero(is_tested)
        verdicts = self._verdicts(self._tree, rows)
        if len(doubtful := np.flatnonzero(verdicts == DOUBT)):
            row = rows[doubtful[0]]
            cells = {spellings[0]: column.distinct[column.codes[row]] for spellings, column in self._columns.items()}
            raise self._doubt(self._tree, cells, table.row_names[row])
        self._names, self._passes = names, verdicts == YES

    def __call__(self, columns: Mapping[str, str]) -> bool:
        verdict = self._verdict(self._tree, columns)
        if verdict == DOUBT:
            raise self._doubt(self._tree, columns, "a video")
        return verdict == YES

    def by_name(self) -> Callable[[str], bool]:
        """Return the function that tells whether the row with a name passes. One that the table lacks has no cells."""
        passes = dict(zip(self._names, self._passes.tolist(), strict=True))
        empty_row_passes = functools.cache(lambda: self({}))
        return lambda name: passes[name] if name in passes else empty_row_passes()

    def passing(self, tested: set[str]) -> set[str]:
        """Return the passing names among `tested`, which `bind` got as `quotable`. Rows' names must be distinct."""
        names = set(itertools.compress(self._names, self._passes.tolist()))
        return names | tested.difference(self._names) if len(self._names) < len(tested) and self({}) else names

    def _verdicts(self, tree: Group | Condition, rows: np.ndarray) -> np.ndarray:
        if isinstance(tree, Condition):
            codes = self._columns[self._spellings[tree]].codes[rows]
            is_used = np.bincount(codes) > 0
            by_code = np.zeros(len(is_used), np.int8)
            by_code[is_used] = self._comparisons[tree].judge_all(np.flatnonzero(is_used))
            return by_code[codes]
        operands = (self._verdicts(operand, rows) for operand in tree.operands)
        start = np.full(len(rows), YES * tree.needs_all, np.int8)
        return functools.reduce(np.minimum if tree.needs_all else np.maximum, operands, start)

    def _verdict(self, tree: Group | Condition, columns: Mapping[str, str]) -> int:
        if isinstance(tree, Condition):
            return self._judges[tree](self._cell(tree, columns))
        return (min if tree.needs_all else max)(
            [self._verdict(operand, columns) for operand in tree.operands], default=YES
        )

    def _cell(self, test: Condition, columns: Mapping[str, str]) -> str:
        return next(filter(None, map(columns.get, self._spellings[test])), "")

    def _doubt(self, tree: Group | Condition, columns: Mapping[str, str], video: str) -> UsageError:
        """Return the refusal for the test that leaves a row in doubt."""
        while isinstance(tree, Group):
            tree = next(operand for operand in tree.operands if self._verdict(operand, columns) == DOUBT)
        cell = self._cell(tree, columns)
        held = repr(shortened(cell)) if cell else "an empty cell"
        reason = f"{video} has {held} in the column {tree.column.text!r}, {self._comparisons[tree].doubt(cell)}"
        return refusal(tree.text, reason)


def cell_of(columns: Mapping[str, str], name: str) -> str:
    """Return a column's cell, or "" if it has none. The name's letter case matters only if two columns differ in it."""
    if name in columns:
        return columns[name]
    return next((cell for other, cell in columns.items() if _plain(other) == _plain(name)), "")


def require_column(name: str, known: Collection[str], holder: object) -> None:
    """Raise `UsageError` unless a column is known, in any letter case."""
    if _plain(name) not in map(_plain, known):
        raise _no_column(holder, name, known)


def _no_column(holder: object, name: str, known: Collection[str]) -> UsageError:
    names = ", ".join(itertools.islice(known, _COLUMNS_IN_MESSAGE))
    hint = f"the columns are {names}" if known else "there are none, since no manifest has had other columns"
    return UsageError(f"{holder}: has no column {shortened(name)!r}; {hint}")


def _plain(name: str) -> str:
    return " ".join(exact(name).casefold().split())


def _letters(text: str) -> str:
    """Return a name's letters and digits in lower case, which are the same however it is typed and quoted."""
    return re.sub(r"[^a-z0-9]", "", _plain(text))
