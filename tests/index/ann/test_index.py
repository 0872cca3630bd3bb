"""The index against exact search."""

import json

import numpy as np
import pytest

import framebank
from framebank.errors import FramebankError
from framebank.index.ann import building, recipe
from framebank.index.scoring.window_files import WindowFiles
from framebank.index.search.library import Library
from framebank.index.search.spaces import FeatureSpace, Like, Vector
from framebank.pipeline.store.row_reader import RowReader
from tests.indexes import use_the_index
from tests.stores import fill, scenes

pytestmark = pytest.mark.usefixtures("here")

TEXTS = [f"a man {number} running" for number in range(12)]


@pytest.fixture(autouse=True)
def small_sizes(monkeypatch):
    monkeypatch.setattr(recipe, "FLAT_UP_TO", 2000)
    monkeypatch.setattr(building, "PROBES", 120)
    monkeypatch.setattr(building, "MEASURED_PROBES", 60)
    use_the_index(monkeypatch)


def index_and_exact_hits(queries=TEXTS, top=100):
    return [Library("store").ranker(exact=exact).search(queries, top) for exact in (False, True)]


def share_found(hits, exact_hits):
    """A hit counts only if it has the score and the times of exact search."""
    score_of = {hit[1:]: hit.score for hit in exact_hits}
    return np.mean([abs(hit.score - score_of.get(hit[1:], 9)) < 1e-5 for hit in hits])


def assert_agrees(queries=TEXTS, top=100, recall=0.98):
    recalls = []
    for index_hits, exact_hits in zip(*index_and_exact_hits(queries, top), strict=True):
        assert len(index_hits) == len(exact_hits) == len({hit.id for hit in index_hits})
        recalls.append(share_found(index_hits, exact_hits))
    assert np.mean(recalls) >= recall


@pytest.mark.slow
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


def long_videos(count, scene_count, seed=0):
    """Videos of scenes that last up to 40 rows."""
    themes = list(scenes(count * scene_count, 40, seed=seed).values())
    return {f"long{n}": np.concatenate(themes[n::count]) for n in range(count)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("over", "pool"), [("frames", "blend"), ("videos", "blend"), ("frames", "max"), (None, "mean")]
)
def test_of_long_videos_only_some_windows_are_scored(monkeypatch, over, pool):
    fill("store", "words", videos := long_videos(40, 30) | scenes(400, 2, seed=1))
    framebank.build_index("store", over=over, pool=pool)
    exact, counts, read = framebank.search(TEXTS, "store", pool=pool, exact=True), [], RowReader.places
    monkeypatch.setattr(RowReader, "places", lambda reader, rows: counts.append(len(rows)) or read(reader, rows))
    found = framebank.search(TEXTS, "store", pool=pool)
    assert len(counts) == len(TEXTS)
    assert np.mean(counts) < sum(map(len, videos.values())) / (10 if over == "frames" else 2)
    assert np.mean(list(map(share_found, found, exact))) >= 0.97


@pytest.mark.slow
def test_a_still_video_that_fills_all_candidates_hides_no_other():
    still = np.random.default_rng(0).normal(size=64)
    fill("store", "words", scenes(500, 8) | {"still": np.tile(still, (6000, 1))})
    framebank.build_index("store")
    assert_agrees([Vector(still, "picture")], top=10, recall=0.9)


def test_texts_shape_and_tune_an_index_without_their_model(monkeypatch):
    fill("store", "words", scenes(100, 2))
    framebank.search("a cat", "store")  # which stores the bank
    monkeypatch.setattr(FeatureSpace, "encode_texts", lambda *_: pytest.fail("texts were encoded"))
    assert framebank.build_index("store")["efforts"]["text"]["recall"] >= 0.99


def test_an_index_whose_videos_are_all_gone_finds_the_new_ones():
    fill("store", "words", old := scenes(20, 2))
    framebank.build_index("store")
    fill("store", "words", scenes(20, 2, seed=1, prefix="new"))
    framebank.remove("store", list(old))
    assert_agrees(recall=1)
    assert framebank.build_index("store")["rebuilt"]


def test_an_open_store_with_newer_videos_loads_its_window_tables_once(monkeypatch):
    fill("store", "words", scenes(100, 2))
    framebank.build_index("store")
    fill("store", "words", scenes(5, 2, seed=1, prefix="new"))
    store = framebank.open("store")
    before = store.search("a cat")
    monkeypatch.setattr(WindowFiles, "covering", lambda *_: pytest.fail("a table was loaded again"))
    assert store.search("a cat") == before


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


@pytest.mark.slow
def test_a_stale_index_never_answers_and_is_added_to_without_a_rebuild(monkeypatch):
    monkeypatch.setattr(building, "SUBINDEX_ROWS", 1500)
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
    description = next(here.glob("store/derived/indexes/*/index.json"))
    before = description.read_text()
    with monkeypatch.context() as patch:
        patch.setattr(building, "tuned", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            framebank.build_index("store", rebuild=True)
    assert description.read_text() == before
    assert Library("store").feature_space(None).searcher()
    assert_agrees()


def test_damage_is_never_searched(here, caplog):
    fill("store", "words", scenes(150, 4))
    framebank.build_index("store")
    subindex = next(here.glob("store/derived/indexes/*/part-*"))
    (subindex / "index.faiss").write_bytes(b"damaged")
    assert_agrees(recall=1)
    assert "Searching without it" in caplog.text
    assert framebank.build_index("store")["rebuilt"]

    best = framebank.open("store").feature()[framebank.search(TEXTS[0], "store")[0].id].features.tobytes()
    shard = next(here.glob("store/words*/*.h5"))
    shard.write_bytes(shard.read_bytes().replace(best, best[:-2] + b"\0\0"))
    with pytest.raises(FramebankError, match="the shard is damaged"):
        framebank.search(TEXTS[0], "store")


@pytest.mark.slow
def test_the_memory_budget_chooses_the_type(command):
    fill("store", "words", scenes(1000, 12))
    built = json.loads(command("index", "--store", "store", "--memory", "100K", "--json").stdout)
    assert (built["over"], built["vectors"]) == ("videos", 1000)
    assert built["bytes"] < 100 << 10
    with pytest.raises(FramebankError, match="raise `memory`"):
        framebank.build_index("store", memory="10K")


def test_a_changed_manifest_is_passed_over(here, caplog):
    fill("store", "words", scenes(150, 4))
    framebank.build_index("store")
    description = next(here.glob("store/derived/indexes/*/index.json"))
    description.write_text(description.read_text().replace('"lists": 1', '"lists": 2'))
    assert framebank.search(TEXTS, "store") == framebank.search(TEXTS, "store", exact=True)
    assert "does not match its checksum" in caplog.text


@pytest.mark.parametrize("during", ["fits", "trained"], ids=["before sampling", "before adding"])
def test_a_build_outlives_a_compaction(monkeypatch, during):
    for seed in range(2):
        fill("store", "words", scenes(100, 4, seed=seed, prefix=f"{seed}-"))
    step = getattr(recipe, during)
    monkeypatch.setattr(recipe, during, lambda *arguments: framebank.compact("store") and step(*arguments))
    framebank.build_index("store")
    assert not len(Library("store").feature_space(None).searcher().unindexed)
    assert_agrees()
