"""Rows stay with the content that they were made from, and an id with its video."""

import os
import shutil

import numpy as np
import pytest

import framebank
from framebank.errors import FramebankError
from framebank.jobs.runners import hardware, job
from framebank.pipeline.planning.planner import Planner
from framebank.pipeline.sources.fingerprint import Content
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.store import Store
from framebank.pipeline.store.upkeep.compaction import tidy
from tests.videos import numbered, numbers_in, write_video

pytestmark = pytest.mark.usefixtures("in_process", "here")


def extract(source, model="number", **options):
    report = framebank.extract(source, "store", model=model, **options)
    return {
        name: n for name in ("extracted", "replaced", "unchanged", "moved", "failed") if (n := getattr(report, name))
    }


def stored(model="number"):
    feature = Store("store").feature(model)
    return {video: numbers_in(feature[video].features)[0] - 5 for video in feature.ids}


def source_of(video, model="number"):
    feature = Store("store").feature(model)
    return os.path.relpath(feature.location(feature.number_of(video)).source)


def write_raw(path, mark):
    """17 MB, the same for every `mark` but for the frame at 12.5 s, which lies between any two of 16 even samples."""

    def paint(number, size):
        return numbered(mark if number == 125 else 0, size)

    return write_video(path, 300, size=(224, 168), codec="rawvideo", paint=paint)


def mark_of(video):
    return numbers_in(framebank.open("store")["number"].at(video, 12.5))[0]


def test_a_small_edit_of_the_same_size_is_extracted_again():
    write_raw("videos/clip.y4m", 1)
    extract("videos")
    write_raw("videos/clip.y4m", 2)
    assert extract("videos") == {"extracted": 1, "replaced": 1}
    assert mark_of("clip") == 2


@pytest.mark.parametrize("name", ["clip", "other"])
def test_a_similar_file_never_inherits_rows(name):
    status = write_raw("cam1/clip.y4m", 1).stat()
    extract("cam1")
    shutil.rmtree("cam1")
    os.utime(write_raw(f"cam2/{name}.y4m", 2), ns=(status.st_atime_ns, status.st_mtime_ns))
    assert extract("cam2") == {"extracted": 1}
    assert sorted(map(mark_of, stored())) == [1, 2]


@pytest.mark.parametrize("make_copy", [shutil.copy, shutil.copy2, os.link, os.symlink])
def test_a_copy_never_takes_the_place_of_a_file_that_exists(here, make_copy):
    write_video("archive/keep.mp4", first=100)
    extract("archive")
    os.mkdir("scratch")
    make_copy(here / "archive/keep.mp4", "scratch/keep.mp4")
    assert extract("scratch") == {"unchanged": 1}
    assert extract("scratch", "waiting") == {"extracted": 1}
    assert source_of("keep") == source_of("keep", "waiting") == "archive/keep.mp4"
    assert extract("archive", "waiting") == {"unchanged": 1}

    os.remove("scratch/keep.mp4")
    write_video("scratch/keep.mp4", first=200)
    assert extract("scratch") == {"extracted": 1}
    assert stored() == {"keep": 100, "keep.mp4": 200}


def test_a_copy_takes_over_once_the_stored_path_holds_something_else():
    write_video("card/a.mp4", first=100)
    extract("card")
    shutil.copytree("card", "archive")
    write_video("card/a.mp4", first=200)
    assert extract(["archive", "card"]) == {"moved": 1, "extracted": 1}
    assert stored() == {"a": 100, "a.mp4": 200}


def test_a_replacement_is_named_and_leaves_no_old_rows_in_another_feature():
    write_video("card/DSC_0001.MOV", first=100)
    write_video("card/DSC_0002.MOV", first=300)
    extract("card", ["number", "waiting"])
    write_video("card/DSC_0001.MOV", first=200)
    report = framebank.extract("card", "store", model="number")
    assert report.replacements == [{"id": "DSC_0001", "source": os.path.abspath("card/DSC_0001.MOV")}]
    assert "1 replaced the rows of other content (DSC_0001)" in report.summary()
    assert stored("waiting") == {"DSC_0002": 300}
    assert extract("card", "waiting") == {"extracted": 1, "unchanged": 1}
    assert stored("waiting") == stored() == {"DSC_0001": 200, "DSC_0002": 300}


@pytest.mark.parametrize("first_sources", [["day1"], ["day1", "day2"]])
@pytest.mark.parametrize("is_killed", [False, True])
def test_two_jobs_at_once_leave_each_id_one_video(monkeypatch, first_sources, is_killed):
    write_video("day1/DSC_0001.MOV", first=100)
    write_video("day2/DSC_0001.MOV", first=200)

    def killed(*_, **__):
        raise KeyboardInterrupt

    def after_another_job(*arguments):
        """The first job has looked at the store by now, and will not see the second until it ends."""
        monkeypatch.setattr(job, "Planner", Planner)
        extract("day2", "waiting")
        if is_killed:
            monkeypatch.setattr(job, "tidy", killed)
        return Planner(*arguments)

    monkeypatch.setattr(job, "Planner", after_another_job)
    if is_killed:
        with pytest.raises(KeyboardInterrupt):
            extract(first_sources)
        monkeypatch.setattr(job, "tidy", tidy)
        assert "Run compact" in framebank.verify("store").problems[0]
        framebank.compact("store")
    else:
        extract(first_sources)
    assert framebank.verify("store").problems == []
    assert stored("waiting") == {"DSC_0001": 200}
    assert stored().get("DSC_0001", 200) == 200
    extract(["day1", "day2"], ["number", "waiting"])
    assert stored() == stored("waiting")
    assert sorted(stored().values()) == [100, 200]


def test_redo_extracts_the_chosen_videos_again(here, monkeypatch):
    for name in "abc":
        write_video(f"videos/{name}.mp4")
    extract("videos")
    monkeypatch.setenv("READ_LOG", "read.log")
    assert extract("videos", redo=True, ids=["a"]) == extract("videos/b.mp4", redo=True) == {"extracted": 1}
    assert set((here / "read.log").read_text().split()) == {"a.mp4", "b.mp4"}
    assert extract("videos") == {"unchanged": 3}


@pytest.mark.parametrize("header", ["path,start,end,id", "path,start,end,note"])
def test_many_clips_of_a_touched_file_cost_one_reading_and_few_lookups(here, monkeypatch, header):
    write_video("a.mp4")
    (here / "list.csv").write_text("\n".join([header, *(f"a.mp4,{n / 20},3,c{n}" for n in range(40))]))
    extract("list.csv")
    os.utime("a.mp4", (1, 1))
    calls = []
    for owner, name in ((Content, "digest_of_every_byte"), (Feature, "location")):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, real=real, name=name: calls.append(name) or real(*a))
    assert extract("list.csv") == {"unchanged": 40}
    assert calls.count("digest_of_every_byte") == 1
    assert calls.count("location") <= 2 * 40


def test_a_run_that_finds_no_videos_leaves_no_feature(here):
    (here / "videos").mkdir()
    with pytest.raises(FramebankError, match="no videos found"):
        extract("videos")
    assert not list(here.glob("store/*@*"))


def test_an_int8_feature_keeps_only_itself_off_the_gpu(monkeypatch):
    write_video("videos/a.mp4")
    extract("videos", precision="int8")
    extract("videos", "waiting")
    write_video("videos/b.mp4")
    slots, devices = hardware.slots, []
    monkeypatch.setattr(job, "local_devices", lambda device: ["cpu" if device == "cpu" else "cuda:0"])
    monkeypatch.setattr(hardware, "slots", lambda device, *rest: devices.append(device) or slots("cpu", *rest))
    assert framebank.extract("videos", "store").features == ["waiting@1fps", "number@1fps-int8"]
    assert devices == ["cuda:0", "cpu"]
    assert np.array_equal(*(framebank.open("store")[name]["b"].features for name in ("number", "waiting")))
