import csv
import io
import json
import os

import pyarrow
import pyarrow.parquet
import pytest

import framebank
from framebank.errors import UsageError
from framebank.jobs.hits.hit_formats import formatted
from tests.videos import write_colours, write_video

pytestmark = pytest.mark.usefixtures("here", "in_process")

MANIFEST = """path,Split,year,caption
red.mp4,train,999,red
green.mp4,train,2021,green
blue.mp4,test,2020,blue
broken.mp4,test,2020,=1+1
"""


@pytest.fixture
def collection(here):
    for name in ("red", "green", "blue"):
        write_colours(f"{name}.mp4", name)
    (here / "broken.mp4").write_text("no video")
    (here / "list.csv").write_text(MANIFEST)
    framebank.extract("list.csv", "store", model="colour")


def found(where):
    return sorted(hit.video for hit in framebank.search("red", "store", where=where))


@pytest.mark.slow
def test_columns_come_back_in_hits_and_narrow_commands(collection, command):
    (hit,) = json.loads(command("search", "red", "--store=store", "--top=1", "--where", "split=train", "--json").stdout)
    assert hit["metadata"] == {"Split": "train", "year": "999", "caption": "red"}
    assert found("year>=2000") == ["blue", "green"]
    assert found(["year>=2000", "split!=test"]) == ["green"]
    assert found("year>3000") == []
    assert [hit.video for hit in framebank.search("red", "store", ids=["red", "blue"], where="split=test")] == ["blue"]
    assert {hit.metadata["year"] for hit in framebank.locate("red", "store", where="split=test")} == {"2020"}
    with pytest.raises(UsageError, match="no column 'yaer'; the columns are Split, year, caption"):
        found("yaer=1")

    info = framebank.info("store", where="split=test")
    assert (info["features"][0]["videos"], [failure["id"] for failure in info["failed"]]) == (1, ["broken"])
    assert framebank.export("store", "rows", where="split=test") == 1
    assert len(framebank.open("store").feature().dataset(where="split=train")) == 2
    metrics = framebank.evaluate_retrieval("store", captions="caption", where="split=train")
    assert (metrics["queries"], metrics["R@1"]) == (2, 100)
    assert framebank.remove("store", where="split=test") == 2
    assert (found("year>0"), framebank.open("store").metadata("blue")) == (["green", "red"], {})


def test_columns_follow_changes_without_extracting(collection, here):
    (here / "list.csv").write_text("path,Split\nred.mp4,test\ngreen.mp4,\n")
    (here / "more.jsonl").write_text('{"path": "blue.mp4", "tags": ["sky", "sea"], "year": 1980}\n')
    report = framebank.extract(["list.csv", "more.jsonl"], "store")
    assert (report.extracted, report.unchanged) == (0, 3)
    framebank.extract("red.mp4", "store")
    framebank.compact("store")
    assert list(map(framebank.open("store").metadata, ("red", "green", "blue"))) == [
        {"Split": "test", "year": "999", "caption": "red"},
        {"year": "2021", "caption": "green"},
        {"Split": "test", "year": "1980", "caption": "blue", "tags": '["sky", "sea"]'},
    ]
    assert found("tags=sea") == ["blue"]
    assert not framebank.verify("store").problems

    shards = sorted(here.glob("store/*/*.h5"))
    framebank.extract(["list.csv", "more.jsonl"], "store")
    assert sorted(here.glob("store/*/*.h5")) == shards


@pytest.mark.slow
def test_the_rows_of_one_video_give_it_several_captions(collection, here):
    write_colours("new.mp4", "red")
    rows = [f"{name}.mp4,{text}" for text in ("one", "two") for name in ("red", "new", "green", "blue")]
    (here / "captions.csv").write_text("\n".join(["path,text", *rows]))
    for already_stored in (3, 4):
        extraction = framebank.extract("captions.csv", "store")
        assert (extraction.found, extraction.unchanged) == (4, already_stored)
        assert [framebank.open("store").metadata(name)["text"] for name in ("red", "new")] == ['["one", "two"]'] * 2
    report = framebank.train("laff", "store", None, "head", captions="text", settings={"epochs": 1})
    assert report["captions"] + report["validation_captions"] == 8


@pytest.mark.slow
def test_a_parquet_export_carries_the_columns_there_and_back(collection, here):
    columns = {"path": ["red.mp4"], "id": ["red"], "Features": [True], "thumbnail": [b"\xff"], "vector": [[0.5]]}
    columns["page"] = ["https://example.org/red.jpg?X-Amz-Signature=secret"]
    pyarrow.parquet.write_table(pyarrow.table(columns), "more.parquet")
    framebank.extract("more.parquet", "store")
    for _ in range(2):
        framebank.export("store", "rows.parquet", format="parquet", pool="mean")
    rows = {row["video"]: row for row in pyarrow.parquet.read_table("rows.parquet").to_pylist()}
    assert [rows[name]["metadata_Features"] for name in ("red", "blue")] == [True, None]
    framebank.import_features("rows.parquet", "other", "colour")
    expected = {"Split": "train", "year": "999", "caption": "red", "Features": "true"}
    assert framebank.open("other").metadata("red") == expected | {"page": "https://example.org/red.jpg"}


def test_a_cell_stays_text_in_a_spreadsheet():
    hit = framebank.Hit(1.0, "v", "v", 0, 1, metadata={"score": "=1+1"})
    (row,) = csv.DictReader(io.StringIO(formatted([hit], "csv")))
    assert (row["score"], row["metadata_score"]) == ("1.0", "'=1+1")


@pytest.mark.slow
def test_extract_takes_the_videos_that_pass(collection):
    assert framebank.extract("list.csv", "other", model="colour", where="year<1000").extracted == 1
    # These have no columns of their own, so the store's count.
    framebank.extract(["red.mp4", "green.mp4", "blue.mp4"], "store", model="number", where="split=train")
    assert list(framebank.open("store")["number"]) == ["green", "red"]
    with pytest.raises(UsageError, match="the columns are Split, year, caption"):
        framebank.extract("list.csv", "third", model="colour", where="nope=1")
    assert not os.path.exists("third")


def test_a_limit_counts_the_videos_that_need_work():
    for number in range(5):
        write_video(f"videos/{number}.mp4", first=number)
    for stored in (2, 4, 5):
        framebank.extract("videos", "store", model="number", limit=2)
        assert len(framebank.open("store").feature()) == stored


@pytest.mark.slow
@pytest.mark.parametrize("sampling", [{"fps": 2}, {"frames": 3}])
def test_a_dry_run_writes_nothing_and_is_near_the_truth(here, sampling):
    for number in range(20):
        write_video(f"videos/{number}.mp4", 100 + 20 * number, first=number)
    forecast = framebank.extract("videos", "store", model="number", dry_run=True, **sampling).forecast
    assert not (here / "store").exists()
    report = framebank.extract("videos", "store", model="number", **sampling)
    assert (forecast.new, forecast.changed, forecast.unchanged) == (20, 0, 0)
    assert (forecast.rows, forecast.hours * 3600) == pytest.approx((report.rows, report.video_seconds), rel=0.15)
    assert 0.4 < forecast.bytes / sum(path.stat().st_size for path in here.glob("store/*@*/**/*.*")) < 1.5

    write_video("videos/0.mp4", 50, first=99)
    write_video("videos/new.mp4", 30, first=77)
    (here / "videos/1.mp4").rename("videos/moved.mp4")
    before = {path: path.stat().st_mtime_ns for path in here.glob("store/**/*")}
    forecast = framebank.extract("videos", "store", dry_run=True).forecast
    assert (forecast.new, forecast.changed, forecast.unchanged) == (1, 1, 19)
    assert forecast.rows == (16 if "fps" in sampling else 6)
    assert {path: path.stat().st_mtime_ns for path in here.glob("store/**/*")} == before
