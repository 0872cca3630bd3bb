"""Columns belong to their video, and a correction holds until it is undone."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest

import framebank
from tests.archives import pack, private_cache  # noqa: F401
from tests.pipeline.store.decisions import FIRST, columns, extract, extract_table, make_collection, shards, stored
from tests.videos import write_video

pytestmark = pytest.mark.usefixtures("in_process", "here")
FIX = "id,path,rights\nb,v/two.mp4,revoked\n"


@pytest.fixture
def corrected(here, in_process):
    assert make_collection().remarks.summary() == ""
    return extract_table("fix.csv", FIX)


def send(out, sender="store", receiver="received", **options):
    framebank.export(sender, out, format="parquet", **options)
    return framebank.import_features(out, receiver, "number")


def test_the_last_line_and_the_report_count_what_changed(corrected):
    assert corrected.summary() == "1 already stored; changed 1 column (rights) of 1 video (b)"
    remarks = json.loads(Path(f"store/runs/{corrected.run}.json").read_text())["remarks"]
    assert (remarks["changed_columns"], remarks["relabelled"]) == ({"rights": 1}, {"count": 1, "ids": ["b"]})


@pytest.mark.parametrize("sources", [["m.csv"], ["copy.csv"], ["m.csv", "fix.csv"], ["fix.csv", "m.csv"], ["v"]])
def test_a_replay_undoes_nothing_and_writes_nothing(corrected, sources):
    shutil.copy("m.csv", "copy.csv")
    before = shards()
    report = extract(sources)
    assert columns("b") == {"views": "50", "rights": "revoked"}
    assert sources == ["v"] or shards() == before
    assert len(sources) > 1 or sources == ["v"] or "kept the later corrections of 1 video (b)" in report.summary()


@pytest.mark.parametrize("name", ["m.csv", "next.csv"])
def test_an_edited_line_changes_only_the_cells_that_were_edited(corrected, name):
    extract_table(name, FIRST.replace("50,ok", "51,ok"))
    assert columns("b") == {"views": "51", "rights": "revoked"}
    extract_table(name, FIRST.replace("50,ok", "51,pending"))
    assert columns("b") == {"views": "51", "rights": "pending"}


@pytest.mark.slow
def test_old_lines_are_known_however_many_have_followed(corrected):
    for day in range(12):
        extract_table(f"day{day}.csv", f"id,path,views\na,v/one.mp4,{day}\n")
    for day in (0, 10):
        extract(f"day{day}.csv")
        assert columns("a")["views"] == "11"


@pytest.mark.slow
def test_a_correction_is_undone_by_editing_its_table_or_by_naming_the_video(corrected):
    for rights in ("ok", "revoked", "ok", "revoked"):
        extract_table("fix.csv", FIX.replace("revoked", rights))
        assert columns("b")["rights"] == rights
    extract("m.csv", restore=True)
    assert columns("b")["rights"] == "revoked"
    extract("m.csv", restore=True, ids=["b"])
    assert columns("b")["rights"] == "ok"


def test_a_table_with_fewer_columns_drops_none(corrected):
    extract_table("m.csv", "id,path,views\na,v/one.mp4,6\n")
    assert columns("a") == {"views": "6", "rights": "ok"}


def test_a_job_filters_by_the_corrected_columns_and_updates_those_it_leaves_out(corrected):
    extract("m.csv", model="colour", where="rights=ok")
    assert list(framebank.open("store")["colour"]) == ["a", "c"]
    extract_table("m.csv", FIRST.replace("5,ok", "5,pending"), where="rights=ok")
    assert columns("a")["rights"] == "pending"


def test_a_file_that_is_refused_an_id_labels_nothing_and_is_tested_by_its_own_columns(corrected):
    write_video("other/a.mp4", first=700)
    assert extract_table("other.csv", "id,path,rights\na,other/a.mp4,revoked\n").failed == 1
    assert columns("a") == {"views": "5", "rights": "ok"}
    assert extract("other", where="rights=ok").extracted == 0


@pytest.mark.parametrize("model", [None, "number"])
def test_a_new_file_inherits_no_columns_with_a_removed_video_s_id(corrected, model):
    framebank.remove("store", ["a"], model=model)
    write_video("other/a.mp4", first=700)
    extract("other")
    assert (stored()["a"], columns("a")) == (700, {})


@pytest.mark.slow
def test_columns_follow_their_videos_through_a_clash_of_ids(corrected):
    write_video("other/a.mp4", first=700)
    extract_table("other.csv", "id,path,rights\na,other/a.mp4,theirs\n", "site")
    shutil.copytree("site", "store", dirs_exist_ok=True)
    for _ in range(2):
        labels = {number: columns(video)["rights"] for video, number in stored().items()}
        assert labels == {100: "ok", 200: "revoked", 300: "ok", 700: "theirs"}
        framebank.compact("store")
    assert extract_table("other.csv", "id,path,rights\na,other/a.mp4,gone\n").unchanged == 1
    assert framebank.remove("store", where="rights=gone") == 1
    assert stored() == {"a": 100, "b": 200, "c": 300}


@pytest.mark.parametrize("pool", [None, "mean"])
def test_a_video_that_an_import_refuses_labels_nothing(corrected, pool):
    write_video("other/a.mp4", first=700)
    write_video("other/d.mp4", first=800)
    extract_table("other.csv", "id,path,rights\na,other/a.mp4,revoked\nd,other/d.mp4,new\n", "site")
    (failure,) = send("site.parquet", "site", "store", pool=pool).failures
    assert "a is stored from" in failure
    assert (columns("a")["rights"], columns("d")) == ("ok", {"rights": "new"})


def test_cleared_cells_travel_and_cells_that_the_sender_never_had_stay(corrected):
    send("1.parquet")
    extract_table("own.csv", "id,path,note\na,v/one.mp4,ours\n", "received")
    extract_table("clear.csv", "id,path,rights,note\na,v/one.mp4,,\nb,v/two.mp4,,x\nc,v/three.mp4,,\n")
    assert "changed 2 columns (note, rights) of 3 videos" in send("2.parquet").summary()
    assert columns("a", "received") == {"views": "5", "note": "ours"}
    framebank.import_features("2.parquet", "late", "number")
    for receiver in ("received", "late"):
        framebank.import_features("1.parquet", receiver, "number")
        assert columns("b", receiver) == {"views": "50", "note": "x"}


def test_an_export_undoes_no_later_correction(corrected):
    send("out.parquet")
    for store in ("store", "received"):
        extract_table("own.csv", f"id,path,views\nb,v/two.mp4,{len(store)}\n", store)
        assert "kept the later corrections" in framebank.import_features("out.parquet", store, "number").summary()
        assert columns("b", store) == {"views": str(len(store)), "rights": "revoked"}


def test_an_import_updates_the_videos_that_its_filter_now_leaves_out(corrected):
    for rights in ("ok", "pending"):
        extract_table("m.csv", FIRST.replace("5,ok", f"5,{rights}"))
        framebank.export("store", "out.parquet", format="parquet")
        framebank.import_features("out.parquet", "received", "number", where="rights=ok")
    assert (list(stored("received")), columns("a", "received")["rights"]) == (["a", "c"], "pending")


def test_an_archive_s_sidecar_takes_its_column_along_when_it_goes():
    video = write_video("a.mp4").read_bytes()
    for number, members in enumerate([{"a.txt": "a dog", "a.cls": "3"}, {"a.cls": "4"}]):
        pack("shard.tar", {"a.mp4": video} | members)
        os.utime("shard.tar", (number, number))
        extract("shard.tar")
    assert columns("a") == {"cls": "4"}


KEPT = [
    "https://example.org/watch?v=abc&list=PLrAXtmErZgOeiKm4sgNOknGvNjby9efdf&t=12#comments",
    "see https://example.org/search?q=a+dog+on+the+beach&&design=flat&author=someone_with_a_long_name, today",
    "https://example.org/page?policy=privacy&expires=2027&sign=stop&key=blues&session=keynote&passage=12&",
    "https://example.org/file?hash=0123456789abcdef0123456789abcdef&pageToken=CAoQAA",
    "ssh://git@example.org:22/repository and https://example.org/@someone?",
]
CLEANED = {
    "https://me:hunter2@example.org/a?b=c": "https://example.org/a?b=c",
    "x https://example.org/a?w=9&X-Amz-Signature=abc&X-Amz-Expires=60 y": "x https://example.org/a?w=9 y",
    "https://example.org/a?sv=2022&se=2027&sp=r&sig=a%2Fb1": "https://example.org/a",
    "https://example.org/a?api_key=1&title=A_long_and_harmless_title": "https://example.org/a?title=A_long_and_harmless_title",
    "https://example.org/a?key=AIzaSyA1234567890abcdefghij#access_token=1": "https://example.org/a",
    "https://example.org/go?to=https%3A%2F%2Fexample.org%2Fb%3Ftoken%3D1": "https://example.org/go?to=https%3A%2F%2Fexample.org%2Fb",
}


def test_a_cell_is_stored_as_typed_but_for_real_secrets():
    write_video("a.mp4")
    cells = {f"c{number}": text for number, text in enumerate([*KEPT, *CLEANED])}
    extract_table("m.jsonl", json.dumps({"path": "a.mp4"} | cells))
    assert list(columns("a").values()) == [*KEPT, *CLEANED.values()]


@pytest.mark.slow
def test_a_sender_s_exports_count_in_their_order_whatever_they_are_called(corrected):
    for day, rights in enumerate(["revoked", "renewed", "revoked"]):
        extract_table("fix.csv", FIX.replace("revoked", rights))
        send(f"day{day}.parquet")
        assert columns("b", "received")["rights"] == rights
    for day in (1, 0, 2, 1):
        framebank.import_features(f"day{day}.parquet", "received", "number")
        assert columns("b", "received")["rights"] == "revoked"


def test_an_older_export_rolls_no_rows_back(corrected):
    framebank.export("store", "old.parquet", format="parquet")
    write_video("v/one.mp4", first=900)
    extract("m.csv")
    send("inbox.parquet")
    report = framebank.import_features(shutil.copy("old.parquet", "inbox.parquet"), "received", "number")
    assert (report.remarks.newer_rows.ids, stored("received")["a"]) == (["a"], 900)


def test_a_table_is_still_known_after_its_folder_has_moved(here):
    write_video("old/a.mp4")
    for day, rights in (("1", "ok"), ("2", "revoked")):
        extract_table(f"old/day{day}.csv", f"path,rights,note\na.mp4,{rights},teh dog\n")
    os.rename("old", "new")
    extract_table("new/day1.csv", "path,rights,note\na.mp4,ok,the dog\n")
    assert columns("a") == {"rights": "revoked", "note": "the dog"}


def test_a_new_file_may_make_the_same_correction_again(corrected):
    for day, rights in enumerate(["granted", "revoked", "granted"]):
        Path(f"{day}.csv").write_text(FIX.replace("revoked", rights))
        os.utime(f"{day}.csv", ns=(0, time.time_ns() + 10**8))  # as if a little time had passed
        extract(f"{day}.csv")
        assert columns("b")["rights"] == rights
    extract(["fix.csv", shutil.copy2("fix.csv", "archived.csv"), "1.csv"])
    assert columns("b")["rights"] == "granted"


def test_several_tables_of_one_job_count_in_turn():
    write_video("a.mp4")
    for name, line in (("1.csv", "ok,x"), ("2.csv", "revoked,")):
        Path(name).write_text(f"path,rights,note\na.mp4,{line}\n")
    for sources in (["1.csv", "2.csv"], ["2.csv", "1.csv"]):
        extract(sources)
        assert columns("a") == {"rights": "revoked"}


def test_a_heading_s_letter_case_and_a_line_that_is_cut_short_lose_nothing(corrected):
    extract_table("other.csv", "id,path,Views,Rights\na,v/one.mp4,6,pending\nb,v/two.mp4,7\n")
    assert (columns("a"), columns("b")) == ({"views": "6", "rights": "pending"}, {"views": "7", "rights": "revoked"})
