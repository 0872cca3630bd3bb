import json

import pytest

import framebank
from framebank.errors import FramebankError, UsageError
from tests.videos import SHARED, needs_shared, write_colours


@pytest.fixture
def colours(here, in_process):
    write_colours("videos/long.mp4", *["green"] * 100, *["red"] * 40, *["green"] * 60)
    write_colours("videos/flash.mp4", "blue", "blue", "red", "blue")
    write_colours("videos/yellow.mp4", "yellow")
    write_colours("videos/yellow too.mp4", "yellow")
    framebank.extract("videos", "store", model=["colour", "number"])


@pytest.mark.usefixtures("colours")
def test_a_long_video_is_found_by_its_best_part():
    hits = framebank.search("red", "store")
    assert [hit.video for hit in hits] == ["long", "flash", "yellow too", "yellow"]
    assert hits[0].score > 0.99
    assert 100 <= hits[0].start < 140
    assert (hits[1].start, hits[1].end) == (2, 3)
    assert framebank.search("red", "store", pool="mean", top=1)[0].video == "yellow too"
    assert [hit.video for hit in framebank.search("red", "store", ids=["yellow", "flash"])] == ["flash", "yellow"]


@pytest.mark.usefixtures("colours")
def test_wrong_searches_say_why():
    with pytest.raises(UsageError, match="no text side"):
        framebank.search("red", "store", model="number")
    with pytest.raises(UsageError, match="empty"):
        framebank.search(" ", "store")
    with pytest.raises(FramebankError, match="no such store"):
        framebank.search("red", "elsewhere")


@pytest.mark.usefixtures("in_process")
def test_shots_are_the_unit_of_search(here):
    write_colours("v.mp4", "blue", "red", "red", "green")
    (here / "shots.csv").write_text("video,shot,start,end\nv,s1,0,1\nv,s2,1,3\nv,s3,3,4\n")
    framebank.extract("v.mp4", "store", model="colour", shots="shots.csv")
    hits = framebank.search("red", "store")
    assert len(hits) == 3
    assert hits[0].to_json() == {"video": "v", "shot": "s2", "start": 1, "end": 3, "score": pytest.approx(1, abs=1e-3)}


@pytest.mark.usefixtures("colours")
def test_evaluation_ranks_the_annotated_videos_and_misses_none(here):
    (here / "captions.csv").write_text("video_id,sentence\nflash,blue\nflash,red\nyellow,green red\nyellow too,red\n")
    metrics = framebank.evaluate_retrieval("store", "captions.csv")
    expected = {"queries": 4, "videos": 3, "R@1": 50, "R@5": 100, "R@10": 100, "MedR": 1, "mAP": 0.75}
    assert metrics == expected
    (here / "captions.csv").write_text("video_id,sentence\nflash,blue\nabsent,red\n")
    with pytest.raises(FramebankError, match="lacks 1 of the ids: absent"):
        framebank.evaluate_retrieval("store", "captions.csv")


@needs_shared
@pytest.mark.weights
def test_real_clips_are_found_by_their_descriptions(command):
    command("extract", SHARED / "data/demo", "--store", "store", "--frames", 2)
    for text, video in {"a red flower": "flower", "a cartoon rabbit": "cartoon_rabbit"}.items():
        assert json.loads(command("search", text, "--store", "store", "--json").stdout)[0]["video"] == video
