"""The grid of results as one HTML file, with no script and nothing to load."""

import base64
import logging
import math
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from html import escape
from pathlib import Path

from framebank.arguments import StrPath
from framebank.errors import VideoError
from framebank.index.scoring.hits import Hit, Passage
from framebank.jobs.server.media import thumbnails
from framebank.pipeline.outputs import OutputKind, begins_with, check_output, write_output
from framebank.pipeline.sources.stored import source_of
from framebank.pipeline.store.store import Store

log = logging.getLogger("framebank")

# A thumbnail takes about 25 KB.
MAX_THUMBNAILS = 600
# A remote video's thumbnail is mostly a wait for the network.
_VIDEOS_AT_ONCE = 4
_KIND_NAMES = {"speech": "Speech", "subtitles": "Subtitles", "screen": "On screen"}
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_START = (
    f'<!doctype html><html lang="en"><meta charset="utf-8"><meta http-equiv="Content-Security-Policy" '
    f'content="{_POLICY}"><meta name="viewport" content="width=device-width, initial-scale=1"><title>framebank: '
)

SHEET = OutputKind("a page of hits", lambda path: begins_with(path, _START.encode()), (".html", ".htm"))


def write_html(results: Mapping[str, list[Hit]], store: StrPath, out: StrPath) -> None:
    """Write a page with a grid of hits under each heading. Past 600 hits in all, it shows each heading's best."""
    check_output(out, SHEET)
    shown = {heading: hits[: max(1, MAX_THUMBNAILS // len(results))] for heading, hits in results.items()}
    pictures = _pictures(Store(store), [hit for hits in shown.values() for hit in hits])
    sections = "".join(
        f"<h2>{escape(heading)}</h2><p>The best {len(hits):,} of {len(results[heading]):,} hits.</p>"
        f'<ol class="grid">{"".join(_card(hit, pictures.get(hit)) for hit in hits)}</ol>'
        for heading, hits in shown.items()
    )
    page = (
        f"{_START}{escape(next(iter(results), ''))}</title>"
        f"<style>{Path(__file__).with_name('static').joinpath('style.css').read_text()}</style><main>{sections}</main>"
    )
    write_output(out, page.encode(errors="replace"))


def _pictures(store: Store, hits: list[Hit]) -> dict[Hit, bytes]:
    """Return a JPEG of each hit's middle frame. Videos that cannot be read are logged and left out."""
    by_video = defaultdict(list)
    pictures: dict[Hit, bytes] = {}
    problems = []
    for hit in hits:
        by_video[hit.video].append(hit)

    def add_pictures(video: str, video_hits: list[Hit]) -> None:
        try:
            jpegs = thumbnails(source_of(store, video), [(hit.start + hit.end) / 2 for hit in video_hits])
            pictures.update(zip(video_hits, jpegs, strict=True))
        except VideoError as error:
            problems.append(error)

    with ThreadPoolExecutor(_VIDEOS_AT_ONCE) as pool:
        list(pool.map(add_pictures, by_video, by_video.values()))
    if problems:
        log.warning("%d videos have no thumbnail, such as %s", len(problems), problems[0])
    return pictures


def _card(hit: Hit, picture: bytes | None) -> str:
    """Return one hit as an HTML list item."""
    image = f'<img alt="" src="data:image/jpeg;base64,{base64.b64encode(picture).decode()}">' if picture else ""
    name = escape(hit.id)
    span = "" if math.isnan(hit.start) else f"{hit.start:.1f} to {hit.end:.1f} s"
    return (
        f'<li class="card"><div class="picture">{image}</div><div class="name" title="{name}">{name}</div>'
        f'<div class="facts"><span>{span}</span><span>{hit.score:.3f}</span></div>'
        f'<div class="passages">{"".join(map(_passage, hit.passages or ()))}</div></li>'
    )


def _passage(passage: Passage) -> str:
    """Return a passage as HTML, with its kind, its time and its marks."""
    text, parts, done = passage.text, [], 0
    for start, end in sorted(passage.marks):
        if end > done:
            parts.append(f"{escape(text[done:start])}<mark>{escape(text[max(done, start) : end])}</mark>")
            done = end
    return (
        f'<div class="passage"><span class="kind">{_KIND_NAMES[passage.kind]}, {passage.start:.1f} s </span>'
        f'<span class="words" dir="auto">{"".join(parts)}{escape(text[done:])}</span></div>'
    )
