"""`said` and `written`, alone and at the same moment as a picture, on rows whose cosines with `cat` are known."""

import csv
import io
import json
import subprocess
import sys
import wave
from contextlib import nullcontext

import numpy as np
import pytest
from typer.testing import CliRunner

import framebank
from framebank.cli import app
from framebank.errors import FramebankError, UsageError
from framebank.index.moments import with_words
from framebank.index.search import places, same_moment
from framebank.jobs.ray_index import cluster
from tests.index.search.test_scorers import Fixed
from tests.index.search.test_stages import rows
from tests.indexes import use_the_index
from tests.jobs.fake_ray import FakeRay
from tests.stores import fill, scenes, without_penalties
from tests.transcripts import write_words

pytestmark = pytest.mark.usefixtures("here")


def with_a_cat(seconds, at, cosine=0.9):
    return rows(*(cosine if second in at else 0.0 for second in range(seconds)))


def spans(hits):
    return [(hit.id, round(hit.start), round(hit.end)) for hit in hits]


def search(text=None, **options):
    return framebank.search(text, "store", **options)


def run(line):
    result = CliRunner().invoke(app, f"{line} --store store", catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture
def news(here):
    """`apart` has the best cat, but not while the flood is said. `both` has one at its second flood."""
    videos = {"apart": with_a_cat(60, range(10)), "both": with_a_cat(60, range(36, 46), 0.6), "mute": rows(1.0)}
    fill("store", "words", videos)
    without_penalties("store")
    said = {"apart": [(50, 52, "flood")], "both": [(5, 7, "flood"), (40, 42, "Flood")], "mute": []}
    write_words("store", "subtitles", said | {"radio": [(3, 4, "a flood warning")]})
    write_words("store", "screen", {"apart": [(10, 20, "Lisbon")], "both": [(43, 59, "LISBON")], "mute": []})


@pytest.mark.usefixtures("news")
def test_words_alone_give_one_hit_a_video_with_its_passage():
    hits = search(said="flood")
    assert sorted(spans(hits)) == [("apart", 50, 52), ("both", 5, 7), ("radio", 3, 4)]
    radio = next(hit for hit in hits if hit.video == "radio")
    assert radio.passages == (framebank.Passage("subtitles", 3, 4, "a flood warning", ((2, 7),)),)
    assert search(written="flood") == search(said="lisbon") == []
    assert len(search(said="flood", top=2)) == 2


@pytest.mark.usefixtures("news")
def test_said_and_written_together_are_at_the_same_moment():
    (hit,) = search(said="flood", written="lisbon")
    assert (spans([hit]), hit.text) == ([("both", 40, 42)], "Flood | LISBON")


@pytest.mark.usefixtures("news")
def test_the_picture_is_scored_where_the_words_are():
    hits = search("cat", said="flood")
    assert spans(hits) == [("both", 40, 42), ("apart", 50, 52)]
    assert [hit.score for hit in hits] == pytest.approx([0.6, 0], abs=0.002)
    assert hits[0].text == "Flood"
    assert spans(search(like="mute", said="flood"))[0] == ("both", 40, 42)
    assert [spans(hits)[0][0] for hits in search(["cat", "cat"], written="lisbon")] == ["apart", "apart"]


@pytest.mark.usefixtures("news")
def test_ids_and_where_may_name_sound_files_and_videos_without_words(here):
    (here / "columns.csv").write_text("id,year\nradio,2020\nboth,1999\nmute,2020\n")
    framebank.set_metadata("columns.csv", "store")
    for selection in ({"where": "year>2000"}, {"ids": ["radio", "mute"]}):
        (hit,) = search(said="flood", **selection)
        assert (hit.video, hit.metadata) == ("radio", {"year": "2020"})
        assert search("cat", said="flood", **selection) == []
    assert [hit.video for hit in search("flood", ids=["radio"])] == ["radio"]
    assert search(said="flood", where="year>2050") == []
    with pytest.raises(FramebankError, match="lacks 1 of the ids: nobody"):
        search(said="flood", ids=["nobody"])


def test_a_missing_kind_is_explained_and_videos_yet_to_be_read_are_counted(caplog):
    fill("store", "words", {name: rows(0.1) for name in "abc"})
    for text in (None, "cat"):
        with pytest.raises(FramebankError, match=r"has no speech or subtitles; extract with .text. speech"):
            search(text, said="flood")
    write_words("store", "speech", {"a": [(0, 1, "flood")]})
    with pytest.raises(FramebankError, match="has no text on screen"):
        search(written="flood")
    with framebank.open("store") as handle:
        assert len(handle.search(said="flood")) == 1
        assert "2 of the videos have not been extracted" in caplog.text
        write_words("store", "speech", {"b": [], "c": [(0, 1, "flood")]})
        caplog.clear()
        assert len(handle.search(said="flood")) == 2
        assert "have not been" not in caplog.text


@pytest.mark.usefixtures("news")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"said": " "}, "takes some words"),
        ({"said": "flood", "rerank": "words"}, "needs a text or a picture"),
        ({"text": "cat", "said": "flood", "scorers": [Fixed()]}, "do not go with"),
        ({"text": "cat", "words": -1}, "takes a weight"),
        ({"text": "cat", "words": float("nan")}, "takes a weight"),
    ],
)
def test_wrong_calls_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        search(**options)


def test_a_store_of_words_alone_is_searched_without_torch():
    write_words("store", "subtitles", {"radio": [(3, 4, "a flood warning")], "other": [(0, 1, "sunshine")]})
    program = """if True:
        import sys, framebank
        for hits in (framebank.search(None, "store", said="flood"), framebank.search("flood warning", "store"),
                     framebank.open("store").locate(said="flood")):
            assert [hit.video for hit in hits] == ["radio"]
        assert "torch" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", program], check=True)
    with pytest.raises(FramebankError, match="has no embeddings"):
        search(like="radio")
    with pytest.raises(FramebankError, match="has no embeddings"):
        search("cat", said="flood")


def test_with_shots_a_hit_is_a_shot_and_shots_can_be_selected(here):
    fill("store", "words", {"v": with_a_cat(40, range(20, 30))}, rows_per_shot=10)
    without_penalties("store")
    write_words("store", "subtitles", {"v": [(1, 3, "flood"), (9.5, 13, "rain"), (17, 19, "flood")]})
    write_words("store", "screen", {"v": [(9.5, 30, "Lisbon")]})
    assert spans(search(said="flood")) == [("shotv_1", 1, 3), ("shotv_2", 17, 19)]
    assert [hit.id for hit in search(said="rain")] == ["shotv_2"]
    assert spans(search(written="lisbon")) == [("shotv_2", 10, 20), ("shotv_3", 20, 30)]
    # The cat's shot begins a second after the words.
    assert spans(search("cat", said="flood"))[0] == ("shotv_3", 20, 22)
    (here / "columns.csv").write_text("id,good\nshotv_2,yes\n")
    framebank.set_metadata("columns.csv", "store")
    for selection in ({"ids": ["shotv_2"]}, {"where": "good=yes"}):
        for text in (None, "cat"):
            assert spans(search(text, said="flood", **selection)) == [("shotv_2", 17, 19)]
    (line,) = framebank.locate(None, "store", written="lisbon")
    assert (line.start, line.end, line.shots) == (10, 30, ("shotv_2", "shotv_3"))


def test_a_line_that_stays_long_is_found_at_its_best_picture():
    fill("store", "words", {"v": with_a_cat(300, range(200, 225))})
    write_words("store", "screen", {"v": [(0, 300, "Lisbon")]})
    (hit,) = search("cat", written="lisbon")
    assert 195 < hit.start < hit.end < 230


def test_models_are_fused_and_reranked_at_the_words():
    fill("store", "words", {"a": rows(0.5), "b": rows(0.4)})
    fill("store", "other-words", {"a": rows(0.1), "b": rows(0.6)})
    without_penalties("store")
    write_words("store", "speech", {name: [(0, 1, "flood")] for name in "ab"})
    fused, reranked = {"model": ["words", "other-words"]}, {"model": "words", "rerank": "other-words"}
    for options, expected in ((fused, {"b": 0.5, "a": 0.3}), (reranked, {"b": 0.52, "a": 0.26})):
        hits = search("cat", said="flood", **options)
        assert {hit.id: hit.score for hit in hits} == pytest.approx(expected, abs=0.002)


@pytest.mark.parametrize("way", ["exact", *(pytest.param(way, marks=pytest.mark.slow) for way in ("index", "ray"))])
def test_common_words_give_the_hits_of_a_full_search(way, monkeypatch):
    random, videos = np.random.default_rng(1), scenes(300, 20)
    fill("store", "words", videos)
    for kind, word in (("subtitles", "flood"), ("screen", "lisbon")):
        seconds = {name: np.unique(random.integers(len(values), size=2)).tolist() for name, values in videos.items()}
        write_words("store", kind, {name: [(at, at + 1, word) for at in seconds[name]] for name in videos})
    calls = [
        lambda **options: search("cat", said="flood", **options),
        lambda **options: search("cat", said="flood", written="lisbon", **options),
        lambda **_: framebank.locate("cat", "store", said="flood"),
        lambda **_: framebank.locate(None, "store", said="flood", then="cat"),
    ]
    expected = [call() for call in calls]
    for module in (places, same_moment, with_words):
        monkeypatch.setattr(module, "FIRST_PLACES", 4)
    if way != "exact":
        framebank.build_index("store")
        use_the_index(monkeypatch, finds_all=True)
        monkeypatch.setattr(cluster, "connected", lambda *_: nullcontext(FakeRay({"one": 1 << 30})))
    for call, hits in zip(calls, expected, strict=True):
        found = call(ray="local" if way == "ray" else None)
        assert spans(found) == spans(hits) != []
        assert [hit.score for hit in found] == pytest.approx([hit.score for hit in hits], abs=1e-5)


def test_every_output_carries_the_words_and_can_be_written_again(here):
    write_words("store", "subtitles", {"radio": [(3, 4, "=flood(1)\n\x1b[2Jnow")]})
    assert run("search --said flood").splitlines()[1].endswith("radio  =flood(1) ?[2Jnow")
    for line in ("search --out a.json", "search --out a.csv", "locate --out a.otio", "locate --out a.edl") * 2:
        run(f"{line} --said flood")
    (hit,) = json.loads((here / "a.json").read_text())
    assert hit["text"] == hit["passages"][0]["text"] == "=flood(1)\n\x1b[2Jnow"
    (row,) = csv.DictReader(io.StringIO((here / "a.csv").read_text()))
    assert row["text"].startswith("'=flood(1)")
    (clip,) = json.loads((here / "a.otio").read_text())["tracks"]["children"][0]["children"]
    assert clip["markers"][0]["name"] == hit["text"]
    assert (here / "a.edl").read_text().endswith("* COMMENT: =flood(1) ?[2Jnow\n")


@pytest.mark.usefixtures("in_process")
def test_a_sound_file_is_on_the_audio_track_of_an_edit_list(here):
    with wave.open("radio.wav", "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(80_000))
    (here / "radio.srt").write_text("1\n00:00:02,000 --> 00:00:03,000\nflood\n")
    framebank.extract("radio.wav", "store", text="subtitles")
    pictures, sounds = json.loads(run("locate --said flood --format otio"))["tracks"]["children"]
    assert pictures["children"][0]["OTIO_SCHEMA"] == "Gap.1"
    assert sounds["children"][0]["media_reference"]["target_url"] == (here / "radio.wav").as_uri()
    assert "AX       A     C        00:00:02:00 00:00:03:00" in run("locate --said flood --format edl")
