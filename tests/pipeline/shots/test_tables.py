from pathlib import Path

import pytest

import framebank
from framebank.errors import VideoError
from framebank.jobs.hits.hit_formats import formatted
from framebank.pipeline.shots.tables import ShotList
from framebank.pipeline.store.format.entries import Shot
from framebank.pipeline.store.store import Store
from tests.videos import write_colours

pytestmark = pytest.mark.usefixtures("here", "in_process")

SCENES = """Timecode List:,00:00:02.000
Scene Number,Start Frame,Start Timecode,Start Time (seconds),End Frame,End Timecode,End Time (seconds),\
Length (frames),Length (timecode),Length (seconds)
1,1,00:00:00.000,0.000,20,00:00:02.000,2.000,20,00:00:02.000,2.000
2,21,00:00:02.000,2.000,60,00:00:06.000,6.000,40,00:00:04.000,4.000
"""


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


@pytest.mark.parametrize(
    ("given", "video"),
    [("lists/six-Scenes.csv", "six"), ("lists", "six"), ("lists", "sub/\u00e9"), ("lists", "six-Scenes")],
)
def test_pyscenedetects_lists(given, video):
    write("lists/six-Scenes.csv", SCENES)
    write("lists/sub/e\u0301-Scenes.csv", SCENES)
    assert ShotList(Path(given)).of(video, "x.mp4") == [(0, 2, f"shot{video}_1"), (2, 6, f"shot{video}_2")]


@pytest.mark.parametrize(
    "text",
    [
        "startframe\tstarttime\tendframe\tendtime\n0\t0.5\t49\t2\n",
        "My shots\nstart_ms;end_ms\n500;2000\n",
        "start,duration\n0.5,1.5\n",
    ],
)
def test_shot_times_under_other_headings(text):
    write("lists/a.csv", text)
    assert ShotList(Path("lists")).of("a", "a.mp4") == [(0.5, 2, "shota_1")]


def test_shots_in_frames_are_refused_by_name():
    write("lists/a.csv", "start_frame,end_frame\n0,49\n")
    with pytest.raises(VideoError, match="line 2: the column 'start_frame'"):
        ShotList(Path("lists")).of("a", "a.mp4")


def test_only_ids_that_several_videos_use_get_the_videos_name():
    write("lists/a.csv", "shot,start,end\ns1,0,1\nintro,1,2\n")
    write("lists/b.csv", "shot,start,end\ns1,0,1\n")
    write("lists/broken.csv", "nothing")
    write("all.csv", "video,shot,start,end\na,s1,0,1\na,intro,1,2\nb,s1,0,1\n")
    for shots in (ShotList(Path("lists")), ShotList(Path("all.csv"))):
        assert [shot.id for video in "ab" for shot in shots.of(video, "x.mp4")] == ["shota_s1", "intro", "shotb_s1"]


def add_video(name, colour):
    write_colours(f"videos/{name}.mp4", colour)
    write(f"lists/{name}.csv", "shot,start,end\ns1,0,1\n")


def shot_ids(model):
    feature = Store("store").feature(model)
    return [feature[video].shots[0] for video in feature.ids]


@pytest.fixture
def stored_with_one_id(here, in_process, monkeypatch):
    """As earlier versions stored them: three videos, each with a shot `s1`."""
    for name, colour in {"a": "red", "b": "yellow", "c": "blue"}.items():
        add_video(name, colour)
    with monkeypatch.context() as patch:
        patch.setattr(ShotList, "of", lambda self, video, source: [Shot(0.0, 1.0, "s1")])
        framebank.extract("videos", "store", model="colour", shots="lists")


@pytest.mark.usefixtures("stored_with_one_id")
def test_stored_shots_keep_their_ids_and_rows():
    add_video("d", "green")
    report = framebank.extract("videos", "store")
    assert (report.unchanged, report.extracted) == (3, 1)
    framebank.extract("videos", "store", model="number")
    assert shot_ids("colour") == shot_ids("number") == ["s1", "s1", "s1", "shotd_s1"]


def test_an_id_that_an_earlier_job_stored_is_not_given_again():
    for name, colour in {"a": "red", "b": "blue"}.items():
        add_video(name, colour)
        framebank.extract(f"videos/{name}.mp4", "store", model="colour", shots=f"lists/{name}.csv")
    assert shot_ids("colour") == ["s1", "shotb_s1"]
    assert framebank.extract("videos", "store", shots="lists").unchanged == 2


@pytest.mark.usefixtures("stored_with_one_id")
@pytest.mark.parametrize("ranking", [{}, {"model": ["colour", "colour"]}, {"model": "colour", "rerank": "colour"}])
def test_search_keeps_every_shot_that_shares_an_id(ranking):
    hits = framebank.search("red", "store", **ranking)
    assert [(hit.video, hit.id) for hit in hits] == [("a", "s1"), ("b", "s1"), ("c", "s1")]
    assert [hit.score for hit in hits] == pytest.approx([1, 0.5**0.5, 0], abs=0.02)
    assert [line.split()[2] for line in formatted(hits, "trec").splitlines()] == ["shota_s1", "shotb_s1", "shotc_s1"]
