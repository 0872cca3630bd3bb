"""A store, a head and an index that the first release made, in today's hands."""

import os
import shutil
from pathlib import Path

import pytest

import framebank
from framebank.index.search.library import Library
from framebank.index.search.spaces import Vector
from framebank.pipeline.store.store import Store
from tests.pipeline.planning.test_content import mark_of, write_raw
from tests.pipeline.store.old_stores import assert_same_hits, copied_here, made_by
from tests.videos import write_video

pytestmark = pytest.mark.usefixtures("in_process")

MAKE = """
framebank.extract("videos", "store", models="number")
framebank.remove("store", ["removed"])
os.remove("videos/removed.mp4")
os.rename("videos/moves.mp4", "videos/moved.mp4")
framebank.extract("videos", "store")
rows = {video: [values.tolist() for values in rows[:3]] for video, rows in framebank.open("store")["number"].items()}
found = {"rows": rows, "failed": framebank.info("store")["failed"]}
"""


@pytest.fixture(scope="module")
def made(first_release, tmp_path_factory):
    folder = tmp_path_factory.mktemp("format-1")
    for number, name in enumerate(["kept", "removed", "moves"]):
        write_video(folder / f"videos/{name}.mp4", first=100 * number)
    write_raw(folder / "videos/large.y4m", 1)
    (folder / "videos/empty.mp4").touch()
    return made_by(first_release, 1, folder, MAKE)


@pytest.fixture
def before(made, here):
    return copied_here(made)


def rows():
    return {
        video: [values.tolist() for values in rows[:3]] for video, rows in framebank.open("store")["number"].items()
    }


def test_a_copy_of_it_is_whole_and_leaves_it_as_it_is(before, monkeypatch):
    monkeypatch.setattr("framebank.pipeline.store.copying.transfer.WHOLE_SHARD_BYTES", 0)
    files = sorted(Path("store").rglob("*"))
    assert [framebank.copy("store", "b").changed for _ in range(2)] == [True, False]
    assert sorted(Path("store").rglob("*")) == files
    os.rename("store", "old")
    os.rename("b", "store")
    assert (rows(), framebank.info("store")["failed"]) == (before["rows"], before["failed"])
    assert framebank.verify("store").problems == []


def test_it_opens_whole_before_and_after_compaction(before):
    assert sorted(before["rows"]) == ["kept", "large", "moves"]
    for _ in range(2):
        assert (rows(), framebank.info("store")["failed"]) == (before["rows"], before["failed"])
        assert framebank.verify("store").problems == []
        framebank.compact("store")
    next(Path("store").glob("*/*.h5")).unlink()
    assert "missing" in framebank.verify("store").problems[0]


def test_it_takes_new_videos_without_extracting_the_old(made, before):
    write_video("more/new.mp4", first=500)
    report = framebank.extract([made[0] / "videos", "more"], "store")
    assert (report.extracted, report.unchanged, report.failed) == (1, 3, 1)
    assert {video: values for video, values in rows().items() if video != "new"} == before["rows"]


def test_a_sampled_fingerprint_vouches_for_a_move_but_not_for_an_edit(made, before):
    stored_path = made[0] / "videos/large.y4m"
    shutil.copy2(stored_path, "large.y4m")
    stored_path.rename(aside := made[0] / "aside")
    try:
        assert framebank.extract("large.y4m", "store").moved == 1
    finally:
        os.rename(aside, stored_path)
    write_raw("large.y4m", 2)
    assert framebank.extract("large.y4m", "store").extracted == 1
    assert mark_of("large") == 2
    assert Store("store").feature().ids == sorted(before["rows"])


def test_its_head_still_serves_and_its_index_is_passed_over(before, caplog):
    assert not Library("trained").feature_space("words").searcher()
    assert "`framebank index` makes it anew" in caplog.text
    # That release scored a text as a picture is scored now, with no penalty.
    ranker = Library("trained").ranker(model="words")
    as_a_picture = Vector(ranker.spaces[0][0].encode_texts(["w1 w2"])[0], "picture")
    found = ranker.search([as_a_picture], 10)[0], framebank.search("w1 w2", "trained", head="head")
    assert ranker.search(["w1 w2"], 10)[0] == framebank.search("w1 w2", "trained", model="words", exact=True)
    assert_same_hits(found, before["hits"])
