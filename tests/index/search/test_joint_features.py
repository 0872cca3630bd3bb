"""Imported and extracted rows of one model and its weights are searched as one."""

import numpy as np
import pytest
from fastapi.testclient import TestClient

import framebank
from framebank.errors import FramebankError, UsageError
from framebank.index.ann import building
from framebank.index.search.library import Library
from framebank.jobs.server import served
from framebank.pipeline.store.spec import Sampling
from framebank.pipeline.store.store import Store
from tests.heads.world import captioned
from tests.indexes import use_the_index
from tests.stores import fill, scenes
from tests.videos import write_colours

pytestmark = pytest.mark.usefixtures("here")

# The digest of a stand-in model's weights.
PUBLISHED = "none"


def found(store, text="a cat", **options):
    hits = framebank.search(text, store, top=1000, **options)
    return [(hit.id, pytest.approx(hit.score, abs=1e-5), hit.start) for hit in hits]


@pytest.fixture
def colours(here, in_process):
    (here / "rows").mkdir()
    np.save("rows/imported.npy", [[0, 1, 0], [1, 0.2, 0]])
    np.save("rows/both.npy", [[0.8, 0, 0.6]])  # like enough to the blue video to be that one
    framebank.import_features("rows", "store", "colour", fps=1)
    write_colours("videos/both.mp4", "blue")
    write_colours("videos/extracted.mp4", "red", "red", "blue")


@pytest.mark.usefixtures("colours")
@pytest.mark.parametrize("model", [None, "colour"])
def test_search_locate_and_eval_see_each_video_once(here, model):
    framebank.extract("videos", "store", model="colour")
    assert framebank.open("store").names == ["colour@1fps", "colour@1fps-imported"]
    assert [hit.id for hit in framebank.search("red", "store", model=model, pool="max")] == [
        "extracted",
        "imported",
        "both",
    ]
    assert framebank.locate("green", "store", model=model, video="imported")[0].start == 0
    assert framebank.locate("blue", "store", model=model, video="extracted")[0].start == 2
    (here / "captions.csv").write_text("video,caption\nimported,green\nextracted,red\nboth,blue\n")
    measures = framebank.evaluate_retrieval("store", "captions.csv", model=model, pool="mean")
    assert (measures["videos"], measures["R@1"]) == (3, 100)
    alone = framebank.search("red", "store", model="colour@1fps-imported", pool="max")
    assert (alone[1].id, alone[1].score) == ("both", pytest.approx(0.8, abs=0.01))
    framebank.remove("store", ["both"], model="colour@1fps")
    assert framebank.search("red", "store", model=model, pool="max")[2] == alone[1]


@pytest.mark.usefixtures("colours")
def test_a_server_takes_in_a_feature_that_is_extracted_beside_an_imported_one(monkeypatch):
    monkeypatch.setattr(served, "REFRESH_SECONDS", 0)
    with TestClient(framebank.create_app("store"), "http://localhost:8000") as client:
        assert client.get("/api/locate?q=red&model=colour&video=imported").status_code == 200
        framebank.extract("videos", "store", model="colour")
        (offered,) = client.get("/api/store").json()["searchable"]
        for choice in ({}, {"model": "colour"}, {"model": offered["name"]}):
            assert len(client.get("/api/search", params={"q": "red"} | choice).json()) == 3
            assert client.get("/api/locate", params={"q": "blue", "video": "extracted"} | choice).json()[0]["end"] == 3
            assert len(client.get("/api/features", params={"video": "extracted"} | choice).json()["features"]) == 3


def test_the_scores_are_those_of_one_feature_with_and_without_an_index(monkeypatch):
    monkeypatch.setattr(building, "PROBES", 40)
    use_the_index(monkeypatch, finds_all=True)
    imported, extracted = scenes(120, 6), scenes(10, 40, seed=1, prefix="w") | scenes(5, 6, seed=2)
    fill("together", "words", imported | extracted)
    fill("store", "words", imported, imported=True)
    framebank.build_index("store")
    fill("store", "words", extracted, weights=PUBLISHED)
    expected = found("together")
    assert found("store", exact=True) == found("store") == expected
    assert len(Library("store").feature_space(None).searcher().unindexed) == 15
    report = framebank.build_index("store")
    assert (report["added_videos"], report["rebuilt"]) == (15, False)
    assert found("store") == expected
    assert found("store", ids=["v0001", "w0001", "v0100"]) == found("together", ids=["v0001", "w0001", "v0100"])
    assert found("store", model="words@1fps-imported") == found("store", model="words@1fps-imported", exact=True)


def test_rows_of_unknown_time_score_as_they_do_alone(here):
    (here / "rows").mkdir()
    for video, rows in scenes(6, 80).items():
        np.save(f"rows/{video}.npy", rows)
    framebank.import_features("rows", "store", "words")
    fill("store", "words", scenes(6, 80, seed=1, prefix="w"))
    alone = [hit for name in framebank.open("store").names for hit in framebank.search("a cat", "store", model=name)]
    together = framebank.search("a cat", "store", top=12)
    assert [hit.to_json() for hit in together] == [
        pytest.approx(hit.to_json(), abs=1e-5) for hit in sorted(alone, reverse=True)
    ]


@pytest.mark.slow
def test_a_head_reads_them_as_one(here):
    captioned("store", here / "store.csv", count=8)
    framebank.train("laff", "store", "store.csv", "head", settings={"epochs": 1})
    before = len(framebank.search("cat", "store", head="head", top=100))
    for feature in Store("store").features:
        fill("store", feature.spec.model, {"new": np.ones((2, feature.dim))}, imported=True)
    assert len(framebank.search("cat", "store", head="head", top=100)) == before + 1


def test_the_best_copy_is_read_through_a_compaction():
    fill("store", "words", {"a": np.full((1, 64), 1), "b": np.full((3, 64), 1)})
    fill("store", "words", {"c": np.full((1, 64), 1)})
    fill("store", "words", {"a": np.full((2, 64), 2), "b": np.full((2, 64), 2)}, sampling=Sampling("frames", 2))
    fill("store", "words", {"a": np.full((9, 64), 3), "d": np.full((1, 64), 3)}, imported=True)
    joint = Store("store").searched("words")
    framebank.compact("store")
    assert {video: rows.features[0, 0] for block in joint.blocks() for _, video, rows in block} == {
        "a": 2,
        "b": 1,
        "c": 1,
        "d": 3,
    }


@pytest.mark.parametrize(
    "other",
    [
        {"weights": "fine-tuned"},
        {"weights": "fine-tuned", "imported": True},
        {"weights": PUBLISHED, "rows_per_shot": 1},
    ],
)
@pytest.mark.parametrize("weights", ["", PUBLISHED])
def test_other_weights_and_other_units_stay_apart(weights, other):
    fill("store", "words", scenes(2, 2), weights=weights, imported=True)
    fill("store", "words", scenes(2, 2, prefix="w"), **other)
    first, second = framebank.open("store").names
    for model in (None, "words", f"{first}+{second.partition('@')[2]}"):
        with pytest.raises(UsageError, match="several features fit"):
            framebank.search("a cat", "store", model=model)


def test_an_id_that_neither_has_is_refused():
    fill("store", "words", scenes(2, 2), imported=True)
    fill("store", "words", scenes(2, 2, prefix="w"))
    with pytest.raises(FramebankError, match="lacks 1 of the ids: absent"):
        framebank.search("a cat", "store", ids=["v0000", "w0000", "absent"])
