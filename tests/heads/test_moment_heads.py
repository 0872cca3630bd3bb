"""A moment head keeps what zero-shot knows, uses the rows' own times, and opens from the first release."""

import json
import tracemalloc

import numpy as np
import pytest
import torch
from stand_in_models import word_vector

import framebank
from framebank.heads.folder import read_card
from framebank.heads.moments.augmentation import Example, joined_examples
from framebank.heads.moments.head import load_moment_head
from framebank.heads.moments.settings import MomentSettings
from framebank.heads.moments.timed_rows import TimedRows
from framebank.pipeline.store.store import Store
from tests import released
from tests.stores import fill

SMALL = {"rows": 16, "clips": 8, "width": 16, "joint": 16, "query_width": 16, "batch_size": 8}

MAKE_HEAD = """
import json, os, sys
from pathlib import Path
import numpy as np
import framebank
from tests.heads.world import with_moments
from tests.stores import fill

os.chdir(sys.argv[1])
with_moments("store", Path("train.csv"), count=12)
fill("store", "words", {"long": np.random.default_rng(0).normal(size=(99, 64))})
framebank.train("mgqp", "store", "train.csv", "head", settings=json.loads(sys.argv[2]))
hits = {video: framebank.locate("w2", "store", video=video, head="head") for video in ("v0-0", "long")}
hits = {video: [(hit.start, hit.end, hit.score) for hit in found] for video, found in hits.items()}
print(json.dumps({"hits": hits, "metrics": framebank.evaluate_moments("store", "train.csv", head="head")}))
"""


def showing(word, first, stop, count, strength=1.0, seed=0):
    rows = np.random.default_rng(seed).normal(size=(count, 64))
    rows[first:stop] += strength * word_vector(word).numpy()
    return rows


@pytest.fixture(scope="module")
def biased_head(tmp_path_factory):
    """Its training videos show their word faintly, and always in the first 5 of 20 seconds."""
    folder = tmp_path_factory.mktemp("biased")
    random, videos = np.random.default_rng(0), {}
    for number in range(60):
        videos[f"v{number}"] = showing(f"w{number % 4}", 0, 5, 20, 0.1, number) + 3 * random.normal(size=64)
    fill(folder / "store", "words", videos)
    lines = (f"v{number} 0 5##w{number % 4}\n" for number in range(60))
    (folder / "a.txt").write_text("".join(lines))
    framebank.train("mgqp", folder / "store", folder / "a.txt", folder / "head", settings=SMALL | {"epochs": 5})
    return load_moment_head(folder / "head", Store(folder / "store"))[1]


def best_span(head, rows, edges):
    [(spans, scores)] = head.candidates([(TimedRows.between(torch.tensor(rows).float(), np.array(edges)), ["w1"])])
    assert 0 <= scores.min() <= scores.max() <= 1.0001
    return spans[scores.argmax()].tolist()


@pytest.mark.slow
def test_a_head_follows_its_prior_only_where_the_rows_say_little(biased_head):
    blank = showing("w1", 0, 0, 20) + 3 * np.random.default_rng(1).normal(size=64)
    assert best_span(biased_head, blank, np.arange(21.0)) == [0, 5]
    assert best_span(biased_head, showing("w1", 11, 18, 23, 3), np.arange(24.0)) == [11, 18]


@pytest.mark.parametrize("edges", [[*range(11), 10.1], [3, 4, 4.5, 6, 7, 7.2, 9, 12, 13, 13.5, 15, 19]])
def test_bounds_are_the_rows_own_times(biased_head, edges):
    assert best_span(biased_head, showing("w1", 5, 10, 11, 3), edges) == [edges[5], edges[10]]


def test_a_video_of_one_row_is_one_moment(biased_head):
    assert best_span(biased_head, showing("w1", 0, 1, 1), [0, 0.04]) == [0, 0.04]


@pytest.mark.slow
def test_an_hour_of_video_is_taken_in_windows_of_little_memory(biased_head):
    rows = showing("w1", 3001, 3008, 3600, 3)
    tracemalloc.start()
    span = best_span(biased_head, rows, np.arange(3601.0))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert span == [3001, 3008]
    assert peak < 20e6


def test_rows_are_pooled_by_the_time_that_they_last():
    footage = TimedRows.between(torch.eye(3), np.array([0, 1, 2, 2.4]))
    assert footage.pooled(2).numpy() == pytest.approx(np.array([[10, 2, 0], [0, 8, 4]]) / 12)


def test_joined_crops_keep_each_text_on_its_own_rows():
    examples = []
    for number in range(20):
        rows = torch.eye(21)[[20] * 12]
        rows[number % 5 : number % 5 + 4] = torch.eye(21)[number]
        truth = np.array([[7.0, 11.0]]) + number % 5
        examples.append(Example(TimedRows.equally_spaced(rows, 7, 19), [str(number)], [truth]))
    joined = joined_examples(examples, np.random.default_rng(0))
    assert sum(len(example.texts) for example in joined) >= 19
    for footage, texts, truths in joined:
        for text, [(start, end)] in zip(texts, truths, strict=True):
            assert footage.starts[footage.rows[:, int(text)] == 1].tolist() == np.arange(start, end).tolist()


def test_the_paper_and_coop_keep_their_learned_contexts():
    published = MomentSettings.chosen({}, "published", {})
    assert (published.contexts, published.zero_shot) == (4, False)
    assert MomentSettings(variant="coop").contexts == 4


def test_a_head_of_the_first_release_gives_the_same_results_and_can_be_fine_tuned(first_release, here):
    (here / "make.py").write_text(MAKE_HEAD)
    result = released.python(first_release, here / "make.py", here, json.dumps(SMALL | {"epochs": 2}))
    assert result.returncode == 0, result.stderr
    then = json.loads(result.stdout)
    for video, expected in then["hits"].items():
        hits = framebank.locate("w2", "store", video=video, head="head")
        assert (hits[0].start, hits[0].end, hits[0].score) == pytest.approx(expected[0], abs=1e-5)
    assert framebank.evaluate_moments("store", "train.csv", head="head") == then["metrics"]
    framebank.train("mgqp", "store", "train.csv", "tuned", init="head", settings={"epochs": 1})
    assert not read_card(here / "tuned").settings["zero_shot"]
