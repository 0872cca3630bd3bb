"""`list`, and what counts as changed since a run or a time."""

import csv
import datetime
import io
import json
import os
import subprocess
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest

import framebank
from framebank.cli import app
from framebank.pipeline.store.changes import end_run
from framebank.pipeline.store.format.entries import Entry, Identity, Kind, Rows
from framebank.pipeline.store.format.listing import new_run_name
from framebank.pipeline.store.format.shard_writing import EntryTable, encode_shard, publish_shard, write_shard
from framebank.pipeline.store.store import Store
from tests.stores import fill
from tests.videos import write_video

AWKWARD = {"note": '=HYPERLINK("x"), "quoted"', "views": "-5", "Duration": "long", "video_id": "'@other"}


@pytest.fixture
def stored(here, in_process):
    """Two whole videos and a clip, of which one has awkward columns and a second feature."""
    with open("first.csv", "w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "path", "start", "end"])
        writer.writerows([["b", write_video("b.mp4", 20), "", ""], ["-a", write_video("a.mp4", 30, first=50), "", ""]])
        writer.writerow(["clip", "a.mp4", 1, 2.5])
    framebank.extract("first.csv", "store", model="number")
    framebank.extract("first.csv", "store", model="colour", ids=["-a"])
    Path("columns.json").write_text(json.dumps([{"id": "-a"} | AWKWARD]))
    framebank.set_metadata("columns.json", "store")
    return here


def ids_in(lines):
    return [line["id"] for line in lines]


def test_a_list_has_each_video_once_with_all_that_is_known_of_it(stored):
    lines = list(framebank.list_videos("store"))
    for line in lines:
        assert abs(datetime.datetime.fromisoformat(line.pop("added")).timestamp() - time.time()) < 60
    a, b = str(stored / "a.mp4"), str(stored / "b.mp4")
    assert [list(line.values()) for line in lines] == [
        ["-a", "-a", a, 3.0, ["colour@1fps", "number@1fps"], None, None, AWKWARD],
        ["b", "b", b, 2.0, ["number@1fps"], None, None, {}],
        ["clip", "clip", a, 1.5, ["number@1fps"], 1.0, 2.5, {}],
    ]
    assert ids_in(framebank.list_videos("store", where="views<0")) == ["-a"]
    assert ids_in(framebank.list_videos("store", ids=["clip", "unknown"])) == ["clip"]
    assert framebank.list_videos("store", ids=[]) == []
    assert ids_in(framebank.list_videos("store")[::-2]) == ["clip", "-a"]


@pytest.mark.parametrize("suffix", ["csv", "tsv", "json", "jsonl", "parquet"])
def test_a_written_list_is_a_manifest_of_the_same_videos(stored, suffix):
    for _ in range(2):
        before = framebank.list_videos("store", out=f"list.{suffix}")
    assert framebank.extract(f"list.{suffix}", "second", model="number").failed == 0
    same = ("id", "path", "duration", "start", "end", "metadata")
    assert [[line[key] for key in same] for line in framebank.list_videos("second")] == [
        [line[key] for key in same] for line in before
    ]
    report = framebank.extract(f"list.{suffix}", "store", model="number")
    assert (report.unchanged, report.remarks.relabelled.count) == (3, 0)


def test_a_spreadsheet_runs_no_cell_of_a_list(stored, capsys):
    app(["list", "--store", "store"], standalone_mode=False)
    line = next(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    assert (line["id"], line["note"], line["views"]) == ("'-a", f"'{AWKWARD['note']}", "-5")
    assert (line["duration"], line["metadata_Duration"]) == ("3", "long")


def test_a_list_replaces_no_other_file(stored):
    pyarrow.parquet.write_table(framebank.list_videos("store").to_arrow(), "mine.parquet")
    for name in ("first.csv", "columns.json", "mine.parquet"):
        with pytest.raises(framebank.FramebankError, match="is not a list of videos"):
            framebank.list_videos("store", out=name)


@pytest.mark.slow
def test_a_list_is_piped_into_ids(stored, command):
    os.remove("b.mp4")
    listing = command.start("list", "--store", "store", "--missing")
    removed = command("remove", "--store", "store", "--ids", "-", "--json", stdin=listing.stdout)
    assert (listing.wait(), json.loads(removed.stdout)["removed"]) == (0, ["b"])
    quiet = command("remove", "--store", "store", "--ids", "-", "--json", stdin=subprocess.DEVNULL)
    assert json.loads(quiet.stdout)["changed"] is False


def test_the_files_of_a_disk_that_is_away_are_not_listed_as_missing(here, in_process, caplog):
    framebank.extract([write_video(f"disk/{name}.mp4", 2) for name in "ab"], "store", model="number")
    os.rename("disk", "unplugged")
    assert framebank.list_videos("store", missing=True) == []
    assert "not sure of 2 videos" in caplog.text
    assert ids_in(framebank.list_videos("store", missing=True, deleted="disk")) == ["a", "b"]


def test_shots_are_listed_with_their_times_and_columns(here):
    fill("store", "m", {"y": np.ones((3, 2)), "x": np.ones((5, 2))}, rows_per_shot=2)
    Path("takes.csv").write_text("id,take\nx,any\nshotx_2,best\n")
    framebank.set_metadata("takes.csv", "store")
    lines = framebank.list_videos("store", shots=True)
    assert [(s["id"], s["video"], s["start"], s["end"], s["duration"], s["metadata"].get("take")) for s in lines] == [
        ("shotx_1", "x", 0, 2, 2, "any"),
        ("shotx_2", "x", 2, 4, 2, "best"),
        ("shotx_3", "x", 4, 5, 1, "any"),
        ("shoty_1", "y", 0, 2, 2, None),
        ("shoty_2", "y", 2, 3, 1, None),
    ]
    assert ids_in(framebank.list_videos("store", shots=True, ids=["shotx_3", "y"])) == ["shotx_3", "shoty_1", "shoty_2"]
    assert ids_in(framebank.list_videos("store", shots=True, where="take=best")) == ["shotx_2"]
    assert framebank.list_videos("store", shots=True, ids=[]) == []


def test_an_empty_store_has_an_empty_list(here):
    os.mkdir("store")
    assert framebank.list_videos("store", out="list.csv") == framebank.list_videos("store", shots=True) == []
    assert Path("list.csv").read_text() == '"id","video","path","duration","added","features"\n'


def ended_run():
    end_run(Store("store"), run := new_run_name())
    return run


def chunk(video, first_row, total_rows):
    rows = Rows(np.ones((1, 2), np.float16), np.full(1, float(first_row)), np.full(1, first_row + 1.0))
    return Entry(
        Kind.ROWS, 1, Identity(video, ord(video), 1), "", rows=rows, first_row=first_row, total_rows=total_rows
    )


def test_since_a_run_has_just_what_that_run_had_not_seen(here):
    fill("store", "m", {"old": np.ones((1, 2)), "relabelled": np.ones((1, 2))})
    feature = Store("store").feature()
    # One shard is still on its way when the run ends, and a long video has only its last rows.
    on_its_way = encode_shard(feature.spec, EntryTable.of([chunk("u", 0, 1)]))
    first_rows = encode_shard(feature.spec, EntryTable.of([chunk("l", 0, 2)]))
    write_shard(feature.folder, feature.spec, [chunk("l", 1, 2)], "job")
    run = ended_run()
    assert framebank.list_videos("store", since=run) == []
    for shard in (on_its_way, first_rows):
        publish_shard(feature.folder, shard, "job")
    Path("fix.csv").write_text("id,rights\nrelabelled,ok\n")
    framebank.set_metadata("fix.csv", "store")
    for _ in range(2):
        assert ids_in(framebank.list_videos("store", since=run)) == ["l", "relabelled", "u"]
        framebank.compact("store")
    assert framebank.list_videos("store", since=ended_run()) == []


def test_since_a_time(here):
    fill("store", "m", {"old": np.ones((1, 2))})
    time.sleep(0.01)
    between = datetime.datetime.now(datetime.timezone(datetime.timedelta(hours=-5))).isoformat()
    fill("store", "m", {"new": np.ones((1, 2))})
    framebank.compact("store")
    found = {
        since: ids_in(framebank.list_videos("store", since=since)) for since in (between, "5.3.1999", "9999-01-01")
    }
    assert list(found.values()) == [["new"], ["new", "old"], []]


@pytest.mark.parametrize("since", ["", "yesterday", "03/05/2024", "{{ ds }}", "20270101T000000Z-abcdef", "../x"])
def test_an_unclear_since_is_refused(here, since):
    fill("store", "m", {"old": np.ones((1, 2))})
    with pytest.raises(framebank.UsageError, match=r"such as|has no run"):
        framebank.list_videos("store", since=since)


def test_the_list_of_removals_restores_them(stored):
    run = framebank.remove("store", ["b"]).as_json()["run"]
    framebank.remove("store", ["clip"])
    framebank.remove("store", ["-a"], model="colour")
    lines = framebank.list_videos("store", removed=True, out="removed.csv")
    assert [(line["id"], line["removed_from"], line["start"]) for line in lines] == [
        ("-a", "colour@1fps", None),
        ("b", "store", None),
        ("clip", "store", 1),
    ]
    assert ids_in(framebank.list_videos("store", removed=True, since=run)) == ["-a", "clip"]
    framebank.extract("removed.csv", "store", model="number", restore=True, ids=["clip"])
    assert [(line["id"], line["metadata"]) for line in framebank.list_videos("store")] == [
        ("-a", AWKWARD),
        ("clip", {}),
    ]
    assert ids_in(framebank.list_videos("store", removed=True, ids=["b", "clip"])) == ["b"]
