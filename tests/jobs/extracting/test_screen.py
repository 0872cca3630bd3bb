"""`extract --text screen` with the real models, on text that is drawn here."""

import os
import subprocess
import sys
from contextlib import closing
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

import framebank
from framebank.errors import FramebankError
from framebank.pipeline.store.store import Store
from framebank.pipeline.store.transcripts import Transcripts
from tests.jobs.network import Network
from tests.videos import write_video


def slide(*lines, size=(320, 120), font_size=22):
    picture = Image.new("RGB", size, "ivory")
    for row, line in enumerate(lines):
        ImageDraw.Draw(picture).text((12, 12 + 2 * row * font_size), line, "black", ImageFont.load_default(font_size))
    return picture


def extracted(source, **options):
    report = framebank.extract(source, store="store", text="screen", **{"device": "cpu"} | options)
    assert not report.failed
    return {found.video: [record[:3] for record in found.records] for found in Transcripts(Store("store")).of()}


@pytest.mark.slow
def test_a_line_is_one_record_across_the_rows_and_pieces_of_a_long_video(here, in_process):
    slides = [np.array(slide("River levels", f"Gauge {number} is rising")) for number in (3, 8)]
    write_video("talk.mp4", 600, rate=2, size=(320, 120), options={"g": "20"}, paint=lambda n, _: slides[n >= 401])
    assert extracted("talk.mp4")["talk"] == [
        (0, 300, "River levels"),
        (0, 200.375, "Gauge 3 is rising"),
        (200.375, 300, "Gauge 8 is rising"),
    ]


@pytest.mark.slow
def test_small_print_on_a_large_slide_is_read(here, in_process):
    lines = ["Source: the national survey of 1998", "Figures exclude coastal districts"]
    picture = np.array(slide(*lines, size=(1920, 1080), font_size=14))
    write_video("talk.mp4", 3, rate=1, size=(1920, 1080), options={"preset": "ultrafast"}, paint=lambda *_: picture)
    assert extracted("talk.mp4")["talk"] == [(0, 3, line) for line in lines]


def test_stills_are_read_in_order_however_small(here, in_process):
    (here / "in").mkdir()
    slide("Flood warning", "Stay at home").save("in/poster.png")
    slide("Buy now", size=(70, 28), font_size=10).save("in/button.png")
    slide(size=(40, 40)).save("in/blank.png")
    texts = {video: [record[2] for record in records] for video, records in extracted("in", images=True).items()}
    assert texts == {"poster": ["Flood warning", "Stay at home"], "button": ["Buy now"], "blank": []}


def test_a_frame_folder_may_change_its_size(here, in_process):
    (here / "in/clip").mkdir(parents=True)
    slide("Flood warning").save("in/clip/1.png")
    slide("Stay at home", size=(200, 60)).save("in/clip/2.png")
    assert extracted("in", frame_folders=1)["clip"] == [(0, 0.875, "Flood warning"), (0.875, 2, "Stay at home")]


def test_pixels_are_made_square(here, in_process):
    narrow = np.array(slide("Flood warning for the coast").resize((320, 600)))
    write_video("v.mp4", 5, size=(320, 600), paint=lambda *_: narrow, sample_aspect_ratio=Fraction(5))
    assert extracted("v.mp4")["v"] == [(0, 0.5, "Flood warning for the coast")]


def test_a_missing_extra_is_named_before_any_work(here, monkeypatch):
    monkeypatch.setitem(sys.modules, "rapidocr", None)
    with pytest.raises(FramebankError, match=r"framebank\[screen\]"):
        framebank.extract(write_video("v.mp4"), store="store", text="screen")
    assert not (here / "store").exists()


@pytest.mark.gpu
def test_a_job_on_a_gpu_reads_the_same(here):
    picture = np.array(slide("Flood warning", size=(640, 360)))
    write_video("v.mp4", 20, size=(640, 360), paint=lambda *_: picture)
    assert extracted("v.mp4", device="cuda")["v"] == [(0, 2, "Flood warning")]


@pytest.mark.slow
def test_reading_contacts_nothing_and_loads_no_library_that_would(here):
    (home := here / "home").mkdir()
    for package in ("onnxruntime", "openvino"):
        (here / f"{package}.py").write_text(f"open({str(home / package)!r}, 'w')")
    slide("Flood warning").save("poster.png")
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), "XDG_CACHE_HOME": str(here / "cache")}
    environment["PYTHONPATH"] = os.pathsep.join([str(here), os.environ["PYTHONPATH"]])
    with closing(Network(1)) as network:
        command = [sys.executable, "-m", "framebank", "extract", "poster.png", "--images", "--store=s", "--text=screen"]
        done = subprocess.run([*network.on(0, traced=True), *command], env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert network.contacted() == network.sent_to() == set()
    assert list(home.rglob("*")) == []
    assert [record.text for found in Transcripts(Store("s")).of() for record in found.records] == ["Flood warning"]


def test_a_change_is_noticed_in_either_colour_of_a_news_bar(here, in_process):
    def paint(number, size):
        draw, font = ImageDraw.Draw(picture := Image.new("RGB", size, "grey")), ImageFont.load_default(20)
        draw.text((10, 20), "BREAKING NEWS:", "white", font)
        draw.text((178, 20), "rivers rise" if number < 21 else "ports shut", "black", font)
        return np.array(picture)

    records = extracted(write_video("v.mp4", 50, size=(320, 64), paint=paint))["v"]
    assert [record[:2] for record in records if "rivers rise" in record[2]] == [(0, 2.125)]
    assert [record[:2] for record in records if "ports shut" in record[2]] == [(2.125, 5)]
