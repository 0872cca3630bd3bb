"""`locate` and `eval moments` with words, on rows whose cosines with `cat` are known."""

import numpy as np
import pytest

import framebank
from framebank.errors import FramebankError, UsageError
from tests.index.search.test_asked_words import news, spans, with_a_cat  # noqa: F401
from tests.stores import fill
from tests.transcripts import write_words
from tests.videos import write_colours

pytestmark = pytest.mark.usefixtures("news")


def locate(text=None, **options):
    return framebank.locate(text, "store", **options)


def test_words_alone_give_every_place():
    assert sorted(spans(locate(said="flood"))) == [("apart", 50, 52), ("both", 5, 7), ("both", 40, 42), ("radio", 3, 4)]
    assert spans(locate(said="flood", video="both")) == [("both", 5, 7), ("both", 40, 42)]
    assert spans(locate(said="flood warning", min_score=0.9)) == [("radio", 3, 4)]
    with pytest.raises(FramebankError, match="has no video 'nobody'"):
        locate(said="flood", video="nobody")
    with pytest.raises(UsageError, match="give a text"):
        locate()


def test_with_a_text_every_place_is_scored_by_its_picture():
    hits = locate("cat", said="flood")
    assert (len(hits), spans(hits)[0], hits[0].text) == (3, ("both", 40, 42), "Flood")
    assert locate("cat", said="flood", min_score=0.5) == hits[:1]
    assert spans(locate("cat", said="flood", video="apart")) == [("apart", 50, 52)]
    assert locate("cat", said="flood", video="radio") == []


def test_words_begin_a_sequence():
    best = locate(said="flood", then="cat")[0]
    assert (spans([best]), best.text) == ([("both", 5, 46)], "flood")
    assert best.score == pytest.approx(0.6, abs=0.01)
    assert locate(said="flood", then="cat", within=10, min_score=0.5) == []
    assert spans(locate("dog", said="flood", then="cat", video="both"))[0] == ("both", 5, 46)


def test_a_plain_text_finds_its_words_and_no_moments_overlap():
    hits = locate("a flood warning")
    assert (spans(hits)[0], hits[0].text) == (("radio", 3, 4), "a flood warning")
    assert all(hit.video != "radio" and not hit.text for hit in locate("a flood warning", words=0))
    hits = sorted(spans(locate("flood", video="both", top=20)), key=lambda span: span[1])
    assert {("both", 5, 7), ("both", 40, 42)} <= set(hits)
    assert all(one[2] <= other[1] for one, other in zip(hits, hits[1:], strict=False))  # noqa: RUF007
    assert locate("cat") == locate("cat", words=0)


def test_eval_moments_finds_what_locate_finds(here):
    write_words("store", "speech", {"apart": [(30, 34, "the river broke its banks")]})
    (here / "moments.txt").write_text("apart 30 34##the river broke its banks\napart 0 10##cat\n")
    for words, recall in ((None, 100), (0, 50)):
        assert framebank.evaluate_moments("store", "moments.txt", words=words)["R@1,IoU=0.7"] == recall


@pytest.mark.parametrize("options", [{"said": "warning"}, {"text": "cat", "written": "lisbon"}])
def test_a_plot_is_drawn_with_or_without_rows(here, options):
    locate(plot="plot.svg", **options)
    assert ("said warning" if "said" in options else "cat, written lisbon") in (here / "plot.svg").read_text()


def test_no_hit_reaches_into_a_shot_that_is_removed_or_not_selected(here):
    fill("cut", "words", {"news": np.ones((12, 64))}, rows_per_shot=2)
    write_words("cut", "screen", {"news": [(0, 12, "BANNER")]})
    write_words("cut", "subtitles", {"news": [(2.5, 4.5, "the river"), (6, 7.5, "has risen")]})
    assert spans(framebank.locate(store="cut", written="banner", ids=["shotnews_1", "shotnews_5", "shotnews_6"])) == [
        ("shotnews_1", 0, 2),
        ("shotnews_6", 8, 12),
    ]
    framebank.remove("cut", ["shotnews_3"])
    assert spans(framebank.locate(store="cut", written="banner")) == [("shotnews_2", 0, 4), ("shotnews_5", 6, 12)]
    [hit] = framebank.locate(store="cut", said='"river has risen"')
    assert (whole := hit.with_whole_sentences()).end <= 4 or whole.start >= 6
    lines = framebank.transcript("cut", video="shotnews_2")
    assert [(line["start"], line["end"], line["text"]) for line in lines] == [(2, 4, "BANNER"), (2.5, 4, "the river")]


def test_a_clip_and_an_edit_list_take_the_whole_sentence(here, in_process):
    write_colours("videos/talk.mp4", *["red"] * 9)
    framebank.extract("videos", "talks", model="colour")
    write_words("talks", "speech", {"talk": [(1, 8, "it took them many long years to dig all of these channels")]})
    [hit] = framebank.locate(store="talks", said="channels", clips="clips")
    assert hit.start > 4
    assert [path.name for path in (here / "clips").iterdir()] == ["01_talk_1.0-8.0.mp4"]
    assert "00:00:01:00 00:00:08:00" in framebank.edit_list([hit], "talks", format="edl")
