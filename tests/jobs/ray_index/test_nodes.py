"""An index on several nodes, against one process. tests/jobs/runners/test_ray.py has the same on a real Ray."""

import os
import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest

import framebank
from framebank.errors import FramebankError, UsageError
from framebank.index.ann import access, building, costs, recipe
from framebank.index.search import cluster as tables
from framebank.jobs.ray_index import cluster, shares
from framebank.jobs.ray_index.placement import Node, SubindexUnavailable, assigned
from framebank.jobs.searching.library import opened_library
from tests.buckets import upload
from tests.heads.world import captioned
from tests.indexes import use_the_index
from tests.jobs.fake_ray import FakeRay
from tests.stores import fill, scenes

pytestmark = pytest.mark.usefixtures("here")

TEXTS = ["a cat", "a man running", "two dogs"]
PLENTY = 1 << 30


@pytest.fixture(autouse=True)
def ray(monkeypatch):
    ray = FakeRay({"a": PLENTY, "b": PLENTY, "c": PLENTY})
    monkeypatch.setattr(cluster, "connected", lambda *_: nullcontext(ray))
    monkeypatch.setattr(shares, "PATIENCE_SECONDS", 0)
    monkeypatch.setattr(building, "SUBINDEX_ROWS", 300)
    monkeypatch.setattr(building, "PROBES", 40)
    monkeypatch.setattr(building, "MEASURED_PROBES", 5)
    monkeypatch.setattr(recipe, "FLAT_UP_TO", 1000)
    use_the_index(monkeypatch, finds_all=True)
    return ray


@pytest.fixture
def index_bytes(here):
    fill("store", "words", scenes(600, 4))
    return framebank.build_index("store", ray="auto")["bytes"]


@pytest.fixture
def search(index_bytes):
    """Search with one library that stays open, as a server's does."""
    with opened_library("store", "auto") as library:

        def search():
            library.refresh()
            return library.ranker().search(TEXTS, 20)

        yield search


def in_one_process(store="store", **options):
    """The last bit of a score depends on how many rows are multiplied at once."""
    results = framebank.search(TEXTS, store, top=20, **options)
    return [[hit._replace(score=pytest.approx(hit.score, abs=1e-6)) for hit in hits] for hits in results]


def on_ray(store="store", **options):
    return framebank.search(TEXTS, store, top=20, ray="auto", **options)


def assert_same_on_ray(store="store", **options):
    assert on_ray(store, **options) == in_one_process(store, **options)


def test_subindexes_are_dealt_in_proportion_to_memory():
    small, large = Node("1", "a", 100, 1), Node("2", "b", 300, 1)
    sizes = {f"part-{number}": 10 for number in range(20)}
    places = assigned(sizes, [small, large], {})
    assert (len(places[small]), len(places[large])) == (5, 15)
    assert sorted(places[small] + places[large]) == sorted(sizes)
    assert assigned(sizes, [small, large], {small: 100}).keys() == {large}
    assert assigned(sizes, [small, large], {large: 201}) is None
    assert assigned({"part": 301}, [small, large], {}) is None


@pytest.mark.parametrize("rows_per_shot", [None, 2])
def test_the_hits_are_those_of_one_process(ray, rows_per_shot):
    fill("store", "words", scenes(600, 4), rows_per_shot)
    framebank.build_index("store")
    asked = set()
    ray.before_call = lambda actor: asked.add(actor.address)
    assert_same_on_ray()
    assert asked == {"a", "b", "c"}

    fill("store", "words", scenes(30, 4, seed=1) | scenes(30, 4, seed=2, prefix="new"), rows_per_shot)
    framebank.remove("store", [in_one_process()[0][0].video])
    assert_same_on_ray()
    assert_same_on_ray(ids=["new0001", *(f"v{number:04}" for number in range(0, 30, 3))])
    assert_same_on_ray(ids=list(framebank.open("store").feature())[5:])
    assert ray.actors == []


def test_a_broad_filter_is_applied_on_the_nodes_and_a_narrow_one_starts_no_actor(ray, index_bytes, monkeypatch):
    asked, ids = set(), [f"v{number:04}" for number in range(0, 600, 3)]
    ray.before_call = lambda actor: asked.add(actor.address)
    assert_same_on_ray(ids=ids)
    assert not asked
    monkeypatch.setattr(access, "STARTING_SECONDS", 0)
    fill("store", "words", scenes(30, 4, seed=1))
    for some in (ids, ids[:2], ids[-2:]):
        assert on_ray(ids=some) == in_one_process(ids=some, exact=True)
    assert asked == {"a", "b", "c"}


def test_the_nodes_search_exactly_where_that_is_faster(ray, index_bytes, monkeypatch):
    monkeypatch.setattr(costs, "chosen_parameters", lambda *_, **__: None)
    asked = set()
    ray.before_call = lambda actor: asked.add(actor.address)
    assert on_ray() == in_one_process(exact=True)
    assert asked == {"a", "b", "c"}


@pytest.mark.slow
def test_a_store_in_a_bucket_is_indexed_and_searched_on_the_nodes(s3):
    fill("store", "words", scenes(300, 4))
    store = upload("store", f"{s3}/store")
    assert framebank.build_index(store, ray="auto")["parts"] == 3
    assert_same_on_ray(store)


def test_imported_rows_beside_extracted_ones():
    fill("store", "words", scenes(300, 4), weights="none")
    fill("store", "words", scenes(100, 4, seed=1, prefix="imported"), weights="none", imported=True)
    assert "+" in framebank.build_index("store", ray="auto")["name"]
    assert_same_on_ray()


@pytest.mark.slow
def test_heads_fusion_and_eval(monkeypatch):
    monkeypatch.setattr(tables, "LEAST_IDS_PER_CALL", 10)
    captioned("store", Path("captions.csv"), count=100)
    framebank.train("laff", "store", "captions.csv", "head", settings={"epochs": 1})
    framebank.build_index("store", head="head", ray="auto")
    assert_same_on_ray(head="head")
    for ranking in ({}, {"head": "head", "model": "words"}):
        on_nodes, alone = (
            framebank.evaluate_retrieval("store", "captions.csv", ray=ray, **ranking) for ray in ("auto", None)
        )
        assert on_nodes == pytest.approx(alone)


@pytest.mark.slow
def test_the_actors_follow_the_store_and_a_new_index(ray, search):
    removed = search()[0][0].video
    actors = list(ray.actors)
    framebank.remove("store", [removed])
    fill("store", "words", scenes(60, 4, seed=1, prefix="new"))
    framebank.compact("store")
    assert search() == in_one_process()
    assert ray.actors == actors

    framebank.build_index("store")
    assert search() == in_one_process()
    assert len(set(actors) & set(ray.actors)) == 2
    framebank.build_index("store", rebuild=True)
    assert search() == in_one_process()
    assert not set(actors) & set(ray.actors)


def test_subindexes_move_when_a_node_is_lost_between_queries_or_during_one(ray, search):
    expected = in_one_process()
    assert search() == expected
    ray.switch_off("a")
    assert search() == expected
    ray.before_call = lambda actor: actor.address == "c" and "c" in ray.memory and ray.switch_off("c")
    assert search() == expected
    assert {actor.address for actor in ray.actors} == {"b"}


def test_without_room_a_query_fails_by_name_until_a_node_joins(ray, search, index_bytes):
    ray.memory = dict.fromkeys("ab", 0.7 * index_bytes)
    assert search() == in_one_process()
    ray.switch_off("b")
    for _ in range(2):
        with pytest.raises(SubindexUnavailable, match="the node b was lost, and the cluster has no room"):
            search()
    ray.memory["d"] = 0.7 * index_bytes
    assert search() == in_one_process()


def test_a_subindex_that_keeps_killing_its_actor_ends_the_query(ray, search):
    ray.before_call = ray.kill
    with pytest.raises(SubindexUnavailable, match=r"lost 4 times in one query, last on the node .: the actor died"):
        search()


def test_a_node_that_does_not_see_the_store_is_named(ray, search):
    ray.before_call = lambda _: os.path.exists("store") and os.rename("store", "elsewhere")
    with pytest.raises(FramebankError, match=r"does not see .*store.*on the node a"):
        search()


def test_a_node_with_other_videos_than_the_driver_gives_no_answer(ray, index_bytes):
    with opened_library("store", "auto") as library:
        ranker = library.ranker()
        ranker.search(TEXTS, 20)
        framebank.remove("store", [f"v{number:04}" for number in range(0, 600, 2)])
        framebank.compact("store")
        ray.switch_off("a")
        with pytest.raises(SubindexUnavailable, match="of its 600 indexed videos"):
            ranker.search(TEXTS, 20)


def test_a_damaged_or_absent_index_leaves_exact_search(index_bytes, caplog):
    next(Path("store").glob("derived/indexes/*/part-*/index.faiss")).write_bytes(b"damaged")
    assert on_ray() == in_one_process(exact=True)
    assert "on the node" in caplog.text
    shutil.rmtree("store/derived/indexes")
    assert on_ray() == in_one_process(exact=True)
    assert "has no index for Ray to hold" in caplog.text
    with pytest.raises(UsageError, match="`exact` uses none"):
        on_ray(exact=True)
