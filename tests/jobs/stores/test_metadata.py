"""`metadata` sets cells by id, and they hold."""

import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

import framebank
from framebank.errors import FramebankError
from framebank.jobs.stores import metadata as job
from framebank.pipeline.store.decisions.metadata import Metadata
from framebank.pipeline.store.store import Store
from tests.pipeline.store.decisions import FIRST, columns, extract, extract_table, make_collection, shards
from tests.stores import fill

pytestmark = pytest.mark.usefixtures("in_process", "here")


@pytest.fixture
def rows(here):
    fill("store", "number", {video: np.ones((2, 4)) for video in "abc"}, rows_per_shot=1)


def set_table(text, name="fix.csv", **options):
    Path(name).write_text(text)
    return framebank.set_metadata(name, "store", **options)


def of_shots(*shots):
    return Metadata(Store("store")).of_shots([shot[4] for shot in shots], shots)


def test_cells_are_set_and_cleared_and_a_retry_writes_nothing():
    make_collection()
    table, before = "ID;Rights;note;path\na;;;x\nb;revoked; é ;y\nc;ok;;z\n", shards()
    dry = set_table(table, dry_run=True)
    assert dry.summary() == "would change 2 columns (note, rights) of 2 ids (a, b); 1 already set; 1 new column (note)"
    assert (dry.run, shards()) == (None, before)
    report = set_table(table).as_json()
    assert report == dry.as_json() | {"run": report["run"], "dry_run": False}
    assert (report["changed"], report["relabelled"], report["columns"]) == (True, ["a", "b"], {"rights": 2, "note": 1})
    assert (columns("a"), columns("b")) == ({"views": "5"}, {"views": "50", "rights": "revoked", "note": "é"})
    before = shards()
    assert (set_table(table).changed, shards()) == (False, before)


def test_cells_hold_against_older_manifests_and_exports_but_not_against_a_new_edit():
    make_collection()
    extract_table("one.csv", "path,rights\nv/two.mp4,unclear\n")
    Path("unread.csv").write_text("id,path,rights,team\nb,v/two.mp4,lapsed,ads\n")
    os.utime("unread.csv", (1e9, 1e9))
    framebank.export("store", "old.parquet", format="parquet")
    set_table("id,rights\nb,revoked\n")
    shutil.copy("m.csv", "copy.csv")
    shutil.copy("one.csv", "other.csv")
    for name in ("m.csv", "copy.csv", "one.csv", "other.csv", "unread.csv"):
        extract(name)
        assert columns("b")["rights"] == "revoked", name
    framebank.import_features("old.parquet", "store", "number")
    framebank.compact("store")
    assert columns("b") == {"views": "50", "rights": "revoked", "team": "ads"}
    extract_table("m.csv", FIRST.replace("50,ok", "50,bought"))
    assert columns("b")["rights"] == "bought"
    assert set_table("id,rights\nb,revoked\n").changed


def test_unknown_ids_fail_and_removed_ones_are_passed_over(rows):
    framebank.remove("store", ["c", "shotb_1"])
    report = set_table("id,x\na,1\nc,1\nd,1\nshotb_1,1\n")
    assert (report.relabelled, report.removed) == (["a"], ["c", "shotb_1"])
    assert [failure["id"] for failure in report.failed] == ["d"]
    with pytest.raises(FramebankError, match="lacks 2 of the ids: d, e"):
        set_table("id,x\nd,1\ne,1\n")
    for quiet in ("", "id,x\n", "id,x\nc,2\n"):
        assert set_table(quiet).summary().startswith("changed nothing")


def test_lines_join_unless_they_disagree_and_urls_lose_their_credentials(rows):
    Path("table.csv").write_text(
        "id,rights,url\na,ok,https://me:secret@example.org/a\nb,ok,x\na,,\nb,revoked,x\na,ok,\n"
    )
    report = framebank.set_metadata("table.csv", "store")
    assert (columns("a"), columns("b")) == ({"rights": "ok", "url": "https://example.org/a"}, {})
    assert "failed for 1 id (b): several lines disagree on `rights`" in report.summary()


def test_a_heading_in_another_letter_case_is_the_stores_column_and_a_new_one_is_named(rows):
    assert framebank.set_metadata({"a": {"rights": "ok"}}, "store").new_columns == ["rights"]
    report = framebank.set_metadata({"b": {"RIGHTS": "revoked", "rigths": "x"}}, "store")
    assert (columns("b"), report.new_columns) == ({"rights": "revoked", "rigths": "x"}, ["rigths"])


def test_a_list_with_two_spellings_of_a_column_is_given_back_unchanged(rows):
    framebank.set_metadata({"a": {"rights": "ok"}, "b": {"Rights": "revoked", "metadata_id": "7"}}, "store")
    framebank.list_videos("store", out="list.csv")
    assert not framebank.set_metadata("list.csv", "store").changed


@pytest.mark.parametrize("kind", ["mapping", "arrow", "parquet", "jsonl"])
def test_other_kinds_of_table(rows, kind):
    set_table("id,old\na,1\n")
    cells = {"n": 5, "share": 0.5, "tags": ["é", 'q"'], "ok": True, "text": "1\n\\2", "old": None, "path": "x"}
    pyarrow.parquet.write_table(table := pa.Table.from_pylist([{"id": "a"} | cells]), "parquet.parquet")
    Path("jsonl.jsonl").write_text(json.dumps({"id": "a"} | cells))
    framebank.set_metadata({"mapping": {"a": cells}, "arrow": table}.get(kind, f"{kind}.{kind}"), "store")
    assert columns("a") == {"n": "5", "share": "0.5", "tags": '["é", "q\\""]', "ok": "true", "text": "1\n\\2"}


def test_shots_have_cells_of_their_own_and_a_list_of_them_copies_none_from_the_video(rows):
    set_table("id,label,rights\na,good,ok\nshota_1,bad,\n")
    assert of_shots("shota_1", "shota_2") == [{"label": "bad", "rights": "ok"}, {"label": "good", "rights": "ok"}]
    listed = "id,video,path,duration,added,features,start,end,label,rights,metadata_video\n"
    listed += "shota_1,a,,1,,n,0,1,bad,ok,\nshota_2,a,,1,,n,1,2,good,ok,'=x\n"
    assert set_table(listed).columns == {"video": 1}
    set_table("id,label,rights\na,,revoked\nshota_1,,\n")
    assert of_shots("shota_1", "shota_2") == [{"rights": "revoked"}, {"rights": "revoked", "video": "=x"}]


def test_a_table_that_names_shots_and_their_videos_is_about_the_shots(rows):
    assert set_table("video_id,shot,label\na,shota_1,bad\n").relabelled == ["shota_1"]


def test_any_order_of_tables_gives_what_a_dict_does(rows):
    rng, expected = random.Random(0), {video: {} for video in "abc"}
    for turn in range(14):
        table = {v: {n: rng.choice(["", "1", "2"]) for n in rng.sample("xyz", rng.randint(1, 3))} for v in "abc"}
        after = {v: {n: text for n, text in (expected[v] | table[v]).items() if text} for v in "abc"}
        assert framebank.set_metadata(table, "store").relabelled == [v for v in "abc" if after[v] != expected[v]]
        if turn == 7:
            framebank.compact("store")
        expected = after
        assert Metadata(Store("store")).of("abc") == list(expected.values())


def meanwhile(monkeypatch, other_job):
    """Run another job after the next one has compared its table, and before it takes its generation."""
    compare = job.DirectCells

    def then_the_other(*arguments):
        cells = compare(*arguments)
        monkeypatch.setattr(job, "DirectCells", compare)
        other_job()
        return cells

    monkeypatch.setattr(job, "DirectCells", then_the_other)


def test_jobs_at_once_lose_no_cell(rows, monkeypatch):
    meanwhile(monkeypatch, lambda: (set_table("id,x,y\na,,2\n", "other.csv"), framebank.compact("store")))
    set_table("id,x,y\na,1,\n")
    assert columns("a") == {"x": "1", "y": "2"}


def test_a_video_that_is_removed_meanwhile_keeps_no_cell(rows, monkeypatch):
    meanwhile(monkeypatch, lambda: framebank.remove("store", ["a", "shotb_1"]))
    set_table("id,x\na,secret\nshota_1,secret\nshotb_1,secret\nb,kept\n")
    framebank.compact("store")
    data = b"".join(path.read_bytes() for path in Path("store").rglob("*") if path.is_file())
    assert b"kept" in data
    assert b"secret" not in data


@pytest.mark.slow
def test_the_command_reads_a_pipe_and_tells_of_failures_by_its_status(rows):
    command = [sys.executable, "-m", "framebank", "metadata", "-", "--store", "store", "--json"]
    done = subprocess.run(command, input="id,x\na,1\nd,1\n", text=True, capture_output=True, check=False)
    assert (done.returncode, json.loads(done.stdout)["relabelled"], columns("a")) == (3, ["a"], {"x": "1"})
