"""A failure is listed until it is resolved."""

import os
import shutil
from pathlib import Path

import pytest

import framebank
from tests.pipeline.store.decisions import columns, extract, extract_table, make_collection, stored
from tests.videos import write_video

pytestmark = pytest.mark.usefixtures("in_process", "here")


def failed():
    return sorted(os.path.relpath(failure["source"]) for failure in framebank.info("store")["failed"])


@pytest.mark.slow
@pytest.mark.parametrize("resolution", ["arrives", "is found in its folder", "has another path", "is removed"])
def test_a_missing_file_stays_listed_through_other_runs(resolution):
    make_collection()
    extract_table("today.csv", "id,path\nlate,v/late.mp4\n")
    extract_table("today.csv", "id,path\na,v/one.mp4\n")
    extract("v")
    framebank.compact("store")
    assert failed() == ["v/late.mp4"]
    path = write_video("other.mp4" if resolution == "has another path" else "v/late.mp4", first=700)
    if resolution == "is removed":
        framebank.remove("store", ["late"])
    elif resolution == "is found in its folder":
        extract("v")
    else:
        extract_table("today.csv", f"id,path\nlate,{path}\n")
    assert failed() == []


def test_another_file_with_the_same_name_resolves_nothing():
    extract_table("monday.csv", "path\nmonday/cam.mp4\n")
    extract_table("tuesday.csv", f"path\n{write_video('tuesday/cam.mp4')}\n")
    assert failed() == ["monday/cam.mp4"]


@pytest.mark.slow
def test_a_broken_file_that_is_gone_is_forgotten_only_by_a_run_that_looked_for_it():
    for folder in ("disk", "other"):
        write_video(f"{folder}/{folder}.mp4")
    Path("disk/broken.mp4").touch()
    extract("disk")
    shutil.move("disk", "unmounted")
    extract("other")
    assert failed() == ["disk/broken.mp4"]
    extract("unmounted")
    assert failed() == ["unmounted/broken.mp4"]
    os.remove("unmounted/broken.mp4")
    extract("unmounted")
    assert failed() == []
    write_video("unmounted/broken.mp4", first=700)
    assert extract("unmounted").extracted == 1


def test_a_late_upload_that_a_folder_finds_has_its_manifest_s_id_and_columns():
    extract_table("m.csv", "id,path,rights\nL1,v/late.mp4,revoked\n")
    write_video("v/late.mp4")
    extract("v")
    assert (list(stored()), columns("L1")) == (["L1"], {"rights": "revoked"})
    assert extract("m.csv").unchanged == 1
