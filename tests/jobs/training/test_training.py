"""Training retrieval heads, and searching with them."""

import json
import os
import shutil
import signal

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import framebank
from framebank.errors import FramebankError, UsageError
from framebank.heads.retrieval.head_by_kind import load_head
from framebank.heads.retrieval.tasks import LaffTask
from framebank.heads.training import data
from framebank.index.scoring.sentences import SENTENCES
from framebank.index.search.library import Library
from tests.heads.world import PLAIN_START, captioned
from tests.jobs.watching import wait_until
from tests.stores import fill

QUICK = {"lr": 5e-3, "epochs": 8, "batch_size": 32, "weight_decay": 0.1, "temperature": 0.05}


@pytest.fixture(autouse=True)
def world(here):
    captioned("store", here / "train.csv")
    captioned("store", here / "test.csv", count=60, seed=1)


def train(out="head", kind="laff", settings=QUICK, **options):
    return framebank.train(kind, "store", "train.csv", out, settings=settings, **options)


def recall(**ranking):
    return framebank.evaluate_retrieval("store", "test.csv", **ranking)["R@1"]


@pytest.mark.slow
def test_laff_learns_and_says_which_features_matter(here):
    report = train()
    assert recall(head="head") > recall() + 20
    assert report["validation"]["head"]["R@1"] > report["validation"]["words@1fps"]["R@1"]
    assert (report["videos"], report["validation_videos"]) == (135, 15)
    importance = report["importance"]
    assert importance["plain@1fps"]["share"] > importance["noise@1fps"]["share"]
    assert importance["plain@1fps"]["attention"] > importance["noise@1fps"]["attention"]
    assert sorted(path.name for path in (here / "head").iterdir()) == [
        "curves.png",
        "head.json",
        "head.safetensors",
        "tensorboard",
    ]
    assert len(EventAccumulator("head/tensorboard").Reload().Scalars("validation/R@1")) == report["epochs"] + 1


@pytest.mark.slow
def test_training_that_only_does_harm_keeps_the_zero_shot_start():
    assert train(settings=PLAIN_START | {"lr": 1e4, "epochs": 1, "average": 0}, model="words")["best_epoch"] == 0
    assert recall(head="head") == pytest.approx(recall(), abs=0.5)


@pytest.mark.slow
def test_the_fitted_start_beats_plain_search_before_any_step():
    train(settings={"epochs": 0})
    assert recall(head="head") > recall() + 10


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["published", "published-ml"])
def test_the_published_recipe_learns_from_random_weights(preset):
    train(settings={"spaces": 2, "width": 32, "lr": 3e-3, "epochs": 8}, preset=preset)
    assert recall(head="head") > 20


@pytest.mark.slow
@pytest.mark.parametrize("teachers", ["frames", "xclip,frames"])
def test_the_student_beats_mean_pooling(teachers):
    train(kind="teachclip", settings={"lr": 1e-3, "epochs": 6, "batch_size": 32, "teachers": teachers})
    assert recall(head="head") > recall(pool="mean") + 3


@pytest.mark.slow
def test_faiss_ranks_as_the_head_does_and_follows_the_store(here):
    train(settings=QUICK | {"epochs": 2})
    framebank.build_index("store", head="head")
    captioned("store", here / "more.csv", count=20, seed=2)
    framebank.remove("store", ["v0-0"], model="plain")
    fill("store", "noise", {"v0-1": np.ones((4, 30))})

    card, head = load_head(here / "head")
    features = [framebank.open("store")[required.spec.model] for required in card.features]
    ids = list(features[1])
    inputs = [torch.tensor(np.concatenate([feature[name].features for name in ids])).float() for feature in features]
    rows = head.embed_videos([values[:, None] for values in inputs]).unflatten(0, (len(ids), 4))
    texts = head.embed_texts([torch.tensor(Library("store").feature_space("words").encode_texts(["w1", *SENTENCES]))])
    blends = 0.6 * (rows @ texts.T).amax(1) + 0.4 * torch.nn.functional.normalize(rows.sum(1)) @ texts.T
    scores = dict(
        zip(ids, (blends[:, 0] - 0.5 * (rows @ texts[1:].T).topk(8).values.mean((1, 2))).tolist(), strict=True)
    )
    hits = framebank.search("w1", "store", head="head", top=300)
    assert len(Library("store").head_space("head").searcher().unindexed) == 21
    assert {hit.id: hit.score for hit in hits} == pytest.approx(scores, abs=3e-4)
    assert [hit.id for hit in framebank.search("w1", "store", head="head")] == sorted(ids, key=scores.get)[:-11:-1]
    assert hits[0].end - hits[0].start == 1
    assert len(framebank.search("w1", "store", head="head", rerank="words")) == 10


@pytest.mark.slow
def test_a_head_works_on_shots_and_refuses_features_that_were_made_differently(here):
    captioned("a", here / "a.csv", count=8, weights="")
    framebank.train("laff", "a", "a.csv", "head", settings={"epochs": 1})
    captioned("shots", here / "b.csv", count=3, rows_per_shot=2)
    hit = framebank.search("w1", "shots", head="head")[0]
    assert (hit.is_shot, hit.end - hit.start) == (True, 2)

    text = (here / "head/head.json").read_text()
    (here / "head/head.json").write_text(text.replace('"weights": ""', '"weights": "aaaa"', 1))
    captioned("other", here / "b.csv", count=3, weights="bbbb", int8=True)
    with pytest.raises(FramebankError, match=r"needs noise@1fps.* has weights bbbb, not aaaa; int8 True, not False"):
        framebank.search("w1", "other", head="head")
    shutil.rmtree("shots/plain@1fps-shots")
    with pytest.raises(FramebankError, match=r"needs plain@1fps, which .* lacks; extract it first"):
        framebank.search("w1", "shots", head="head")


@pytest.mark.slow
def test_pre_training_on_several_sets_and_then_fine_tuning(here, caplog):
    captioned("second", here / "second.csv", count=50, seed=3)
    (here / "second.csv").write_text((here / "second.csv").read_text() + "\nabsent,w1")
    first = framebank.train("laff", ["store", "second"], ["train.csv", "second.csv"], "first", settings=QUICK)
    assert (first["videos"] + first["validation_videos"], first["missing_videos"]) == (200, 1)
    assert "lacks 1 of the ids: absent" in caplog.text
    tuned = train(settings={"epochs": 0}, init="first", validation="test.csv")
    assert tuned["videos"] == 150
    assert tuned["validation"]["head"]["R@1"] == pytest.approx(recall(head="first"), abs=0.5)
    assert tuned["validation"]["words@1fps"]["R@1"] == recall()


@pytest.mark.slow
def test_features_that_do_not_fit_in_memory_give_the_same_head(monkeypatch):
    train("in-memory", settings={"epochs": 1})
    monkeypatch.setattr(data, "MEMORY_SHARE", 0)
    train("on-disk", settings={"epochs": 1})
    torch.testing.assert_close(
        *(load_file(f"{name}/head.safetensors") for name in ("in-memory", "on-disk")), atol=0, rtol=0
    )


@pytest.mark.slow
def test_a_killed_training_resumes_to_the_same_head(here, command):
    options = [
        "train",
        "laff",
        "--store=store",
        "--annotations=train.csv",
        "--epochs=6",
        "--set=batch_size=8",
        "--json",
    ]
    (here / "sitecustomize.py").write_text("import framebank.heads.training.trainer as t; t.SAVE_SECONDS = 0")
    first = command.start(*options, "--out=head", env={"PYTHONPATH": f"{here}:{os.environ['PYTHONPATH']}"})
    wait_until(lambda: (here / "head/curves.png").exists(), first)
    first.send_signal(signal.SIGKILL)
    first.communicate()
    with pytest.raises(FramebankError, match="the same command resumes it"):
        framebank.search("w1", "store", head="head")
    second = command(*options, "--out=head")
    assert "resuming in epoch" in second.stderr
    whole = train("whole", settings={"epochs": 6, "batch_size": 8})
    assert json.loads(second.stdout)["validation"] == whole["validation"]
    torch.testing.assert_close(*(load_file(f"{name}/head.safetensors") for name in ("head", "whole")))


@pytest.mark.slow
def test_a_head_is_not_overwritten_unasked(here):
    first = train(settings={"epochs": 1})
    first_weights = (here / "head/head.safetensors").read_bytes()
    assert train(settings={"epochs": 1}) == first
    with pytest.raises(FramebankError, match="`overwrite`"):
        train(settings={"epochs": 2})
    assert (here / "head/head.safetensors").read_bytes() == first_weights
    # With another seed the weights differ even if neither training improves on its start.
    assert train(settings={"epochs": 2, "seed": 7}, overwrite=True)["epochs"] == 2
    train("fresh", settings={"epochs": 2, "seed": 7})
    overwritten, fresh = ((here / name / "head.safetensors").read_bytes() for name in ("head", "fresh"))
    assert overwritten == fresh != first_weights
    with pytest.raises(FramebankError, match="is not empty"):
        train("store")
    with pytest.raises(UsageError, match="unknown setting 'speed'"):
        train("other", settings={"speed": 1})


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["laff", "teachclip"])
def test_a_head_trained_on_a_gpu_learns(kind):
    train(kind=kind, settings={"lr": 1e-3, "epochs": 8, "batch_size": 32}, device="cuda")
    assert recall(head="head") > recall(pool="mean") + 3


@pytest.mark.slow
def test_a_lucky_start_does_not_end_a_training_that_is_gaining(monkeypatch):
    results = iter([0.5, 0.1, 0.2, 0.3, 0.6, 0.4, 0.4, 0.9])
    monkeypatch.setattr(LaffTask, "validate", lambda *_: {"mAP": next(results)})
    report = train(settings={"patience": 2})
    assert (report["best_epoch"], report["epochs"]) == (4, 6)
