"""The kinds of file that `locate` writes. This module imports no torch, so a wrong call is refused at once."""

import os
from pathlib import Path

from framebank.jobs.hits.hit_files import HIT_FILES, written_json
from framebank.pipeline.outputs import OutputKind, begins_with

PLOT_MARK = "framebank locate"
"""What a plot's metadata names as the program that made it."""
CLIP_MARK = b"\x00\x00\x00\x16freeframebank clip"
"""The MP4 box that ends a clip. Players pass over it and editors drop it, while they would carry a tag over."""

# The size of a plot, and the colours of its moments' bars and of the best moment's band.
_PLOT_PIXELS = (900, 400)
_PLOT_COLOURS = {(255, 127, 14), (255, 222, 194)}
# How Matplotlib begins a file, which tells a plot from a document that holds one.
_PDF_START = b"%PDF-1.4\n%\xac\xdc \xab\xba\n"
_SVG_START = b'<?xml version="1.0" encoding="utf-8" standalone="no"?>\n<!DOCTYPE svg'


def _is_plot(path: Path) -> bool:
    """Know a plot by its mark. One from before there were marks is known by what it shows, unless it is a PDF."""
    if path.suffix.lower() == ".png":
        return _is_png_plot(path)
    if path.suffix.lower() == ".pdf":
        start, signs = _PDF_START, [f"/Creator ({PLOT_MARK})"]
    else:
        start, signs = _SVG_START, [f"<dc:title>{PLOT_MARK}</dc:title>", "<!-- score of each row -->"]
    return begins_with(path, start) and any(sign.encode() in path.read_bytes() for sign in signs)


def _is_png_plot(path: Path) -> bool:
    from PIL import Image

    with Image.open(path) as image:
        software = image.info.get("Software", "")
        if software.startswith("Matplotlib") and image.size == _PLOT_PIXELS:
            colours = image.convert("RGB").getcolors(image.width * image.height) or ()
            return {colour for _, colour in colours} >= _PLOT_COLOURS
        return software == PLOT_MARK


def _is_clip(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(-len(CLIP_MARK), os.SEEK_END)
        return file.read() == CLIP_MARK


def _is_otio(path: Path) -> bool:
    timeline = written_json(path)
    return (timeline["OTIO_SCHEMA"], timeline["name"]) == ("Timeline.1", "framebank")


PLOT = OutputKind("a plot", _is_plot, (".png", ".svg", ".pdf"))
CLIP = OutputKind("a clip", _is_clip, (".mp4",))
# Any folder will do, since each clip in it is an output that is checked by itself.
CLIP_FOLDER = OutputKind("a folder of clips", Path.is_dir, is_folder=True)
MOMENT_FILES = {
    "json": HIT_FILES["json"],
    "csv": HIT_FILES["csv"],
    "otio": OutputKind("an OpenTimelineIO file", _is_otio),
    "edl": OutputKind("an EDL", lambda path: begins_with(path, b"TITLE: framebank ")),
}
"""By format."""
