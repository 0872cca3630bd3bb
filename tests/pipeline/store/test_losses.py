"""Lost and unreadable shards, and their repair."""

import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import framebank
from framebank.errors import FramebankError
from framebank.pipeline.store.backends.paths import LocalPath
from framebank.pipeline.store.format import shard
from framebank.pipeline.store.store import Store
from tests.videos import numbers_in, write_video

pytestmark = pytest.mark.usefixtures("in_process", "here")


def shards():
    return {path for path in Path("store").glob("*/*.h5") if not path.parent.name.startswith("removals")}


def extract(source="videos", **options):
    return framebank.extract(source, "store", model="number", **options)


def stored():
    feature = Store("store").feature()
    return {video: numbers_in(feature[video].features)[0] - 5 for video in feature.ids}


@pytest.mark.parametrize("compacts_between", [False, True])
def test_verify_names_what_was_lost_and_extract_repairs_it(compacts_between):
    for name in ("changed", "removed", "kept"):
        write_video(f"videos/{name}.mp4")
    extract()
    older = shards()
    write_video("videos/changed.mp4", first=100)
    write_video("videos/new.mp4", first=200)
    extract()
    os.remove("videos/removed.mp4")
    framebank.remove("store", ["removed"])
    for path in shards() - older:
        path.unlink()
    if compacts_between:
        framebank.compact("store")
    problems = "\n".join(framebank.verify("store").problems)
    assert "the rows of 2 of the ids: changed, new" in problems
    # A compaction mends that from the list of removals.
    assert ("the removal of 1 of the ids: removed" in problems) != compacts_between
    assert framebank.verify("store", ids=["kept"]).problems == []

    assert extract().extracted == 2
    assert stored() == {"changed": 100, "new": 200, "kept": 0}
    assert framebank.verify("store").problems == []
    framebank.compact("store")
    assert len(os.listdir("store/number@1fps/receipts")) == len(shards()) == 1


def test_a_lost_video_gets_its_id_back_or_can_be_given_up():
    write_video("first/a.mp4")
    write_video("first/gone.mp4", first=100)
    extract("first")
    os.rename("first", "videos")
    os.rename("videos/a.mp4", "videos/renamed.mp4")
    extract()
    framebank.compact("store")
    shards().pop().unlink()
    os.remove("videos/gone.mp4")
    extract()
    assert stored() == {"a": 0}
    (problem,) = framebank.verify("store").problems
    assert "1 of the ids: gone" in problem
    framebank.remove("store", ["gone"])
    assert framebank.verify("store").problems == []


def test_rows_that_were_redone_and_lost_are_made_again():
    write_video("videos/a.mp4")
    extract()
    older = shards()
    extract(redo=True)
    (shards() - older).pop().unlink()
    assert extract().extracted == 1
    assert framebank.verify("store").problems == []


def test_a_lost_import_is_repaired_by_importing_again():
    os.mkdir("rows")
    np.save("rows/a.npy", np.ones((2, 8)))
    framebank.import_features("rows", "store", "theirs")
    shards().pop().unlink()
    assert "the rows of 1 of the ids: a" in framebank.verify("store").problems[0]
    framebank.import_features("rows", "store", "theirs")
    assert framebank.verify("store").problems == []


@pytest.mark.parametrize("failures", [2, 100])
def test_an_io_error_is_tried_again_and_never_called_damage(monkeypatch, failures):
    write_video("videos/a.mp4")
    extract()
    left = iter(range(failures))

    open_raw = LocalPath.open_raw

    def flaky_open(path):
        if next(left, None) is not None:
            raise OSError(errno.EIO, "Input/output error")
        return open_raw(path)

    monkeypatch.setattr(LocalPath, "open_raw", flaky_open)
    monkeypatch.setattr(shard, "RETRY_AFTER_SECONDS", (0, 0, 0))
    if failures == 2:
        assert stored() == {"a": 0}
    else:
        with pytest.raises(FramebankError, match=r"h5: cannot be read: Input/output error$"):
            stored()


def test_a_stray_hdf5_file_blocks_nothing():
    write_video("videos/a.mp4")
    extract()
    framebank.export("store", "all.h5", format="h5")
    shutil.copy("all.h5", "store/number@1fps")
    assert stored() == {"a": 0}


@pytest.mark.slow
def test_a_name_can_take_another_width_once_it_is_empty():
    os.mkdir("rows")
    for number in range(300):
        np.save(f"rows/{number}.npy", np.random.default_rng(number).normal(size=(4, 8)))
    framebank.import_features("rows", "store", "theirs")
    framebank.build_index("store")
    np.save("wide.npy", np.ones((2, 16)))
    with pytest.raises(FramebankError, match="16 values"):
        framebank.import_features("wide.npy", "store", "theirs")
    framebank.remove("store", map(str, range(300)))
    framebank.import_features("wide.npy", "store", "theirs")
    for _ in range(2):
        assert [(feature["dim"], feature["videos"]) for feature in framebank.info("store")["features"]] == [(16, 1)]
        assert [hit.video for hit in framebank.search(None, "store", like="wide")] in (["wide"], [])
        framebank.compact("store")


def test_an_import_names_what_it_replaces():
    np.save("a.npy", np.ones((2, 8)))
    assert framebank.import_features("a.npy", "store", "theirs").replaced == []
    np.save("a.npy", np.zeros((2, 8)))
    assert framebank.import_features("a.npy", "store", "theirs").summary().endswith("other content (a)")


def test_a_killed_import_leaves_nothing_behind():
    np.save("a.npy", np.ones((2, 8)))
    killed_when_staged = (
        "import framebank, os; from framebank.pipeline.store.store import Store; Store.claim = lambda *_: os._exit(9);"
        "framebank.import_features('a.npy', 'store', 'theirs')"
    )
    assert subprocess.run([sys.executable, "-c", killed_when_staged]).returncode == 9
    assert os.listdir("store") == []
