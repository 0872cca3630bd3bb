"""What a row means, from a file to the store."""

import math

import av
import numpy as np
import pytest

import framebank
from framebank.pipeline.playback.clips import write_clip
from framebank.pipeline.playback.snapshots import pictures_at
from framebank.pipeline.playback.streaming import Playback
from framebank.pipeline.sources.kinds import source_at
from framebank.pipeline.store.store import Store
from tests.videos import ffmpeg, needs_ffmpeg, number_in, numbers_in, write_video

pytestmark = pytest.mark.usefixtures("in_process", "here")


def rows_of(source="v.mp4", video="v", model="number", **options):
    report = framebank.extract(source, "store", model=model, **options)
    assert report.failures == []
    rows = Store("store")[report.features[0]][video]
    return numbers_in(rows.features), np.round([rows.start, rows.end], 6).T.tolist(), rows.shots


def test_fps_takes_the_middle_of_each_span_and_cuts_the_last():
    write_video("v.mp4", 26)
    assert rows_of()[:2] == ([5, 15, 23], [[0, 1], [1, 2], [2, 2.6]])


def test_frames_cuts_equal_spans():
    write_video("v.mp4", 26)
    assert rows_of(frames=2)[:2] == ([6, 19], [[0, 1.3], [1.3, 2.6]])


def test_keyframes_span_to_the_next():
    write_video("v.mp4", 26, options={"x264-params": "keyint=12:scenecut=0"})
    assert rows_of(keyframes=True)[:2] == ([0, 12, 24], [[0, 1.2], [1.2, 2.4], [2.4, 2.6]])


def test_a_frame_that_stays_on_screen_gives_each_of_its_rows():
    write_video("v.mp4", times=[0, 100, 200, 3400, 3600, 3900], options={"bf": "0"})
    assert rows_of()[0] == [2, 2, 2, 3]


@pytest.mark.parametrize("options", [{}, {"fps": 0.001}, {"keyframes": True}, {"model": "number-segments"}])
def test_a_single_frame_gives_a_row(options):
    write_video("v.mp4", 1, first=9)
    numbers, spans, _ = rows_of(**options)
    assert (set(numbers), spans) == ({9}, [[0, 0.1]])


def test_a_segment_model_has_its_own_windows():
    write_video("v.mp4", 35)
    numbers, spans, _ = rows_of(model="number-segments", fps=5)
    assert spans == [[0, 2], [1, 3], [1.5, 3.5]]
    assert numbers == [2, 7, 12, 17, 12, 17, 22, 27, 17, 22, 27, 32]


def test_a_clip_keeps_the_times_of_its_video(here):
    write_video("v.mp4", 60)
    (here / "clips.csv").write_text("path,id,start,end\nv.mp4,a,2.5,4\nv.mp4,b,0:05,\n")
    assert rows_of("clips.csv", "a")[:2] == ([30, 37], [[2.5, 3.5], [3.5, 4]])
    assert rows_of("clips.csv", "b")[:2] == ([55], [[5, 6]])


@pytest.mark.parametrize("start", [5.999, 6, 6.5])
@pytest.mark.parametrize("shots", [None, "auto"])
def test_a_clip_that_begins_at_or_past_the_end_fails(here, start, shots):
    write_video("v.mp4", 60)
    (here / "clips.csv").write_text(f"path,id,start,end\nv.mp4,a,{start},9\n")
    (failure,) = framebank.extract("clips.csv", "store", model="number", shots=shots).failures
    assert failure["error"] == f"the clip starts at {start} s, but the video ends at 6.00 s"


def test_a_listed_shot_just_past_the_end_gets_the_last_frame(here):
    write_video("v.mp4", 20)
    (here / "shots.csv").write_text("video,start,end\nv,0,2\nv,2.1,2.5\n")
    assert rows_of(shots="shots.csv", frames=1)[:2] == ([10, 19], [[0, 2], [1.9, 2]])


def write_late_video(name):
    """Sound from 0 s, and 60 frames from 3 s."""
    sound = ("-f", "lavfi", "-i", "sine=r=48000:d=9", "-c:a", "pcm_s16le")
    ffmpeg("-itsoffset", 3, "-i", write_video("picture.mp4", 60), *sound, "-c:v", "copy", name)
    return name


@needs_ffmpeg
@pytest.mark.parametrize("name", ["v.mov", "v.mkv"])
def test_times_are_on_the_files_clock_where_the_picture_starts_late(here, name):
    write_late_video(name)
    assert rows_of(name, frames=2)[:2] == ([15, 45], [[3, 6], [6, 9]])
    (here / "clips.csv").write_text(f"path,id,start,end\n{name},a,4,5\n{name},b,0,4\n")
    assert rows_of("clips.csv", "a", frames=1)[:2] == ([15], [[4, 5]])
    assert rows_of("clips.csv", "b", frames=1)[:2] == ([5], [[3, 4]])
    (here / "early.csv").write_text(f"path,id,start,end\n{name},c,0,1\n")
    (failure,) = framebank.extract("early.csv", "store", model="number", frames=1).failures
    assert failure["error"] == "the clip ends at 1 s, but the picture begins at 3.00 s"


@needs_ffmpeg
def test_thumbnails_cut_clips_and_playback_use_the_same_clock(here):
    source = write_late_video("v.mkv")
    assert [number_in(picture.pixels) for _, picture in pictures_at(source, [0, 4.5])] == [0, 15]
    playback = Playback.of(source_at(str(source)))
    assert (playback.duration, playback.media_type) == (pytest.approx(9), None)
    write_clip(source, 2, 5, here / "cut.mp4")
    assert [number_in(picture.pixels) for _, picture in pictures_at("cut.mp4", [0.5, 2.55])] == [0, 15]
    with av.open("cut.mp4") as clip:
        assert sum(frame.samples for frame in clip.decode(audio=0)) / 48000 == pytest.approx(3, abs=0.1)


def test_each_shot_is_sampled_like_a_video(here):
    write_video("videos/00031/00031.mp4", 60)
    (here / "msb").mkdir()
    lines = ["startframe\tstarttime\tendframe\tendtime", "0\t0.0\t14\t1.4", "15\t1.5\t15\t1.5", "16\t1.6\t60\t6.04"]
    (here / "msb/00031.tsv").write_text("\n".join(lines))
    numbers, spans, shots = rows_of("videos", "00031/00031", shots="msb", fps=0.5)
    assert shots.tolist() == ["shot00031_1", "shot00031_2", *["shot00031_3"] * 3]
    assert spans == [[0, 1.4], [1.5, 1.5], [1.6, 3.6], [3.6, 5.6], [5.6, 6]]
    assert numbers == [7, 15, 26, 46, 58]


def test_changed_shots_are_extracted_again_and_others_are_not(here):
    for name in "ab":
        write_video(f"videos/{name}.mp4")
    (here / "shots.csv").write_text("video,shot,start,end\na,a1,0,3\nb,b1,0,3\n")
    framebank.extract("videos", "store", model="number", shots="shots.csv")
    (here / "shots.csv").write_text("video,shot,start,end\na,a1,0,3\nb,b1,0,2\nb,b2,1,3\n")
    report = framebank.extract("videos", "store")
    assert (report.extracted, report.unchanged) == (1, 1)
    rows = Store("store").feature()["b"]
    assert (rows.shots.tolist(), numbers_in(rows.features)) == (["b1", "b1", "b2", "b2"], [5, 15, 15, 25])


def test_shots_that_do_not_fit_fail_their_video(here):
    for name in "abc":
        write_video(f"videos/{name}.mp4")
    (here / "shots.csv").write_text("video,start,end\na,0,3\nb,50,60\n")
    report = framebank.extract("videos", "store", model="number", shots="shots.csv")
    errors = sorted(failure["error"] for failure in report.failures)
    assert "has no shots for the video 'c'" in errors[0]
    assert errors[1] == "the shot shotb_1 starts at 50 s, but the video ends at 3.00 s"
    assert Store("store").feature().ids == ["a"]


@pytest.mark.slow
def test_a_long_video_is_cut_into_pieces_that_join_up():
    write_video("v.mp4", 3000, rate=3, options={"g": "50", "preset": "ultrafast", "bf": "2"})
    report = framebank.extract("v.mp4", "store", model=["number", "number-segments"])
    frames, segments = (Store("store")[name]["v"] for name in report.features)
    assert numbers_in(frames.features) == list(range(1, 3000, 3))
    assert numbers_in(segments.features[:, :16]) == list(range(0, 2997, 3))
    assert math.isclose(report.video_seconds, 1000)


def test_too_many_rows_are_refused():
    write_video("v.mp4", times=[0, 2_000_000], options={"bf": "0"})
    (failure,) = framebank.extract("v.mp4", "store", model="number", fps=1000).failures
    assert "more than 1,000,000 rows" in failure["error"]
