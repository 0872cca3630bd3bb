"""Window tables as derived data: made once, following the store, and never a reason for a wrong answer."""

import os
import shutil
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import framebank
from framebank.errors import FramebankError
from framebank.index.scoring import products, window_files
from framebank.pipeline.store import row_reader as rows
from framebank.pipeline.store.backends import mapping
from framebank.pipeline.store.backends.paths import LocalPath, store_path
from framebank.pipeline.store.row_reader import PickedRows
from tests.stores import fill, scenes
from tests.videos import write_colours

pytestmark = pytest.mark.usefixtures("here")


@pytest.fixture
def prepared(monkeypatch):
    """Every video whose table is worked out."""
    videos, table_of = [], window_files.table_of
    monkeypatch.setattr(
        window_files, "table_of", lambda block, *rest: videos.extend(block.ids) or table_of(block, *rest)
    )
    return videos


def mount(monkeypatch, kinds):
    """Have the system report these kinds of file system, by mount point."""
    mounts = [SimpleNamespace(mountpoint=place, fstype=kind) for place, kind in kinds.items()]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)


@pytest.fixture(params=["mapped", "read"])
def any_file_system(request, monkeypatch):
    mount(monkeypatch, {"/": "ext4" if request.param == "mapped" else "nfs4"})


def files(here):
    return list(here.glob("store/derived/windows/*/*"))


def test_each_video_is_prepared_once_for_all_searches(prepared):
    fill("store", "words", videos := scenes(30, 60))
    first = framebank.search("bird", "store")
    assert framebank.search("bird", "store") == first
    framebank.search(like="v0001", store="store", pool="mean")
    framebank.search("bird", "store", rerank="words")
    framebank.locate("bird", "store")
    assert sorted(prepared) == list(videos)

    prepared.clear()
    fill("store", "words", scenes(2, 60, seed=1) | scenes(1, 60, prefix="new"))
    framebank.remove("store", ["v0009"])
    second = framebank.search("bird", "store", top=99)
    framebank.compact("store")
    assert framebank.search("bird", "store", top=99) == second
    assert sorted(prepared) == ["new0000", "v0000", "v0001"]
    shutil.rmtree("store/derived")
    assert framebank.search("bird", "store", top=99) == second


def test_a_search_of_a_few_videos_prepares_only_those(prepared):
    fill("store", "words", scenes(30, 5))
    framebank.search("bird", "store", ids=["v0003"])
    framebank.locate("bird", "store", video="v0004")
    assert prepared == ["v0003", "v0004"]


@pytest.mark.usefixtures("in_process")
def test_extract_leaves_nothing_for_the_first_search_to_prepare(prepared):
    write_colours("v.mp4", "red")
    framebank.extract("v.mp4", "store", model="colour")
    assert prepared == ["v"]
    assert framebank.search("red", "store")[0].video == "v"
    assert prepared == ["v"]


def test_a_picture_needs_no_text_encoder_and_its_table_goes_once_there_is_one_with_penalties(here):
    fill("store", "words", scenes(30, 5))
    like = framebank.search(like="v0001", store="store")
    assert not (here / "store/derived/banks").exists()
    framebank.search("bird", "store")
    assert len(files(here)) == 1
    assert framebank.search(like="v0001", store="store") == like


@pytest.mark.slow
def test_files_do_not_pile_up_and_go_with_their_videos_and_their_feature(here, prepared):
    for day in range(25):
        fill("store", "words", scenes(2, 5, seed=day, prefix=f"{day}-"))
        assert len(framebank.search("bird", "store", top=99)) == 2 * day + 2
    assert len(prepared) == 50
    assert len(files(here)) <= 9
    framebank.remove("store", list(framebank.open("store").feature()))
    fill("store", "words", scenes(1, 5))
    framebank.search("bird", "store")
    assert len(files(here)) == 1
    shutil.rmtree(next(here.glob("store/words@*")))
    framebank.compact("store")
    assert not files(here)


@pytest.mark.usefixtures("any_file_system")
@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:100], lambda data: data[:-9] + b"x" * 9])
def test_a_damaged_table_is_made_again_even_under_an_open_handle(here, damage):
    fill("store", "words", scenes(300, 40))
    framebank.search("bird", "store")
    store = framebank.open("store")
    expected = store.search("bird", top=300)
    [file] = files(here)
    file.write_bytes(damage(file.read_bytes()))
    assert store.search("bird", top=300) == expected == framebank.search("bird", "store", top=300)
    assert file not in files(here)


def test_a_read_only_store_keeps_its_table_in_the_cache(here, monkeypatch, prepared):
    monkeypatch.setenv("XDG_CACHE_HOME", str(here / "cache"))
    fill("store", "words", videos := scenes(9, 40))

    def refuse(path, _):
        raise FramebankError(f"{path}: is read-only")

    with monkeypatch.context() as patch:
        patch.setattr(LocalPath, "publish", refuse)
        framebank.search("bird", "store", ids=["v0002"])
        hits = framebank.search("bird", "store")
        assert framebank.search("bird", "store") == hits
    assert sorted(prepared) == list(videos)
    shutil.rmtree("cache")
    assert framebank.search("bird", "store") == hits


@pytest.mark.usefixtures("any_file_system")
@pytest.mark.parametrize("damage", ["a bit of the best row", "a row of no hit", "cut short"])
def test_damaged_rows_are_never_served(here, damage):
    fill("store", "words", scenes(300, 40))
    store = framebank.open("store")
    hits = store.search("bird", top=300)
    hit = hits[0 if "best" in damage else -1]
    shard, row = next(here.glob("store/words@*/*.h5")), store.feature().at(hit.video, hit.start).tobytes()
    data, status = shard.read_bytes(), shard.stat()
    shard.write_bytes(data[:9000] if damage == "cut short" else data.replace(row, bytes([row[0] ^ 1]) + row[1:]))
    os.utime(shard, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(FramebankError, match="the shard is damaged"):
        framebank.search("bird", "store", top=1)
    if mapping.may_be_mapped(LocalPath(shard)):
        with pytest.raises(FramebankError, match="the shard is damaged"):
            store.search("bird", top=1)
    else:  # it holds the sound rows
        assert store.search("bird", top=300) == hits
    shard.write_bytes(data)
    assert store.search("bird", top=300) == hits


def test_a_disk_that_spoils_rows_without_a_trace_is_noticed_within_a_minute(here, monkeypatch):
    mount(monkeypatch, {"/": "ext4"})
    monkeypatch.setattr(rows, "stamp_of", lambda _: (1, 2, 3))
    fill("store", "words", scenes(30, 4))
    store = framebank.open("store")
    row = store.feature()[store.search("bird")[0].video].features[0].tobytes()
    shard = next(here.glob("store/words@*/*.h5"))
    with shard.open("r+b") as file:
        os.pwrite(file.fileno(), b"xx", file.read().index(row))
    monkeypatch.setattr(rows, "TRUSTED_SECONDS", 0)
    with pytest.raises(FramebankError, match="the shard is damaged"):
        store.search("bird")


def test_only_files_on_a_local_disk_are_mapped(monkeypatch):
    mount(monkeypatch, {"/": "ext4", "/data": "nfs4", "/data/scratch": "xfs", "/lustre": "lustre"})
    folders = ["/database", "/data", "/data/store", "/data/scratch/store", "/lustre/a"]
    assert [mapping.may_be_mapped(store_path(folder) / "file") for folder in folders] == [
        True,
        False,
        False,
        True,
        False,
    ]


@pytest.mark.parametrize(("vectors", "dim", "queries"), [(1, 512, 1), (1, 3, 6), (32, 77, 2), (2, 64, 7)])
def test_products_are_those_of_numpy(vectors, dim, queries):
    random = np.random.default_rng(0)
    matrix, asked = (
        random.normal(size=(3000, vectors * dim)).astype("f2"),
        random.normal(size=(queries, dim)).astype("f4"),
    )
    numbers = np.r_[5:2500, np.sort(random.choice(3000, 99))]
    found = products.products(
        [PickedRows(matrix, some) for some in np.split(numbers, [2495])], len(numbers), vectors, asked
    )
    np.testing.assert_allclose(found, matrix[numbers].reshape(-1, vectors, dim).astype(float) @ asked.T, atol=1e-4)
    if products.kernel:
        with pytest.raises(ValueError, match="do not fit"):
            products.products([PickedRows(matrix, np.array([3000]))], 1, vectors, asked[:1])


def test_equal_videos_tie_wherever_they_lie():
    others, copies = scenes(700, 70), {}
    for name, values in {"short": others["v0001"][:1], "long": np.vstack(list(others.values()))[:90]}.items():
        copies |= {f"{name}{number}": values for number in range(3)}
    for number, (name, values) in enumerate(copies.items()):
        fill("store", "words", {name: values} | dict(list(others.items())[number::6]))
        framebank.search("bird", "store")
    for hits in (framebank.search("bird", "store", top=999), framebank.search(["bird"] * 99, "store", top=999)[50]):
        for kind in ("short", "long"):
            tied = [hit for hit in hits if hit.video.startswith(kind)]
            assert [(hit.video[-1], hit.score) for hit in tied] == [(number, tied[0].score) for number in "210"]


def test_rows_that_are_spoilt_during_a_search_are_not_served(here, monkeypatch):
    mount(monkeypatch, {"/": "ext4"})
    fill("store", "words", scenes(30, 4))
    store, shard, read = framebank.open("store"), next(here.glob("store/words@*/*.h5")), rows.RowSet.__iter__
    row = store.feature()[store.search("bird")[0].video].features[0].tobytes()

    def spoiling(row_set):
        for piece in read(row_set):
            with shard.open("r+b") as file:
                os.pwrite(file.fileno(), b"xx", file.read().index(row))
            yield piece

    monkeypatch.setattr(rows.RowSet, "__iter__", spoiling)
    with pytest.raises(FramebankError, match="the shard is damaged"):
        store.search("bird")
