"""The header cache spares opening shards, and never changes what a store shows."""

import os
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

import framebank
from framebank.errors import FramebankError
from framebank.pipeline.store.backends.paths import LocalPath
from framebank.pipeline.store.format import header_cache
from framebank.pipeline.store.store import Store
from tests.stores import fill

FIRST = {"a": 0, "b": 1, "c": 2, "d": 3}


@pytest.fixture(autouse=True)
def small_store(here, monkeypatch):
    monkeypatch.setattr(header_cache, "FEWEST_SHARDS", 3)
    monkeypatch.setenv("XDG_CACHE_HOME", str(here / "cache"))
    put(FIRST)


@pytest.fixture
def shards_read(monkeypatch):
    """Return a function that opens a store, and counts the shards that had to be read for it."""
    read, open_hdf5 = [], h5py.File
    monkeypatch.setattr(h5py, "File", lambda file, *mode: read.append(file) or open_hdf5(file, *mode))

    def count(store="store"):
        read.clear()
        Store(store).feature()
        return len(read)

    return count


def put(values, store="store"):
    for video, value in values.items():
        fill(store, "words", {video: np.full((2, 4), value)})


def seen(store="store"):
    return {name: rows.features[0, 0] for block in Store(store).feature().blocks() for name, _, rows in block}


def header_caches(store="store"):
    return list(Path(store).glob("derived/catalogues/*/*"))


def shard_of(video):
    feature = Store("store").feature()
    return next(shard.path for shard in feature.shards if video in shard.texts("ids"))


def test_only_new_shards_are_read(shards_read):
    assert shards_read() == 1
    put({"a": 7, "e": 8})
    assert [shards_read(), shards_read()] == [3, 0]
    framebank.remove("store", ["b"])
    assert (shards_read(), len(header_caches())) == (1, 1)
    assert seen() == {"a": 7, "c": 2, "d": 3, "e": 8}
    framebank.compact("store")
    assert (seen(), header_caches()) == ({"a": 7, "c": 2, "d": 3, "e": 8}, [])


def test_a_torn_damaged_or_foreign_cache_is_replaced(shards_read):
    put(dict.fromkeys("abxy", 9), "other")
    sound, foreign = (header_caches(store)[0].read_bytes() for store in ("store", "other"))
    flipped = [sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :] for at in (0, 20, len(sound) - 20)]
    for data in (b"", sound[:8], sound[:-1], foreign, *flipped):
        header_caches()[0].write_bytes(data)
        assert [shards_read(), shards_read()] == [4, 0]
        assert seen() == FIRST


def test_a_lost_or_overwritten_shard_is_noticed():
    lost, cut = shard_of("a"), shard_of("b")
    lost.unlink()
    assert "a" not in seen()
    assert "the shard is missing" in framebank.verify("store").problems[0]
    cut.write_bytes(cut.read_bytes()[:1000])
    with pytest.raises(FramebankError, match="the shard is damaged"):
        Store("store").feature()


def test_verify_reads_the_shards_themselves(monkeypatch):
    def read_all_but_header_caches(path):
        assert path.suffix != ".catalogue"
        return Path(path).read_bytes()

    path = shard_of("a")
    status, data = path.stat(), bytearray(path.read_bytes())
    with h5py.File(path) as file:
        data[file["entries"].id.get_offset() + 1] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert seen() == FIRST
    monkeypatch.setattr(LocalPath, "read_bytes", read_all_but_header_caches)
    assert "the shard is damaged" in framebank.verify("store").problems[0]
    path.unlink()
    assert "the shard is missing" in framebank.verify("store").problems[0]


def test_a_read_only_store_has_its_headers_in_the_users_cache(shards_read, monkeypatch):
    def refuse(path, _):
        raise FramebankError(f"{path}: is read-only")

    shutil.rmtree("store/derived")
    monkeypatch.setattr(LocalPath, "publish", refuse)
    assert [shards_read(), shards_read()] == [4, 0]
    assert (seen(), header_caches()) == (FIRST, [])


@pytest.mark.parametrize("is_read_only", [False, True])
def test_a_feature_in_a_bucket_opens_with_one_listing(is_read_only, shards_read, proxy, s3):
    put(FIRST, store := f"{s3}/store")
    (Store(store).path / "derived").delete_folder()
    if is_read_only:
        proxy.fail(403, "^(PUT|DELETE|POST)")
    assert [shards_read(store), shards_read(store)] == [4, 0]
    proxy.reset()
    assert (shards_read(store), len(proxy.requests)) == (0, 1)
    assert seen(store) == FIRST
