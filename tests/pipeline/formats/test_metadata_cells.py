"""The items of cells that are lists."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from framebank.heads.datasets.captions import read_captions
from framebank.pipeline.formats.metadata_cells import values_in

WRITERS = [
    json.dumps,
    str,
    lambda items: str(tuple(items)),
    lambda items: str(np.array(items)),
    lambda items: repr(np.array(items)),
    lambda items: repr(np.array(items, object)),
    lambda items: str(list(np.array(items))),
]


@given(st.lists(st.text(st.characters(min_codepoint=1), max_size=30), min_size=1), st.sampled_from(WRITERS))
def test_texts_come_back_from_a_list_however_it_was_written(items, write):
    assert values_in(write(items)) == [item.strip() for item in items]


@pytest.mark.parametrize(
    ("cell", "items"),
    [
        ("[]", []),
        ("[1.10, 2]", ["1.10", "2"]),
        ("[ 1 20]", ["1", "20"]),
        ("(1, 2)", ["1", "2"]),
        ("{'sea', 'sky'}", ["sea", "sky"]),
        ("['a', nan, None, True]", ["a", "", "", "true"]),
        ('[{"a": 1.5}]', ['{"a": 1.5}']),
    ],
)
def test_other_items(cell, items):
    assert values_in(cell) == items


@pytest.mark.parametrize(
    "cell",
    ["[Official] trailer", "[Music]", "[4K] [HD]", "(2019)", "('a')", "(1,234)", "[007]", "['a'] b", "{'a': 1}", "()"],
)
def test_a_text_in_brackets_stays_text(cell):
    assert values_in(cell) == [cell]


def test_a_long_or_deep_cell_that_is_no_list_stays_text():
    for cell in ("[" * 100_000, "[" + "'a', " * 100_000, "[" + "1 " * 100_000 + "x]", "[" + " " * 100_000 + "x]"):
        assert values_in(cell) == [cell]


def test_a_table_of_captions_may_hold_lists(tmp_path):
    (tmp_path / "captions.csv").write_text("""video,caption\na,"['a dog', 'it runs']"\nb,[Music] a band\n""")
    assert read_captions(tmp_path / "captions.csv") == [("a", "a dog"), ("a", "it runs"), ("b", "[Music] a band")]
