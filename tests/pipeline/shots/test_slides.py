"""Changes of a part of the picture: a new slide is a cut, and an overlay, a lamp or a person is none."""

import functools

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from benchmarks.shots import with_framebank
from tests.scenes import mix, view
from tests.videos import write_video

pytestmark = pytest.mark.usefixtures("here")

SIZE = (320, 180)
LETTERS = list("etaoinshrdlumw   ")


@functools.cache
def room():
    return Image.fromarray(view(0).astype(np.uint8)).resize(SIZE, Image.BICUBIC)


def written(picture, seed, places, size=11, ink="black", letters=40):
    """A copy with a line of random writing at each place."""
    draw, chance = ImageDraw.Draw(picture := picture.copy()), np.random.default_rng(seed)
    for place in places:
        draw.text(place, "".join(chance.choice(LETTERS, letters)), ink, ImageFont.load_default(size))
    return picture


@functools.cache
def slide(number, paper="white", ink="black", size=11, lines=4):
    blank = room() if paper == "photograph" else Image.new("RGB", SIZE, paper)
    titled = written(blank, number, [(15, 8)], size + 6, ink, 20)
    return written(titled, 100 + number, [(25, 45 + 1.7 * size * line) for line in range(lines)], size, ink)


def subtitled(picture, number, top=140):
    if number % 3:
        ImageDraw.Draw(picture := picture.copy()).rectangle((20, top, 300, top + 32), "black")
        return written(picture, number, [(25, top), (25, top + 15)], 13, "white")
    return picture


def with_cursor(picture, at):
    x, y = 160 + 120 * np.sin(2 * at), 90 + 70 * np.cos(3 * at)
    ImageDraw.Draw(picture := picture.copy()).polygon([(x, y), (x, y + 12), (x + 8, y + 8)], "white", "black")
    return picture


def with_speaker(picture, at):
    (picture := picture.copy()).paste(Image.fromarray(view(1, 0.2 * at).astype(np.uint8)), (224, 0))
    return picture


def with_clock(picture, at):
    clock = "{:02}:{:02}".format(*divmod(596 + int(at), 60))
    ImageDraw.Draw(picture := picture.copy()).text((100, 50), clock, "red", ImageFont.load_default(40))
    return picture


def with_person(picture, at):
    """Someone in a striped top, who waits, takes a quick step, and waits again."""
    draw, left = ImageDraw.Draw(picture := picture.copy()), np.interp(at, [3, 3.6], [80, 150])
    draw.rectangle((left, 30, left + 50, 180), "black")
    draw.rectangle((left + 15, 60, left + 30, 130), "gray")
    return picture


def found_in(picture_at, rate=5, seconds=9, crf=23):
    def paint(number, size):
        return np.asarray(picture_at(number / rate), np.uint8)

    options = {"preset": "veryfast", "crf": str(crf), "g": "11", "threads": "1"}
    return with_framebank(
        write_video("v.mp4", round(seconds * rate), rate=rate, size=SIZE, paint=paint, options=options)
    )


@pytest.mark.parametrize(
    "design",
    [
        {},
        {"paper": "black", "ink": "white"},
        {"paper": "ivory", "ink": "gray", "size": 8},
        {"paper": "navy", "ink": "yellow", "size": 18},
        {"paper": "photograph", "ink": "white"},
        {"size": 16, "lines": 0},
    ],
)
def test_a_new_slide_is_a_cut(design):
    assert found_in(lambda at: slide(int(at / 3), **design)) == [3, 6]


def test_slides_are_found_behind_a_speaker_a_cursor_and_subtitles_and_in_coarse_video():
    def lecture(at):
        return subtitled(with_cursor(with_speaker(slide(int(at / 3)), at), at), int(at / 2.2))

    assert found_in(lecture, rate=10, crf=34) == [3, 6]


def test_slides_may_be_quick_have_one_frame_each_or_dissolve():
    assert found_in(lambda at: slide(int(at)), seconds=4) == [1, 2, 3]
    assert found_in(lambda at: slide(int(at)), rate=1, seconds=4) == [1, 2, 3]
    old, new = (np.asarray(slide(number), float) for number in (0, 1))
    assert found_in(lambda at: mix(old, new, at, 4, 4.8), rate=10) == pytest.approx([4.4], abs=0.11)


NO_CUTS = {
    "subtitles on a slide": lambda at: subtitled(slide(0, lines=1), int(at / 2)),
    "subtitles on white": lambda at: subtitled(Image.new("RGB", SIZE, "white"), int(at / 2)),
    "high subtitles on black": lambda at: subtitled(Image.new("RGB", SIZE), int(at / 2), top=112),
    "subtitles at the top": lambda at: subtitled(room(), int(at / 2), top=10),
    "a clock": lambda at: with_clock(Image.new("RGB", SIZE, "teal"), at),
    "a cursor that jumps": lambda at: with_cursor(slide(0), int(at / 2)),
    "a line after another": lambda at: slide(0, lines=int(at / 2)),
    "a speaker": lambda at: with_speaker(slide(0), at),
    "a person": lambda at: with_person(room(), at),
    "a lamp": lambda at: np.asarray(written(room(), 0, [(9, 20), (9, 90)])) * (1 if at < 4 else 0.45),
    "a knock": lambda at: np.roll(room(), (3, 10) if at > 4 else (0, 0), (0, 1)),
}


@pytest.mark.parametrize("name", NO_CUTS)
def test_other_changes_of_a_still_picture_are_no_cuts(name):
    assert found_in(NO_CUTS[name]) == []
