"""Choosing between the index and exact search."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import framebank
from framebank.index.ann.costs import Work, chosen_parameters
from framebank.index.ann.description import IndexDescription, SearchParameters
from tests.stores import fill, scenes

ONE_QUERY = Work(queries=1, top=100, share=1.0, width=512, is_long_lived=True)


def index_of(rows, units, visited, rescored):
    parameters = SearchParameters(100, visited, candidates=1000, margin=0.1, unit_margin=0.1, rows=rescored)
    sizes = {"subindexes": ["one"], "rows": rows, "units": units, "vectors": rows, "parameters": {"text": parameters}}
    return IndexDescription("", "blend", True, "", 2048, 192, 0, "", rows, "", **sizes)


SHOTS = index_of(2_000_000, 2_000_000, 100, 600)
LONG_VIDEOS = index_of(180_000, 900, 500, 9000)
SMALL = index_of(20_000, 2000, 500, 2000)


@pytest.mark.parametrize(
    ("description", "changes", "is_used"),
    [
        (SHOTS, {}, True),
        (SHOTS, {"is_long_lived": False}, True),
        (SHOTS, {"queries": 100, "top": 1000}, True),
        (SHOTS, {"share": 0.5}, True),
        (SHOTS, {"share": 0.005}, False),
        (SHOTS, {"queries": 100, "top": 100_000}, False),
        (LONG_VIDEOS, {"top": 10}, True),
        (LONG_VIDEOS, {"top": 1000}, False),
        (LONG_VIDEOS, {"queries": 100}, False),
        (LONG_VIDEOS, {"top": 10, "is_long_lived": False}, False),
        (SMALL, {}, False),
        (replace(SHOTS, parameters={}), {}, False),
    ],
)
def test_the_index_is_used_only_where_it_spares_work(monkeypatch, description, changes, is_used):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    assert bool(chosen_parameters(description, "text", ONE_QUERY._replace(**changes), is_loaded=False)) == is_used


def test_more_hits_or_a_filter_take_a_wider_search():
    parameters = SHOTS.parameters["text"]
    assert parameters.scaled(100) == parameters
    for deeper in (parameters.scaled(1000), parameters.scaled(100, share=0.1)):
        assert deeper.lists > parameters.lists
        assert deeper.candidates >= 10 * deeper.top


@pytest.mark.slow
@pytest.mark.usefixtures("here")
def test_a_search_that_does_without_the_index_imports_no_faiss():
    fill("store", "words", scenes(100, 4))
    framebank.build_index("store")
    code = "import framebank, sys; assert framebank.search('a cat', 'store'); sys.exit('faiss' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
