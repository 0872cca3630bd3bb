import re
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

import framebank
from framebank.errors import FramebankError
from framebank.pipeline.store.format.entries import Entry, FileState, Identity, Kind, Rows
from framebank.pipeline.store.format.shard_writing import write_shard
from framebank.pipeline.store.spec import FeatureSpec, Sampling
from framebank.pipeline.store.store import Label, Store

SPEC = FeatureSpec("number", "none", Sampling("fps", 1.0))
pytestmark = pytest.mark.usefixtures("here")


def put(video, values, *, generation=1, origin=None, first_row=0, total=None, fingerprint=0, spec=SPEC):
    start = np.arange(first_row, first_row + len(values), dtype=float)
    rows = Rows(np.array(values, np.float16)[:, None].repeat(4, 1), start, start + 1)
    identity = Identity(video, origin or ord(video[0]) << 40, generation)
    entry = Entry(Kind.ROWS, generation, identity, f"/{video}.mp4", state=FileState(fingerprint=fingerprint), rows=rows)
    entry = Entry(**vars(entry) | {"first_row": first_row, "total_rows": total or len(values)})
    return write_shard(Store("store", create=True).claim(Label(spec)).folder, spec, [entry], "test")


def contents(feature=None):
    feature = feature or Store("store").feature()
    return {unit: rows.features[:, 0].tolist() for block in feature.blocks() for unit, _, rows in block}


def test_the_reader_in_the_docs_needs_only_h5py():
    put("a", [1, 1])
    put("a", [2, 3], generation=2, total=3)
    put("a", [3, 4], generation=2, first_row=1, total=3)
    put("a", [9], generation=3, total=2)
    put("b", [5])
    framebank.remove("store", ["b"])
    page = (Path(__file__).parents[3] / "docs/internals.md").read_text()
    (code,) = (block for block in re.findall(r"```python\n(.*?)```", page, re.S) if "h5py.File" in block)
    assert "framebank" not in code
    exec(code, namespace := {})
    for _ in range(2):
        assert namespace["read"]("store/number@1fps", "a")[:, 0].tolist() == [2, 3, 4]
        assert len(namespace["read"]("store/number@1fps", "b")) == 0
        assert contents() == {"a": [2, 3, 4]}
        framebank.compact("store")


def test_rows_can_be_memory_mapped():
    with h5py.File(path := put("a", [1, 2])) as file:
        rows = np.memmap(path, "<f2", "r", file["features"].id.get_offset(), file["features"].shape)
    assert rows.tolist() == [[1] * 4, [2] * 4]


@pytest.mark.parametrize("dataset", ["features", "start", "entries", "ids", "cut"])
def test_damage_is_found_and_never_read(dataset):
    put("b", [3])
    path = put("a-long-id", [1, 2])
    data = bytearray(path.read_bytes())
    with h5py.File(path) as file:
        at = data.index(b"a-long-id") if dataset in ("ids", "cut") else file[dataset].id.get_offset()
    data[at + 1] ^= 1
    path.write_bytes(data[: len(data) // 2] if dataset == "cut" else data)
    (problem,) = framebank.verify("store").problems
    assert problem.startswith(f"{path}: the shard is damaged")
    for use in (contents, lambda: framebank.compact("store")):
        with pytest.raises(FramebankError, match="damaged"):
            use()
    path.unlink()
    assert contents() == {"b": [3]}


def test_a_newer_format_is_refused():
    with h5py.File(put("a", [1]), "r+") as file:
        file.attrs["format_version"] = 4
    with pytest.raises(FramebankError, match="needs a newer framebank"):
        contents()


def test_rows_made_differently_never_mix():
    ours = put("a", [1])
    theirs = put("a", [2], spec=FeatureSpec("number", "other weights", Sampling("fps", 1.0)))
    assert theirs.parent.name.startswith("number@1fps-")
    shutil.copy(theirs, ours.parent)
    assert "not made like the rest" in framebank.verify("store").problems[0]


def test_the_label_is_derived():
    (put("a", [1]).parent / "feature.json").unlink()
    assert contents() == {"a": [1]}


def test_two_writers_that_give_one_id_to_two_videos_keep_both():
    put("x", [1], generation=1, origin=1 << 40, fingerprint=1)
    put("x", [2], generation=2, origin=2 << 40, fingerprint=2)
    put("x", [1], generation=3, origin=3 << 40, fingerprint=1)
    assert contents() == {"x": [1], "x~00000400": [2]}
    assert Store("store").feature()["x~00000400"].features[0, 0] == 2
    framebank.remove("store", ["x"])
    assert contents() == {"x~00000400": [2]}


def test_a_reader_outlives_a_compaction():
    for name, value in zip("abc", [1, 2, 3], strict=True):
        put(name, [value])
    reader = Store("store").feature()
    framebank.remove("store", ["b"])
    assert framebank.compact("store") == (5, 2)  # one holds the removal
    assert contents(reader) == {"a": [1], "c": [3]}


def test_removing_an_unknown_id_removes_nothing():
    put("a", [1])
    with pytest.raises(FramebankError, match="lacks 1 of the ids: z"):
        framebank.remove("store", ["a", "z"])
    assert contents() == {"a": [1]}


def test_a_shot_id_that_several_videos_have_selects_them_all(monkeypatch):
    monkeypatch.setattr("framebank.pipeline.store.feature.BLOCK_BYTES", 1)
    spec = FeatureSpec("number", "none", Sampling("fps", 1.0), shots=True)
    rows = Rows(np.ones((1, 4), np.float16), np.zeros(1), np.ones(1), np.array(["s1"], object))
    entries = [Entry(Kind.ROWS, 1, Identity(name, ord(name), 1), name, rows=rows, total_rows=1) for name in "ab"]
    write_shard(Store("store", create=True).claim(Label(spec)).folder, spec, entries, "test")
    assert [video for block in Store("store").feature().blocks(["s1"]) for video in block.videos] == ["a", "b"]
