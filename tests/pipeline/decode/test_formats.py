"""Real files of many kinds, against the ffmpeg command."""

import io
import re
import subprocess
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

from framebank.errors import VideoError
from framebank.pipeline.decode.container import Video
from framebank.pipeline.decode.timeline import read_timeline
from framebank.pipeline.store.format.entries import WHOLE
from framebank.pipeline.store.spec import Sampling
from framebank.pipeline.worker.sampling import plan_rows
from tests.videos import SHARED, decoder_named, ffmpeg, needs_ffmpeg, needs_shared

pytestmark = [needs_ffmpeg, needs_shared]

WITHOUT_VIDEO = ["audio_only.mp4", "audio_with_cover_art.mp3"]
WITHOUT_TIMES = ["raw_interlaced.h264", "resolution_change_vp9.ivf"]
HDR = ["av1_hdr10.mp4", "hevc_hlg_edit_list.mp4", "iphone_dolby_vision.MOV"]
FILES = sorted(path.name for path in SHARED.glob("data/formats/*") if path.name not in WITHOUT_VIDEO)
TONE_MAP = "zscale=t=linear:npl=100,format=gbrpf32le,zscale=p=bt709,tonemap=hable:desat=0:peak=10,zscale=t=bt709"


def ffmpegs_times(path):
    command = ["ffmpeg", "-nostdin", "-copyts", "-i", path, "-an", "-vf", "showinfo=checksum=0", "-f", "null", "-"]
    log = subprocess.run(command, capture_output=True, text=True, errors="replace", check=True).stderr
    tick = Fraction(re.search(r"config in time_base: (\S+),", log)[1])
    times = np.array(re.findall(r" pts: *(-?\d+)", log), float) * float(tick)
    if path.name in WITHOUT_TIMES:
        return np.arange(len(times)) / 25
    return times - float(re.search(r"Duration: .*start: (-?[\d.]+)", log)[1])


def ffmpegs_picture(path, number):
    # -r renumbers the frames, and unlike `n` that survives a change of size.
    steps = ["yadif=deint=interlaced"] * ("interlaced" in path.name) + [f"select=eq(round(t*25)\\,{number})"]
    steps += [TONE_MAP, "format=gbrp"] * (path.name in HDR)
    options = ("-vsync", 0, "-autoscale", 0, "-frames:v", 1, "-pix_fmt", "rgb24", "-c:v", "ppm", "-f", "image2pipe")
    data = ffmpeg("-r", 25, "-i", path, "-an", "-vf", ",".join(steps), *options, "-")
    return np.asarray(Image.open(io.BytesIO(data))).astype(int)


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
def test_the_frames_are_those_of_the_ffmpeg_command(name):
    path = SHARED / "data/formats" / name
    times = ffmpegs_times(path)
    with Video(str(path)) as video:
        timeline = read_timeline(video)
        plan = plan_rows(timeline, Sampling("frames", 3), None, WHOLE, None)
        wanted, rows = np.unique(plan.frames, return_inverse=True)
        results = [list(decoder_named("pyav")(video, timeline, wanted))]
        try:
            results.append(list(decoder_named("decord")(video, timeline, wanted)))
        except VideoError as error:
            assert str(error).startswith("decord cannot")
    assert plan.start[0] == pytest.approx(times[0], abs=1e-3)
    assert times[-1] < timeline.duration < times[-1] + max(0.2, np.diff(times).max(initial=0) + 0.01)
    for row, middle in zip(rows.flat, (plan.start + plan.end) / 2, strict=True):
        expected = ffmpegs_picture(path, np.searchsorted(times, middle + 1e-6, "right") - 1)
        for pictures in results:
            error = np.abs(pictures[row].pixels.permute(1, 2, 0).numpy() - expected).mean()
            # zscale interpolates chroma in its own way; everything else is the same arithmetic.
            assert error < (1.0 if name in HDR else 0.05)


@pytest.mark.parametrize("name", WITHOUT_VIDEO)
def test_a_file_without_video_says_so(name):
    with pytest.raises(VideoError, match="no video stream"):
        Video(str(SHARED / "data/formats" / name))
