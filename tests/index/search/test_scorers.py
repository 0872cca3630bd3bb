"""Users' scorers in a search, on rows and hits whose scores can be worked out by hand."""

import math
import subprocess
import sys
from contextlib import nullcontext

import numpy as np
import pytest
from note_scorer import NoteScorer
from tone_step import Tones

import framebank
from framebank import Hit
from framebank.errors import FramebankError, UsageError
from framebank.index.search import ranking
from framebank.index.search.scorer import Scorer
from framebank.index.search.spaces import Like
from framebank.jobs.ray_index import cluster
from framebank.jobs.searching.library import opened_library
from tests.index.search.test_stages import rows
from tests.indexes import use_the_index
from tests.jobs.fake_ray import FakeRay
from tests.sounds import write_tune
from tests.stores import fill, scenes
from tests.videos import needs_ffmpeg, write_colours

pytestmark = pytest.mark.usefixtures("here")


class Fixed(Scorer):
    """Gives the same hits for every query. Its lambda keeps it from being pickled, and so from leaving the process."""

    def __init__(self, *hits, weight=1.0):
        self.answer, self.weight, self.queries = lambda: hits, weight, []

    def search(self, store, query):
        self.queries.append(query)
        return self.answer()


def search_many(texts, *scorers, top=10, ids=None, where=None, ray=None, **options):
    with opened_library("store", ray) as library:
        ranker = library.ranker(scorers=scorers, **options)
        return ranker.search(texts, top, library.selected(ids, where, ranker.features))


def found(*scorers, text="cat", pool="max", **options):
    """Return each hit's id, score and span."""
    (hits,) = search_many([text], *scorers, pool=pool, **options)
    return [(hit.id, pytest.approx(hit.score, abs=0.005), round(hit.start, 2), round(hit.end, 2)) for hit in hits]


@pytest.fixture
def three_videos(here):
    """The cosines range over 0.4."""
    fill("store", "words", {"a": rows(0.5), "b": rows(0.0, 0.3), "c": rows(0.1, 0.0, 0.0)})


@pytest.fixture
def ray(monkeypatch):
    ray = FakeRay({"one": 1 << 30, "two": 1 << 30})
    monkeypatch.setattr(cluster, "connected", lambda *_: nullcontext(ray))
    return ray


@needs_ffmpeg
@pytest.mark.usefixtures("in_process", "ray")
def test_a_scorer_from_outside_finds_the_records_of_a_step_from_outside():
    write_tune("videos/red.mkv", [("do", 0.5, 1.5)], 4, "red")
    write_tune("videos/yellow.mkv", [("la", 0, 0.5), ("la", 1, 2)], 4, "yellow")
    write_tune("videos/blue.mkv", [("la", 1, 3), ("mi", 3, 4)], 4, "blue")
    framebank.extract("videos", "store", model="colour", steps=[Tones()])
    framebank.build_index("store")
    scorer = NoteScorer()
    scorer.weight = 0.8
    for address in (None, "auto"):
        # The cosines are 1, 0.707 and 0, and the notes sound for 0, 1.5 and 3 seconds.
        yellow, red, blue = found(scorer, text="red la mi", ray=address)
        assert (yellow, red[:2], blue) == (("yellow", 0.707 + 0.4, 1, 2), ("red", 1), ("blue", 0.8, 1, 3))


@pytest.mark.usefixtures("three_videos")
@pytest.mark.parametrize("unit", [1e-9, 1, np.float32(1e9)])
def test_the_best_hit_gains_the_range_of_the_cosines_in_any_unit(unit):
    scorer = Fixed(Hit.of("c", 4 * unit), Hit.of("b", 3 * unit), weight=0.9)
    assert found(scorer) == [("b", 0.3 + 0.27, 1, 2), ("a", 0.5, 0, 1), ("c", 0.1 + 0.36, 0, 1)]


@pytest.mark.usefixtures("three_videos")
def test_a_lone_hit_gains_and_no_match_changes_nothing():
    assert found(Fixed(Hit.of("b", 7)), top=1) == [("b", 0.7, 1, 2)]
    unused = Fixed(Hit.of("c", 1), weight=0)
    for scorer in (Fixed(), Fixed(Hit.of("c", 0, 1, 2)), Fixed(Hit.of("unknown", 1)), unused):
        assert search_many(["cat"], scorer) == [framebank.search("cat", "store")]
    assert unused.queries == []


def test_the_scorer_decides_where_the_models_tie():
    fill("store", "words", dict.fromkeys("ab", rows(0.5)))
    assert found(Fixed(Hit.of("a", 3))) == [("a", 0.51, 0, 1), ("b", 0.5, 0, 1)]


@pytest.mark.usefixtures("three_videos")
def test_bonuses_add_up_and_the_best_hit_of_the_heaviest_scorer_gives_the_span():
    light = Fixed(Hit.of("b", 1, 0.1, 0.2), Hit.of("c", 1, 0.3, 0.4), weight=0.25)
    heavy = Fixed(Hit.of("c", 1, 1.1, 1.2), Hit.of("c", 2, 2.1, 2.2), Hit.of("b", 0.5), weight=2)
    assert found(light, heavy) == [("c", 0.1 + 0.1 + 0.8, 2.1, 2.2), ("b", 0.3 + 0.1 + 0.2, 0.1, 0.2), ("a", 0.5, 0, 1)]


@pytest.mark.usefixtures("three_videos")
def test_excluded_removed_and_unknown_videos_neither_return_nor_set_the_scale():
    scorer = Fixed(Hit.of("c", 100), Hit.of("unknown", 1000), Hit.of("b", 1), weight=2)
    expected = [("b", 0.3 + 2 * 0.2, 1, 2), ("a", 0.5, 0, 1)]
    assert found(scorer, ids=["a", "b"]) == expected
    framebank.remove("store", ["c"])
    assert found(scorer) == expected


@pytest.mark.usefixtures("in_process")
def test_a_hit_must_pass_where(here):
    for colour in ("red", "yellow", "blue"):
        write_colours(f"{colour}.mp4", colour)
    (here / "videos.csv").write_text("path,rights\nred.mp4,ok\nyellow.mp4,ok\nblue.mp4,revoked\n")
    framebank.extract("videos.csv", "store", model="colour")
    hits = found(Fixed(Hit.of("blue", 9), Hit.of("yellow", 1), weight=2), text="red", where="rights=ok")
    assert [hit[:2] for hit in hits] == [("yellow", 0.707 + 2 * 0.293), ("red", 1)]


@pytest.mark.usefixtures("three_videos")
def test_several_models_count_as_one_and_a_video_needs_only_one_of_them():
    fill("store", "other-words", {"a": rows(0.7), "b": rows(0.5), "c": rows(0.3), "d": rows(0.5)})
    hits = found(Fixed(Hit.of("d", 2), Hit.of("c", 0.5)), model=["words", "other-words"])
    assert [hit[:2] for hit in hits] == [("d", 0.4 + 0.4), ("a", 0.6), ("b", 0.4), ("c", 0.2 + 0.1)]


@pytest.mark.parametrize(
    ("hit", "ids", "lifted"),
    [
        (Hit.of("b", 1), None, [("shotb_2", 0.7, 2, 4), ("shotb_1", 0.6, 0, 2), ("shotb_3", 0.5, 4, 6)]),
        (Hit.of("b", 1, 1.5, 4), None, [("shotb_2", 0.7, 2, 4), ("shotb_1", 0.6, 1.5, 2)]),
        (Hit.of("b", 1, 3, 3), None, [("shotb_2", 0.7, 3, 3)]),
        (Hit.of("b", 1, shot="shotb_3"), None, [("shotb_3", 0.5, 4, 6)]),
        (Hit.of("b", 1, 0, 1, shot="shotb_3"), None, [("shotb_3", 0.5, 4, 6)]),
        (Hit.of("b", 1), ["a", "shotb_3"], [("shotb_3", 0.5, 4, 6)]),
        (Hit.of("b", 1, shot="shota_1"), None, []),
        (Hit.of("b", 1, 6, 9), None, []),
    ],
)
def test_a_hit_counts_for_the_shot_that_it_names_or_those_that_it_overlaps(hit, ids, lifted):
    fill("store", "words", {"a": rows(0.5, 0.5), "b": rows(0.2, 0.2, 0.3, 0.3, 0.1, 0.1)}, rows_per_shot=2)
    before = {name: score.expected for name, score, _, _ in found(ids=ids)}
    after = found(Fixed(hit), ids=ids)
    assert sorted(name for name, *_ in after) == sorted(before)
    expected = {name: (score, start, end) for name, score, start, end in lifted}
    assert {name: (score, start, end) for name, score, start, end in after if score != before[name]} == expected


@pytest.mark.usefixtures("three_videos")
def test_a_hit_in_a_shot_counts_for_its_video_where_whole_videos_are_searched():
    assert found(Fixed(Hit.of("b", 1, 0.5, 0.7, shot="shotb_1")), top=1) == [("b", 0.7, 0.5, 0.7)]


@pytest.mark.usefixtures("three_videos")
def test_the_reranker_comes_after_the_bonus():
    fill("store", "other-words", {"a": rows(0.2), "b": rows(0.4, 0.0), "c": rows(0.0, 0.0, 0.1)})
    scorer = Fixed(Hit.of("b", 1), Hit.of("c", 2, 0.5, 0.6))
    assert found(scorer, model="words", rerank="other-words") == [
        ("b", 0.4 * 0.5 + 0.6 * 0.4, 0, 1),
        ("a", 0.4 * 0.5 + 0.6 * 0.2, 0, 1),
        ("c", 0.4 * 0.5 + 0.6 * 0.1, 0.5, 0.6),
    ]


@pytest.mark.usefixtures("in_process")
def test_the_matching_head_sees_the_frame_that_the_scorer_points_to():
    write_colours("videos/a.mp4", "red")
    write_colours("videos/b.mp4", "blue", "yellow")
    framebank.extract("videos", "store", model="colour")
    # The cosines are 1 and 0.707. The head gives a frame its brightness, which is a third for red and for blue.
    (hits,) = search_many(["red"], Fixed(Hit.of("b", 1, 0.2, 0.6), weight=2), pool="max", match="colour")
    assert [(hit.video, hit.score) for hit in hits] == [
        ("b", pytest.approx(0.4 * (0.707 + 2 * 0.293) + 0.6 / 3, abs=0.01)),
        ("a", pytest.approx(0.4 + 0.6 / 3, abs=0.01)),
    ]


@pytest.mark.usefixtures("three_videos")
def test_each_of_many_queries_is_asked_once_and_scaled_apart(monkeypatch):
    class Named(Scorer):
        def search(self, store, query):
            return [Hit.of(word, 10**place) for place, word in enumerate(query.split())]

    monkeypatch.setattr(ranking, "QUERIES_TO_FUSE_AT_ONCE", 2)
    texts, counted = ["cat b", "cat", "c cat dog", "cat b c", "a"], Fixed()
    for text, hits in zip(texts, search_many(texts, Named(), counted), strict=True):
        assert hits == [hit._replace(score=pytest.approx(hit.score)) for hit in search_many([text], Named())[0]]
    assert counted.queries == texts


@pytest.mark.slow
@pytest.mark.parametrize("ray_address", [None, "auto"])
@pytest.mark.usefixtures("ray")
def test_with_an_index_a_hit_is_lifted_from_any_rank(monkeypatch, ray_address):
    fill("store", "words", scenes(1500, 2))
    plain = framebank.search("bird", "store", top=1500)
    framebank.build_index("store")
    use_the_index(monkeypatch, finds_all=True)
    best, second, hundredth, deep = plain[0], plain[1], plain[99], plain[1400]
    for hit, lowest in ((deep, deep), (second, hundredth)):
        scorer = Fixed(Hit.of(hit.video, 30), weight=1.5)
        (hits,) = search_many(["bird"], scorer, top=2, ray=ray_address)
        lifted = hit.score + 1.5 * (best.score - lowest.score)
        assert [(one.video, pytest.approx(one.score, abs=1e-5)) for one in hits] == [
            (hit.video, lifted),
            (best.video, best.score),
        ]
        assert scorer.queries == ["bird"]


@pytest.mark.usefixtures("three_videos")
@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (None, "not a list of hits"),
        ({"a": 1}, "not a list of hits"),
        (Hit.of("a", 1), "not a list of hits"),
        ([("a", 1)], "not a `Hit`"),
        ([Hit.of(607, 1)], "must be ids"),
        ([Hit.of("a", 1, shot=3)], "must be ids"),
        *(([Hit.of("a", score)], "score must be a finite") for score in (math.nan, math.inf, -1, "1", None)),
        *(([Hit.of("a", 1, *span)], "start and end must") for span in [(1,), (2, 1), (-1, 1), (None, None), ("0", 1)]),
    ],
)
def test_faulty_output_is_refused_by_the_scorers_name(answer, cause):
    scorer = Fixed()
    scorer.answer = lambda: answer
    with pytest.raises(FramebankError, match=f"the scorer Fixed: for the query 'cat' it gave .*{cause}"):
        found(scorer)


@pytest.mark.usefixtures("three_videos")
def test_wrong_calls_are_refused():
    for weight in (-1, math.nan, "2"):
        with pytest.raises(UsageError, match="the scorer Fixed: its weight must be a number from 0 up"):
            found(Fixed(weight=weight))
    with pytest.raises(UsageError, match="`scorers` takes a list of instances"):
        found(Fixed)
    with pytest.raises(UsageError, match="`scorers` needs a text"):
        found(Fixed(), text=Like("a"))
    with opened_library("store", None) as library, pytest.raises(UsageError, match="not evaluated"):
        library.ranker(scorers=[Fixed()]).table(["cat"], ["a"])


def test_defining_a_scorer_imports_neither_torch_nor_faiss():
    code = "import sys, framebank.index.search.scorer; print({'torch', 'faiss'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
