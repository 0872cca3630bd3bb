"""Fusion and reranking where a scorer lacks some videos."""

import numpy as np
import pytest

import framebank
from framebank.errors import FramebankError
from framebank.index.fusion.fusing import fused
from framebank.pipeline.formats.trec import ranked, read_run
from framebank.pipeline.store.spec import FeatureSpec, Sampling
from framebank.pipeline.store.store import Label, Store
from tests.index.search.test_stages import rows
from tests.stores import fill, without_penalties

pytestmark = pytest.mark.usefixtures("here")

BOTH = ["words", "other-words"]


@pytest.mark.parametrize("share", [0.1, 0.5, 0.9])
@pytest.mark.parametrize("lacking_member", [0, 1])
def test_lacking_a_member_neither_sinks_nor_lifts(share, lacking_member):
    """The scorers agree in part, and score on different levels and with different spreads."""
    random, count = np.random.default_rng(0), 20_000
    scores = (random.normal(size=count) + random.normal(size=(2, count))) * [[0.05], [0.01]] + [[0.3], [-0.1]]
    lacks = random.random(count) < share
    scores[lacking_member, lacks] = -np.inf
    best_first = np.argsort(-fused(scores, np.array([0.3, 0.7])))
    for depth in (500, 5000):
        assert lacks[best_first[:depth]].mean() == pytest.approx(share, abs=0.05)
    assert (np.diff(scores[1 - lacking_member, best_first[lacks[best_first]]]) <= 0).all()


def test_members_with_no_video_in_common_are_interleaved():
    scores = np.array([[0.9, 0.8, 0.7, -np.inf, -np.inf, -np.inf], [-np.inf, -np.inf, -np.inf, 0.02, 0.01, -np.inf]])
    assert np.argsort(-fused(scores, np.array([0.5, 0.5]))).tolist() == [0, 3, 1, 4, 2, 5]


@pytest.fixture
def store(here):
    """The second feature scores far lower than the first, and lacks the best video and a middling one."""
    cosines = {"best": (0.1, 0.95), "a": (0.9,), "middling": (0.8,), "b": (0.7,), "c": (0.6,)}
    fill("store", "words", {video: rows(*values) for video, values in cosines.items()})
    fill("store", "other-words", {"a": rows(0.0, 0.0, 0.2), "b": rows(0.1), "c": rows(0.0)})
    without_penalties("store")
    (here / "topics.txt").write_text("1 cat\n")


@pytest.mark.usefixtures("store")
@pytest.mark.parametrize("ranking", [{"model": BOTH}, {"model": BOTH[::-1]}, {"rerank": "other-words"}])
def test_search_and_eval_go_on_and_say_how_many(here, caplog, ranking):
    hits = framebank.search("cat", "store", pool="max", **ranking)
    assert [hit.id for hit in hits] == ["best", "a", "middling", "b", "c"]
    assert hits[0].start == 1
    assert caplog.text.count("other-words@1fps: lacks 2 of the ids: best, middling") == 1
    narrowed = framebank.search("cat", "store", pool="max", ids=["middling", "best"], **ranking)
    assert [hit.id for hit in narrowed] == ["best", "middling"]
    assert framebank.search(None, "store", like="middling", pool="max", **ranking)[0].id == "middling"
    with pytest.raises(FramebankError, match="lacks 1 of the ids: absent"):
        framebank.search("cat", "store", ids=["a", "absent"], **ranking)
    (here / "captions.csv").write_text(
        "video,caption\nbest,cat\na,cat\nmiddling,cat\nmiddling,cat\nmiddling,cat\nc,cat\n"
    )
    assert framebank.evaluate_retrieval("store", "captions.csv", pool="max", **ranking)["MedR"] == 3


@pytest.mark.usefixtures("store")
def test_runs_are_reranked_and_fused(here, caplog):
    (here / "first.txt").write_text("1 0 best 1 .95 x\n1 0 a 2 .9 x\n1 0 middling 3 .8 x\n1 0 b 4 .7 x\n1 0 c 5 .6 x\n")
    (here / "qrels.txt").write_text("1 0 best 1\n1 0 a 1\n1 0 b 0\n1 0 middling 0\n")
    options = {"store": "store", "topics": "topics.txt", "model": "other-words"}
    framebank.rerank("first.txt", out="reranked.txt", **options)
    framebank.fuse("fused.txt", run="first.txt", **options)
    framebank.fuse("learned.txt", run="first.txt", qrels="qrels.txt", **options)
    for name in ("reranked.txt", "fused.txt"):
        assert ranked(read_run(here / name)["1"]) == ["best", "a", "middling", "b", "c"]
    assert framebank.evaluate_trec("qrels.txt", "learned.txt")["mean_infap"] == pytest.approx(1, abs=1e-3)
    assert caplog.text.count("lacks 2 of the ids") == 3
    (here / "foreign.txt").write_text("1 0 x 1 1 x\n")
    with pytest.raises(FramebankError, match="lacks 1 of the ids: x"):
        framebank.rerank("foreign.txt", out="none.txt", **options)


def test_a_member_whose_extraction_has_only_begun_is_left_out(caplog):
    fill("store", "words", {"a": rows(0.9), "b": rows(0.5)})
    Store("store").claim(Label(FeatureSpec("other-words", "", Sampling("fps", 1.0))))
    alone = framebank.search("cat", "store")
    assert framebank.search("cat", "store", model=BOTH) == framebank.search("cat", "store", rerank=BOTH[1]) == alone
    assert "other-words: holds no videos yet" in caplog.text
