"""`--where` against an evaluation of typed tables, which shares no code with it.

FRAMEBANK_FILTER_EXAMPLES sets how many examples each property gets.
"""

import datetime
import json
import operator
import os
import re
from contextlib import suppress
from decimal import Decimal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from framebank.errors import UsageError
from framebank.pipeline.filters.conditions import equality
from tests.pipeline.filters.filtering import passing_cells, passing_rows

examples = settings(max_examples=int(os.environ.get("FRAMEBANK_FILTER_EXAMPLES", "150")))
RANDOMS = st.randoms(use_true_random=True)

ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
TITLES = ["Tom and Jerry", "Tom", "War or Peace", "[Official] trailer", "a=b&views=2", "Up (2009)", "It's", "007", "7"]
TAGS = ["sea", "sky", "a dog"]
DAY_FORMS = ["%Y-%m-%d", "%Y%m%d", "%d.%m.%Y", "%Y/%m/%d", "%Y-%m-%dT23:30:00-05:00", "%b %d, %Y"]


def typed_row(random):
    row = {
        "views": random.choice([0, 5, 9, 10, 50, 100, 2024, -3]),
        "unit price": Decimal(random.randrange(-20, 400, 25)) / 10,
        "day": datetime.date(random.randint(2023, 2025), random.choice([1, 3, 12]), random.choice([1, 5, 31])),
        "title": random.choice(TITLES),
        "tags": random.sample(TAGS, random.randint(1, 3)),
    }
    return {name: None if random.random() < 0.15 else value for name, value in row.items()}


def as_stored(row, random):
    writers = {
        "views": lambda number: random.choice([str(number), f"{number}.0"]),
        "unit price": lambda number: random.choice([str(number), f"{number:.2f}", f"{number:e}"]),
        "day": lambda day: day.strftime(random.choice(DAY_FORMS)),
        "title": str,
        "tags": lambda tags: random.choice([json.dumps(tags), str(tags), str(tuple(tags)), str(np.array(tags))]),
    }
    missing = {name: "" if name in ("title", "tags") else random.choice(["", "n/a", "NaN", "None"]) for name in row}
    return {name: missing[name] if value is None else writers[name](value) for name, value in row.items()}


def typed_value(name, rows, random):
    """Return a value's text, the value, and the function that gives what a cell has to compare with it."""
    while (value := typed_row(random)[name]) is None:
        pass
    if name == "day":
        size = random.randint(1, 3)
        form = random.choice([["%Y"], ["%Y-%m", "%Y/%m"], DAY_FORMS[:4]][size - 1])
        return value.strftime(form), value.timetuple()[:size], lambda day: [day.timetuple()[:size]]
    if name in ("title", "tags"):
        value = value if name == "title" else value[0]
        is_held = any(value in ([row[name]] if name == "title" else row[name] or []) for row in rows)
        if value.isdigit() and not is_held:  # a spelling that no cell has is in doubt
            return typed_value(name, rows, random)
        text = random.choice([f'"{value}"', f"“{value}”", "'" + value.replace("'", "''") + "'"] + [value] * 3 * is_held)
        return text, value, lambda cell: [cell] if name == "title" else cell
    return str(value), value, lambda number: [number]


def typed_filter(rows, random, depth=0):
    """Return a filter's text and its meaning. The text can be an operand of `and`."""

    def word(text):
        return random.choice([text, text.upper(), text.title()])

    if depth < 3 and random.random() < 0.5:
        texts, meanings = zip(
            *(typed_filter(rows, random, depth + 1) for _ in range(random.randint(2, 3))), strict=True
        )
        if random.random() < 0.5:
            text = random.choice([f" {word('and')} ", " && ", "&&"]).join(texts)
            return text, lambda row: all(meaning(row) for meaning in meanings)
        text = random.choice([f" {word('or')} ", " || "]).join(texts)
        return f"({text})" if depth else text, lambda row: any(meaning(row) for meaning in meanings)

    name, space = random.choice(list(rows[0])), random.choice(["", " "])
    forms = ["=", "!=", "in", "not in", "not"] * (name != "unit price") + [*ORDERS, "range"] * (name[0] != "t")
    form, values = random.choice(forms), [typed_value(name, rows, random) for _ in range(2)]
    (first, *_), (second, *_) = values

    def holds(row, compare, number):
        _, value, items = values[number]
        return row[name] is not None and any(compare(item, value) for item in items(row[name]))

    if form in ORDERS:
        return space.join([word(name), form, first]), lambda row: holds(row, ORDERS[form], 0)
    if form == "range":
        text = random.choice([f"{name} {word('between')} {first} and {second}", f"{first}<={name}<={second}"])
        return text, lambda row: holds(row, operator.ge, 0) and holds(row, operator.le, 1)
    if form.endswith("in"):
        listed = random.choice(["({}, {})", "[{},{}]"] + ["{},{}"] * (first[0] != "[")).format(first, second)
        text = f"{name} {word(form)} {listed}"
        return text, lambda row: (holds(row, operator.eq, 0) or holds(row, operator.eq, 1)) == (form == "in")
    sign = random.choice(["!=", "<>"] if form == "!=" else ["=", "=="])
    text = f"{word('not')} " * (form == "not") + space.join([word(name), sign, first])
    return text, lambda row: holds(row, operator.eq, 0) == (form == "=")


@pytest.mark.slow
@examples
@given(RANDOMS)
def test_a_filter_passes_what_its_meaning_does_on_the_typed_table(random):
    # The first titles make that column one of text.
    rows = [typed_row(random) | {"title": title} for title in random.sample(TITLES[:7], 3)]
    rows += [typed_row(random) for _ in range(random.randint(0, 8))]
    stored = [as_stored(row, random) for row in rows]
    for _ in range(5):
        text, meaning = typed_filter(rows, random)
        assert passing_rows(text, stored) == [n for n, row in enumerate(rows) if meaning(row)], text


ROWS = [{"views": views, "team": team} for views in (5, 50, 500) for team in ("ads", "news", "sport")]
SOUND = [
    "views > 10 and views < 100",
    "team = ads or team = news and views >= 50",
    "( team != ads or views <= 5 ) and not team = sport",
    "team not in ( ads , news ) or views in 5 , 50",
    "views between 10 and 100 or team in ads , sport",
    "10 < views < 100 and team != news",
]
WORDS = [*dict.fromkeys(" ".join(SOUND).split()), "abc", ";", "like", "is", "*", "{{", "}}", "'", "yeer"]
_NUMBER, _TEAM = r"\d+", r"(?:ads|news|sport|abc|yeer|like|is|between|in|\d+)"
# A whole test, and the same in Python.
READINGS = [
    (rf"({_NUMBER}) (<=?) views (<=?) ({_NUMBER})|({_NUMBER}) (>=?) views (>=?) ({_NUMBER})", lambda m: m[0]),
    (rf"views ([<>]=?|!=|=) ({_NUMBER})", lambda m: f"views {'==' if m[1] == '=' else m[1]} {m[2]}"),
    (rf"views (not )?between ({_NUMBER}) and ({_NUMBER})", lambda m: f"{m[1] or ''} {m[2]} <= views <= {m[3]}"),
    (rf"team (!?)= ({_TEAM})", lambda m: f"team {m[1] or '='}= {m[2]!r}"),
    (r"(team|views) (!?)=(?= and| or| \)|$)", lambda m: f"{m[1]} {m[2] or '='}= ''"),
    (
        rf"(team|views) (not )?in (?:\( ({_TEAM}(?: , {_TEAM})*)(?: ,)? \)|({_TEAM}(?: , {_TEAM})*))",
        lambda m: f"str({m[1]}) {m[2] or ''} in {(m[3] or m[4]).split(' , ')}",
    ),
]


def strict_reading(text):
    """Return the rows that pass by Python's own grammar, or None if the text is not made of whole tests."""
    tests, text = [], re.sub("' [^']*'", "abc", text)  # whatever is in quotes here, no team has that name

    def put_aside(python):
        tests.append(f"({python})")
        return "T" + "x" * len(tests)

    for pattern, translate in READINGS:
        text = re.sub(rf"(?<!\S)(?:{pattern})(?!\S)", lambda match, f=translate: put_aside(f(match)), text)
    if re.fullmatch(r"((not |\( )*Tx+( \))*( (and|or) |$))+", text):
        with suppress(SyntaxError):
            code = compile(re.sub(r"T(x+)", lambda match: tests[len(match[1]) - 1], text), "filter", "eval")
            return [n for n, row in enumerate(ROWS) if eval(code, dict(row))]
    return None


def readings(words, first=2):
    """Yield what the words can mean. A run of them can be the name of an unknown team, if it names no known thing."""
    yield strict_reading(" ".join(words))
    for start in range(first, len(words)):
        for end in range(start + 1, len(words) + 1):
            run = words[start:end]
            if (
                run != ["abc"]
                and words[start - 1] in ("=", "!=", "in", "(", ",")
                and not set(run) & {*ORDERS, "=", "!="}
            ):
                # `team=ads abc` does ask for a team of that name, but `team!=ads abc` may well be a list.
                is_harmless = words[start - 2 : start] != ["team", "!="] and not {"and", "or", ",", ";"} & set(run)
                if is_harmless or not {"ads", "news", "sport"} & set(run):
                    yield from readings([*words[:start], "abc", *words[end:]], start + 2)


def mangled(random):
    if random.random() < 0.2:
        return ["team", random.choice(["=", "!=", "in"]), *random.choices(WORDS, k=random.randint(1, 5))]
    words = random.choice(SOUND).split()
    for _ in range(random.randint(1, 3)):
        at = random.randrange(len(words))
        words[at : at + random.randint(0, 2)] = random.choices(WORDS, k=random.randint(0, 1))
    return words


@pytest.mark.slow
@examples
@given(RANDOMS)
def test_mangled_text_is_refused_or_means_what_it_says(random):
    stored = [{name: str(value) for name, value in row.items()} for row in ROWS]
    for _ in range(20):
        words = mangled(random)
        with suppress(UsageError):
            passing = passing_rows(" ".join(words), stored)
            meant = strict_reading(" ".join(words))
            assert passing == meant if meant is not None else passing in readings(words), " ".join(words)


@pytest.mark.slow
@examples
@given(st.lists(st.sampled_from([*WORDS, " ", " ", '"', "[", "]", "&", "!"]) | st.text(max_size=3), max_size=12))
def test_any_text_gives_a_result_or_a_refusal(pieces):
    with suppress(UsageError):
        passing = passing_rows("".join(pieces), [{"views": "5", "team": "ads"}, {"views": "5", "team": "ads"}])
        assert passing in ([], [0, 1])
        assert re.search("views|team", "".join(pieces))


CELLS = """7 07 007 7.0 1.1 1.10 12,5 1,000 1000 1e3 50E06 5E07 1:30 90 2024 2024.0 2024-03 2024-03-05 5.3.2024
03/05/2024 2024-03-05T10:00 2023 true TRUE n/a None a b a,b ['a','7'] [7,2024]""".split()  # noqa: SIM905


@pytest.mark.slow
@examples
@given(RANDOMS)
def test_a_filter_means_the_same_once_some_videos_have_gone(random):
    for _ in range(20):
        start = random.randrange(len(CELLS))
        cells = random.sample([*CELLS[max(0, start - 6) : start + 6], "", random.choice(CELLS)], random.randint(2, 6))
        value = random.choice(["{}", '"{}"']).format(random.choice([*cells, random.choice(CELLS)]))
        where = random.choice([f"x{sign}{value}" for sign in ("=", "=", "!=", "<", ">=", " in 7,")] + ["x is null"])
        left = random.sample(cells, random.randrange(len(cells)))
        with suppress(UsageError):
            before = passing_cells(where, cells)
            assert passing_cells(where, left) == [cell for cell in left if cell in before], (where, cells)


TEXTS = st.text(max_size=8) | st.lists(st.sampled_from([*WORDS, " ", '"', "“", "`"]), max_size=6).map("".join)


@examples
@given(TEXTS, st.lists(TEXTS | st.sampled_from(CELLS[:-2]), min_size=1, max_size=6))
def test_equality_passes_exactly_its_cell(column, cells):
    same = [n for n, cell in enumerate(cells) if cell == cells[0]]
    assert passing_rows(equality(column, cells[0]), [{column: cell} for cell in cells]) == same
