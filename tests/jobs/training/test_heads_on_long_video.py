"""Retrieval heads on videos and shots that are longer than a window."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from stand_in_models import word_vector

import framebank
from framebank.heads.retrieval.head_by_kind import load_head
from framebank.index.scoring.sentences import SENTENCES
from framebank.index.search import head_rows, head_space
from framebank.index.search.library import Library
from framebank.pipeline.store.format.entries import Entry, Identity, Kind, Rows, digest
from framebank.pipeline.store.format.shard_writing import write_shard
from framebank.pipeline.store.spec import FeatureSpec, Sampling
from framebank.pipeline.store.store import Label, Store
from tests.heads.world import PLAIN_START, WORDS, captioned
from tests.rule import scored
from tests.stores import fill

QUICK = {"lr": 5e-3, "epochs": 2, "batch_size": 32}


def seen(*scenes):
    """A row a second, given as (words, seconds)."""
    rows = [sum(word_vector(word) for word in words.split()).numpy() for words, length in scenes for _ in range(length)]
    return rows + 0.05 * np.random.default_rng(0).normal(size=(len(rows), 64))


def trained(here, kind):
    captioned("clips", here / "clips.csv", count=20)
    framebank.train(kind, "clips", "clips.csv", "head", model="words", settings={"epochs": 0} | PLAIN_START)


@pytest.fixture
def birds(here):
    """Only `glimpse` has the bird itself, for two seconds. `alike` has something like it throughout."""
    videos = {
        "glimpse": seen(("road", 300), ("bird", 2), ("road", 298)),
        "alike": seen(("bird kite plane cloud sky tree sun leaf", 600)),
        "short": seen(("road", 5), ("bird road car lorry", 1), ("road", 4)),
    }
    fill("store", "words", videos)
    return videos


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["laff", "teachclip"])
def test_an_untrained_head_finds_a_glimpse_in_a_long_video_as_plain_search_does(here, birds, kind):
    trained(here, kind)
    plain, hits = (framebank.search("bird", "store", **ranking) for ranking in ({}, {"head": "head"}))
    assert hits[0].id == "glimpse"
    assert 300 <= hits[0].start < hits[0].end <= 302
    by_id = {hit.id: hit for hit in hits}
    assert (by_id["short"].start, by_id["short"].end) == (5, 6)
    bank = [sum(word_vector(word) for word in sentence.split()).numpy() for sentence in SENTENCES]
    for hit in plain:
        if kind == "laff":
            assert by_id[hit.id].score == pytest.approx(hit.score, abs=1e-3)
        elif hit.id != "short":
            rows, seconds = birds[hit.id], np.arange(600.0)
            expected = scored(rows, seconds, seconds + 1, word_vector("bird").numpy(), bank=bank, is_pooled=True)[0]
            assert by_id[hit.id].score == pytest.approx(expected, abs=1e-3)

    for ranking in ({"model": "words"}, {"rerank": "words"}, {"ids": ["glimpse", "alike"]}):
        best = framebank.search("bird", "store", head="head", **ranking)[0]
        assert (best.id, best.start) == ("glimpse", hits[0].start)
    framebank.build_index("store", head="head")
    assert [hit[1:] for hit in framebank.search("bird", "store", head="head")] == [hit[1:] for hit in hits]


@pytest.mark.slow
def test_a_long_shot_is_found_by_its_best_window(here, birds):
    trained(here, "laff")
    fill("shots", "words", birds, rows_per_shot=290)
    plain, hit = (framebank.search("bird", "shots", **ranking)[0] for ranking in ({}, {"head": "head"}))
    assert hit.id == "shotglimpse_2"
    assert (hit.score, hit.start, hit.end) == pytest.approx((plain.score, plain.start, plain.end), abs=1e-3)
    for ranking in ({"model": "words"}, {"rerank": "words"}):
        best = framebank.search("bird", "shots", head="head", **ranking)[0]
        assert (best.id, best.start, best.end) == (hit.id, hit.start, hit.end)


def fill_timed(store, model, sampling, videos, seconds):
    """Like `fill`, with `seconds` giving the starts and ends of the rows."""
    spec, entries = FeatureSpec(model, "", sampling), []
    for name, values in videos.items():
        rows = Rows(np.array(values, np.float16), *seconds(len(values)))
        entries.append(Entry(Kind.ROWS, 1, Identity(name, digest(name), 1), name, rows=rows, total_rows=len(values)))
    write_shard(Store(store, create=True).claim(Label(spec)).folder, spec, entries, "test")


@pytest.mark.parametrize(
    ("seconds", "row_at"),
    [
        (lambda count: (4.0 * np.arange(count), 4.0 * np.arange(count) + 4), lambda second: second // 4),
        # Segments of 8 s, every 4 s: the one with the nearest middle counts.
        (lambda count: (4.0 * np.arange(count), 4.0 * np.arange(count) + 8), lambda second: max(second - 2, 0) // 4),
        (lambda count: (np.full(count, np.nan),) * 2, lambda second: second // 4),
    ],
)
def test_features_of_different_samplings_meet_by_time(here, seconds, row_at):
    random, lengths = np.random.default_rng(0), {"long": 48} | {f"v{number}": 8 for number in range(8)}
    sparse = {name: random.normal(size=(length // 4, 6)) for name, length in lengths.items()}
    dense = {name: random.normal(size=(length, 64)) for name, length in lengths.items()}
    fill_timed("store", "sparse", Sampling("segments"), sparse, seconds)
    fill("store", "words", dense)
    (here / "captions.csv").write_text("\n".join(["video,caption", *(f"{name},{name}" for name in lengths)]))
    settings = {"start": "random", "spaces": 2, "width": 8, "epochs": 1, "penalty_weight": 0}
    framebank.train("laff", "store", "captions.csv", "head", settings=settings)

    _, head = load_head(here / "head")
    inputs = sparse["long"][[row_at(second) for second in range(48)]], dense["long"]
    with torch.no_grad():
        rows = head.embed_videos([torch.tensor(values).float()[:, None] for values in inputs])
        query = head.embed_texts([word_vector("bird")[None]])[0]
    score, second = max(
        (
            float(0.6 * (window @ query).max() + 0.4 * F.normalize(window.mean(0), dim=0) @ query),
            first + int((window @ query).argmax()),
        )
        for first, window in ((0, rows[:32]), (16, rows[16:]))
    )
    [hit] = framebank.search("bird", "store", head="head", ids=["long"])
    assert (hit.score, hit.start, hit.end) == pytest.approx((score, second, second + 1), abs=1e-3)


@pytest.mark.slow
def test_embeddings_and_indexes_that_pooled_whole_videos_are_made_again(here, birds, monkeypatch):
    trained(here, "teachclip")
    with monkeypatch.context() as first_release:
        first_release.setattr(head_space, "RULE", 0)
        first_release.setattr(head_rows, "CELL_SECONDS", np.inf)
        framebank.build_index("store", head="head")
        assert framebank.search("bird", "store", head="head")[0].id == "alike"
    assert framebank.search("bird", "store", head="head")[0].id == "glimpse"
    assert framebank.build_index("store", head="head")["rebuilt"]
    assert not len(Library("store").head_space("head").searcher().unindexed)
    assert framebank.search("bird", "store", head="head")[0].id == "glimpse"


def with_long_videos(store, path, count, seed):
    """Videos of eight captioned scenes. `words` sees a scene's two words dimly, and `plain` clearly."""
    random, words, plain, lines = np.random.default_rng(seed), {}, {}, ["video,caption"]
    for number in range(count):
        name, scenes = f"v{seed}-{number}", random.choice(WORDS, (8, 2), replace=False)
        dimly = [sum(word_vector(word) + 1.5 * word_vector(f"seen {word}") for word in scene) for scene in scenes]
        words[name] = np.repeat(dimly, 8, axis=0) + 2 * random.normal(size=(64, 64))
        plain[name] = np.repeat([np.isin(WORDS, scene) for scene in scenes], 8, axis=0)
        lines += [f"{name},{' '.join(scene)}" for scene in scenes]
    fill(store, "words", words)
    fill(store, "plain", plain)
    path.write_text("\n".join(lines))


@pytest.mark.slow
def test_training_on_long_videos_learns_and_validates_as_eval_does(here):
    with_long_videos("store", here / "train.csv", 60, seed=0)
    with_long_videos("store", here / "test.csv", 15, seed=1)
    report = framebank.train(
        "laff", "store", "train.csv", "head", validation="test.csv", settings=QUICK | {"epochs": 5}
    )
    plain, with_head = (framebank.evaluate_retrieval("store", "test.csv", head=head) for head in (None, "head"))
    assert report["validation"]["head"]["mAP"] == pytest.approx(with_head["mAP"], abs=1e-3)
    assert report["validation"]["words@1fps"]["mAP"] == plain["mAP"]
    assert with_head["R@1"] > plain["R@1"] + 5
