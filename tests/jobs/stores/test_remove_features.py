"""`remove` takes a whole feature at one stroke, and never the last that knows a video."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import framebank
from framebank.errors import FramebankError, UsageError
from framebank.jobs.runners import job
from framebank.pipeline.store.spec import Sampling
from framebank.pipeline.store.store import Store
from tests.pipeline.store.decisions import NUMBERS, columns, extract, make_collection, stored
from tests.pipeline.store.kills import killed_at_each_write
from tests.stores import fill, scenes

pytestmark = pytest.mark.usefixtures("here", "in_process")


@pytest.fixture
def collection(here, in_process):
    make_collection()
    extract("m.csv", model="colour")


def names(store="store"):
    return [feature["name"] for feature in framebank.info(store)["features"]]


def test_the_feature_goes_and_only_its_name_makes_it_again(collection):
    framebank.build_index("store", model="number")
    assert framebank.remove("store", model="number", all=True, dry_run=True).as_json()["changed"] is False
    result = framebank.remove("store", model="number", all=True)
    assert (result.summary(), result.as_json()["changed"]) == ("removed the feature number@1fps", True)
    assert [str(path) for path in Path("store").rglob("number*")] == ["store/retired/number@1fps.json"]
    for name in ("number", "number@1fps"):
        again = framebank.remove("store", model=name, all=True)
        assert (again.as_json()["changed"], again.earlier) == (False, ["number@1fps"])
    with pytest.raises(UsageError, match="has no feature 'numbr'"):
        framebank.remove("store", model="numbr", all=True)
    assert (framebank.extract("m.csv", "store").features, columns("a")["views"]) == (["colour@1fps"], "5")
    assert (extract("m.csv").extracted, stored(), os.listdir("store/retired")) == (3, NUMBERS, [])


def test_the_last_feature_that_knows_a_video_is_refused(collection):
    framebank.remove("store", ["b"], model="colour")
    with pytest.raises(FramebankError, match=r"no other feature keeps the paths of 1 video \(b\)"):
        framebank.remove("store", model="number", all=True)
    assert stored() == NUMBERS


def test_imported_videos_go_with_their_feature_unless_they_have_columns():
    fill("store", "one", scenes(2, 3))
    fill("store", "two", scenes(3, 3))
    shutil.copytree("store", "labelled")
    assert framebank.remove("store", model="two", all=True).ids == ["v0002"]
    framebank.set_metadata({"v0002": {"rights": "ok"}}, "labelled")
    with pytest.raises(FramebankError, match="the columns of 1 video"):
        framebank.remove("labelled", model="two", all=True)


@pytest.mark.parametrize(
    "options",
    [{"model": "one"}, {"model": "one@1fps+2fps"}, {}, {"model": "one@1fps", "ids": []}, {"model": "metadata-columns"}],
)
def test_an_unclear_call_is_refused(options):
    for fps in (1.0, 2.0):
        fill("store", "one", scenes(2, 3), sampling=Sampling("fps", fps))
    framebank.set_metadata({"v0001": {"rights": "ok"}}, "store")
    with pytest.raises(UsageError):
        framebank.remove("store", all=True, **options)
    assert names() == ["one@1fps", "one@2fps"]


def test_a_step_goes_too_and_the_users_own_file_stays():
    fill("store", "one", scenes(2, 3))
    fill("store", "mean", scenes(2, 3), step="light")
    Path("store/light-mean@1fps/notes.txt").write_text("mine")
    assert framebank.remove("store", model="light-mean", all=True).feature == "light-mean@1fps"
    assert (framebank.info("store")["steps"], os.listdir("store/light-mean@1fps")) == ([], ["notes.txt"])


def test_a_kill_leaves_the_feature_whole_or_gone():
    for model, prefix in zip(["one", "one", "two", "two"], "abab", strict=True):
        fill("store", model, scenes(2, 3, prefix=prefix))
    for store in killed_at_each_write(lambda store: framebank.remove(store, model="two", all=True)):
        assert framebank.verify(store).problems == []
        assert [feature["videos"] for feature in framebank.info(store)["features"]] in ([4], [4, 4])
        if names(store) == ["one@1fps"]:
            fill(again := shutil.copytree(store, f"{store}-again"), "two", {"new": np.ones((1, 4))})
            assert Store(again)["two@1fps"].ids == ["new"]
            framebank.compact(store)
            assert not Path(store, "two@1fps").exists()


def test_a_reader_goes_on_and_a_running_job_leaves_nothing(collection, monkeypatch):
    reader, make_runner = Store("store")["number@1fps"], job.LocalRunner

    def remove_and_run(*arguments):
        framebank.remove("store", model="number", all=True)
        return make_runner(*arguments)

    monkeypatch.setattr(job, "LocalRunner", remove_and_run)
    with pytest.raises(FramebankError, match="removed meanwhile"):
        extract("m.csv", redo=True)
    assert (names(), framebank.verify("store").problems) == (["colour@1fps"], [])
    framebank.compact("store")
    assert not Path("store/number@1fps").exists()
    assert reader.read([0]) == [None]
