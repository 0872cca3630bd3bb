"""An index's sub-indexes on disk: mapped, added to, and replaced."""

import functools
import os
import shutil
import sys
from pathlib import Path

import faiss
import numpy as np
import pytest

import framebank
from framebank.index.ann import building, mapped_lists, recipe
from framebank.index.ann.description import Unusable, subindex_bytes
from framebank.index.ann.files import read_index, write_folder
from framebank.pipeline.store.backends.paths import store_path
from framebank.pipeline.store.feature import Feature
from tests.indexes import use_the_index
from tests.stores import fill, scenes

VECTORS = np.random.default_rng(0).normal(size=(3000, 32)).astype(np.float32)
EVERY_DIRECTION = np.eye(32, dtype=np.float32)


@pytest.fixture(autouse=True)
def small_sizes(here, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(here / "cache"))
    monkeypatch.setattr(recipe, "FLAT_UP_TO", 2000)
    monkeypatch.setattr(building, "PROBES", 120)
    monkeypatch.setattr(building, "MEASURED_PROBES", 10)


@functools.cache
def empty_index():
    return recipe.trained(recipe.IndexRecipe(32, 16, "PQ32x4fs"), VECTORS[:700], EVERY_DIRECTION)


def index_of(vectors):
    """FAISS sorts, encodes and packs these itself."""
    index = faiss.clone_index(empty_index())
    index.quantizer.metric_type = faiss.METRIC_L2
    index.add(vectors)
    index.quantizer.metric_type = faiss.METRIC_INNER_PRODUCT
    return index


def written(vectors, place="index", earlier=None):
    index = empty_index()
    _, lists, residuals = recipe.Sorter(index, EVERY_DIRECTION)(vectors)
    data = mapped_lists.laid_out(index, earlier and read_index(earlier)[1], lists, recipe.codes_of(index, residuals))
    return store_path(place) / write_folder(store_path(place), "part", index, {}, data)


def mapped(subindex):
    index, file = read_index(subindex)
    file.map_into(index)
    return index


def results(index):
    return [side.tolist() for side in index.search(VECTORS[:5], 50, params=faiss.SearchParametersIVF(nprobe=8))]


@pytest.mark.parametrize("count", [5, 3000])
def test_a_mapped_subindex_answers_as_faiss_does_even_once_it_is_deleted(count):
    index = mapped(subindex := written(VECTORS[:count]))
    assert index.ntotal == count
    shutil.rmtree(subindex)
    assert results(index) == results(index_of(VECTORS[:count]))


def test_a_subindex_can_be_added_to():
    subindex = written(VECTORS[1001:], earlier=written(VECTORS[3:1001], earlier=written(VECTORS[:3])))
    assert results(mapped(subindex)) == results(index_of(VECTORS))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_mapped_subindex_takes_no_memory_of_its_own():
    def private_mib():
        return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) / 1024

    index, lists = empty_index(), np.arange(3_000_000) % 16
    data = mapped_lists.laid_out(index, None, lists, np.zeros((len(lists), 16), np.uint8))
    subindex, before = store_path("index") / write_folder(store_path("index"), "part", index, {}, data), private_mib()
    assert subindex_bytes(subindex) > 64 << 20
    for index in [mapped(subindex) for _ in range(3)]:
        results(index)
    assert private_mib() - before < 16


def test_damaged_lists_are_refused():
    lists = written(VECTORS) / "lists.bin"
    for damaged in (lists.read_bytes()[:-8], lists.read_bytes()[::-1]):
        lists.write_bytes(damaged)
        with pytest.raises(Unusable, match="checksum"):
            read_index(lists.parent)


def test_lists_that_are_cut_short_under_an_open_store_are_passed_over(here, monkeypatch, caplog):
    use_the_index(monkeypatch)
    fill("store", "words", scenes(600, 8))
    framebank.build_index("store")
    store = framebank.open("store")
    store.search("a cat")
    os.truncate(next(here.glob("store/derived/indexes/*/part-*/lists.bin")), 10)
    assert store.search("a cat") == store.search("a cat") == store.search("a cat", exact=True)
    assert caplog.text.count("Searching without it") == 1


def test_lists_are_judged_by_their_content_and_not_by_their_time(here, monkeypatch, caplog):
    use_the_index(monkeypatch)
    fill("store", "words", scenes(600, 8))
    framebank.build_index("store")
    store, lists = framebank.open("store"), next(here.glob("store/derived/indexes/*/part-*/lists.bin"))
    expected = store.search("a cat")
    os.utime(lists, (1, 1))
    assert (store.search("a cat"), caplog.text) == (expected, "")
    with lists.open("r+b") as file:
        file.write(b"<" * (lists.stat().st_size // 2))
    os.utime(lists, (1, 1))
    assert store.search("a cat") == store.search("a cat", exact=True)
    assert "Searching without it" in caplog.text


def test_an_index_of_another_version_is_passed_over_with_one_message(here, monkeypatch, caplog):
    use_the_index(monkeypatch)
    fill("store", "words", scenes(50, 4))
    framebank.build_index("store")
    next(here.glob("store/derived/indexes/*/index.json")).write_text('{"version": 1}')
    store = framebank.open("store")
    assert store.search("a cat") == store.search("a cat") == store.search("a cat", exact=True)
    assert caplog.text.count("another version of framebank built it); `framebank index` makes it anew") == 1
    assert framebank.build_index("store")["rebuilt"]


def test_a_subindex_in_a_bucket_is_mapped_from_the_cache_and_a_damaged_copy_is_fetched_again(s3):
    expected = results(index_of(VECTORS))
    assert results(mapped(subindex := written(VECTORS, f"{s3}/index"))) == expected
    (copy,) = Path("cache/framebank/stores").iterdir()
    copy.write_bytes(b"damaged")
    assert results(mapped(subindex)) == expected


def test_an_addition_reads_only_the_new_videos_and_rewrites_only_the_last_subindex(here, monkeypatch):
    monkeypatch.setattr(building, "SUBINDEX_ROWS", 1500)
    fill("store", "words", scenes(600, 8))
    first = framebank.build_index("store")
    fill("store", "words", scenes(10, 1, prefix="new"))
    counts, read = [], Feature.read
    monkeypatch.setattr(Feature, "read", lambda feature, numbers: counts.append(len(numbers)) or read(feature, numbers))
    second = framebank.build_index("store")
    assert (second["vectors"], second["parts"], sum(counts)) == (first["vectors"] + 10, 2, 10)
    assert len(list(here.glob("store/derived/indexes/*/part-*"))) == 3


def test_a_replaced_index_stays_until_the_next_build(here):
    fill("store", "words", scenes(20, 2))
    folder_counts = []
    for rebuild in (False, True, True, False):
        framebank.build_index("store", rebuild=rebuild)
        folder_counts.append(len(list(here.glob("store/derived/indexes/*/*-*"))))
    assert folder_counts == [2, 4, 4, 2]
