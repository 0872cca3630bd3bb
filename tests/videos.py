"""Generated videos. Each frame carries its own number as a 4 x 4 grid of bits, so the truth is known."""

import itertools
import shutil
import subprocess
import tempfile
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest

SHARED = Path(__file__).parents[2] / "shared"
needs_ffmpeg = pytest.mark.skipif(not shutil.which("ffmpeg"), reason="the ffmpeg command is not installed")
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="../shared is not beside the checkout")
LOWEST_HERTZ, HERTZ_PER_SECOND = 400, 50


def numbered(number, size):
    width, height = size
    bits = (number >> np.arange(16) & 1).reshape(4, 4)
    grid = bits[np.arange(height) * 4 // height][:, np.arange(width) * 4 // width]
    return np.repeat(np.where(grid, 220, 30).astype(np.uint8)[..., None], 3, 2)


def number_in(pixels):
    """From a (3, height, width) picture."""
    _, height, width = pixels.shape
    cells = np.asarray(pixels[1].cpu())[(np.arange(4) * 2 + 1) * height // 8][:, (np.arange(4) * 2 + 1) * width // 8]
    return numbers_in(cells.reshape(1, 16) > 127)[0]


def numbers_in(rows):
    """From rows of the `number` model."""
    return (np.asarray(rows).reshape(-1, 16).astype(int) @ (1 << np.arange(16))).tolist()


def write_video(
    path,
    frames=30,
    *,
    rate=10,
    first=0,
    times=None,
    size=(64, 48),
    codec="libx264",
    pix_fmt="yuv420p",
    options=None,
    muxer_options=None,
    paint=numbered,
    **tags,
):
    """Frame n shows `first` + n, at n / `rate` or at `times[n]`, in milliseconds."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    tick = 1 / Fraction(rate) if times is None else Fraction(1, 1000)
    with av.open(path.absolute(), "w", options=muxer_options) as container:
        stream = container.add_stream(codec, rate, options)
        encoder = stream.codec_context
        encoder.width, encoder.height, encoder.pix_fmt = *size, pix_fmt
        encoder.time_base, encoder.thread_count = tick, 1
        for name, value in tags.items():
            setattr(encoder, name, value)
        colours = {"dst_colorspace": tags.get("colorspace"), "dst_color_range": tags.get("color_range")}
        for number, pts in zip(itertools.count(first), range(frames) if times is None else times):
            frame = av.VideoFrame.from_ndarray(paint(number, size), "rgb24").reformat(format=pix_fmt, **colours)
            frame.pts, frame.time_base = pts, tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def write_colours(path, *colours):
    """A second of each colour."""
    values = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255), "yellow": (255, 255, 0)}

    def paint(number, size):
        return np.full((size[1], size[0], 3), values[colours[number // 2]], np.uint8)

    return write_video(path, 2 * len(colours), rate=2, paint=paint)


def textured(number, size):
    """Moving colour noise, which shows any difference in how pixels are made."""
    width, height = size
    cells = np.random.default_rng(0).integers(0, 256, (height // 8 + 1, width // 8 + 1, 3), np.uint8)
    return np.ascontiguousarray(np.roll(cells.repeat(8, 0).repeat(8, 1), 3 * number, 1)[:height, :width])


def ffmpeg(*arguments, timeout=None):
    command = ["ffmpeg", "-nostdin", "-v", "error", "-y", *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True, timeout=timeout).stdout


def write_clock(path, seconds, *options, rate=10):
    """A video whose picture and sound both tell the time: frames are numbered, and each second has its own pitch.

    `options` are ffmpeg's for the output.
    """
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        np.stack([numbered(number, (64, 48)) for number in range(seconds * rate)]).tofile(f"{folder}/frames")
        times = np.arange(seconds * 48_000) / 48_000
        tones = 0.5 * np.sin(2 * np.pi * (LOWEST_HERTZ + HERTZ_PER_SECOND * np.floor(times)) * times)
        tones.astype("<f4").tofile(f"{folder}/tones")
        frames = f"-f rawvideo -pix_fmt rgb24 -s 64x48 -r {rate} -i".split()
        sound = ["-f", "f32le", "-ar", "48000", "-i"]
        ffmpeg(*frames, f"{folder}/frames", *sound, f"{folder}/tones", "-pix_fmt", "yuv420p", *options, path)
    return Path(path)


def second_in(samples):
    """From some of a clock's sound at 48 kHz. Silence gives None."""
    if np.abs(samples).max() < 0.1:
        return None
    hertz = np.abs(np.fft.rfft(samples)).argmax() * 48_000 / len(samples)
    return round((hertz - LOWEST_HERTZ) / HERTZ_PER_SECOND)


def decoder_named(name):
    import torch

    from framebank.pipeline.worker.worker import choose_decoders

    return choose_decoders(name, torch.device("cpu"), 1).per_lane[0]
