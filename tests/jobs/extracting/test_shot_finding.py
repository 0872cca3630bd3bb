"""Finding shots as a step: `extract --shots auto`, and the table of `framebank shots`."""

import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import framebank
from framebank.pipeline.steps.shot_finding import ShotFinding
from framebank.pipeline.store.format.shard_writing import write_shard
from framebank.pipeline.store.store import Store
from framebank.pipeline.worker import feeds
from tests.scenes import view, write_cuts
from tests.videos import write_colours, write_video

pytestmark = pytest.mark.usefixtures("in_process", "here")
SHOTS = "shots-auto@0.5fps"


def stored_shots(feature="number@1fps-shots"):
    units = (unit for block in Store("store")[feature].blocks() for unit in block)
    return {shot: (rows.start[0], rows.end[-1]) for shot, _, rows in units}


def spans(table):
    return {video: [shot[:2] for shot in shots] for video, shots in table.videos.items()}


def extract(sources="videos", **options):
    return framebank.extract(sources, "store", **{"model": "number", "shots": "auto"} | options)


def test_shots_are_found_once_and_again_only_for_a_changed_video():
    write_cuts("videos/a.mp4", [1.5, 4], 5)
    write_cuts("videos/b.mp4", [], 2)
    report = extract()
    assert (report.features, report.extracted, report.shots_found, report.rows) == (["number@1fps-shots"], 2, 2, 8)
    assert stored_shots() == {"shota_1": (0, 1.5), "shota_2": (1.5, 4), "shota_3": (4, 5), "shotb_1": (0, 2)}

    second = framebank.extract("videos", "store", model="colour")
    assert (second.extracted, second.shots_found) == (2, 0)
    assert stored_shots("colour@1fps-shots") == stored_shots()

    os.rename("videos", "moved")
    write_cuts("videos/b.mp4", [0.7], 2)
    os.remove("moved/b.mp4")
    report = framebank.extract(["moved", "videos"], "store")
    assert (report.replaced, report.shots_found, report.moved, report.unchanged) == (1, 1, 1, 0)
    assert stored_shots("colour@1fps-shots")["shotb_2"] == (0.7, 2)


def test_a_bad_file_is_named_once_and_old_shots_never_serve_for_it(here, caplog):
    write_cuts("videos/a.mp4", [1], 2)
    extract()
    (here / "videos/a.mp4").write_bytes(b"")
    assert [failure["error"] for failure in extract().failures] == ["the file is empty"]
    assert caplog.text.count("the file is empty") == 1
    assert framebank.shots("videos", store="store").videos == {}


def test_the_store_commands_take_shots_along():
    for name in "ab":
        write_cuts(f"videos/{name}.mp4", [1], 2)
    extract()
    assert framebank.export("store", "out", format="npz") == 4
    framebank.remove("store", ["a"])
    framebank.compact("store")
    described = framebank.info("store")
    assert [(step["name"], step["videos"]) for step in described["steps"]] == [(SHOTS, 1)]
    assert [feature["videos"] for feature in described["features"]] == [1]
    assert framebank.verify("store").problems == []


def test_a_dry_run_and_a_limit():
    for name in "abc":
        write_cuts(f"videos/{name}.mp4", [0.5], 2)
    report = extract(dry_run=True)
    assert (report.failed, report.forecast.new, report.forecast.rows, os.path.exists("store")) == (0, 3, 9, False)
    report = extract(limit=2)
    assert (report.extracted, report.shots_found, report.failed) == (2, 2, 0)
    forecast = extract(dry_run=True).forecast
    assert (forecast.new, forecast.unchanged) == (1, 2)


def test_the_table_stays_text_and_gives_the_same_rows_as_auto(here):
    for name in ("=1+1", "-x", "007", "a, é"):
        write_cuts(f"videos/{name}.mp4", [1], 2, rate=30)
    framebank.shots("videos", "shots.csv")
    lines = (here / "shots.csv").read_text().splitlines()
    assert lines[:2] == ["video,shot,start,end", '"\'-x","shot-x_1",0.0,1.0']
    assert sorted(os.listdir()) == ["shots.csv", "videos"]
    assert extract(shots="shots.csv").extracted == 4
    assert extract().unchanged == 4


def test_the_table_has_only_the_given_videos_and_overwrites_no_other_file(here):
    for name in "ab":
        write_cuts(f"videos/{name}.mp4", [1], 2)
    extract()
    shutil.copytree("videos", "copies")
    for source in ("videos/b.mp4", "copies/b.mp4"):
        table = framebank.shots(source, "shots.csv", store="store")
        assert (spans(table), table.report.extracted) == ({"b": [(0, 1), (1, 2)]}, 0)
    (here / "list.csv").write_text("path\nvideos/a.mp4\n")
    with pytest.raises(framebank.FramebankError, match="is not a table of shots"):
        framebank.shots("videos", "list.csv")


def test_a_read_only_store_is_left_alone(here, monkeypatch):
    write_cuts("videos/a.mp4", [1], 2)
    extract(shots=None)
    files = sorted(here.glob("store/**/*"))
    monkeypatch.setattr(type(Store("store").path), "is_writable", lambda path: "shots.csv" in str(path))
    assert spans(framebank.shots("videos", "shots.csv", store="store")) == {"a": [(0, 1), (1, 2)]}
    assert sorted(here.glob("store/**/*")) == files


def test_clips_and_frame_folders(here):
    write_cuts("v.mp4", [1, 3, 5], 6)
    (here / "clips.csv").write_text("path,id,start,end\nv.mp4,c,1,4.5\n")
    assert spans(framebank.shots("clips.csv")) == {"c": [(1, 3), (3, 4.5)]}
    (here / "frames/f").mkdir(parents=True)
    for number in range(10):
        Image.fromarray(view(number // 6).astype(np.uint8)).save(f"frames/f/{number}.png")
    assert spans(framebank.shots("frames", frame_folders=5)) == {"f": [(0, 1.2), (1.2, 2)]}


@pytest.mark.slow
def test_a_long_video_is_shared_out_and_resumed_without_seams(here, monkeypatch):
    monkeypatch.setattr(feeds, "BLOCK_FRAMES", 100)
    cuts = np.arange(2, 300, 2.0).tolist()
    write_cuts("v.mp4", cuts, 300, rate=5)
    assert [shot.start for shot in framebank.shots("v.mp4", store="store").videos["v"]] == [0, *cuts]

    # An interrupted job leaves some of the rows.
    feature = Store("store")[SHOTS]
    part = feature.entry_at(feature.first_entries[0], feature["v"].take(slice(40, 100)))
    shutil.rmtree("store")
    folder = Store("store", create=True).claim(ShotFinding().label()).folder
    write_shard(folder, feature.spec, [replace(part, first_row=40)], "interrupted")
    table = framebank.shots("v.mp4", store="store")
    assert (table.report.rows, [shot.start for shot in table.videos["v"]]) == (90, [0, *cuts])


def test_a_hit_says_where_in_a_long_shot_it_is_and_is_never_a_sliver(here):
    write_colours("long.mp4", *["blue"] * 50, "red", *["blue"] * 9, "green", "green")
    (here / "shots.csv").write_text("video,start,end\nlong,0,60\nlong,60,62\n")
    framebank.extract("long.mp4", "store", model="colour", shots="shots.csv")
    (red, _), (green, _) = (framebank.search(text, "store") for text in ("red", "green"))
    assert (red.id, red.start, red.end, green.start, green.end) == ("shotlong_1", 50, 51, 60, 62)

    def last_frame_red(number, size):
        return np.full((size[1], size[0], 3), (255, 0, 0) if number == 50 else (0, 0, 255), np.uint8)

    write_video("v.mp4", 51, rate=25, paint=last_frame_red)
    framebank.extract("v.mp4", "whole", model="colour")
    (hit,) = framebank.search("red", "whole")
    assert (hit.start, hit.end) == (1, pytest.approx(2.04))
