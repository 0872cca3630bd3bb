"""`extract` with no source, with `replace`, and what it tells a scheduler."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

import framebank
from framebank.cli import app
from framebank.errors import FramebankError, UsageError
from framebank.jobs.runners import report as reports
from framebank.pipeline.sources.fingerprint import Content
from framebank.pipeline.store.changes import Since
from framebank.pipeline.store.format.shard_writing import write_shard
from framebank.pipeline.store.store import Store
from tests.archives import pack, private_cache  # noqa: F401
from tests.videos import numbered, numbers_in, write_colours, write_video

pytestmark = pytest.mark.usefixtures("in_process", "here", "private_cache")


def extract(sources=None, model="number", **options):
    return framebank.extract(sources, "store", model=model, device="cpu", **options).as_json()


def outcome(content):
    lists = {key: value for key, value in content.items() if isinstance(value, list) and value and key != "features"}
    return lists | ({"failed": [failure["id"] for failure in content["failed"]]} if content["failed"] else {})


def firsts(model="number"):
    feature = Store("store").feature(model)
    return {video: numbers_in(feature[video].features)[0] - 5 for video in feature.ids}


def listed():
    return {video["id"]: video for video in framebank.list_videos("store")}


def manifest(name, *lines):
    Path(name).write_text("\n".join(lines) + "\n")
    return name


def two_videos():
    write_video("a.mp4", first=100)
    write_video("b.mp4", first=200)
    extract(manifest("old.csv", "id,path,team", "x,a.mp4,red", "y,b.mp4,blue"))


def test_a_new_model_gets_every_kind_of_stored_video(monkeypatch):
    video = write_video("videos/day/a.mp4", first=100)
    pack("videos/shard.tar", {"m.mp4": write_video("m.mp4", first=300).read_bytes()})
    Path("videos/frames").mkdir()
    for number in range(12):
        Image.fromarray(numbered(number, (64, 48))).save(f"videos/frames/img_{number:03}.png")
    Image.fromarray(numbered(7, (64, 48))).save("videos/still.png")
    extract("videos", frame_folders=10, images=True)
    extract(manifest("m.csv", "id,path,start,end,team", f"part,{video},1,2,red", "gone,m.mp4,,,red"))
    framebank.remove("store", ids=["gone"])
    before = listed()
    assert len(before) == 5

    assert outcome(extract(model="colour")) == {"added": sorted(before)}
    old, new = Store("store").feature("number"), Store("store").feature("colour")
    assert (old.ids, old.origins.tolist()) == (new.ids, new.origins.tolist())
    assert all(np.array_equal(old[name].start, new[name].start) for name in old.ids)
    assert [v | {"features": 0} for v in listed().values()] == [v | {"features": 0} for v in before.values()]

    monkeypatch.setattr(Content, "__init__", None)
    again = extract(model=None)
    assert (outcome(again), again["changed"], again["unchanged"]) == ({}, False, 5)


def test_edited_files_and_failures_are_taken_up():
    two_videos()
    Path("videos/day").mkdir(parents=True)
    Path("videos/day/bad.mp4").write_text("not yet")
    Image.new("RGB", (64, 48)).save("poster.png")
    extract(["videos", manifest("late.csv", "id,path,team", "late,l.mp4,green"), "poster.png"])
    failed = extract()["failed"]
    assert [failure["id"] for failure in failed] == ["day/bad", "late", "poster"]
    assert "relocate" in failed[1]["error"]

    for path, first in (("a.mp4", 300), ("videos/day/bad.mp4", 400), ("l.mp4", 500)):
        write_video(path, first=first)
    assert outcome(extract()) == {"added": ["day/bad", "late"], "replaced": ["x"], "failed": ["poster"]}
    assert firsts() == {"x": 300, "y": 200, "day/bad": 400, "late": 500}
    assert listed()["late"]["metadata"] == {"team": "green"}
    assert [failure["id"] for failure in framebank.info("store")["failed"]] == ["poster"]


def test_a_file_that_is_gone_fails_only_where_it_is_needed():
    two_videos()
    os.remove("a.mp4")
    assert outcome(extract()) == {"unread": ["x"]}
    done = extract(model=["number", "colour"])
    assert outcome(done) == {"added": ["y"], "failed": ["x"]}
    assert "relocate" in done["failed"][0]["error"]
    assert [failure["features"] for failure in framebank.info("store")["failed"]] == [["colour@1fps"]]


def test_an_imported_video_is_named_and_is_no_failure():
    Path("rows").mkdir()
    np.save("rows/far.npy", np.ones((3, 8), np.float32))
    framebank.import_features("rows", "store", model="theirs", fps=1)
    assert outcome(extract(model=None)) == {"without_file": ["far"]}
    assert len(Store("store").features) == 1
    two_videos()
    assert outcome(extract(model="colour")) == {"added": ["x", "y"], "without_file": ["far"]}


def test_it_can_be_narrowed():
    two_videos()
    dry = extract(model="colour", dry_run=True)
    assert (outcome(dry), dry["run"], dry["changed"]) == ({"added": ["x", "y"]}, None, False)
    assert outcome(extract(model="colour", where="team=blue")) == {"added": ["y"]}
    assert outcome(extract(model="colour", ids=["y"])) == outcome(extract(model="colour", ids=[])) == {}
    assert len(extract(redo=True, limit=1)["replaced"]) == 1
    shares = [extract(redo=True, part=f"{number}/2")["replaced"] for number in range(2)]
    assert sorted(shares[0] + shares[1]) == ["x", "y"]
    with pytest.raises(FramebankError, match="lacks 1 of the ids: z"):
        extract(ids=["z"])


def test_what_is_not_a_whole_store():
    with pytest.raises(FramebankError, match="no such store"):
        extract()
    two_videos()
    with pytest.raises(FramebankError, match="no videos found"):
        extract([], model="colour")
    with pytest.raises(UsageError, match="`store` is missing"):
        framebank.extract("store")
    with pytest.raises(UsageError, match="`replace` needs a source"):
        extract(replace=True)


@pytest.mark.parametrize("later_table", [None, "video,start,end\na,0,3\n"])
def test_a_new_model_takes_the_stored_shots(later_table):
    write_video("a.mp4")
    extract("a.mp4", shots=manifest("shots.csv", "video,start,end", "a,0,1", "a,1,3"), frames=1)
    Path("shots.csv").write_text(later_table) if later_table else os.remove("shots.csv")
    assert outcome(extract(model="colour")) == {"added": ["a"]}
    assert Store("store").feature("colour")["a"].end.tolist() == [1, 3]
    assert not extract(model=None)["changed"]


def test_a_replaced_video_is_the_same_video_whatever_is_replayed():
    two_videos()
    extract(model="colour")
    before, origins = listed()["x"], Store("store").feature("number").origins.tolist()
    write_video("c.mp4", first=300)
    assert "replace" in extract(manifest("fix.csv", "id,path", "x,c.mp4"))["failed"][0]["error"]
    assert outcome(extract("fix.csv", replace=True)) == {"replaced": ["x"]}
    assert listed()["x"] == before | {"path": os.path.abspath("c.mp4"), "features": ["number@1fps"]}
    assert Store("store").feature("number").origins.tolist() == origins
    assert framebank.info("store")["failed"] == []

    framebank.compact("store")
    assert outcome(extract("old.csv")) == outcome(extract("old.csv", replace=True)) == {"former": ["x"]}
    assert outcome(extract("a.mp4")) == {"former": ["x"]}
    assert outcome(extract("old.csv", model="colour")) == {"added": ["x"], "former": ["x"]}
    assert firsts() == {"x": 300, "y": 200}
    assert outcome(extract("old.csv", replace=True, restore=True)) == {"replaced": ["x"]}
    assert firsts() == {"x": 100, "y": 200}


def test_a_replacement_that_fails_keeps_the_rows_and_is_tried_again():
    two_videos()
    Path("new").mkdir()
    Path("new/x.mp4").write_text("half")
    assert outcome(extract("new/x.mp4", replace=True)) == outcome(extract()) == {"failed": ["x"]}
    assert (firsts()["x"], listed()["x"]["path"]) == (100, os.path.abspath("a.mp4"))
    write_video("new/x.mp4", first=300)
    assert outcome(extract()) == {"replaced": ["x"]}
    assert firsts() == {"x": 300, "y": 200}


def test_the_same_bytes_are_only_moved_and_removed_ones_stay_out():
    two_videos()
    shutil.copy("a.mp4", "c.mp4")
    assert outcome(extract(manifest("fix.csv", "id,path", "x,c.mp4"), replace=True)) == {"moved": ["x"]}
    framebank.remove("store", ids=["y"])
    shutil.copy("b.mp4", "d.mp4")
    assert outcome(extract(manifest("fix.csv", "id,path", "x,d.mp4"), replace=True)) == {"removed": ["y"]}
    assert (firsts(), listed()["x"]["path"]) == ({"x": 100}, os.path.abspath("c.mp4"))


def test_a_name_in_a_folder_replaces_nothing():
    two_videos()
    write_video("new/x.mp4", first=300)
    write_video("new/z.mp4", first=400)
    assert outcome(extract("new", replace=True)) == {"added": ["z"], "failed": ["x"]}
    assert firsts() == {"x": 100, "y": 200, "z": 400}


def test_repeated_content_is_named_with_both_ids(here):
    two_videos()
    Path("mount").mkdir()
    for name in ("a.mp4", "b.mp4"):
        shutil.copy(name, "mount")
    report = framebank.extract("mount", "store", model="colour")
    assert report.as_json()["repeats"] == [{"id": "a", "same_as": "x"}, {"id": "b", "same_as": "y"}]
    assert "(a = x, b = y)" in report.summary()
    assert f"framebank relocate {here} {here}/mount" in report.summary()
    shutil.copy(write_video("more/p.mp4", first=300), "more/q.mp4")
    report = framebank.extract("more", "store", model="colour")
    assert report.summary().endswith("(q = p)")


def test_the_json_is_complete_and_its_run_has_seen_all_passes(monkeypatch):
    monkeypatch.setattr(reports, "MAX_LISTED", 1)
    monkeypatch.setattr("framebank.jobs.runners.job.usable_memory", lambda: 1)
    for number in range(2):
        write_video(f"videos/v{number}.mp4", first=100 * number)
        Path(f"videos/bad{number}.mp4").write_text("no")
    done = CliRunner().invoke(app, "extract videos --store store --model number --model colour --device cpu --json")
    content, store = json.loads(done.stdout), Store("store")
    assert (done.exit_code, outcome(content)) == (3, {"added": ["v0", "v1"], "failed": ["bad0", "bad1"]})
    assert content["failed"][0].keys() == {"id", "source", "error"}
    (saved,) = Path("store/runs").glob("*.json")
    assert (saved.stem, len(json.loads(saved.read_text())["failures"])) == (content["run"], 1)
    assert not any(Since.parse(store, content["run"]).are_new(feature).any() for feature in store.all_features)


@pytest.mark.parametrize(
    "call",
    ["extract empty.csv", "extract old.csv", "extract old.csv --ids none.txt", "extract", "extract --ids none.txt"],
)
def test_a_quiet_day(call):
    two_videos()
    manifest("empty.csv", "id,path")
    Path("none.txt").touch()
    done = CliRunner().invoke(app, f"{call} --store store --json")
    content = json.loads(done.stdout)
    assert (done.exit_code, content["changed"], outcome(content)) == (0, False, {})
    Since.parse(Store("store"), content["run"])


def test_shots_prints_json():
    write_video("a.mp4")
    for has_changed in (True, False):
        content = json.loads(CliRunner().invoke(app, "shots a.mp4 --out s.csv --store store --json").stdout)
        assert (content["changed"], list(content["shots"])) == (has_changed, ["a"])
        Since.parse(Store("store"), content["run"])


@pytest.mark.slow
def test_a_job_file_without_sources_prints_each_outcome(command):
    two_videos()
    Path("job.yaml").write_text("store: store\nmodels: colour\nthen: [remove y, info]")
    content = json.loads(command("run", "job.yaml", "--json").stdout)
    extraction, removal, info = (step["outcome"] for step in content["commands"])
    assert (extraction["added"], removal["changed"], info) == (["x", "y"], True, None)
    assert (content["changed"], content["failed"], content["status"]) == (True, [], 0)
    Since.parse(Store("store"), content["run"])


def test_found_shots_follow_an_edited_and_a_replaced_file():
    write_colours("a.mp4", "red", "blue")
    write_colours("b.mp4", "red")
    extract(["a.mp4", "b.mp4"], model="colour", shots="auto", frames=1)
    write_colours("b.mp4", "blue", "red", "blue")
    write_colours("new/a.mp4", "green")
    assert outcome(extract("new/a.mp4", model=None, replace=True)) == {"replaced": ["a"]}
    assert outcome(extract(model=["colour", "number"])) == {"added": ["a"], "replaced": ["b"]}
    assert [feature.row_count for feature in Store("store").features] == [4, 4]
    assert not extract(model=None)["changed"]


@pytest.mark.parametrize("has_moved", [False, True])
def test_an_unfinished_video_is_finished(has_moved):
    write_video("old/a.mp4", first=100)
    framebank.extract(manifest("m.csv", "id,path,team", "x,old/a.mp4,red"), "store", model="number")
    feature = Store("store").feature()
    chunk = replace(feature.location(0), rows=feature["x"].take(slice(1)))
    shutil.rmtree(f"store/{feature.name}/receipts")
    for shard in Path("store", feature.name).glob("*.h5"):
        shard.unlink()
    write_shard(feature.folder, feature.spec, [chunk], "killed")
    if has_moved:
        os.rename("old", "new")
        assert framebank.relocate("old", "new", "store").followed == ["x"]
    done = extract(model=None)
    assert (outcome(done), done["rows"]) == ({"added": ["x"]}, 3 if has_moved else 2)
    assert (firsts(), listed()["x"]["metadata"]) == ({"x": 100}, {"team": "red"})
    assert framebank.info("store")["features"][0]["unfinished"] == 0
