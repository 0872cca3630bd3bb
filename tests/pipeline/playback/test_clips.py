"""A clip holds exactly the frames of its span. Each frame shows its own number."""

from fractions import Fraction

import av
import numpy as np
import pytest
import torch

import framebank
from framebank.pipeline.playback.clips import write_clip
from tests.videos import needs_ffmpeg, number_in, numbered, write_clock, write_video

pytestmark = pytest.mark.usefixtures("here")


def contents(path):
    """A clip's frames by their numbers, their times, and the length of its picture."""
    with av.open(path) as clip:
        stream = clip.streams.video[0]
        frames = list(clip.decode(stream))
        seconds = float(stream.duration * stream.time_base)
    pictures = (np.moveaxis(frame.to_ndarray(format="rgb24"), 2, 0) for frame in frames)
    return [number_in(torch.from_numpy(pixels)) for pixels in pictures], [frame.time for frame in frames], seconds


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
@pytest.mark.parametrize("rate", [2, Fraction(24000, 1001), 25, Fraction(30000, 1001), 30, 60, 240])
def test_a_span_of_rounded_times_gives_its_frames_once_each(here, rate, suffix):
    source = str(write_video(f"v.{suffix}", 40, rate=rate))
    for digits in (3, 6):
        for first, stop in ((0, 7), (7, 8), (8, 31), (31, 40)):
            out = here / f"{digits}-{first}.mp4"
            write_clip(source, round(float(first / rate), digits), round(float(stop / rate), digits), out)
            numbers, times, seconds = contents(out)
            assert numbers == list(range(first, stop))
            assert [*times, seconds] == pytest.approx(np.arange(stop - first + 1) / float(rate), abs=0.0016)


def test_frames_of_a_variable_rate_keep_their_times_and_the_last_lasts_to_the_end(here):
    times = [0, 5, 10, 400, 403, 420, 3000, 3033, 9000, 9040]
    write_clip(str(write_video("v.mp4", times=times)), 0.005, 9, here / "clip.mp4")
    numbers, clip_times, seconds = contents("clip.mp4")
    assert numbers == list(range(1, 8))
    assert [*clip_times, seconds] == pytest.approx((np.array(times[1:9]) - 5) / 1000)
    write_clip("v.mp4", 4, 6, here / "held.mp4")
    assert contents("held.mp4") == ([7], [0], 2)


@needs_ffmpeg
def test_the_sound_ends_with_the_picture(here):
    write_clip(str(write_clock("v.mp4", 3)), 1, 1.5, here / "clip.mp4")
    with av.open("clip.mp4") as clip:
        assert [float(s.duration * s.time_base) for s in clip.streams] == pytest.approx([0.5, 0.5], abs=0.001)


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize("fps", [1, 10])
def test_the_clip_of_a_located_shot_holds_that_shot(here, fps):
    def paint(number, size):
        picture = numbered(number, size)
        picture[..., 0], picture[..., 2] = (255, 0) if 64 <= number < 158 else (0, 255)
        return picture

    write_video("v.mp4", 220, rate=30, paint=paint)
    (here / "shots.csv").write_text("video,start,end\nv,0,2.133333\nv,2.133333,5.266667\nv,5.266667,7.333333\n")
    framebank.extract("v.mp4", "store", model="colour", shots="shots.csv", fps=fps)
    framebank.locate("red", "store", clip="clip.mp4")
    assert contents("clip.mp4")[0] == list(range(64, 158))
