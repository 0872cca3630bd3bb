"""Shots have columns of their own, which hits carry and `--where` tests."""

from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest

import framebank
from framebank.errors import UsageError
from framebank.pipeline.store.decisions.metadata import Metadata
from framebank.pipeline.store.selection import passing, selected_ids
from framebank.pipeline.store.store import Store
from tests.stores import fill

LABELS = """id,label,team,blur
a,good,ads,
b,good,news,
c,,ads,
shota_2,bad,,
shotb_1,bad,,9
shotb_2,bad,,1
"""


@pytest.fixture(autouse=True)
def collection(here):
    rows = {video: np.random.default_rng(0).random((4, 4)) for video in "abcd"}
    fill("store", "shotwise", rows, rows_per_shot=2)
    fill("store", "whole", rows)
    Path("labels.csv").write_text(LABELS)
    framebank.set_metadata("labels.csv", "store")


@pytest.mark.parametrize(
    ("where", "ids", "expected"),
    [
        ("team=ads", None, "a c"),
        ("label=good", None, "shota_1"),
        ("label=bad", None, "b shota_2"),
        ("label!=bad", None, "c d shota_1"),
        ("label=bad and team=ads", None, "shota_2"),
        ("blur>5 or team=ads", None, "a c shotb_1"),
        ("not blur>5", ["b"], "shotb_2"),
        ("label=bad", ["a", "shotb_1", "shotc_1"], "shota_2 shotb_1"),
        ("team=ads", ["shota_2", "shotb_1", "shotc_1"], "shota_2 shotc_1"),
    ],
)
def test_a_video_is_selected_if_all_its_shots_pass_and_otherwise_those_that_do(where, ids, expected):
    store, names = Store("store"), set(expected.split())
    selected_ids(store, None, "team=news")  # what is remembered of another filter changes nothing
    assert selected_ids(store, ids, where) == names
    if ids is None:
        videos = {name for name in names if len(name) == 1}
        assert selected_ids(store, None, where, [store.feature("whole")], may_be_empty=True) == videos
        assert set(filter(passing(store, where), "abcd")) == videos


def test_a_doubtful_cell_is_named_with_its_shot():
    Path("more.csv").write_text("id,blur\nshotb_2,soft\nshota_1,3\n")
    framebank.set_metadata("more.csv", "store")
    with pytest.raises(UsageError, match="the shot shotb_2 of b has 'soft'"):
        selected_ids(Store("store"), None, "blur>5")


def test_hits_and_exports_are_of_the_shots_that_pass():
    hits = framebank.search(np.ones(4), "store", model="shotwise", where="label=bad")
    assert {hit.id: hit.metadata for hit in hits} == {
        "shota_2": {"label": "bad", "team": "ads"},
        "shotb_1": {"label": "bad", "team": "news", "blur": "9"},
        "shotb_2": {"label": "bad", "team": "news", "blur": "1"},
    }
    assert Metadata(Store("store")).of_video_or_shot("shota_2") == {"label": "bad", "team": "ads"}
    assert [hit.id for hit in framebank.search(np.ones(4), "store", model="whole", where="label=bad")] == ["b"]
    assert [line["id"] for line in framebank.list_videos("store", shots=True, where="blur>5")] == ["shotb_1"]
    framebank.export("store", "out.parquet", model="shotwise", where="label=good")
    assert set(pyarrow.parquet.read_table("out.parquet")["id"].to_pylist()) == {"shota_1"}


def test_no_video_is_removed_for_some_of_its_shots():
    assert framebank.remove("store", where="label=bad", model="whole", dry_run=True).ids == ["b"]
    assert framebank.remove("store", where="label=bad").ids == ["b", "shota_2"]
    assert framebank.remove("store", where="label=bad").ids == []
    assert [feature.ids for feature in Store("store").features] == [["a", "c", "d"]] * 2


def test_a_shots_id_never_selects_the_video_that_has_the_same():
    fill("store", "whole", {"shota_2": np.ones((1, 4))})
    assert selected_ids(Store("store"), None, "label=bad") == {"b"}


@pytest.mark.parametrize("name", ["list.csv", "list.jsonl", "list.parquet"])
def test_a_list_that_is_given_back_changes_nothing(name):
    Path("more.csv").write_text("id,Video,duration,note,size\na,x,long,=1+1,1.10\nshota_1,,,'-a,007\n")
    framebank.set_metadata("more.csv", "store")
    for shots in (False, True):
        framebank.list_videos("store", shots=shots, out=name)
        report = framebank.set_metadata(name, "store")
        assert (report.columns, report.unchanged) == ({}, 8 if shots else 4)
