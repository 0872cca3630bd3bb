"""Following lines through time, with a reader that is never wrong about what was drawn."""

import functools

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from framebank.extractors.ocr.boxes import Box
from framebank.extractors.ocr.reader import Reading
from framebank.pipeline.screen.rows import glance_times, rows_of_video

WIDTH, HEIGHT = 320, 120
FONT = ImageFont.load_default(18)
FOOTAGE = np.kron(
    np.random.default_rng(0).integers(0, 150, (HEIGHT // 8, 80, 3), np.uint8), np.ones((8, 8, 1), np.uint8)
)


class Screen:
    """Draws each text in a yellow of its own, by which it finds and reads it again."""

    def __init__(self, script, is_moving):
        self.script, self.is_moving = script, is_moving
        self.texts, self.looks, self.readings = [], 0, 0

    def picture(self, time):
        picture = Image.fromarray(np.roll(FOOTAGE, round(time * 20) * self.is_moving, 1)[:, :WIDTH])
        for text, *place in filter(None, self.script(time)):
            self.texts += [] if text in self.texts else [text]
            picture.paste((255, 255, self.texts.index(text)), place or (10, 80), mask_of(text))
        return np.array(picture)

    def find(self, pixels, scale):
        self.looks += 1
        boxes = []
        for blue in np.unique(pixels[pixels[..., 0] == 255, 2]):
            rows, columns = np.nonzero((pixels[..., 0] == 255) & (pixels[..., 2] == blue))
            x, y = (columns.min() + columns.max() + 1) / 2, (rows.min() + rows.max() + 1) / 2
            boxes.append(Box(x, y, np.ptp(columns) + 10.0, np.ptp(rows) + 10.0))
        return boxes

    def read(self, pixels, box):
        self.readings += 1
        left, top, right, bottom = (max(round(side), 0) for side in box.bounds)
        inside = pixels[top:bottom, left:right]
        if not len(blues := inside[inside[..., 0] == 255, 2]):
            return Reading("", 0)
        return Reading(self.texts[np.bincount(blues).argmax()], 1)

    def rows(self, spans, seconds):
        times = glance_times(spans[0][0], spans[-1][1], 0, seconds)
        return [
            [(*record[:3],) for record in row] for row in rows_of_video(self, map(self.picture, times), times[0], spans)
        ]


@functools.cache
def mask_of(text):
    mask = Image.new("1", (round(FONT.getlength(text)) + 2, 24))
    ImageDraw.Draw(mask).text((0, 0), text, 1, FONT)
    return mask


def records_of(script, seconds, is_moving=True):
    return Screen(script, is_moving).rows([(0, seconds)], seconds)[0]


def cues(*timed):
    return lambda time: [(text, *place) for start, end, text, *place in timed if start <= time < end]


def assert_near(records, expected):
    assert [record[2] for record in records] == [cue[2] for cue in expected]
    assert np.abs(np.subtract([record[:2] for record in records], [cue[:2] for cue in expected])).max() <= 0.13


@pytest.mark.parametrize("is_moving", [False, True])
def test_a_line_that_stays_for_a_minute_is_read_once_and_is_one_record(is_moving):
    screen = Screen(cues((1.1, 61.1, "Flood warning for the coast")), is_moving)
    assert_near(screen.rows([(0, 63)], 63)[0], [(1.1, 61.1, "Flood warning for the coast")])
    assert screen.readings == 1
    assert is_moving or screen.looks < 6


@pytest.mark.parametrize("seed", range(4))
def test_each_subtitle_is_found_with_its_times(seed):
    chance, timed, time = np.random.default_rng(seed), [], 0
    for text in ("Where were you?", "No.", "I told you so", "I told him so", "At home, all night", "At home"):
        start = time + chance.choice([0, 0, 0.3, 2])
        timed.append((start, time := start + chance.uniform(1, 3), text))
    assert_near(records_of(cues(*timed), time + 1), timed)


@pytest.mark.parametrize("texts", [("Leeds 6, York 0", "Leeds 8, York 0"), ("We saw the cat go", "We saw the car go")])
def test_one_changed_character_begins_another_record(texts):
    timed = [(0, 3.1, texts[0]), (3.1, 7, texts[1])]
    assert_near(records_of(cues(*timed), 7), timed)


@pytest.mark.parametrize("meanwhile", ["", "Flood warnimg today", "Flood war"])
def test_a_line_outlasts_a_short_occlusion_or_misreading(meanwhile):
    script = cues((0, 3, "Flood warning today"), (3, 4, meanwhile), (4, 8, "Flood warning today"))
    assert records_of(script, 8) == [(0, 8, "Flood warning today")]


@pytest.mark.parametrize("part", ["Flood warning tod", "Flood w"])
def test_a_line_that_is_partly_hidden_for_long_goes_on(part):
    script = cues((0, 3, "Flood warning today"), (3, 9, part), (9, 12, "Flood warning today"))
    assert records_of(script, 12) == [(0, 12, "Flood warning today")]


@pytest.mark.parametrize("is_moving", [False, True])
def test_a_line_that_comes_back_later_is_another_record(is_moving):
    timed = [(0, 2.1, "Flood warning"), (4.1, 6, "Flood warning")]
    assert_near(records_of(cues(*timed), 6, is_moving), timed)


def test_a_line_that_is_typed_is_stored_whole():
    text = "the river rose by night"
    assert [record[2] for record in records_of(lambda time: [(text[: 4 + int(time * 6)].strip(),)], 7, False)] == [text]


def test_rolling_credits_give_a_record_for_each_name():
    names = ["Ada Lovelace", "Grace Hopper", "Alan Turing", "Edsger Dijkstra", "Barbara Liskov"]

    def script(time):
        places = ((name, 40, round(95 + 35 * row - 22 * time)) for row, name in enumerate(names))
        return [place for place in places if 0 <= place[2] <= 95]

    assert [record[2] for record in records_of(script, 12, False)] == names


def test_a_ticker_is_stitched_together():
    news = "Rivers burst their banks as the storm moves north and ports close while farmers count the cost"

    def script(time):
        places = [FONT.getlength(news[:count]) - 33 * time for count in range(len(news))]
        first, stop = np.searchsorted(places, [0, WIDTH - 15])
        first += news[first] == " "
        return [(news[first:stop].strip(), round(places[first]), 80)]

    assert [record[2] for record in records_of(script, 19, False)] == [news]


def test_a_running_clock_gives_few_records_and_its_last_value():
    records = records_of(lambda time: [(f"12:00:{min(int(time), 40):02}",)], 46, False)
    assert len(records) <= 5
    assert (records[0][2], records[-1][1:]) == ("12:00:00", (46, "12:00:40"))


def test_lines_of_one_moment_are_in_reading_order():
    timed = [(1, 4, "first", 10, 12), (1, 4, "second", 200, 10), (1, 4, "third", 100, 70)]
    assert [record[2] for record in records_of(cues(*reversed(timed)), 4)] == ["first", "second", "third"]


def test_rows_that_are_made_apart_are_those_that_are_made_together():
    script = cues((0, 16, "Channel Nine", 10, 5), (3.9, 8, "Where were you?"), (8, 12.3, "At home, all night"))
    spans = [(start, start + 4) for start in range(0, 16, 4)]
    together = Screen(script, True).rows(spans, 16)
    assert together[2] == [(0, 4, "Channel Nine"), (0, 4, "At home, all night")]
    assert [Screen(script, True).rows([span], 16)[0] for span in spans] == together


def test_rows_come_while_the_video_is_still_being_read():
    screen, glances = Screen(cues((0, 999, "Channel Nine")), False), iter(range(4000))
    picture = screen.picture(0)
    assert next(rows_of_video(screen, (picture for _ in glances), 0, [(0, 4)]))[0][:3] == (0, 4, "Channel Nine")
    assert next(glances) < 130


@pytest.mark.parametrize("seed", range(4))
def test_lines_that_crowd_each_other_give_records_within_their_rows(seed):
    chance = np.random.default_rng(seed)
    texts = ["Flood warning", "Flood warning today", "Flood w", "warning", "Flood warnimg", "12:01", "12:02", "12:03"]
    timed = [
        (
            start,
            start + chance.exponential(1.5),
            str(chance.choice(texts)),
            *chance.choice([-8, 10, 60, 105], 2).tolist(),
        )
        for start in chance.uniform(0, 12, 30)
    ]
    rows = Screen(cues(*timed), seed % 2).rows([(0, 4), (4, 8), (8, 12)], 12)
    assert all(rows)
    assert all(0 <= start < end <= 4 and text in texts for row in rows for start, end, text in row)


@pytest.mark.parametrize("shape", [(1, 1), (1, 900), (900, 2), (1081, 701)])
def test_a_picture_of_any_shape_can_be_followed(shape):
    pictures = np.random.default_rng(0).integers(200, size=(2, *shape, 3), dtype=np.uint8).repeat(5, 0)
    assert list(rows_of_video(Screen(None, False), pictures, 0, [(0, 2.5)])) == [[]]
