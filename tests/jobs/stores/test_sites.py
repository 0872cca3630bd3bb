"""Merged stores, subsets and receivers: what one site does must not spoil, or fail to reach, another's videos."""

import os
from pathlib import Path

import numpy as np
import pytest

import framebank
from tests.pipeline.store.decisions import extract
from tests.stores import fill
from tests.videos import numbers_in, write_video

pytestmark = pytest.mark.usefixtures("here", "in_process")


def ids_in(store, **options):
    return [line["id"] for line in framebank.list_videos(store, **options)]


@pytest.fixture
def merged(here, in_process):
    """Both sites keep their videos in `videos`, and this machine has only its own there."""
    for name, first in {"only": 10, "same": 20, "shared": 30}.items():
        write_video(f"videos/{name}.mp4", 10, first=first)
    framebank.extract("videos", "paris", model="number")
    os.rename("videos", "paris-disk")
    for name, first in {"same": 50, "shared": 30}.items():
        write_video(f"videos/{name}.mp4", 10, first=first)
    framebank.extract("videos", "store", model="number")
    framebank.copy("paris", "store", prefix="paris/")


def test_files_under_the_same_path_do_not_show_that_another_sites_are_deleted(merged, caplog):
    removed = framebank.remove("store", missing=True)
    assert (removed.ids, removed.failed) == ([], [])
    assert "passed over 1 video (paris/only) that came from another store" in caplog.text
    framebank.relocate("videos", "paris-disk", "store", ids=["paris/only", "paris/same", "paris/shared"])
    os.remove("paris-disk/only.mp4")
    assert framebank.remove("store", missing=True).ids == ["paris/only"]


def test_a_file_under_the_same_path_is_not_another_sites_video(merged):
    framebank.extract("videos", "store", redo=True)
    report = framebank.extract(None, "store", model="colour")
    assert sorted(failure["id"] for failure in report.as_json()["failed"]) == ["paris/only", "paris/same"]
    feature = framebank.open("store").feature("number")
    assert [numbers_in(feature[video].features) for video in ("same", "paris/same")] == [[55], [25]]


def test_a_video_that_no_longer_passes_a_subsets_filter_is_a_failure():
    fill("store", "m", {name: np.ones((1, 2)) for name in "abc"})
    framebank.set_metadata({"a": {"rights": "ok"}, "b": {"rights": "ok"}, "c": {"rights": "own"}}, "store")
    for test in ("rights=own", "rights=ok"):
        assert framebank.copy("store", "partner", where=test).failed == []
    framebank.set_metadata({"b": {"rights": "revoked"}}, "store")
    assert [failure["id"] for failure in framebank.copy("store", "partner", where="rights=ok").failed] == ["b"]
    framebank.remove("partner", ["b"])
    assert framebank.copy("store", "partner", where="rights=ok").failed == []


def test_an_export_does_not_follow_one_with_another_filter():
    fill("store", "m", {"a": np.ones((1, 2))})
    framebank.set_metadata({"a": {"rights": "ok"}}, "store")
    run = framebank.export("store", "first.parquet", where="rights=ok", as_run=True).run
    for where in ("rights in ok,own", None):
        with pytest.raises(framebank.UsageError, match="had another"):
            framebank.export("store", "second.parquet", where=where, since=run)


def test_a_removal_reaches_a_feature_that_the_sender_has_retired():
    for number, name in enumerate("abc"):
        write_video(f"v/{name}.mp4", 2, first=number)
    framebank.extract("v", "store", model="number")
    run = framebank.export("store", "old.parquet", as_run=True).run
    framebank.import_features("old.parquet", "received")
    framebank.remove("store", ["a"])  # which never has the new feature
    framebank.extract(None, "store", model="colour")
    framebank.remove("store", model="number", all=True)
    framebank.remove("store", ["b"])
    framebank.export("store", "new.parquet", since=run)
    for name in ("new.parquet", "old.parquet"):
        framebank.import_features(name, "received")
        assert ids_in("received") == ["c"]
    removed = framebank.list_videos("received", removed=True)
    assert [(line["id"], line["removed_from"], line["path"]) for line in removed] == [(v, "store", None) for v in "ab"]


def test_a_list_of_shots_is_no_manifest_but_one_of_removed_shots_restores_them():
    write_video("v/a.mp4")
    Path("shots.csv").write_text("video,start,end\na,0,1\na,1,3\n")
    extract("v", shots="shots.csv")
    framebank.list_videos("store", shots=True, out="list.csv")
    with pytest.raises(framebank.FramebankError, match="shota_1 is a shot of a"):
        extract("list.csv")
    framebank.remove("store", ["shota_2"])
    framebank.list_videos("store", removed=True, out="list.csv")
    extract("list.csv", restore=True)
    assert (ids_in("store"), ids_in("store", shots=True)) == (["a"], ["shota_1", "shota_2"])


def test_a_manifests_heading_in_another_letter_case_is_the_stores_column():
    for name, heading in {"a": "team", "b": "Team"}.items():
        Path(f"{name}.csv").write_text(f"id,path,{heading}\n{name},{write_video(f'{name}.mp4', 2)},{name}\n")
        extract(f"{name}.csv")
    assert [line["metadata"] for line in framebank.list_videos("store")] == [{"team": "a"}, {"team": "b"}]
