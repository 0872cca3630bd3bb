"""Steps that ask for sound. The ffmpeg command is the oracle for the samples."""

from pathlib import Path

import numpy as np
import pytest
from tone_step import Tones

import framebank
from framebank import Record
from framebank.pipeline.decode.nvdec.decoder import Nvdec
from framebank.pipeline.steps.step import Computation, Sound, Step
from framebank.pipeline.store.spec import FeatureSpec, Sampling
from tests.fake_cuda import fake_cuda  # noqa: F401
from tests.sounds import write_tune
from tests.videos import ffmpeg, needs_ffmpeg, write_video

pytestmark = [pytest.mark.usefixtures("in_process", "here"), needs_ffmpeg]
TUNE = [("do", 0.5, 1.5), ("la", 2, 3.5), ("mi", 7, 8.5)]


class Samples(Step):
    """A row is its sound."""

    def __init__(self, fps, seconds, rate=2000):
        self.spec, self._sound = FeatureSpec("raw", "", Sampling("fps", fps), step="samples"), Sound(seconds, rate)

    def load(self, device):
        return Computation(
            lambda batch: batch.numpy(), round(self._sound.sample_rate * self._sound.seconds), self._sound
        )


def by_ffmpeg(path, rate):
    return np.frombuffer(ffmpeg("-i", path, "-ac", 1, "-ar", rate, "-f", "s16le", "-"), "<i2") / 32768


def notes(video, feature="tones-notes@0.25fps"):
    records = framebank.open("store")[feature][video].records
    return [(record.text, round(record.start, 1), round(record.end, 1)) for record in records]


# A resampled span may begin half a sample off, which moves these tones by up to 0.05.
@pytest.mark.parametrize(("channels", "rate", "error"), [(1, 44_100, 3e-4), (6, 44_100, 3e-4), (2, 16_000, 0.06)])
@pytest.mark.parametrize(("fps", "seconds"), [(0.5, 2), (0.5, 3), (0.5, 0.5)], ids=["whole", "padded", "cut"])
def test_a_row_gets_the_samples_of_its_span(channels, rate, error, fps, seconds):
    path = write_tune("v.mov", [("do", 0, 8.5)], 9, codec="pcm_s16le", channels=channels)
    step, expected = Samples(fps, seconds, rate), by_ffmpeg(path, rate)
    framebank.extract(path, "store", steps=[step])
    rows = framebank.open("store")[step.spec.name]["v"]
    assert rows.start.tolist() == [0, 2, 4, 6, 8]
    for row, start, end in zip(*rows[:3], strict=True):
        wanted = expected[round(rate * start) : round(rate * min(end, start + seconds))]
        np.testing.assert_allclose(row, np.pad(wanted, (0, len(row) - len(wanted))), atol=error)
    assert np.abs(rows.features).max() > 0.1


@pytest.mark.slow
def test_records_are_on_the_videos_clock_and_end_with_their_row():
    write_tune("videos/v.mkv", TUNE, 9)
    write_video("videos/mute.mp4", 10)
    report = framebank.extract("videos", "store", steps=[Tones(), Samples(1, 1)])
    assert (report.extracted, report.failed) == (2, 0)
    assert notes("v") == [*TUNE[:2], ("mi", 7, 8), ("mi", 8, 8.5)]
    assert notes("mute") == []
    assert not framebank.open("store")["samples-raw@1fps"]["mute"].features.any()
    assert framebank.extract("videos", "store", steps=[Tones()]).unchanged == 2


def test_clips_and_overlapping_shots_hear_their_own_spans():
    write_tune("v.mkv", TUNE, 9)
    Path("clips.csv").write_text("id,path,start,end\nlate,v.mkv,3,7.5\n")
    framebank.extract("clips.csv", "store", steps=[Tones()])
    assert notes("late") == [("la", 3, 3.5), ("mi", 7, 7.5)]
    Path("shots.csv").write_text("video,shot,start,end\nv,a,0,3\nv,b,1,2.5\nv,c,7.5,9\n")
    framebank.extract("v.mkv", "store", steps=[Tones()], shots="shots.csv")
    assert [notes(shot, "tones-notes@0.25fps-shots") for shot in ("a", "b", "c")] == [
        [("do", 0.5, 1.5), ("la", 2, 3)],
        [("do", 1, 1.5), ("la", 2, 2.5)],
        [("mi", 7.5, 8.5)],
    ]


def test_a_row_follows_drifting_timestamps_wherever_the_job_began():
    write_tune("even.mkv", [("la", 41, 42)], 44)
    ffmpeg("-i", "even.mkv", "-c:v", "copy", "-af", "asetpts=PTS*1.002", "-c:a", "flac", "v.mkv")
    Path("clips.csv").write_text("id,path,start,end\nwhole,v.mkv,0,44\nlate,v.mkv,40,44\n")
    framebank.extract("clips.csv", "store", steps=[Samples(0.5, 2)])
    whole, late = (framebank.open("store")["samples-raw@0.5fps"][video].features for video in ("whole", "late"))
    np.testing.assert_array_equal(whole[20:], late)
    assert 40 + (np.abs(late[0]) > 0.1).argmax() / 2000 == pytest.approx(41 * 1.002, abs=0.01)


def test_what_a_step_finds_in_the_padding_is_dropped():
    class Ticking(Tones):
        def load(self, device):
            return Computation(
                lambda batch: [[Record(0.5, 1.5, "tick"), Record(3, 4, "tock")]] * len(batch), 0, Sound(4)
            )

    framebank.extract(write_tune("v.mkv", [], 5), "store", steps=[Ticking()])
    assert notes("v") == [("tick", 0.5, 1.5), ("tock", 3, 4), ("tick", 4.5, 5)]
    with pytest.raises(framebank.UsageError, match="takes seconds above 0, and then a sample rate"):
        Sound(16_000, 2)


@pytest.mark.slow
def test_a_long_video_is_heard_in_pieces_without_seams():
    tune = [("sol", start + 1, start + 3) for start in range(0, 520, 40)]
    write_tune("v.mkv", tune, 520)
    framebank.extract("v.mkv", "store", steps=[Tones()])
    assert notes("v") == tune


@pytest.mark.slow
def test_sound_and_frames_reach_a_gpu_from_another_process(fake_cuda, monkeypatch):  # noqa: F811
    monkeypatch.setattr(Nvdec, "self_check", lambda _: "there is none")
    write_tune("v.mkv", TUNE[:2], 5)
    framebank.extract("v.mkv", "store", model="colour", steps=[Tones()], device="cuda:0")
    assert notes("v") == TUNE[:2]
    np.testing.assert_allclose(framebank.open("store")["colour"]["v"].features, [[1, 0, 0]] * 5, atol=0.03)
