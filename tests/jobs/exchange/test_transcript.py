"""`transcript`: what other teams get, as ffmpeg, pysubs2 and pyarrow read it, and what it must not replace."""

import json
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pysubs2
import pytest

import framebank
from framebank.cli import app
from framebank.errors import FramebankError
from framebank.pipeline.store.backends.paths import store_path
from tests.stores import fill
from tests.transcripts import write_words
from tests.videos import ffmpeg

pytestmark = pytest.mark.usefixtures("world")

SPEECH = [(0.5, 2.25, "The river rose.", 0.9, "en"), (3599.9996, 3700, "Der Fluß steigt 洪水", 0.8, "de")]
SUBTITLES = [
    (1, 2, "Le fleuve monte.", None, "fr", "news.fr.srt"),
    (1, 2, "O rio sobe.", None, "pt-BR", "news.pt-BR.srt"),
    (4, 5, "Boa noite.", None, "pt-BR", "news.pt-BR.srt"),
]


@pytest.fixture
def world(here):
    fill("store", "colour", {name: np.ones((6, 3)) for name in ("news", "day/talk", "silent", "new")}, rows_per_shot=2)
    talk = [(0.2, 1.5, "first"), (1.9, 3.5, "second"), (4, 6, "third")]
    write_words("store", "speech", {"news": SPEECH, "day/talk": talk, "silent": []})
    write_words("store", "subtitles", {"news": SUBTITLES})
    write_words("store", "screen", {"news": [(0, 60, "FLOOD")]})


def texts(**options):
    return [line["text"] for line in framebank.transcript("store", **options)]


def cues(path):
    return [(cue.start, cue.end, cue.plaintext) for cue in pysubs2.load(path)]


def test_json_has_each_videos_records_of_all_kinds_in_order_of_time(capsys):
    app(["transcript", "--store=store", "--json"], standalone_mode=False)
    lines = json.loads(capsys.readouterr().out)
    assert [line["video"] for line in lines] == ["day/talk"] * 3 + ["news"] * 6
    assert [line["start"] for line in lines[3:]] == [0, 0.5, 1, 1, 4, 3600]
    assert lines[3] == {"video": "news", "kind": "screen", "start": 0, "end": 60, "text": "FLOOD"}
    assert lines[4]["language"] == "en"


def test_it_is_narrowed_by_kind_language_column_and_shot():
    assert texts(video="news", text="subtitles", language="Portuguese") == ["O rio sobe.", "Boa noite."]
    assert texts(text=["screen"]) == ["FLOOD"]
    assert texts(video="shotday/talk_2") == ["second"]
    assert texts(video="silent") == texts(ids=[]) == []
    Path("columns.csv").write_text("id,rights\nshotday/talk_1,ok\nshotday/talk_3,ok\nnews,no\n")
    framebank.set_metadata("columns.csv", "store")
    assert texts(where="rights=ok") == ["first", "third"]


def test_a_removed_shots_words_and_a_removed_videos_are_gone():
    framebank.remove("store", ["shotday/talk_2", "news"])
    assert texts() == ["first", "third"]


def test_a_videos_newest_words_of_a_kind_count_until_their_feature_is_removed():
    write_words("store", "speech", {"day/talk": [(0, 1, "better")]}, model="large")
    assert texts(text="speech") == ["better", *(record[2] for record in SPEECH)]
    framebank.remove("store", model="speech-large", all=True)
    assert texts(video="day/talk") == ["first", "second", "third"]
    assert framebank.remove("store", model="screen", all=True).feature == "screen-test@words"
    assert framebank.remove("store", model="screen", all=True).earlier == ["screen-test@words"]


@pytest.mark.parametrize("suffix", ["srt", "vtt"])
def test_ffmpeg_reads_the_same_cues_from_a_file_of_subtitles(suffix):
    framebank.transcript("store", video="news", out=f"news.{suffix}")
    ffmpeg("-i", f"news.{suffix}", "again.srt")
    assert cues("again.srt") == [(500, 2250, "The river rose."), (3_600_000, 3_700_000, "Der Fluß steigt 洪水")]


@pytest.mark.parametrize("suffix", ["srt", "vtt"])
def test_text_stays_text_in_a_player(suffix):
    hostile = [
        "<b>bold</b> & a < b",
        "one\n\n2\n00:00:09,000 --> 00:00:10,000\ntwo",
        "{\\an8}up\\Nhere \x1b[31m",
        "&amp;",
    ]
    write_words("store", "speech", {"news": [(n, n, text) for n, text in enumerate(hostile)]})
    framebank.transcript("store", video="news", out=f"news.{suffix}")
    ffmpeg("-i", f"news.{suffix}", "shown.ass")
    shown = [cue.text.replace("\u2060", "") for cue in pysubs2.load("shown.ass")]
    assert shown[:2] == ["<b>bold</b> & a < b", "one 2 00:00:09,000 --> 00:00:10,000 two"]
    assert len(shown) == 4 and "an8" in shown[2] and "\x1b" not in shown[2]
    assert suffix == "srt" or shown[3] == "&amp;"


def test_one_file_has_the_first_track_or_one_of_each_kind_that_is_named(caplog):
    assert (
        framebank.transcript("store", video="news", text="subtitles", format="txt").text == "O rio sobe.\nBoa noite.\n"
    )
    assert "not subtitles.fr" in caplog.text
    both = framebank.transcript("store", video="news", text=["speech", "screen"], language="en", format="txt")
    assert both.text == "FLOOD\nThe river rose.\n"


def test_a_folder_has_every_track_and_follows_the_store():
    assert "9 records of 2 videos" in framebank.transcript("store", format="srt", out="out").summary
    names = ["news.screen.srt", "news.srt", "news.subtitles.fr.srt", "news.subtitles.pt-BR.srt"]
    assert sorted(str(path.relative_to("out")) for path in Path("out").rglob("*.srt")) == ["day/talk.srt", *names]
    assert cues("out/news.subtitles.fr.srt") == [(1000, 2000, "Le fleuve monte.")]
    framebank.remove("store", ["news"])
    framebank.transcript("store", format="srt", out="out")
    assert [path.name for path in Path("out").rglob("*.srt")] == ["talk.srt"]


def test_parquet_has_the_records_and_is_no_feature():
    for _ in range(2):
        framebank.transcript("store", out="words.parquet")
    rows = pyarrow.parquet.read_table("words.parquet").to_pylist()
    assert [{key: cell for key, cell in row.items() if cell is not None} for row in rows] == framebank.transcript(
        "store"
    )
    with pytest.raises(FramebankError, match="holds transcripts"):
        framebank.import_features("words.parquet", "other", "colour")


@pytest.mark.parametrize("out", ["news.srt", "folder", "words.parquet"])
def test_an_earlier_transcript_is_replaced_unless_someone_has_corrected_it(out):
    options = {"video": "news", "out": out} if out != "folder" else {"format": "srt", "out": out}
    framebank.transcript("store", **options)
    write_words("store", "speech", {"news": [(0, 1, "The liver rose.")]})
    framebank.transcript("store", **options)
    file = Path(out, "news.srt") if out == "folder" else Path(out)
    if out == "words.parquet":
        pyarrow.parquet.write_table(pyarrow.parquet.read_table(file).slice(1), file)
    else:
        file.write_text(file.read_text().replace("liver", "river"))
    corrected = file.read_bytes()
    with pytest.raises(FramebankError, match="exists, and"):
        framebank.transcript("store", **options)
    assert file.read_bytes() == corrected


@pytest.mark.slow
def test_transcripts_go_to_a_bucket(s3):
    for _ in range(2):
        framebank.transcript("store", format="txt", out=f"{s3}/words")
        framebank.transcript("store", out=f"{s3}/words.parquet")
    assert (store_path(f"{s3}/words") / "day" / "talk.txt").read_bytes() == b"first\nsecond\nthird\n"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"video": "nwes"}, "lacks.*nwes"),
        ({"video": "new"}, "no transcript yet"),
        ({"format": "srt"}, "one file holds one video"),
        ({"out": "all.vtt"}, "one file holds one video"),
        ({"format": "parquet"}, "needs `out`"),
        ({"format": "ass"}, "choose srt, vtt, txt or parquet"),
        ({"out": "folder"}, "names no format"),
        ({"text": "spech"}, "choose speech"),
        ({"language": "es", "out": "words.parquet"}, "de, en, fr, pt-BR"),
    ],
)
def test_a_wrong_call_names_its_cause_and_writes_nothing(options, cause):
    with pytest.raises(FramebankError, match=cause):
        framebank.transcript("store", **options)
    assert [path.name for path in Path().iterdir()] == ["store"]


def test_a_store_without_words_says_how_to_get_them():
    fill("plain", "colour", {"a": np.ones((1, 3))})
    with pytest.raises(FramebankError, match="has no words; run `framebank extract`"):
        framebank.transcript("plain")
