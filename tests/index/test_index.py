"""The index against exact search."""

import json

import numpy as np
import pytest

import framebank
from framebank.errors import FramebankError
from framebank.index.ann import building, recipe
from framebank.index.search.library import Library
from framebank.index.search.spaces import Like
from tests.indexes import use_the_index
from tests.stores import fill, scenes

pytestmark = pytest.mark.usefixtures("here")

TEXTS = [f"a man {number} running" for number in range(12)]


@pytest.fixture(autouse=True)
def small_sizes(monkeypatch):
    monkeypatch.setattr(recipe, "_FLAT_UP_TO", 2000)
    monkeypatch.setattr(building, "_PROBES", 120)
    monkeypatch.setattr(building, "_MEASURED", 60)
    use_the_index(monkeypatch)


def index_and_exact_hits(queries=TEXTS, top=100):
    return [Library("store").ranker(exact=exact).search(queries, top) for exact in (False, True)]


def assert_agrees(queries=TEXTS, top=100, recall=0.98):
    """Check that the index finds enough of the exact hits, with the same scores and times."""
    recalls = []
    for index_hits, exact_hits in zip(*index_and_exact_hits(queries, top), strict=True):
        exact_by_id = {hit.id: hit for hit in exact_hits}
        common = [hit for hit in index_hits if hit.id in exact_by_id]
        assert len(index_hits) == len(exact_hits) == len({hit.id for hit in index_hits})
        assert [hit[1:] for hit in common] == [exact_by_id[hit.id][1:] for hit in common]
        assert [hit.score for hit in common] == pytest.approx([exact_by_id[hit.id].score for hit in common], abs=1e-5)
        recalls.append(len(common) / len(exact_hits))
    assert np.mean(recalls) >= recall


@pytest.mark.parametrize(
    ("over", "rows_per_shot", "length"), [("frames", None, 50), ("videos", None, 8), ("shots", 2, 20), (None, 1, 12)]
)
def test_the_index_finds_what_exact_search_does(over, rows_per_shot, length):
    fill("store", "words", scenes(700, length), rows_per_shot)
    built = framebank.build_index("store", over=over)
    assert built["over"] == (over or "frames")
    assert built["efforts"]["text"]["recall"] >= 0.98
    assert ("PQ" in built["type"]) == (built["vectors"] > 2000)
    assert_agrees()
    assert_agrees([Like("v0003"), Like("v0004", 0.5)], recall=0.95)
    assert_agrees(TEXTS[:2], top=5000)


def test_a_new_training_keeps_the_level_that_was_asked_for():
    fill("store", "words", scenes(50, 4))
    framebank.build_index("store", over="videos")
    fill("store", "words", scenes(200, 4, seed=1, prefix="new"))
    grown = framebank.build_index("store")
    assert (grown["rebuilt"], grown["over"], grown["vectors"]) == (True, "videos", 250)
    assert framebank.build_index("store", over="auto", rebuild=True)["over"] == "frames"


def test_rows_of_several_vectors_score_by_the_best():
    fill("store", "word-pairs", scenes(300, 3, dim=128))
    framebank.build_index("store")
    assert_agrees()


def test_a_stale_index_never_answers_and_is_added_to_without_a_rebuild(monkeypatch):
    monkeypatch.setattr(building, "PART_ROWS", 1500)
    fill("store", "words", scenes(600, 8))
    first = framebank.build_index("store")
    best = [hits[0].id for hits in index_and_exact_hits()[1]]
    framebank.remove("store", best[:1])
    fill("store", "words", {name: -np.ones((1, 64)) for name in best[1:] if name != best[0]})
    fill("store", "words", scenes(200, 8, seed=1, prefix="new"))
    assert_agrees()
    framebank.compact("store")
    assert_agrees()
    second = framebank.build_index("store")
    assert (second["rebuilt"], second["added_videos"]) == (False, 200 + len(set(best)) - 1)
    assert second["parts"] > first["parts"] > 1
    assert not len(Library("store").feature_space(None).searcher().unindexed)
    assert_agrees()
    assert framebank.build_index("store")["added_videos"] == 0
    fill("store", "words", scenes(2500, 8, seed=2, prefix="more"))
    assert framebank.build_index("store")["rebuilt"]


def test_videos_that_are_left_out_are_still_found():
    fill("store", "words", videos := scenes(200, 1))
    assert framebank.build_index("store", ids=list(videos)[:150])["vectors"] == 150
    assert_agrees()


def test_a_reader_outlives_a_compaction():
    for seed in range(2):
        fill("store", "words", scenes(100, 4, seed=seed, prefix=f"{seed}-"))
    framebank.build_index("store")
    ranker = Library("store").ranker()
    before = ranker.search(TEXTS[:1], 5)[0]
    framebank.compact("store")
    assert [hit.id for hit in ranker.search(TEXTS[:1], 5)[0]] == [hit.id for hit in before]


def test_a_build_that_dies_leaves_the_old_index(here, monkeypatch):
    fill("store", "words", scenes(200, 4))
    framebank.build_index("store")
    manifest = next(here.glob("store/derived/indexes/*/index.json"))
    before = manifest.read_text()
    with monkeypatch.context() as patch:
        patch.setattr(building, "tuned", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            framebank.build_index("store", rebuild=True)
    assert manifest.read_text() == before
    assert Library("store").feature_space(None).searcher()
    assert_agrees()


def test_damage_is_never_searched(here, caplog):
    fill("store", "words", scenes(150, 4))
    framebank.build_index("store")
    part = next(here.glob("store/derived/indexes/*/part-*"))
    (part / "index.faiss").write_bytes(b"damaged")
    assert_agrees(recall=1)
    assert "Searching without it" in caplog.text
    assert framebank.build_index("store")["rebuilt"]

    best = framebank.open("store").feature()[framebank.search(TEXTS[0], "store")[0].id].features.tobytes()
    shard = next(here.glob("store/words*/*.h5"))
    shard.write_bytes(shard.read_bytes().replace(best, best[:-2] + b"\0\0"))
    with pytest.raises(FramebankError, match="the shard is damaged"):
        framebank.search(TEXTS[0], "store")


def test_the_memory_budget_chooses_the_type(command):
    fill("store", "words", scenes(1000, 12))
    built = json.loads(command("index", "--store", "store", "--memory", "100K", "--json").stdout)
    assert (built["over"], built["vectors"]) == ("videos", 1000)
    assert built["bytes"] < 100 << 10
    with pytest.raises(FramebankError, match="raise --memory"):
        framebank.build_index("store", memory="10K")
