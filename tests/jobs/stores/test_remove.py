"""A removal says what it takes, survives a kill, and holds until `restore`."""

import itertools
import json
import os
import shutil
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import framebank
from framebank.cli import app
from framebank.errors import FramebankError
from framebank.pipeline.store.changes import Since
from framebank.pipeline.store.decisions.removals import standing_removals
from framebank.pipeline.store.store import Store
from tests.pipeline.store.decisions import NUMBERS, columns, extract, extract_table, make_collection, shards, stored
from tests.videos import write_video

pytestmark = pytest.mark.usefixtures("collection")
WITHOUT_C = {"a": 100, "b": 200}


@pytest.fixture
def collection(here, in_process):
    make_collection()


@pytest.mark.slow
def test_the_command_lists_what_goes_and_a_dry_run_writes_nothing(command):
    before = shards()
    result = command("remove", "--store=store", "--where=views>10", "--dry-run")
    assert (result.stdout, result.stderr, shards()) == ("b\nc\n", "would remove 2 videos (b, c)\n", before)
    assert command("remove", "c", "--store=store").stderr == "removed 1 video (c)\n"
    result = json.loads(command("remove", "b", "c", "--store=store", "--json").stdout)
    assert (result["removed"], result["removed_earlier"], stored()) == (["b"], ["c"], {"a": 100})


@pytest.mark.slow
def test_the_same_call_finishes_a_removal_that_was_killed_at_any_write():
    extract_table("consent.csv", "id,path,consent\nc,v/three.mp4,no\n", model=["number", "colour"])
    for writes in itertools.count():
        store, done, rename = shutil.copytree("store", f"store{writes}"), itertools.count(), os.replace

        def failing_rename(source, target, done=done, writes=writes, rename=rename):
            if next(done) >= writes:
                raise OSError("full disk")
            rename(source, target)

        try:
            with mock.patch.object(os, "replace", failing_rename):
                framebank.remove(store, where="consent=no")
            break
        except FramebankError:
            framebank.remove(store, where="consent=no")
        assert (stored(store), columns("c", store)) == (WITHOUT_C, {})
        assert [feature["videos"] for feature in framebank.info(store)["features"]] == [0, 2]
    assert writes > 6


@pytest.mark.parametrize(
    "test", ["rights!=", "rights=OK", "rights!=okk", "views<None", "views>10,views<100", "views<{{ limit }}", ""]
)
def test_a_mistaken_filter_removes_nothing(test):
    with pytest.raises(framebank.UsageError):
        framebank.remove("store", where=test)
    assert framebank.remove("store", where="views>10 and views<100").ids == ["b"]


def test_a_compaction_frees_the_columns_too():
    extract_table("names.csv", "id,path,name\nc,v/three.mp4,Personal-Data\n")
    framebank.remove("store", ["c"])
    framebank.compact("store")
    assert not any(b"Personal-Data" in path.read_bytes() for path in Path("store").rglob("*") if path.is_file())


def named_again(way):
    if way == "moved":
        return shutil.move("v", "elsewhere")
    if way == "renamed":
        os.rename("v/three.mp4", "v/innocent.mp4")
    if way == "over another":
        shutil.move("v/three.mp4", "v/one.mp4")
    if way == "changed":
        write_video("v/three.mp4", first=900)
    if way == "deleted":
        os.remove("v/three.mp4")
    if way == "under another id":
        Path("m.csv").write_text("id,path\nz,v/three.mp4\nz,v/three.mp4\n")
    return "m.csv" if way in ("listed", "deleted", "under another id") else "v"


@pytest.mark.parametrize(
    "way", ["listed", "folder", "moved", "renamed", "over another", "changed", "deleted", "under another id"]
)
def test_a_removed_video_stays_removed_however_it_is_named(way):
    framebank.remove("store", ["c"])
    framebank.compact("store")
    report = extract(named_again(way), model=["number", "colour"])
    assert "passed over 1 removed earlier (c)" in report.summary()
    assert (stored(), report.failed) == (WITHOUT_C, 0)
    assert framebank.info("store")["features"][0]["videos"] == report.extracted <= 2


def test_a_removal_outlives_its_feature_and_the_reuse_of_its_first_path():
    os.rename("v/three.mp4", "moved.mp4")
    extract("moved.mp4")
    framebank.remove("store", ["c"])
    write_video("v/three.mp4", first=900)
    shutil.rmtree("store/number@1fps")
    extract(["m.csv", "moved.mp4"])
    assert stored() == NUMBERS | {"c": 900}


@pytest.mark.slow
@pytest.mark.parametrize("source", ["m.csv", "v"])
def test_restore_gives_a_video_its_id_back_for_good(source):
    framebank.remove("store", ["c"])
    assert "restored 1 (c)" in extract(source, restore=True).summary()
    assert extract("m.csv", model="colour").extracted == 3
    assert (stored(), columns("c")) == (NUMBERS, {"views": "500", "rights": "ok"})
    framebank.remove("store", ["c"])
    extract(source)
    assert stored() == WITHOUT_C


def test_of_two_copies_the_one_that_was_removed_stays_out():
    shutil.copy("v/one.mp4", "v/again.mp4")
    assert "1 with the same bytes as a video already stored under another id (again = a)" in extract("v").summary()
    framebank.remove("store", ["again"])
    shutil.move("v", "elsewhere")
    assert (extract("elsewhere").moved, stored()) == (3, NUMBERS)


def test_a_copy_on_a_second_mount_is_named():
    shutil.copytree("v", "new")
    report = extract_table("new.csv", Path("m.csv").read_text().replace("v/", "new/"))
    assert (report.unchanged, report.remarks.copies.ids) == (3, ["a", "b", "c"])


def test_a_removal_from_one_feature_holds_there_alone():
    extract("m.csv", model="colour")
    framebank.remove("store", ["c"], model="number")
    assert framebank.remove("store", ["c"], model="number").earlier == ["c"]
    assert extract("m.csv", model=["number", "colour"]).remarks.removed.ids == ["c"]
    assert (stored(), len(framebank.open("store")["colour"]), columns("c")["views"]) == (WITHOUT_C, 3, "500")
    extract("m.csv", restore=True)
    assert (extract("m.csv").remarks.removed.count, stored()) == (0, NUMBERS)


def test_removing_a_video_frees_its_id_for_the_file_that_was_refused_it():
    write_video("new.mp4", first=900)
    assert extract_table("new.csv", "id,path\nc,new.mp4\n").failed == 1
    framebank.remove("store", ["c"])
    extract(["new.csv", "m.csv"])
    assert (stored(), framebank.info("store")["failed"]) == (NUMBERS | {"c": 900}, [])


@pytest.mark.parametrize("options", [{"format": "parquet"}, {"format": "npy", "pool": "mean"}])
def test_an_import_passes_over_a_removed_video(options):
    framebank.export("store", "out", **options)
    framebank.remove("store", ["c"])
    assert "passed over 1 removed earlier (c)" in framebank.import_features("out", "store", "number").summary()
    assert "c" not in framebank.open("store")["number"]
    framebank.import_features("out", "store", "number", restore=True)
    assert "c" in framebank.open("store")["number"]


def test_a_removed_imported_video_stays_out_of_imports_and_folders():
    for folder, value in (("first", 1), ("same", 1), ("other", 2)):
        os.mkdir(folder)
        np.save(f"{folder}/x.npy", np.full((3, 4), value))
    framebank.import_features("first", "store", "published")
    framebank.remove("store", ["x"])
    assert [framebank.import_features(folder, "store", "published").videos for folder in ("first", "same")] == [0, 0]
    assert extract(write_video("x.mp4", first=900)).remarks.removed.ids == ["x"]
    assert framebank.import_features("other", "store", "published").videos == 1


def test_a_store_that_was_emptied_keeps_its_model():
    framebank.remove("store", list(NUMBERS))
    assert framebank.extract("m.csv", "store", restore=True).features == ["number@1fps"]


def test_missing_takes_the_deleted_files_and_names_the_doubtful(capsys):
    extract(write_video("disk/d.mp4", first=900))
    os.remove("v/two.mp4")
    os.remove("v/three.mp4")
    shutil.rmtree("disk")
    assert framebank.remove("store", missing=True, dry_run=True).ids == ["b", "c"]
    assert framebank.remove("store", missing=True, where="views<100").ids == ["b"]
    assert app(["remove", "--store=store", "--missing", "--json"], standalone_mode=False) == 3
    result = json.loads(capsys.readouterr().out)
    assert (result["removed"], [failure["id"] for failure in result["failed"]]) == (["c"], ["d"])
    assert os.path.abspath("disk") in result["failed"][0]["error"]
    assert framebank.remove("store", missing=True, deleted="disk").ids == ["d"]
    assert (framebank.remove("store", missing=True).as_json()["changed"], stored()) == (False, {"a": 100})


@pytest.mark.parametrize("missing", [False, True])
def test_an_empty_list_removes_nothing(missing):
    os.remove("v/two.mp4")
    Path("none.txt").touch()
    for ids in ([], "none.txt"):
        result = framebank.remove("store", ids, missing=missing).as_json()
        assert (result["changed"], result["removed"], stored()) == (False, [], NUMBERS)


def test_the_standing_removals_say_what_went_from_where_and_since_when():
    extract("m.csv", model="colour")
    run, began = framebank.remove("store", ["a"], model="colour").run, time.time_ns()
    framebank.remove("store", ["c"])
    store = Store("store")
    first, second = standing_removals(store)
    assert (first.id, first.scope, second.scope) == ("a", "colour@1fps", "store")
    assert (second.path, began <= second.removed_ns < began + 10**10) == (os.path.abspath("v/three.mp4"), True)
    assert standing_removals(store, Since.parse(store, run)) == standing_removals(store, latest=1) == [second]
    framebank.relocate("v", shutil.move("v", "new"), "store")
    assert standing_removals(Store("store"))[1].path == os.path.abspath("new/three.mp4")
