"""Deleted files are told from those that are merely out of reach."""

import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

from framebank.pipeline.sources.missing_files import missing_files
from framebank.pipeline.store.format.entries import Entry, FileState, Identity, Kind, Rows, digest
from framebank.pipeline.store.format.shard_writing import write_shard
from framebank.pipeline.store.spec import FeatureSpec, Sampling
from framebank.pipeline.store.store import Label, Store

pytestmark = pytest.mark.usefixtures("here")


def store_paths(paths, model="m", stamp=1):
    """Store a row for each id, with this path."""
    store, spec = Store("store", create=True), FeatureSpec(model, "", Sampling("fps", 1.0))
    rows, generation = Rows(np.ones((1, 4), np.float16), np.zeros(1), np.ones(1)), store.new_generation()
    entries = [
        Entry(
            Kind.ROWS,
            generation,
            Identity(video, digest(video), 1),
            path if "://" in path else os.path.abspath(path),
            state=FileState(stamp=stamp),
            rows=rows,
            total_rows=1,
        )
        for video, path in paths.items()
    ]
    write_shard(store.claim(Label(spec)).folder, spec, entries, "test")


def touch(*paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"x")


def found(*videos, **options):
    missing = missing_files(Store("store"), videos or None, **options)
    return missing.gone, {folder.removeprefix(f"{Path.cwd()}/"): ids for folder, ids in missing.doubtful.items()}


@pytest.fixture
def days():
    paths = {video: f"mnt/v/{video}.mp4" for video in ("mon/a", "mon/b", "tue/a", "wed/x/a")} | {"o": "mnt/o.mp4"}
    touch(*paths.values())
    store_paths(paths)


def test_deleted_files_and_folders_are_gone(days):
    assert found() == ([], {})
    os.remove("mnt/v/mon/a.mp4")
    shutil.rmtree("mnt/v/wed")
    assert found() == (["mon/a", "wed/x/a"], {})
    assert found("wed/x/a", "tue/a") == (["wed/x/a"], {})
    assert missing_files(Store("store"), []).gone == []


@pytest.mark.parametrize("left", ["empty", "marker", "link"])
def test_a_mount_point_without_its_disk_is_doubtful(days, left):
    shutil.rmtree("mnt/v/mon")
    os.symlink("/nowhere/at/all", "mnt/v/mon") if left == "link" else os.mkdir("mnt/v/mon")
    if left == "marker":
        touch("mnt/v/mon/NOT_MOUNTED")
    assert found() == ([], {"mnt/v/mon": ["mon/a", "mon/b"]})
    assert found(deleted=["mnt/v/mo"])[0] == []
    assert found(deleted="mnt/v/") == (["mon/a", "mon/b"], {})


def test_a_vanished_source_folder_is_doubtful_beside_other_videos(days):
    shutil.rmtree("mnt/v")
    assert found() == ([], {"mnt/v": ["mon/a", "mon/b", "tue/a", "wed/x/a"]})
    (line,) = missing_files(Store("store")).doubts()
    assert "4 videos" in line and line.count(os.path.abspath("mnt/v")) == 2 and "deleted" in line


def test_an_id_from_a_manifest_needs_a_witness_in_its_own_folder():
    touch("v/1/one.mp4")
    store_paths({"a": "v/1/one.mp4", "b": "v/1/two.mp4", "c": "v/2/three.mp4"})
    assert found() == (["b"], {"v/2": ["c"]})


def test_a_dangling_link_and_an_unreadable_path_are_not_gone(days):
    os.remove("mnt/v/mon/a.mp4")
    os.symlink("/nowhere/a.mp4", "mnt/v/mon/a.mp4")
    shutil.rmtree("mnt/v/tue")
    os.symlink("tue", "mnt/v/tue")
    assert found() == ([], {"mnt/v/mon": ["mon/a"], "mnt/v/tue": ["tue/a"]})
    assert found(deleted="mnt") == (["mon/a"], {"mnt/v/tue": ["tue/a"]})


def test_a_witness_on_another_device_shows_nothing(days):
    if os.stat("/proc").st_dev == os.stat(".").st_dev:
        pytest.skip("needs two devices")
    touch("w/keep")
    os.symlink("/proc", "w/disk2")
    store_paths({"disk1/a": "w/disk1/a.mp4", "disk2/version": "w/disk2/version"})
    assert found() == ([], {"w": ["disk1/a"]})


def test_the_newest_path_counts_and_imported_videos_have_none():
    touch("new/a.mp4")
    store_paths({"a": "old/a.mp4", "b": "old/b.mp4"})
    store_paths({"a": "new/a.mp4", "b": "new/b.mp4"}, model="z")
    store_paths({"a": "a.npy", "c": "c.npy"}, model="imported", stamp=0)
    assert missing_files(Store("store")).paths == {"b": os.path.abspath("new/b.mp4")}


def test_members_and_frame_folders():
    touch("v/f/img_1.jpg", "v/f/img_2.jpg")
    with zipfile.ZipFile("v/one.zip", "w") as archive:
        archive.writestr("a.mp4", "x")
    members = {"a": "v/one.zip::a.mp4", "b": "v/one.zip::b.mp4", "c": "v/two.zip::c.mp4", "d": "w/three.zip::d.mp4"}
    store_paths(members | {name: f"v/{name}/img_*.jpg::5fps" for name in "fg"})
    assert found() == (["b", "c", "g"], {"w": ["d"]})


def test_a_web_server_and_a_bucket(web, aws):
    aws(web.url)
    names = [f"v{n:03}" for n in range(150)]
    touch(*(web.folder / f"bucket/v/{name}.mp4" for name in names[:-1]), web.folder / "w/a.mp4")
    urls = {"a": "w/a.mp4", "b": "w/b.mp4", "c": "other/c.mp4", "d": "w/forbidden.mp4"}
    store_paths({video: f"{web.url}/{path}" for video, path in urls.items()} | {"e": "s3://lost/e.mp4"})
    store_paths({name: f"s3://bucket/v/{name}.mp4" for name in names} | {"f": "s3://bucket/other/f.mp4"})
    web.allows = lambda request: "forbidden" not in request.path
    doubtful = {f"{web.url}/other": ["c"], web.url: ["d"], "s3://lost": ["e"], "s3://bucket/other": ["f"]}
    assert found() == (["b", "v149"], doubtful)
    assert len(web.requests) < 50
    assert found(deleted=[web.url, "s3://bucket/other"])[0] == ["b", "c", "f", "v149"]
