"""Ids, and what a second run does."""

import os
import shutil

import pytest

import framebank
from framebank.errors import FramebankError, UsageError
from framebank.pipeline.store.store import Store
from tests.videos import numbers_in, write_video

pytestmark = pytest.mark.usefixtures("in_process", "here")


def extract(source="videos", **options):
    report = framebank.extract(source, "store", **{"model": "number"} | options)
    return {name: n for name in ("extracted", "unchanged", "moved", "failed") if (n := getattr(report, name))}


def stored(model="number"):
    """The number on each video's first frame."""
    feature = Store("store").feature(model)
    return {video: numbers_in(feature[video].features)[0] - 5 for video in feature.ids}


def test_two_files_never_share_an_id():
    write_video("videos/x.mkv", first=100)
    write_video("videos/x.mp4", first=200)
    extract()
    for folder, first in (("second", 300), ("third", 400)):
        write_video(f"{folder}/x.mp4", first=first)
        extract(folder)
    found = stored()
    assert [found.pop(name) for name in ("x", "x.mkv", "x.mp4")] == [200, 100, 300]
    assert [(name[:2], first) for name, first in found.items()] == [("x~", 400)]
    assert extract(["third", "second", "videos"]) == {"unchanged": 4}


def test_a_file_named_twice_is_one_video():
    write_video("videos/sub/a.mp4")
    assert extract(["videos", "videos/sub/a.mp4", "videos/sub"]) == {"extracted": 1}
    assert extract("videos/sub") == {"unchanged": 1}
    assert stored() == {"sub/a": 0}


def test_only_new_and_changed_videos_are_read(monkeypatch, here):
    for name in ("kept", "changed", "touched"):
        write_video(f"videos/{name}.mp4")
    extract()
    write_video("videos/changed.mp4", first=100)
    write_video("videos/new.mp4", first=200)
    os.utime("videos/touched.mp4", (1, 1))
    monkeypatch.setenv("READ_LOG", "read.log")
    assert extract() == {"extracted": 2, "unchanged": 2}
    assert set((here / "read.log").read_text().split()) == {"changed.mp4", "new.mp4"}
    assert stored() == {"kept": 0, "touched": 0, "changed": 100, "new": 200}


def test_a_moved_collection_keeps_its_rows_and_ids(here):
    for name, first in (("a", 100), ("b", 200), ("twin", 200)):
        write_video(f"videos/{name}.mp4", first=first)
    extract()
    shutil.copytree("videos", "elsewhere", copy_function=shutil.copyfile)
    shutil.rmtree("videos")
    os.rename("elsewhere/twin.mp4", "elsewhere/also.mp4")
    assert extract("elsewhere") == {"moved": 3}
    assert extract("elsewhere") == {"unchanged": 3}
    assert stored() == {"a": 100, "b": 200, "twin": 200}
    feature = Store("store").feature()
    assert feature.location(feature.number_of("twin")).source == str(here / "elsewhere/also.mp4")

    write_video("videos/a.mp4", first=300)
    extract()
    assert stored() == {"a": 100, "b": 200, "twin": 200, "a.mp4": 300}


def test_a_given_id_is_never_taken_from_another_file(here):
    write_video("a.mp4", first=100)
    write_video("b.mp4", first=200)
    (here / "list.csv").write_text("path,id\na.mp4,x\nb.mp4,x\na.mp4,x\n")
    assert extract("list.csv") == {"extracted": 1, "failed": 1}
    assert extract("list.csv")["failed"] == 1
    assert stored() == {"x": 100}
    (here / "list.csv").write_text("path,id\na.mp4,x\nb.mp4,y\n")
    assert extract("list.csv") == {"extracted": 1, "unchanged": 1}
    assert framebank.info("store")["failed"] == []


def test_a_name_that_is_not_utf8(here):
    os.rename(write_video("videos/x.mp4"), os.fsencode(here) + b"/videos/caf\xe9.mp4")
    assert extract() == {"extracted": 1}
    assert extract() == {"unchanged": 1}
    assert stored() == {"caf\\xe9": 0}


def test_a_failure_keeps_the_old_rows_and_ends_when_it_is_mended(here):
    path = write_video("videos/a.mp4", first=100)
    (here / "videos/b.mp4").touch()
    extract()
    whole, status = path.read_bytes(), path.stat()
    path.write_bytes(whole[:500])
    assert extract() == {"failed": 2}
    assert (stored(), len(framebank.info("store")["failed"])) == ({"a": 100}, 2)
    path.write_bytes(whole)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    os.remove("videos/b.mp4")
    assert extract() == {"unchanged": 1}
    assert framebank.info("store")["failed"] == []


def test_options_left_out_follow_the_store():
    def features(**options):
        return framebank.extract("videos", "store", **options).features

    write_video("videos/a.mp4")
    assert features(model="number", frames=2, pixels="stored") == ["number@2frames-stored"]
    assert features() == ["number@2frames-stored"]
    assert features(model="colour") == ["colour@2frames-stored"]
    assert features(model="number", precision="fp32") == ["number@2frames-stored"]
    assert features(model="number", fps=0.5, precision="int8") == ["number@0.5fps-stored-int8"]
    assert features(model="number@2frames-stored") == ["number@2frames-stored"]
    assert len(features()) == 3
    with pytest.raises(UsageError, match="differ in sampling"):
        features(model="waiting")
    with pytest.raises(UsageError, match="several features fit"):
        Store("store").feature("number")


@pytest.mark.parametrize("first", [0, 1])
def test_parts_share_the_job_between_them(first):
    for number in range(12):
        write_video(f"videos/{number}.mp4", 10, first=10 * number)
    shares = [extract(part=f"{part}/3")["extracted"] for part in range(first, first + 3)]
    assert sum(shares) == 12 > max(shares)
    assert stored() == {str(number): 10 * number for number in range(12)}


def test_ids_narrow_the_job():
    for name in "abc":
        write_video(f"videos/{name}.mp4")
    assert extract(ids=["a", "c"]) == {"extracted": 2}
    with pytest.raises(FramebankError, match="the sources lack 1 of the ids: z"):
        extract(ids=["a", "z"])
    assert framebank.info("store", ids=["a"])["features"][0]["videos"] == 1
