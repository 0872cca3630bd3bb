"""A removed shot loses its rows and columns, and stays out until `restore`, while the others are left as they are."""

import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import framebank
from framebank.jobs.runners import job
from framebank.pipeline.store.decisions.removals import standing_removals
from framebank.pipeline.store.store import Store
from tests.extractors import checkpoints
from tests.pipeline.store.decisions import extract, shards
from tests.pipeline.store.kills import killed_at_each_write
from tests.stores import fill, scenes
from tests.videos import write_colours, write_video

pytestmark = pytest.mark.usefixtures("here", "in_process")
TABLE = "video,start,end\na,0,1\na,1,2\na,2,3\nb,0,3\n"
WITHOUT_SECOND = ["shota_1", "shota_3", "shotb_1"]


@pytest.fixture
def listed(here, in_process):
    write_video("v/a.mp4", first=100)
    write_video("v/b.mp4", first=200)
    Path("shots.csv").write_text(TABLE)
    extract("v", shots="shots.csv", fps=2)


@pytest.fixture
def filled(here):
    for model in ("one", "two"):
        fill("store", model, {"a": np.arange(24).reshape(6, 4) + 1, "b": np.ones((2, 4))}, rows_per_shot=2)


def rows(model="number", store="store"):
    """Each shot's times and values."""
    units = (unit for block in Store(store).feature(model, may_be_empty=True).blocks() for unit in block)
    return dict(sorted((shot, (found.start.tolist(), found.features.tolist())) for shot, _, found in units))


def test_the_shot_goes_from_every_feature_and_the_others_keep_their_rows(filled):
    expected, before = {shot: rows("one")[shot] for shot in WITHOUT_SECOND}, shards()
    assert framebank.remove("store", ["shota_2"], dry_run=True).summary() == "would remove 1 shot (shota_2)"
    assert shards() == before
    result = framebank.remove("store", ["shota_2"]).as_json()
    assert (result["removed"], result["shots"], result["changed"]) == (["shota_2"], ["shota_2"], True)
    assert rows("one") == rows("two") == expected
    (removal,) = standing_removals(Store("store"))
    assert (removal.id, removal.video, removal.scope) == ("shota_2", "a", "shot")
    framebank.compact("store")
    assert (rows("one"), framebank.verify("store").problems) == (expected, [])
    assert not any(np.arange(9, 13, dtype="<f2").tobytes() in path.read_bytes() for path in shards())


def test_a_video_goes_with_its_last_shot_unless_it_has_other_rows(filled):
    assert framebank.remove("store", ["shotb_1"]).summary() == "removed 1 video (b) and 1 shot (shotb_1)"
    fill("store", "whole", {"a": np.ones((2, 4))})
    assert framebank.remove("store", ["shota_1", "shota_2", "shota_3"]) == 3
    assert (rows("one"), list(rows("whole"))) == ({}, ["a"])


def test_a_shot_cannot_go_from_one_feature(filled):
    with pytest.raises(framebank.UsageError, match="every feature"):
        framebank.remove("store", ["shota_2"], model="one")


@pytest.mark.slow
def test_any_later_writer_finishes_a_killed_removal(filled):
    for store in killed_at_each_write(lambda store: framebank.remove(store, ["shota_2", "shotb_1"])):
        framebank.compact(store)
        is_committed = bool(standing_removals(Store(store)))
        assert len(rows("one", store)) == len(rows("two", store)) == (2 if is_committed else 4)
        framebank.remove(store, ["shota_2", "shotb_1"])
        assert list(rows("two", store)) == ["shota_1", "shota_3"]


def test_it_holds_against_a_replayed_table_and_a_new_model_until_restore(listed):
    whole = rows()
    framebank.remove("store", ["shota_2"])
    assert extract("v", shots="shots.csv").extracted == 0
    # The job itself leaves the shot out, and does not only drop it at its end.
    with mock.patch.object(job.Job, "_finish"):
        extract("v", model="colour")
    assert list(rows()) == list(rows("colour")) == WITHOUT_SECOND
    framebank.remove("store", ["shota_3"])
    assert extract("v", model=["number", "colour"]).extracted == 0
    assert "restored 2 (shota_2, shota_3)" in extract("v", restore=True).summary()
    assert (rows(), standing_removals(Store("store"))) == (whole, [])
    framebank.compact("store")
    assert (extract("v", model="colour").extracted, list(rows("colour"))) == (1, list(whole))
    assert extract("v", model=["number", "colour"]).extracted == 0


def test_a_table_that_is_numbered_anew_loses_the_same_stretch(listed):
    framebank.remove("store", ["shota_2"])
    Path("shots.csv").write_text(TABLE.replace("a,0,1\n", ""))
    extract("v", shots="shots.csv")
    assert {shot: starts for shot, (starts, _) in rows().items() if shot != "shotb_1"} == {"shota_2": [2, 2.5]}


def test_a_video_with_no_shot_left_is_no_failure(listed):
    extract("v", model="colour", shots=None)
    fill("store", "whole", {"b": np.ones((2, 4))})
    framebank.remove("store", ["shotb_1"])
    report = extract("v")
    assert (report.extracted, report.failed, len(rows())) == (0, 0, 3)


@pytest.mark.slow
def test_it_holds_against_found_shots():
    write_colours("v/a.mp4", "red", "blue", "green")
    extract("v", model="colour", shots="auto")
    whole = rows("colour")
    assert list(whole) == ["shota_1", "shota_2", "shota_3"]
    framebank.remove("store", ["shota_2"])
    assert extract("v", model="colour", shots="auto").extracted == 0
    framebank.shots("v", "written.csv", store="store")
    assert extract("v", model="colour", shots="written.csv").extracted == 0
    extract("v", model="number", shots="auto")
    extract("v", model="colour", shots="auto", redo=True)
    assert list(rows()) == list(rows("colour")) == ["shota_1", "shota_3"]
    extract("v", model="colour", shots="auto", restore=True)
    assert rows("colour") == whole


@pytest.mark.slow
@pytest.mark.parametrize("finds_first", [False, True])
def test_what_was_decided_about_a_shot_stays_with_its_times_in_a_new_cut(finds_first, monkeypatch):
    monkeypatch.setattr(job.Job, "_has_only_cpu", lambda *_: not finds_first)
    write_colours("v/a.mp4", "red", "blue", "green", "red")
    extract("v", model="colour", shots="auto")
    framebank.remove("store", ["shota_2"])
    framebank.set_metadata({"shota_1": {"take": "first"}, "shota_3": {"take": "third"}}, "store")
    write_colours("v/a.mp4", "red", "yellow", "yellow", "blue", "blue")
    for model in ("colour", "number"):
        extract("v", model=model, shots="auto")
        assert list(rows(model)) == ["shota_1", "shota_2~2", "shota_3~2"]
    assert [line["metadata"] for line in framebank.list_videos("store", shots=True)] == [{"take": "first"}, {}, {}]


def test_a_corrected_shot_comes_back_without_its_table(listed):
    whole = rows()
    framebank.remove("store", ["shota_2"])
    extract("v", shots="auto", restore=True)
    assert rows() == whole


@pytest.mark.parametrize("model", ["number", "published"])
def test_it_holds_against_a_replayed_import(listed, model):
    framebank.export("store", "all.parquet")
    shutil.rmtree("store")
    framebank.import_features("all.parquet", "store", model)
    framebank.remove("store", ["shota_2"])
    assert framebank.import_features("all.parquet", "store", model).videos == 0
    framebank.import_features("all.parquet", "store", "other")
    assert list(rows(model)) == list(rows("other")) == WITHOUT_SECOND
    framebank.import_features("all.parquet", "store", model, restore=True)
    assert (len(rows(model)), standing_removals(Store("store"))) == (4, [])


def test_a_filter_chooses_shots_and_their_columns_go(filled):
    labels = {"shota_1": "Fine", "shota_2": "Personal-Data", "shota_3": "Fine", "shotb_1": "Private-Too"}
    framebank.set_metadata({shot: {"note": text} for shot, text in labels.items()}, "store")
    with pytest.raises(framebank.UsageError, match="every video passes"):
        framebank.remove("store", where="note!=Fnie")
    assert framebank.remove("store", where="note=Personal-Data").ids == ["shota_2"]
    framebank.remove("store", ["b"])
    framebank.compact("store")
    kept = b"".join(path.read_bytes() for path in Path("store").rglob("*") if path.is_file())
    assert [text.encode() in kept for text in labels.values()] == [True, False, True, False]
    assert framebank.remove("store", where="note=Fine").ids == ["a"]
    assert framebank.remove("store", where="note=Fine") == 0


@pytest.mark.slow
def test_in_a_bucket_and_behind_an_index(s3):
    fill(store := f"{s3}/store", "words", scenes(30, 8), rows_per_shot=2)
    framebank.build_index(store)
    best, *others = [hit.id for hit in framebank.search("bird", store, top=4)]
    assert framebank.remove(store, [best]).shots == [best]
    assert [hit.id for hit in framebank.search("bird", store, top=3)] == others


@pytest.mark.slow
def test_its_caption_goes_too(listed, here):
    checkpoints.blip_captioner(here / "blip"), checkpoints.tokenizer(here / "blip")
    framebank.caption("store", "before.jsonl", model="blip=blip")
    framebank.remove("store", ["shota_2"])
    assert framebank.info("store")["steps"][0]["shots"] == 3
    framebank.caption("store", "after.jsonl", model="blip=blip")
    before, after = (sorted(Path(name).read_text().splitlines()) for name in ("before.jsonl", "after.jsonl"))
    assert (after, len(before)) == ([line for line in before if "shota_2" not in line], 4)


def test_a_retry_with_a_table_of_hits_takes_no_more(filled):
    Path("hits.csv").write_text("video,shot,start,end\na,shota_2,2,4\n")
    assert framebank.remove("store", "hits.csv").ids == ["shota_2"]
    for ids in ("hits.csv", "shota_2"):
        again = framebank.remove("store", ids)
        assert (again.as_json()["changed"], again.earlier, list(rows("one"))) == (False, ["shota_2"], WITHOUT_SECOND)
    Path("hits.csv").write_text("video,shot,start,end\na,cut_anew,2,4\n")
    with pytest.raises(framebank.FramebankError, match="lacks 1 of the ids: cut_anew"):
        framebank.remove("store", "hits.csv")
