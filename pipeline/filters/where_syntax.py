"""Reading the text of a filter into a tree of tests.

The reading depends on the names of the columns and never on their cells. A value without quotes ends only at an `and`
or an `or` that a test of a known column follows, so `title=Tom and Jerry in Paris` is one test.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from framebank.errors import UsageError
from framebank.pipeline.filters.quantities import read_date, read_number
from framebank.spelling import option

MAX_CHARACTERS = 100_000
MAX_TESTS = 100
MAX_NESTING = 20
_MAX_NAME_CHARACTERS = 200
"""A longer name of a column needs quotes."""

_FLAGS = re.IGNORECASE | re.DOTALL
_QUOTED = re.compile(r""""(?:[^"]|"")*+"|'(?:[^']|'')*+'|`[^`]*+`|[“„”«][^“„”«»]*+[”“»]|[‘‚’][^‘‚’]*+[’‘]""")  # noqa: RUF001
_ORDER = r"<=|>=|<(?!>)|>|≤|≥"
_OPERATOR = re.compile(
    rf"(?P<symbol>!=|<>|==|=|≠|{_ORDER})|(?<=[\s\"'`])(?P<word>(?:not\s++)?(?:in|between|i?like|contains)|is)(?![\w-])",
    _FLAGS,
)
_CHAIN = re.compile(rf"([\d.+-][^<>=≤≥]{{0,50}}+)({_ORDER})([^<>=≤≥]{{1,{_MAX_NAME_CHARACTERS}}}+)({_ORDER})")
_AND = re.compile(r"and(?!\w)|&&?", _FLAGS)
_OR = re.compile(r"or(?!\w)|\|\|?", _FLAGS)
_NOT = re.compile(r"not(?=[\s(])|!(?!=)", _FLAGS)
_OPENINGS = re.compile(rf"(?:\s*+(?:\(|{_NOT.pattern})){{0,{MAX_NESTING + 1}}}+\s*+", _FLAGS)
_NULL = re.compile(r"(not\s++)?(?:null|none|empty)\b", _FLAGS)
_SPACE = re.compile(r"\s*+")
# A lone `&` or `|` joins tests only between spaces, since URLs have them.
_VALUE_BREAK = re.compile(r"(?P<joiner>(?<=\s)(?:(?:and|or)(?=[\s(])|[&|](?=\s))|&&|\|\|)|[()\[\],]", _FLAGS)
_JOINER = re.compile(r"(?<=\s)(?:and|or)(?!\w)|[&|]", _FLAGS)
_BOUND = re.compile(rf"(?:(?!{_JOINER.pattern})[^)])*+", _FLAGS)
# A text in quotes is matched so as to pass over it, and so is a value such as `?page=` or `YWJj==`.
_BARE_SIGN = re.compile(
    rf"(?<![^\s=(\[,])(?:{_QUOTED.pattern})|(?:!=|<>|==|=|≠)(?:(?P<sign>\s*+(?=\Z|\)|&&|\|\|)|\s++(?={_JOINER.pattern}))|[^\s\"'&|]*+)",
    _FLAGS,
)
_SAME_AS = {"==": "=", "<>": "!=", "≠": "!=", "≤": "<=", "≥": ">="}
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}
_FORMS = "a test is COLUMN=VALUE, with one of !=, <, <=, > and >= for the =, or COLUMN in A,B"


class Value(NamedTuple):
    """A value, or the name of a column."""

    text: str
    is_quoted: bool = False
    onward: str = ""
    """The filter's text from the value's start on, if the value has no quotes and is not the filter's end."""


@dataclass(frozen=True, eq=False)
class Condition:
    """One test of one column."""

    text: str
    """The whole filter that the test is part of."""
    column: Value
    is_negated: bool


@dataclass(frozen=True, eq=False)
class Among(Condition):
    """`=`, `!=` and `in`."""

    values: list[Value]


@dataclass(frozen=True, eq=False)
class Within(Condition):
    """`<`, `<=`, `>`, `>=` and `between`."""

    bounds: list[tuple[str, str]]
    """Each operator with its value."""


@dataclass(frozen=True, eq=False)
class IsNull(Condition):
    """`is null`."""


class Group(NamedTuple):
    """Tests or groups that are joined by `and`, if `needs_all`, or else by `or`."""

    needs_all: bool
    operands: "list[Group | Condition]"


def conditions_in(tree: Group | Condition) -> Iterator[Condition]:
    if isinstance(tree, Condition):
        yield tree
    else:
        for operand in tree.operands:
            yield from conditions_in(operand)


def shortened(text: str) -> str:
    return text if len(text) <= 200 else f"{text[:200]}..."


def refusal(text: str, reason: str) -> UsageError:
    return UsageError(f"{option('where')} {shortened(text.strip()) or repr(text)}: {reason}")


def quoted(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'


def parse(text: str, is_column: Callable[[str], bool]) -> Group | Condition:
    """Return the tree of a text. `not` is moved down to the tests. A test's column need not exist."""
    if len(text) > MAX_CHARACTERS:
        raise refusal(text, f"a filter may have at most {MAX_CHARACTERS:,} characters")
    return _Parser(text, is_column).whole()


def check_syntax(text: str) -> None:
    """Refuse a text that is malformed, as far as that shows without the names of the columns."""

    class NeedsColumns(Exception):
        pass

    def is_column(_: str) -> bool:
        raise NeedsColumns

    with suppress(NeedsColumns):
        parse(text, is_column)


def lacks_a_value(text: str) -> bool:
    """Tell whether a sign for equality has no value after it, as in `team!=` or `team= or year>2020`."""
    return any(match["sign"] is not None for match in _BARE_SIGN.finditer(text))


def _unquoted(text: str) -> str:
    return text[1:-1].replace(text[0] * 2, text[0]) if text[0] in "\"'" else text[1:-1]


class _Parser:
    """Recursive descent, in which `and` binds tighter than `or`."""

    def __init__(self, text: str, is_column: Callable[[str], bool]) -> None:
        self._text, self._is_column = text, is_column
        self._at = self._open_parentheses = self._tests = 0

    def whole(self) -> Group | Condition:
        tree = self._any(False, 0)
        if self._next():
            raise self._expected("`and` or `or`")
        return tree

    def _any(self, is_negated: bool, depth: int) -> Group:
        alternatives: list[Group | Condition] = []
        while not alternatives or self._take(_OR):
            operands = [self._operand(is_negated, depth)]
            while self._take(_AND):
                operands.append(self._operand(is_negated, depth))
            alternatives.append(Group(not is_negated, operands))
        return Group(is_negated, alternatives)

    def _operand(self, is_negated: bool, depth: int) -> Group | Condition:
        if depth > MAX_NESTING:
            raise refusal(self._text, f"parentheses and `not` may be nested at most {MAX_NESTING} deep")
        if self._take_character("("):
            self._open_parentheses += 1
            tree = self._any(is_negated, depth + 1)
            if not self._take_character(")"):
                raise self._expected("`)`")
            self._open_parentheses -= 1
            return tree
        # A column can be called `not checked`.
        if _NOT.match(self._text, self._at) and not self._is_test_at(self._at):
            self._take(_NOT)
            return self._operand(not is_negated, depth + 1)
        self._tests += 1
        if self._tests > MAX_TESTS:
            raise refusal(self._text, f"a filter may have at most {MAX_TESTS} tests. For many values, use `in`")
        return self._chain(is_negated) or self._test(is_negated)

    def _chain(self, is_negated: bool) -> Within | None:
        """Read `10<views<100`."""
        if not (chain := self._chain_at(self._at)):
            return None
        first, second = (_SAME_AS.get(sign, sign) for sign in (chain[2], chain[4]))
        if first[0] != second[0]:
            raise refusal(self._text, "the two signs of a range must point the same way, as in 10<views<100")
        name, self._at = chain[3].strip(), chain.end()
        column = Value(_unquoted(name), True) if _QUOTED.fullmatch(name) else Value(name)
        bounds = [(_MIRRORED[first], self._checked(chain[1].strip(), column)), (second, self._bound(column))]
        return Within(self._text, column, is_negated, bounds)

    def _test(self, is_negated: bool) -> Condition:
        if not (heads := self._heads(self._at)):
            raise self._expected("a test", f"; {_FORMS}")
        # Of `time` and `time in seconds`, the longer name is meant.
        known = [head for head in heads if self._is_column(head[0].text)] if len(heads) > 1 else heads
        column, operator = known[-1] if known else heads[0]
        self._at = operator.end()
        if operator["symbol"] and self._text.startswith(("<", ">", "="), self._at):
            raise refusal(self._text, f"{operator[0]}{self._text[self._at]} is no operator; {_FORMS}")
        *negation, sign = _SAME_AS.get(operator[0], operator[0]).lower().split()
        is_negated ^= bool(negation) or sign == "!="
        if sign in ("=", "!="):
            return Among(self._text, column, is_negated, [self._value("")])
        if sign == "in":
            return Among(self._text, column, is_negated, self._list())
        if sign in _MIRRORED:
            return Within(self._text, column, is_negated, [(sign, self._bound(column))])
        if sign == "between":
            low = self._bound(column)
            if not self._take(_AND):
                raise self._expected("the `and` of `between`")
            return Within(self._text, column, is_negated, [(">=", low), ("<=", self._bound(column))])
        if sign == "is" and (null := self._take(_NULL)):
            return IsNull(self._text, column, is_negated ^ bool(null[1]))
        raise refusal(self._text, f"`{sign}` cannot be used so; {_FORMS}")

    def _heads(self, at: int) -> list[tuple[Value, re.Match[str]]]:
        """Return each column, with its operator, that a test at this place can begin with."""
        name = _QUOTED.match(self._text, at)
        if name and (operator := _OPERATOR.match(self._text, self._after(_SPACE, name.end()))):
            return [(Value(_unquoted(name[0]), True), operator)]
        heads = []
        # The search goes a little further than a name may, so that it cuts no operator in two.
        for operator in _OPERATOR.finditer(self._text, at, at + _MAX_NAME_CHARACTERS + 20):
            if operator.start() > at + _MAX_NAME_CHARACTERS:
                break
            if column := self._text[at : operator.start()].strip():
                heads.append((Value(column), operator))
            if operator["symbol"]:
                break
        return heads

    def _chain_at(self, at: int) -> re.Match[str] | None:
        chain = _CHAIN.match(self._text, at)
        if not chain or _JOINER.search(chain[3]):
            return None
        return chain if read_number(first := chain[1].strip()) or read_date(first) else None

    def _is_test_at(self, at: int) -> bool:
        return bool(self._chain_at(at)) or any(self._is_column(column.text) for column, _ in self._heads(at))

    def _is_operand_at(self, at: int) -> bool:
        opened = self._after(_OPENINGS, at)
        is_too_deep = self._after(_OPENINGS, opened) > opened
        return is_too_deep or any(map(self._is_test_at, {self._after(_SPACE, at), opened}))

    def _list(self) -> list[Value]:
        closer = ")" if self._take_character("(") else "]" if self._take_character("[") else ""
        values = [self._value(f",{closer}")]
        while self._take_character(",") and not (closer and self._next() == closer):
            values.append(self._value(f",{closer}"))
        if closer and not self._take_character(closer):
            raise self._expected(f"`{closer}`")
        if any(not (value.text or value.is_quoted) for value in values):
            raise refusal(self._text, 'a value is missing from the list. For an empty cell, write ""')
        if any(value.text == "000" and not value.is_quoted for value in values[1:]):
            raise refusal(self._text, "commas part the values of a list, so write 1000 and not 1,000")
        if not closer and len(values) == 1 and "," in values[0].text:
            raise refusal(self._text, 'put each value in quotes of its own, as in ("a", "b")')
        return values

    def _value(self, stops: str) -> Value:
        """Read a value, which also ends at any of the characters in `stops`."""
        start = self._after(_SPACE, self._at)
        if text := _QUOTED.match(self._text, start):
            self._at = text.end()
            # Otherwise the quotes are part of a longer value, as in `"Heroes" live`.
            if self._next() in ("", ")", *stops) or any(word.match(self._text, self._at) for word in (_AND, _OR)):
                return Value(_unquoted(text[0]), True)
        self._at = self._end_of_value(start, stops + ")" * bool(self._open_parentheses))
        onward = self._text[start : self._at + _MAX_NAME_CHARACTERS] if self._at < len(self._text) else ""
        return Value(self._text[start : self._at].strip(), False, onward)

    def _end_of_value(self, start: int, stops: str) -> int:
        brackets = 0
        for mark in _VALUE_BREAK.finditer(self._text, start):
            if mark["joiner"]:
                if self._is_operand_at(mark.end()):
                    return mark.start()
            elif mark[0] in stops and not brackets:
                return mark.start()
            elif mark[0] != ",":
                brackets = max(0, brackets + (1 if mark[0] in "([" else -1))
        return len(self._text)

    def _bound(self, column: Value) -> str:
        if text := self._take(_QUOTED):
            return self._checked(_unquoted(text[0]), column)
        start, self._at = self._at, self._after(_BOUND, self._at)
        return self._checked(self._text[start : self._at].strip(), column)

    def _checked(self, bound: str, column: Value) -> str:
        quantity = read_number(bound) or read_date(bound)
        if quantity and not quantity.is_ambiguous:
            return bound
        problem = "can be read in two ways" if quantity else "is neither a number nor a date"
        raise refusal(
            self._text,
            f"{shortened(bound)!r} {problem}, so it cannot be compared with the column {column.text!r}. "
            "Write a number like 1000 or 12.5, or a date like 2024-03-05, and join tests with `and` or `or`",
        )

    def _after(self, pattern: re.Pattern[str], at: int) -> int:
        match = pattern.match(self._text, at)
        return match.end() if match else at

    def _next(self) -> str:
        """Pass over spaces, and return the next character, or "" at the end."""
        self._at = self._after(_SPACE, self._at)
        return self._text[self._at : self._at + 1]

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        self._next()
        if match := pattern.match(self._text, self._at):
            self._at = match.end()
        return match

    def _take_character(self, character: str) -> bool:
        is_next = self._next() == character
        self._at += is_next
        return is_next

    def _expected(self, what: str, advice: str = "") -> UsageError:
        place = f"at {shortened(self._text[self._at :])!r}" if self._next() else "at the end"
        return refusal(self._text, f"{what} is expected {place}{advice}")
