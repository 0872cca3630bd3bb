"""Every container, codec and pixel format that the ffmpeg command can write, against what it reads back.

A seeded tenth of the files is tried; FRAMEBANK_FULL_SWEEP=1 tries them all.
"""

import os
import re
import shutil
import subprocess
import zlib
from fractions import Fraction
from typing import NamedTuple

import av
import numpy as np
import pytest

from framebank.pipeline.decode.container import Video
from framebank.pipeline.decode.pictures.picture import pyav_pictures
from framebank.pipeline.decode.timeline import read_timeline
from framebank.pipeline.playback.snapshots import pictures_at
from framebank.pipeline.store.format.entries import WHOLE
from framebank.pipeline.store.spec import Sampling
from framebank.pipeline.worker.sampling import plan_rows
from tests.videos import ffmpeg

if not shutil.which("ffmpeg"):
    pytest.skip("the ffmpeg command is not installed", allow_module_level=True)

FRAMES = 15
# Devices, networks, checksums, sound, subtitles, and formats that are several files or have no header.
NOT_ONE_VIDEO_FILE = re.compile(
    r".*(hash|md5|crc|_chunk|manifest|segment|timestamp_v2)|hls|dash|hds|smoothstreaming|image2|tee|fifo.*|null|"
    r"rtp.*|rtsp|sap|whip|data|rawvideo|ffmetadata|a64"
)
HARDWARE = re.compile(r".*_(nvenc|qsv|vaapi|v4l2m2m|amf|omx|vulkan|videotoolbox|mf)|a64.*|wrapped_avframe|vnull")
WITH_B_FRAMES = ("libx264", "libx265", "mpeg4", "mpeg2video", "mpeg1video", "libxvid")
COMMON_CODECS = (*WITH_B_FRAMES[:4], "mjpeg", "libvpx-vp9")
GENERAL_CONTAINERS = ("nut", "mov", "avi", "matroska")
ENCODER_OPTIONS = {
    "libx265": "-x265-params log-level=none:pools=none",
    "libaom-av1": "-cpu-used 8",
    "librav1e": "-speed 10",
    "libsvtav1": "-preset 12",
    "dnxhd": "-profile:v dnxhr_lb",
}
SIZES = {"h261": "176x144", "h263": "128x96", "dv": "720x576", "dvvideo": "720x576", "dnxhd": "256x128"}
SIZES |= {"gxf": "720x576", "avui": "720x486"}


class EncodingRecipe(NamedTuple):
    containers: tuple[str, ...]
    """The first that takes the codec is used."""
    codec: str | None = None
    pixel_format: str | None = None
    b_frames: bool = False
    late: bool = False

    def __str__(self):
        words = (self.containers[0], self.codec, self.pixel_format, "B" * self.b_frames, "late" * self.late)
        return "-".join(filter(None, words))


def listed(option, pattern):
    return re.findall(pattern, ffmpeg(option).decode().partition("--\n")[2], re.MULTILINE)


def pixel_formats(encoder):
    if encoder == "rawvideo":
        return listed("-pix_fmts", r"^IO... (\S+)")
    try:
        formats = av.Codec(encoder, "w").video_formats
    except av.codec.codec.UnknownCodecError:
        found = re.search(r"pixel formats: (.*)", ffmpeg("-h", f"encoder={encoder}").decode())
        return found[1].split() if found else [None]
    return [one.name for one in formats or ()] or [None]


def recipes():
    devices = listed("-devices", r"^ .E +(\S+)")
    for muxer in listed("-muxers", r"^ .E +(\S+)"):
        if muxer in devices or NOT_ONE_VIDEO_FILE.fullmatch(muxer) or not holds_video(muxer):
            continue
        for late in (False, True):
            yield EncodingRecipe((muxer,), late=late)
            for codec in COMMON_CODECS:
                for b_frames in (False, True)[: 1 + (codec in WITH_B_FRAMES)]:
                    yield EncodingRecipe((muxer,), codec, None, b_frames, late)
    for encoder in listed("-encoders", r"^ V..... (\S+)"):
        if HARDWARE.fullmatch(encoder):
            continue
        for number, pixel_format in enumerate(pixel_formats(encoder)):
            first = number % len(GENERAL_CONTAINERS) if encoder != "rawvideo" else 0
            containers = (*GENERAL_CONTAINERS[first:], *GENERAL_CONTAINERS[:first])
            yield EncodingRecipe(
                containers, encoder, pixel_format, encoder in WITH_B_FRAMES and number % 2 == 0, number % 3 == 2
            )


def holds_video(muxer):
    try:
        with av.open(os.devnull, "w", muxer) as container:
            return container.default_video_codec != "none"
    except ValueError:
        return True


def write(recipe, container, path):
    size = SIZES.get(container) or SIZES.get(recipe.codec) or ("128x96" if container in ("3gp", "3g2") else "64x64")
    source = f"testsrc2=s={size}:r=25,scroll=h=0.06:v=0.03,trim=end_frame={FRAMES}"
    arguments = ["-itsoffset", 0.4 * recipe.late, "-f", "lavfi", "-i", source]
    if recipe.late:
        arguments += ["-f", "lavfi", "-i", f"sine=d=1:r={44100 if container in ('flv', 'swf') else 48000}"]
    arguments += ["-c:v", recipe.codec] * bool(recipe.codec) + ["-pix_fmt", recipe.pixel_format] * bool(
        recipe.pixel_format
    )
    arguments += [*ENCODER_OPTIONS.get(recipe.codec or container, "").split(), "-bf", 2 * recipe.b_frames, "-g", 6]
    ffmpeg(*arguments, "-threads", 1, "-strict", -2, "-fps_mode", "passthrough", "-f", container, path, timeout=10)


def read_back(path):
    """The times of ffmpeg's frames, if it knows them, and its pictures; None if it does not play the file cleanly."""
    command = ["ffmpeg", "-nostdin", "-threads", "1", "-copyts", "-i", path, "-an", "-vf", "showinfo=checksum=0"]
    command += ["-fps_mode", "passthrough", "-pix_fmt", "rgb24", "-f", "rawvideo", "-"]
    result = subprocess.run(command, capture_output=True, check=False)
    log = result.stderr.decode(errors="replace")
    frames = re.findall(r" pts: *(-?\d+) .*? s:(\d+)x(\d+) ", log)
    if result.returncode or len(frames) < FRAMES - 1 or re.search(r"Error|error|Invalid", log):
        return None
    tick = float(Fraction(re.search(r"config in time_base: (\S+),", log)[1]))
    times = np.array([int(frame[0]) for frame in frames]) * tick
    start = re.search(r"Duration: .*start: (-?[\d.]+)", log)
    pictures = np.frombuffer(result.stdout, np.uint8).reshape(len(frames), int(frames[0][2]), int(frames[0][1]), 3)
    # A bare stream has a rate at most, and in MXF ffmpeg misplaces H.264's B-frames. There only the order counts.
    if start is None or np.diff(times).min() < 1e-3:
        return None, pictures
    return times - float(start[1]), pictures


def played(recipe, folder):
    for container in recipe.containers:
        try:
            write(recipe, container, path := folder / f"video.{container}")
        except subprocess.SubprocessError:  # a refusal, or an encoder that hangs
            continue
        if result := read_back(path):
            return path, *result
    pytest.skip("ffmpeg cannot write this, or cannot play what it wrote")


def chosen():
    everything = os.environ.get("FRAMEBANK_FULL_SWEEP")
    return [recipe for recipe in recipes() if everything or zlib.crc32(str(recipe).encode()) % 10 == 0]


@pytest.mark.slow
@pytest.mark.parametrize("recipe", chosen(), ids=str)
def test_rows_show_ffmpegs_pictures_at_their_times(tmp_path, recipe):
    path, times, expected = played(recipe, tmp_path)
    for rows in (1, 4):
        with Video(str(path)) as video:
            timeline = read_timeline(video)
            plan = plan_rows(timeline, Sampling("frames", rows), None, WHOLE, None)
            wanted, of_row = np.unique(plan.frames, return_inverse=True)
            pictures = list(pyav_pictures(video, timeline, wanted))
        if times is None:
            times = timeline.times
            assert len(times) == len(expected) and 1 / 31 < np.median(np.diff(times)) < 1 / 24
        # Versions of FFmpeg differ on whether Opus's 7 ms of priming begin the file.
        assert plan.start[0] == pytest.approx(times[0], abs=0.008)
        times = times - times[0] + plan.start[0]
        assert times[-1] < plan.end[-1] <= times[-1] + np.diff(times).max() + 0.002
        for picture, middle in zip(of_row.flat, (plan.start + plan.end) / 2, strict=True):
            pixels = pictures[picture].pixels.permute(1, 2, 0).numpy().astype(np.int16)
            errors = np.abs(expected - pixels).mean((1, 2, 3))
            on_screen = np.searchsorted(times, middle + 1e-6, "right") - 1
            assert errors[on_screen] == errors.min()
            # In levels of 255. Versions of swscale differ a little; neighbouring frames differ by 20 or more.
            assert errors[on_screen] < 2
    middles = (plan.start + plan.end) / 2
    for positions, preview in pictures_at(str(path), middles.tolist(), preview_side=4096):
        errors = np.abs(expected - preview.pixels.permute(1, 2, 0).numpy().astype(np.int16)).mean((1, 2, 3))
        assert errors[np.searchsorted(times, middles[positions[0]] + 1e-6, "right") - 1] == errors.min()
