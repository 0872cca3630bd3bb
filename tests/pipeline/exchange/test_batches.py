"""Videos that are read, matched and labelled many at a time give what each alone would."""

import hashlib
import json
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import framebank
from framebank.errors import FramebankError
from framebank.pipeline.exchange import import_entries
from framebank.pipeline.exchange.matching import ImportMatcher, ImportOutcome
from framebank.pipeline.exchange.reading import item_batches, parquet_items
from framebank.pipeline.store.decisions.corrections import ExportedLines, apply
from framebank.pipeline.store.decisions.metadata import Metadata
from framebank.pipeline.store.format.entries import Entry
from framebank.pipeline.store.format.shard_writing import EntryTable
from framebank.pipeline.store.store import Store

pytestmark = pytest.mark.usefixtures("here")
LAYOUTS = ["parquet", "h5", "npy", "bigfile"]


@pytest.fixture
def small_batches(monkeypatch):
    """Batches of about seven items, which end neither where Parquet's do nor where videos do."""
    monkeypatch.setattr(item_batches, "BATCH_ITEMS", 7)
    monkeypatch.setattr(parquet_items, "BATCH_ROWS", 5)
    monkeypatch.setattr(import_entries, "MATCHED_AT_ONCE_BYTES", 3000)


def random_videos(count, seed=0):
    random = np.random.default_rng(seed)
    return {f"v{n}": random.integers(-99, 99, (1 + n % 3, 4)).astype(np.float32) for n in range(count)}


def save(layout, videos, **columns):
    ids, rows = [video for video in videos for _ in videos[video]], np.concatenate(list(videos.values()))
    if layout == "parquet":
        pq.write_table(pa.table({"id": ids, "features": rows.tolist(), **columns}), "rows.parquet")
    elif layout == "h5":
        with h5py.File("rows.h5", "w") as file:
            file.update(columns, ids=ids, features=rows)
    elif layout == "npy":
        Path("rows.npy").mkdir(exist_ok=True)
        for name, values in {"ids": ids, "features": rows, **columns}.items():
            np.save(f"rows.npy/{name}.npy", values)
    else:
        Path("rows.bigfile").mkdir()
        # The last frame comes first, since a BigFile has no order.
        names = [f"{video}_{row}" for video in videos for row in range(len(videos[video]))]
        Path("rows.bigfile/id.txt").write_text(" ".join(names[::-1]))
        Path("rows.bigfile/shape.txt").write_text(f"{len(rows)} 4")
        rows[::-1].tofile("rows.bigfile/feature.bin")
    return f"rows.{layout}"


def stored(store, model="m"):
    units = (unit for block in Store(store).feature(model).blocks() for unit in block)
    return {unit: (rows.features.tolist(), rows.start.tolist(), rows.end.tolist()) for unit, _, rows in units}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_fault_costs_one_video_of_a_batch(layout, small_batches):
    videos = random_videos(40)
    videos["v9"][0, 1], videos["v11"][2, 0], videos["a/../b"] = np.nan, 1e6, videos["v0"]
    result = framebank.import_features(save(layout, videos), "store", "m", fps=2, offset=1)
    assert sorted(failure.split(": ")[1] for failure in result.failures) == ["a/../b", "v11", "v9"]
    edges = [1, 1.5, 2, 2.5]
    assert stored("store") == {
        video: (rows.tolist(), edges[: len(rows)], edges[1 : len(rows) + 1])
        for video, rows in videos.items()
        if video not in ("a/../b", "v11", "v9")
    }


@pytest.mark.parametrize("layout", LAYOUTS[:3])
def test_an_empty_time_is_judged_within_its_own_video(layout):
    videos = dict.fromkeys(["timed", "no_ends", "no_times", "backwards", "earlier"], np.ones((2, 4), np.float32))
    start = [5, 6, 2, 5, np.nan, np.nan, 4, 3, 0, 1]
    end = [6, 9, *[np.nan] * 4, 5, 4, 1, 2]
    result = framebank.import_features(save(layout, videos, start=start, end=end), "store", "m", fps=1)
    assert [failure.split(": ", 1)[1] for failure in result.failures] == [
        "backwards: its rows are not in the order of their times"
    ]
    assert {video: times for video, (_, *times) in stored("store").items()} == {
        "timed": [[5, 6], [6, 9]],
        "no_ends": [[2, 5], [5, 8]],
        "no_times": [[0, 1], [1, 2]],
        "earlier": [[0, 1], [1, 2]],
    }


@pytest.mark.parametrize("layout", LAYOUTS[:3])
def test_a_videos_shots_stay_together_across_batches(layout, small_batches):
    shots = {f"s{n}": np.full((1, 4), np.inf if n == 29 else n, np.float32) for n in range(50)}
    start = 100.0 - np.arange(50)
    path = save(layout, shots, video=[f"v{n // 10}" for n in range(50)], start=start, end=start + 1)
    result = framebank.import_features(path, "store", "m")
    feature = Store("store").feature()
    assert (feature.ids, result.rows, len(result.failures)) == (["v0", "v1", "v3", "v4"], 40, 1)
    assert feature["v3"].shots.tolist() == [f"s{n}" for n in range(39, 29, -1)]
    assert feature["v3"].features[:, 0].tolist() == list(range(39, 29, -1))


@pytest.mark.parametrize("layout", LAYOUTS[:3])
def test_a_moment_lasts_until_the_next_of_its_own_video(layout):
    videos = {"a": np.ones((3, 4)), "b": np.ones((1, 4)), "c": np.ones((2, 4))}
    framebank.import_features(save(layout, videos, timestamp=[0, 2, 3, 7, 1, 5]), "store", "m")
    assert {video: end for video, (_, _, end) in stored("store").items()} == {"a": [2, 3, 4], "b": [7], "c": [5, 9]}


@pytest.mark.parametrize("kind", ["lists", "fixed lists", "tensors", "npz"])
def test_each_matrix_of_a_batch_is_a_video(kind, small_batches):
    matrices = np.arange(20 * 3 * 4.0).reshape(20, 3, 4)
    videos = {f"v{n}": matrix[: 1 + n % 3 if kind == "lists" else 3].tolist() for n, matrix in enumerate(matrices)}
    if kind == "npz":
        np.savez(path := "rows.npz", ids=list(videos), features=matrices)
    else:
        column = pa.array(videos.values(), pa.list_(pa.list_(pa.float64(), 4), 3) if kind == "fixed lists" else None)
        column = pa.FixedShapeTensorArray.from_numpy_ndarray(matrices) if kind == "tensors" else column
        pq.write_table(pa.table({"id": list(videos), "features": column}), path := "rows.parquet")
    framebank.import_features(path, "store", "m")
    assert {video: rows for video, (rows, _, _) in stored("store").items()} == videos


def test_a_video_that_comes_again_in_a_later_batch_is_refused(small_batches):
    pq.write_table(pa.table({"id": [f"v{n % 30}" for n in range(31)], "features": [[1.0, 2.0]] * 31}), "rows.parquet")
    with pytest.raises(FramebankError, match="the rows of 'v0' are not all together"):
        framebank.import_features("rows.parquet", "store", "m")


@pytest.mark.parametrize("format", ["parquet", "h5", "bigfile"])
def test_some_ids_of_an_export_come_back(format, small_batches):
    framebank.import_features(save("h5", random_videos(40)), "store", "m", fps=3)
    framebank.export("store", "out", format=format)
    wanted = ["v1", "v2", "v5", "v38"]
    framebank.import_features("out", "some", "m", ids=wanted)
    assert stored("some") == {video: stored("store")[video] for video in wanted}


def test_an_exports_checksum_is_the_one_that_earlier_exports_have():
    videos = random_videos(5) | {'é "x"': np.ones((1, 4), np.float32)}
    framebank.import_features(save("h5", videos), "store", "m")
    for pool in (None, "max"):
        framebank.export("store", f"{pool}.h5", pool=pool)
        checksum = hashlib.sha256()
        for video, rows in videos.items():
            values = rows.max(0, keepdims=True) if pool else rows
            content = (
                json.dumps([video, video]).encode() + values.tobytes() + np.full(2 * len(values), np.inf).tobytes()
            )
            checksum.update(hashlib.sha256(content).digest())
        with h5py.File(f"{pool}.h5") as file:
            assert file.attrs["framebank_checksum"] == checksum.hexdigest()


def history_of_imports(store):
    """Import new, unchanged, changed, removed and foreign videos, and return all that comes of it."""
    videos, summaries = random_videos(12), []

    def bring(path, model, **options):
        result = framebank.import_features(path, store, model, fps=1, **options)
        summaries.append((result.summary(), result.failures))

    bring(save("h5", videos), "m")
    framebank.remove(store, ["v1"])
    videos |= {"v2": videos["v2"] + 1, "new": videos["v0"]}
    bring(save("h5", videos), "m")
    bring(save("parquet", videos | {"v3": -videos["v3"]}), "m")
    bring("rows.parquet", "other")
    framebank.remove(store, ["v4"], model="other")
    bring("rows.parquet", "other")
    bring("rows.h5", "m", restore=True)
    fields = ["origin", "id_digest", "source_digest", "size", "fingerprint", "duration", "total_rows", "checksum"]
    features = Store(store).features
    return summaries, [feature.entries[feature.first_entries][fields].tolist() for feature in features]


@pytest.mark.slow
def test_matching_many_videos_decides_as_matching_each_does(monkeypatch):
    at_once = history_of_imports("at_once")
    monkeypatch.setattr(
        ImportMatcher, "match_in_bulk", lambda _, table, sent: np.full(len(sent), ImportOutcome.UNDECIDED)
    )
    assert history_of_imports("singly") == at_once
    assert at_once[0][1][0].startswith("imported 2 videos with 4 rows; 10 already stored, 0 failed; 1 replaced")


@pytest.mark.parametrize("tables", [["1f", "a0b", "7"], ["/in/a.parquet", "1f", "é.parquet"]])
def test_the_first_lines_of_many_videos_are_stored_as_each_would_be(tables):
    cells = {"z": ["1", None, ""], 'é"': ['a "b"\n', "ü", None], "a": [None, "", "[1]"]}
    lines = ExportedLines(["a", "b", "c"], np.array([7, 2**62, 9]), cells, tables, np.array([5, 2000, 6]))
    table = lines.first_entries(np.arange(3), *lines.as_json(), generation=1000)
    expected = EntryTable.of(
        [
            apply(line, []).history.entry(line.video, line.origin, max(1000, line.as_of + 1), line.fingerprint)
            for line in map(lines.line, range(3))
        ]
    )
    assert table.entries.tolist() == expected.entries.tolist()
    assert table.texts == {name: texts for name, texts in expected.texts.items() if any(texts)}


def test_plain_videos_and_their_columns_need_no_object_each(monkeypatch):
    framebank.import_features(save("h5", random_videos(30)), "plain", "m", fps=1)
    framebank.export("plain", "plain.parquet")
    table = pq.read_table("plain.parquet")
    description = json.loads(table.schema.metadata[b"framebank"]) | {"columns": {"name": "name"}}
    table = table.append_column("name", table["video"]).replace_schema_metadata({"framebank": json.dumps(description)})
    pq.write_table(table, "named.parquet")
    monkeypatch.setattr(Entry, "__init__", lambda *_, **__: 1 / 0)
    assert framebank.import_features("named.parquet", "store", "m").videos == 30
    framebank.export("store", "out.parquet")
    assert [framebank.import_features("out.parquet", "copy", "m").unchanged for _ in range(2)] == [0, 30]
    assert Metadata(Store("copy")).of(["v7", "x", "v7", "v8"]) == [{"name": "v7"}, {}, {"name": "v7"}, {"name": "v8"}]
