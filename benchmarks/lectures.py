"""Generated lectures whose slides change at known times, and takes in which only an overlay or the light changes."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from benchmarks.edits import Clip, Transitions

SIZE = WIDTH, HEIGHT = 640, 360
RATE = 10
_SLIDES, _TAKE_SECONDS = 5, 12
_WORDS = "a of the in cell river market energy protein, history (1998) 42% network climate estimate variance law"
_FONTS = ("DejaVuSans", "DejaVuSans-Bold", "DejaVuSerif", "DejaVuSansMono", "STIXGeneral", "cmss10", "cmr10")
_PAPERS_AND_INKS = (("white", "black"), ("black", "white"), ("navy", "yellow"), ("ivory", "dimgray"), ("teal", "white"))


def lecture(clips: Sequence[Clip], seed: int) -> tuple[list[np.ndarray], Transitions]:
    """Show slides of one design, with cuts or dissolves between them, and perhaps a speaker, a cursor or subtitles."""
    chance = np.random.default_rng(seed)
    paper, ink = _PAPERS_AND_INKS[chance.integers(len(_PAPERS_AND_INKS))]
    template, design = Image.new("RGB", SIZE, paper), chance.choice(["plain", "bar", "gradient", "photograph"])
    if design == "bar":
        ImageDraw.Draw(template).rectangle((0, 0, WIDTH, 70), "steelblue")
    elif design == "gradient":
        template = Image.blend(template, Image.radial_gradient("L").resize(SIZE).convert("RGB"), 0.3)
    elif design == "photograph":
        template = Image.blend(template, _photograph(clips, chance), 0.4)
    font, size = chance.choice(_FONTS), int(chance.integers(11, 28))
    dissolve_frames = chance.choice([0, 0, 0, 3, 7])

    pictures: list[Image.Image] = []
    transitions = []
    for _ in range(_SLIDES):
        draw = ImageDraw.Draw(slide := template.copy())
        draw.text((30, 20), _words(chance, 2, 5).title(), ink, _font(font, size + 10))
        has_figure = chance.random() < 0.2
        for line in range(chance.integers(1, 7)):
            text = "- " + _words(chance, 3, 5 if has_figure else 9)
            draw.text((45, 90 + 1.6 * size * line), text, ink, _font(font, size))
        if has_figure:
            slide.paste(_photograph(clips, chance).resize((220, 150)), (390, 90))
        if pictures:
            transitions.append((len(pictures), len(pictures) + dissolve_frames))
            shares = np.linspace(0, 1, dissolve_frames + 2)[1:-1]
            pictures += [Image.blend(pictures[-1], slide, share) for share in shares]
        pictures += [slide] * round(chance.uniform(2, 4) * RATE)
    overlays = [name for name in ("speaker", "cursor", "subtitles") if chance.random() < 0.35]
    return list(_with_overlays(pictures, overlays, clips, chance)), transitions


def take(clips: Sequence[Clip], seed: int) -> tuple[list[np.ndarray], Transitions]:
    """Show one clip, photograph or slide throughout, with overlays, a switched lamp, or a knock to the camera."""
    chance = np.random.default_rng(seed)
    seconds, kind = np.arange(_TAKE_SECONDS * RATE) / RATE, chance.choice(["clip", "photograph", "slide"])
    if kind == "clip":
        clip = clips[chance.integers(len(clips))]
        pictures = [_picture_at(clip, at).resize(SIZE) for at in seconds]
    else:
        still = _photograph(clips, chance) if kind == "photograph" else Image.fromarray(lecture(clips, seed)[0][0])
        changed = still
        if kind == "photograph" and chance.random() < 0.5:
            lamp = np.linspace(chance.uniform(0.5, 1), chance.uniform(0.7, 1.3), WIDTH)[:, None]
            changed = Image.fromarray(np.minimum(np.asarray(still) * lamp, 255).astype(np.uint8))
        elif kind == "photograph":
            changed = still.resize(SIZE, box=(*chance.uniform(0, 20, 2), *(SIZE - chance.uniform(0, 10, 2))))
        pictures = [still if at < _TAKE_SECONDS / 2 else changed for at in seconds]
    overlays = [name for name in ("speaker", "cursor", "subtitles", "clock") if chance.random() < 0.6]
    return list(_with_overlays(pictures, overlays, clips, chance)), []


def _with_overlays(
    pictures: list[Image.Image], overlays: list[str], clips: Sequence[Clip], chance: np.random.Generator
) -> Iterator[np.ndarray]:
    speaker, inset = clips[chance.integers(len(clips))], int(chance.integers(120, 220))
    stops = chance.uniform(0, 1, (len(pictures), 2)) * SIZE
    subtitles = ["\n".join(_words(chance, 4, 8) for _ in range(chance.integers(0, 3))) for _ in pictures]
    subtitle_font, clock_font = (_font("DejaVuSans", chance.integers(14, most)) for most in (29, 60))
    subtitle_place = chance.choice([0.93, 0.93, 0.85, 0.2]) * HEIGHT
    subtitle_seconds, has_box = chance.uniform(1.5, 3), chance.random() < 0.4
    for number, picture in enumerate(pictures):
        at, draw = number / RATE, ImageDraw.Draw(shown := picture.copy())
        if "speaker" in overlays:
            shown.paste(_picture_at(speaker, at).resize((inset, inset * 3 // 4)), (WIDTH - inset, 0))
        if "cursor" in overlays:
            # It moves for half a second in two.
            stop, share = int(at / 2), min(1, at % 2 * 2)
            x, y = stops[stop] * (1 - share) + stops[stop + 1] * share
            draw.polygon([(x, y), (x, y + 20), (x + 13, y + 14)], "white", "black")
        if "subtitles" in overlays and (text := subtitles[int(at / subtitle_seconds)]):
            place = (WIDTH / 2, subtitle_place)
            if has_box:
                draw.rectangle(draw.textbbox(place, text, subtitle_font, "md", align="center"), "black")
            draw.text(place, text, "white", subtitle_font, "md", align="center", stroke_width=2, stroke_fill="black")
        if "clock" in overlays:
            minutes, seconds = divmod(595 + int(at), 60)
            draw.text((20, 10), f"12:{minutes:02}:{seconds:02}", "red", clock_font)
        yield np.asarray(shown)


def _words(chance: np.random.Generator, least: int, most: int) -> str:
    return " ".join(chance.choice(_WORDS.split(), chance.integers(least, most), replace=False))


def _font(name: str, size: int) -> ImageFont.FreeTypeFont:
    """Load one of the fonts that come with Matplotlib."""
    return ImageFont.truetype(Path(matplotlib.get_data_path(), f"fonts/ttf/{name}.ttf"), int(size))


def _photograph(clips: Sequence[Clip], chance: np.random.Generator) -> Image.Image:
    return _picture_at(clips[chance.integers(len(clips))], chance.uniform(0, 10)).resize(SIZE)


def _picture_at(clip: Clip, seconds: float) -> Image.Image:
    return Image.fromarray(clip.at(seconds))
