"""The first run: extract a folder and search it. Without a folder it draws four clips to search."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import av
from PIL import Image, ImageDraw

from framebank.arguments import StrPath
from framebank.jobs.extracting.extract import extract
from framebank.jobs.runners.report import Report
from framebank.pipeline.outputs import published_output
from framebank.pipeline.store.backends.paths import scheme_of

if TYPE_CHECKING:
    from framebank.index.scoring.hits import Hit

log = logging.getLogger("framebank")

_WIDTH, _HEIGHT = 480, 360
CLIP_FPS = 25
"""The frame rate of the drawn clips."""
_SECONDS = 4
_GENERAL_QUERIES = ("a person", "an animal", "an outdoor scene")


def run_demo(folder: Path | None, store: StrPath, queries: Sequence[str]) -> tuple[Report, dict[str, list[Hit]]]:
    """Extract a folder, or four drawn clips, and return the job's report with each query's three best hits."""
    if folder is None:
        folder = Path("demo-videos") if scheme_of(store) else Path(store).with_name("demo-videos")
        queries = queries or list(SCENES)
        for number, paint in enumerate(SCENES.values(), start=1):
            path = folder / f"clip{number}.mp4"
            if not path.exists():
                _write_clip(path, paint)
    report = extract(folder, store, progress=True)
    log.info("%s", report.summary())
    # Only now is torch needed in this process.
    from framebank.jobs.searching.search import search

    return report, {text: search(text, store, model=report.features[0], top=3) for text in queries or _GENERAL_QUERIES}


def _write_clip(path: Path, paint: Callable[[ImageDraw.ImageDraw, float], None]) -> None:
    """Encode a clip whose frames `paint` draws, given each frame's timestamp in seconds."""
    with published_output(path) as temporary, av.open(str(temporary.absolute()), "w", "mp4") as container:
        stream = container.add_stream("libx264", CLIP_FPS)
        encoder = stream.codec_context
        encoder.width, encoder.height, encoder.pix_fmt = _WIDTH, _HEIGHT, "yuv420p"
        for frame_number in range(CLIP_FPS * _SECONDS):
            image = Image.new("RGB", (_WIDTH, _HEIGHT), "white")
            paint(ImageDraw.Draw(image), frame_number / CLIP_FPS)
            container.mux(stream.encode(av.VideoFrame.from_image(image)))
        container.mux(stream.encode())


def _ball(draw: ImageDraw.ImageDraw, seconds: float) -> None:
    draw.circle((160 + 40 * seconds, 280 - 180 * abs(math.sin(2 * seconds))), 60, "red")


def _night(draw: ImageDraw.ImageDraw, seconds: float) -> None:
    draw.rectangle((0, 0, _WIDTH, _HEIGHT), "#050520")
    # The multipliers scatter the stars without a random generator.
    for star in range(90):
        draw.circle(((star * star * 37 + 8 * seconds) % _WIDTH, star * 101 % _HEIGHT), 1 + star % 2, "white")
    draw.circle((250, 150), 60, "lightyellow")
    draw.circle((280, 135), 55, "#050520")


def _boat(draw: ImageDraw.ImageDraw, seconds: float) -> None:
    x = 180 + 30 * seconds
    draw.rectangle((0, 0, _WIDTH, 250), "skyblue")
    draw.rectangle((0, 250, _WIDTH, _HEIGHT), "royalblue")
    draw.polygon([(x - 90, 235), (x + 90, 235), (x + 60, 275), (x - 60, 275)], "saddlebrown")
    draw.polygon([(x - 4, 70), (x - 4, 228), (x - 80, 228)], "white")
    draw.polygon([(x + 4, 95), (x + 4, 228), (x + 70, 228)], "white")


def _house(draw: ImageDraw.ImageDraw, seconds: float) -> None:
    draw.rectangle((0, 0, _WIDTH, 280), "lightcyan")
    draw.rectangle((0, 280, _WIDTH, _HEIGHT), "green")
    draw.circle((90 + 10 * seconds, 60), 30, "gold")
    draw.rectangle((160, 170, 320, 295), "wheat")
    draw.polygon([(140, 170), (240, 85), (340, 170)], "firebrick")
    draw.rectangle((180, 220, 220, 295), "saddlebrown")
    draw.rectangle((255, 205, 300, 245), "lightblue", "black")


SCENES = {
    "a bouncing red ball": _ball,
    "the moon among stars": _night,
    "a sailing boat at sea": _boat,
    "a small house": _house,
}
