"""Words in a plain search, in its evaluation and in a fusion."""

import json

import numpy as np
import pytest

import framebank
from framebank.index.search import places
from framebank.index.search.library import Library
from framebank.index.search.matching_head import MatchingHead
from framebank.pipeline.formats.trec import ranked, read_run
from tests.index.search.test_asked_words import search, spans
from tests.stores import fill, scenes
from tests.transcripts import write_words

pytestmark = pytest.mark.usefixtures("here")

SENTENCE = "the river broke its banks near Coimbra"
FILLER = ["we went home early", "dinner was cold again", "nobody saw the red train", "please close that window"]


def talkative(store="store", **options):
    """Return 150 videos. Every other one speaks, and the worst picture for the sentence has it."""
    fill(store, "words", videos := scenes(150, 8), **options)
    worst = framebank.search(SENTENCE, store, top=1000)[-1].video
    said = {name: [(0, 1, FILLER[n // 2 % 4])] * (n % 2) for n, name in enumerate(videos)}
    write_words(store, "subtitles", said | {worst: [(0.25, 0.75, SENTENCE)], "radio": [(70, 72, "Ada Lovelace")]})
    return worst


@pytest.mark.parametrize("options", [{}, {"rerank": "words"}, {"model": ["words", "words"]}])
def test_what_is_really_said_wins_over_any_picture(options, caplog):
    worst = talkative()
    best = search(SENTENCE, **options)[0]
    assert (best.video, best.start, best.end, best.text) == (worst, 0.25, 0.75, SENTENCE)
    assert search("the river broke his banks", **options)[0].video == worst
    assert spans(search("Ada Lovelace", **options))[0] == ("radio", 70, 72)
    assert "lacks" not in caplog.text
    assert search(SENTENCE, top=100, **options)[:3] == search(SENTENCE, top=3, **options)
    assert all(hit.video != worst and not hit.text for hit in search(SENTENCE, words=0, **options))


def test_a_chance_match_changes_nothing_though_it_is_the_best_of_its_query():
    talkative()
    text = "a young woman paints a window frame in her garden"
    assert search(text, top=200) == search(text, top=200, words=0)
    assert search(like="v0001") == search(like="v0001", words=0)


def test_the_weight_scales_the_bonus():
    worst = talkative()
    scores = [next(hit.score for hit in search(SENTENCE, top=200, words=w) if hit.video == worst) for w in (0, 1, 3)]
    assert scores[2] - scores[0] == pytest.approx(3 * (scores[1] - scores[0]))


def test_words_that_many_videos_have_lift_the_best_picture_among_them(monkeypatch):
    talkative()
    expected = search(FILLER[0], top=3)
    monkeypatch.setattr(places, "FIRST_PLACES", 16)
    assert [hit.id for hit in search(FILLER[0], top=3)] == [hit.id for hit in expected]
    assert {hit.text for hit in expected} == {FILLER[0]}


@pytest.mark.parametrize("shots", [{}, {"rows_per_shot": 3}])
def test_an_evaluation_scores_as_a_search_ranks(here, shots):
    worst = talkative(**shots)
    texts, videos = (
        [SENTENCE, FILLER[1], "Ada Lovelace", "cat"],
        [*sorted({*list(scenes(150, 8))[:30], worst}), "radio"],
    )
    table = Library("store").ranker().table(texts, videos := sorted(videos))
    for row, hits in zip(table, search(texts, ids=videos, top=1000), strict=True):
        scores = {hit.video: hit.score for hit in reversed(hits)}
        expected = np.array([scores.get(video, -np.inf) for video in videos])
        assert row == pytest.approx(expected, abs=1e-5)
    best = search(SENTENCE, words=0)[0].video
    (here / "captions.csv").write_text(f"video_id,caption\n{worst},{SENTENCE}\nradio,Ada Lovelace\n{best},cat\n")
    with_words, without = (
        framebank.evaluate_retrieval("store", "captions.csv", ids=ids, words=w)
        for w, ids in ((1, None), (0, [worst, best]))
    )
    assert with_words["R@1"] >= 66 > without["R@1"]


def test_a_store_of_words_alone_is_evaluated(here):
    write_words("store", "speech", {f"v{n}": [(0, 1, text)] for n, text in enumerate(FILLER)})
    (here / "captions.csv").write_text("video_id,caption\nv0,going home early\nv2,a red train\n")
    assert framebank.evaluate_retrieval("store", "captions.csv")["R@1"] == 100


@pytest.mark.slow
@pytest.mark.parametrize("words_help", [True, False])
def test_fuse_learns_whether_words_help_and_a_search_follows_it(here, words_help):
    worst = talkative()
    relevant = worst if words_help else search(SENTENCE, words=0)[0].video
    (here / "topics.txt").write_text(f"1 {SENTENCE}\n")
    (here / "qrels.txt").write_text("".join(f"1 0 {name} 1 {int(name == relevant)}\n" for name in scenes(150, 8)))
    options = {"store": "store", "model": "words", "topics": "topics.txt", "qrels": "qrels.txt"}
    for out in ("fusion.json", "fusion.json", "run.txt"):
        report = framebank.fuse(out, **options)
    assert report["words"] == json.loads((here / "fusion.json").read_text())["words"]
    assert (report["words"] >= 1) == words_help
    hits = framebank.search_topics("topics.txt", "store", fusion="fusion.json", top=20)["1"]
    assert hits[0].video == relevant
    assert ranked(read_run(here / "run.txt")["1"])[:20] == [hit.id for hit in hits]
    assert search(SENTENCE, fusion="fusion.json", words=1)[0].video == worst


def test_an_earlier_fusion_file_gets_the_default_weight(here):
    talkative()
    (here / "fusion.json").write_text('{"members": [{"model": "words", "weight": 1}]}')
    assert search(SENTENCE, fusion="fusion.json") == search(SENTENCE)


def test_an_everyday_word_gains_little_and_a_name_that_many_videos_have_wins():
    fill("store", "words", videos := scenes(150, 2))
    by_picture = {text: [hit.video for hit in search(text, top=150)] for text in ("people", "Lovelace")}
    said = {name: [(0, 1, "some people")] * 4 * (name in by_picture["people"][50:]) for name in videos}
    for name in by_picture["Lovelace"][-12:]:
        said[name].append((30, 31, "Ada Lovelace"))
    write_words("store", "subtitles", said | {"radio": [(n, n + 1, FILLER[0]) for n in range(600)]})
    assert [hit.video for hit in search("people")] == by_picture["people"][:10]
    assert [hit.video for hit in search("Lovelace", top=12)] == by_picture["Lovelace"][-12:]


def test_a_matching_head_leaves_the_hits_of_words_alone(monkeypatch):
    talkative()
    monkeypatch.setattr(MatchingHead, "__init__", lambda *_: None)
    monkeypatch.setattr(MatchingHead, "_probabilities", lambda _, __, hits: [{"v": 0.9}[hit.video[0]] for hit in hits])
    assert spans(search("Ada Lovelace", match="any"))[0] == ("radio", 70, 72)
