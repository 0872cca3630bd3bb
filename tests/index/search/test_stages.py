"""Reranking, matching and fusion, on rows whose scores can be worked out by hand."""

import csv
import io
import json
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image
from stand_in_models import word_vector

import framebank
from framebank.errors import FramebankError, UsageError
from framebank.index.fusion.fusing import rescored
from framebank.index.search.ranking import SpaceScorer
from framebank.pipeline.formats.trec import ranked, read_run
from tests.indexes import use_the_index
from tests.stores import fill, scenes, without_penalties
from tests.videos import write_colours

pytestmark = pytest.mark.usefixtures("here")


def rows(*cosines):
    """Return rows that have these cosines with the text `cat`."""
    query, other = (word_vector(word).double().numpy() for word in ("cat", "dog"))
    query /= np.linalg.norm(query)
    other -= (other @ query) * query
    return [cosine * query + (1 - cosine**2) ** 0.5 * other / np.linalg.norm(other) for cosine in cosines]


def scores(hits):
    """Return each hit's id and approximate score, to compare with expected pairs."""
    return [(hit.id, pytest.approx(hit.score, abs=1e-3)) for hit in hits]


@pytest.fixture
def two_features(here):
    fill("store", "words", {"a": rows(0.9), "b": rows(0.5), "00607": rows(0.1)})
    fill("store", "other-words", {"a": rows(0.1, 0.2), "b": rows(0.0, 0.3, 0.8), "00607": rows(0.7)})
    without_penalties("store")
    (here / "topics.txt").write_text("731 cat\n")


@pytest.mark.usefixtures("two_features")
def test_reranking_blends_the_best_frame_with_the_first_score():
    hits = framebank.search("cat", "store", rerank="other-words")
    assert scores(hits) == [("b", 0.68), ("a", 0.48), ("00607", 0.46)]
    assert (hits[0].start, hits[0].end) == (2, 3)


def test_items_past_the_depth_stay_behind_in_their_order():
    new_scores = rescored(np.array([[0.6, 0.9, 0.8, 0.7, -np.inf]]), np.array([[1.0, -1, 0, 1, 1]]), depth=2)[0]
    assert new_scores[1:3] == pytest.approx([-0.24, 0.32])
    assert np.argsort(-new_scores).tolist() == [2, 1, 3, 0, 4]


@pytest.mark.slow
@pytest.mark.usefixtures("two_features")
def test_a_run_file_is_reranked_as_a_search_is(here, command):
    command("search", "--topics", "topics.txt", "--store", "store", "--model", "words", "--out", "first.txt")
    assert (here / "first.txt").read_text().startswith("1731 0 a 1 0.")
    options = ["--store", "store", "--topics", "topics.txt", "--model", "other-words"]
    command("rerank", "first.txt", *options, "--out", "second.txt")
    assert read_run(here / "second.txt") == {"1731": pytest.approx({"b": 0.68, "a": 0.48, "00607": 0.46}, abs=1e-3)}
    (here / "ranks.txt").write_text("731 0 a 1 9999 x\n731 0 b 2 9998 x\n731 0 00607 3 9997 x\n")
    framebank.rerank("ranks.txt", "store", "run.xml", topics="topics.txt", model="other-words", tag='"<&')
    topic = ElementTree.parse("run.xml").find("*/videoAdhocSearchTopicResult")
    assert (topic.get("tNum"), [item.get("shotId") for item in topic]) == ("731", ["b", "a", "00607"])


@pytest.mark.usefixtures("two_features")
def test_fusion_is_the_weighted_sum_in_search_and_evaluation(here):
    models = ["words", "other-words"]
    assert scores(framebank.search("cat", "store", model=models, pool="max")) == [
        ("b", 0.65),
        ("a", 0.55),
        ("00607", 0.4),
    ]
    framebank.fuse("out/fusion.json", store="store", model=models, weights=[3, 1])
    hits = framebank.search("cat", "store", fusion="out/fusion.json", pool="max")
    assert scores(hits) == [("a", 0.725), ("b", 0.575), ("00607", 0.25)]
    (here / "captions.csv").write_text("video,caption\nb,cat\na,cat\nb,cat\nb,cat\n")
    assert framebank.evaluate_retrieval("store", "captions.csv", model=models, pool="max")["R@1"] == 75
    assert framebank.evaluate_retrieval("store", "captions.csv", fusion="out/fusion.json")["R@1"] == 25
    assert framebank.evaluate_retrieval("store", "captions.csv", rerank="other-words")["R@1"] == 75
    with pytest.raises(UsageError, match="`weights` takes 2 numbers"):
        framebank.fuse("f.json", store="store", model=models, weights=[1])


@pytest.mark.usefixtures("two_features")
def test_runs_from_elsewhere_are_scaled_per_topic(here):
    (here / "x.txt").write_text("1731 0 b 1 30 x\n1731 0 00607 2 20 x\n1731 0 a 3 10 x\n")
    (here / "y.txt").write_text("731 0 a 1 5 y\n731 0 z 2 4 y\n")
    framebank.fuse("runs.txt", run=["x.txt", "y.txt"], weights=[1, 3])
    assert read_run(here / "runs.txt") == {"1731": {"a": 0.75, "b": 0.25, "00607": 0.125, "z": 0}}
    framebank.fuse("mixed.txt", store="store", model="words", run="x.txt", topics="topics.txt")
    assert read_run(here / "mixed.txt")["1731"] == pytest.approx({"b": 0.75, "a": 0.45, "00607": 0.3}, abs=1e-3)


@pytest.mark.slow
def test_learned_weights_favour_the_scorers_that_know(here, command):
    random = np.random.default_rng(0)
    truth = random.random((6, 300)) < 0.1
    lines = (f"{topic} 0 s{shot} 1 {int(truth[topic, shot])}\n" for topic in range(6) for shot in range(300))
    (here / "qrels.txt").write_text("".join(lines))
    for name, signal in {"good": 2, "fair": 1, "wrong": -2}.items():
        values = signal * truth + random.normal(size=truth.shape)
        (here / name).write_text(
            "".join(f"{topic} 0 s{shot} 0 {values[topic, shot]} x\n" for topic in range(6) for shot in range(300))
        )
    options = ["--run=good", "--run=fair", "--run=wrong", "--qrels=qrels.txt", "--out=fused.txt", "--json"]
    report = json.loads(command("fuse", *options).stdout)
    good, fair, wrong = report["weights"]
    assert good > fair > wrong == 0
    assert report["infap"]["search"] >= report["infap"]["ranking loss"] > report["infap"]["equal"]
    assert report["infap"]["search"] > report["infap"]["best single"]
    assert framebank.evaluate_trec("qrels.txt", "fused.txt")["mean_infap"] == pytest.approx(report["infap"]["search"])
    assert len(ranked(read_run(here / "fused.txt")["0"])) == 300


@pytest.fixture
def colours(here, in_process):
    for name, video_colours in {"=red": ["blue", "red"], "yellow": ["yellow"], "green": ["green"]}.items():
        write_colours(f"videos/{name}.mp4", *video_colours)
    framebank.extract("videos", "store", model="colour")


@pytest.mark.usefixtures("colours")
def test_search_by_an_image_and_by_a_stored_video(here):
    Image.new("RGBA", (40, 30), "red").save("query.png")
    hit = framebank.search(None, "store", image="query.png")[0]
    assert (hit.video, hit.start) == ("=red", 1)
    assert [hit.video for hit in framebank.search(None, "store", like="green")] == ["green", "yellow", "=red"]
    (here / "query.png").write_text("no image")
    with pytest.raises(FramebankError, match=r"query\.png: is not a JPEG"):
        framebank.search(None, "store", image="query.png")


@pytest.mark.usefixtures("colours")
def test_the_matching_head_rescores_decoded_frames():
    hits = framebank.search("red", "store", pool="max", match="colour")
    expected = [("yellow", 0.6 * 2 / 3 + 0.4 * 0.5**0.5), ("=red", 0.6 / 3 + 0.4), ("green", 0.6 / 3)]
    assert [(hit.id, pytest.approx(hit.score, abs=0.01)) for hit in hits] == expected
    with pytest.raises(UsageError, match="no matching head"):
        framebank.search("red", "store", match="number")


@pytest.mark.slow
@pytest.mark.usefixtures("colours")
def test_an_id_is_no_formula_in_csv(command):
    table = list(csv.DictReader(io.StringIO(command("search", "red", "--store=store", "--format=csv").stdout)))
    assert table[0]["video"] == "'=red"


@pytest.mark.slow
def test_a_fusion_of_indexed_features_goes_only_as_deep_as_it_must(here, monkeypatch):
    use_the_index(monkeypatch, finds_all=True)
    videos, random = scenes(1500, 4), np.random.default_rng(1)
    fill("store", "words", videos)
    fill("store", "other-words", {name: rows + random.normal(size=rows.shape) for name, rows in videos.items()})
    models, depths, best = ["words", "other-words"], [], SpaceScorer.best
    for model in models:
        framebank.build_index("store", model=model)
    monkeypatch.setattr(SpaceScorer, "best", lambda scorer, depth: depths.append(depth) or best(scorer, depth))

    def deepest():
        expected = [framebank.search(f"bird {n}", "store", model=models, exact=True) for n in range(8)]
        depths.clear()
        found = [framebank.search(f"bird {n}", "store", model=models) for n in range(8)]
        assert [[hit[1:] for hit in hits] for hits in found] == [[hit[1:] for hit in hits] for hits in expected]
        return max(depths)

    assert deepest() < 500
    fill("store", "words", scenes(1, 4, prefix="new"))
    assert deepest() == 5000
