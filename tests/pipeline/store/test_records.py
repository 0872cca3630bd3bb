"""Rows of records: stored, merged, checked, and kept from what needs vectors."""

import json
import math
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import framebank
from framebank import FramebankError, Record, UsageError
from framebank.cli import app
from framebank.extractors.base import Preprocess
from framebank.pipeline.steps.step import Computation, Step
from framebank.pipeline.store.format.entries import Entry, Identity, Kind
from framebank.pipeline.store.format.records import RecordRows, encoded_records
from framebank.pipeline.store.format.shard_writing import write_shard
from framebank.pipeline.store.spec import FeatureSpec, Sampling
from framebank.pipeline.store.store import Label, Store
from tests.videos import write_video

pytestmark = pytest.mark.usefixtures("in_process", "here")
SPEC = FeatureSpec("words", "", Sampling("fps", 1.0), step="heard", row_type="records")
TINY = Preprocess((1, 1), (1, 1), "bilinear", (0, 0, 0), (1, 1, 1))

eighths = st.integers(0, 8).map(lambda count: count / 8)
records = st.builds(
    lambda times, text, score: Record(*sorted(times), text, score),
    st.tuples(eighths, eighths),
    st.text(st.characters(), max_size=8),
    st.none() | st.floats(allow_nan=False, allow_infinity=False),
)


def store_in_chunks(store, video, rows):
    """Write each row of a video as a shard of its own, the last one first."""
    folder, identity = Store(store, create=True).claim(Label(SPEC)).folder, Identity(video, ord(video), 1)
    for number, row in reversed(list(enumerate(rows))):
        start = np.array([float(number)])
        chunk = RecordRows.of([encoded_records(row, number, number + 1)], start, start + 1, None)
        entry = Entry(Kind.ROWS, 1, identity, video, rows=chunk, first_row=number, total_rows=len(rows))
        write_shard(folder, SPEC, [entry], "test")


def on_the_clock(rows):
    return [r._replace(start=n + r.start, end=n + r.end) for n, row in enumerate(rows) for r in row]


def read(store):
    return {video: rows.records for video, rows in framebank.open(store)[SPEC.name].items()}


@pytest.mark.slow
@given(
    st.dictionaries(st.sampled_from("ab"), st.lists(st.lists(records, max_size=2), min_size=1, max_size=2), min_size=1)
)
@settings(max_examples=20)
def test_any_records_come_back_before_and_after_a_compaction(tmp_path_factory, videos):
    store = tmp_path_factory.mktemp("store")
    for video, rows in videos.items():
        store_in_chunks(store, video, rows)
    expected = {video: on_the_clock(rows) for video, rows in videos.items()}
    assert read(store) == expected
    assert framebank.compact(store, model=SPEC.name)[1] == 1
    assert read(store) == expected
    assert framebank.verify(store).problems == []


@pytest.mark.slow
@pytest.mark.parametrize("cache_gb", ["1", "0"], ids=["cached", "in ranges"])
def test_they_live_in_a_bucket_and_not_in_its_receipts(s3, monkeypatch, here, cache_gb):
    monkeypatch.setenv("XDG_CACHE_HOME", str(here / "cache"))
    monkeypatch.setenv("FRAMEBANK_CACHE_GB", cache_gb)
    rows = [[Record(0, 0.5, "confidential")], [], [Record(0.25, 1, "b", 0.5)]]
    for video in "ab":
        store_in_chunks(f"{s3}/store", video, rows)
    framebank.compact(f"{s3}/store")
    assert read(f"{s3}/store") == dict.fromkeys("ab", on_the_clock(rows))
    receipts = Store(f"{s3}/store")[SPEC.name].folder / "receipts"
    assert [b"confidential" in (receipts / name).read_bytes() for name in receipts.names()] == [False]


def test_h5py_alone_reads_them():
    store_in_chunks("store", "a", [[Record(0.5, 1, "café", 2)]])
    with h5py.File(next(Path("store").glob("*/*.h5"))) as shard:
        lines = shard["records"][()].tobytes().splitlines()
    assert list(map(json.loads, lines)) == [[{"start": 0.5, "end": 1, "text": "café", "score": 2}]]


@pytest.mark.parametrize(
    ("dataset", "byte"), [("records", 10), ("record_lines", 7), ("record_lines", 8), ("record_lines", 14)]
)
def test_damage_is_noticed(dataset, byte):
    store_in_chunks("store", "a", [[Record(0.5, 1, "word")]])
    path = next(Path("store").glob("*/*.h5"))
    with h5py.File(path) as shard:
        offset = shard[dataset].id.get_offset() + byte
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)
    with pytest.raises(FramebankError, match="the shard is damaged"):
        read("store")
    assert len(framebank.verify("store").problems) == 1


def test_what_needs_vectors_says_so():
    store_in_chunks("store", "a", [[Record(text="word")]])
    feature = framebank.open("store")[SPEC.name]
    for call in (
        feature.matrix,
        feature.dataset,
        lambda: feature.at("a", 0.5),
        lambda: framebank.export("store", "out", model=SPEC.name),
        lambda: framebank.search("word", "store", model=SPEC.name),
        lambda: framebank.build_index("store", model=SPEC.name),
        lambda: framebank.duplicates("store", model=SPEC.name),
    ):
        with pytest.raises(UsageError, match="heard-words@1fps holds records"):
            call()
    assert feature.between("a", 0, 1).records == [Record(0, 1, "word")]
    framebank.remove("store", ["a"], model=SPEC.name)
    assert read("store") == {}


class Giving(Step):
    spec = SPEC

    def __init__(self, row, dim=0):
        self._row, self._dim = row, dim

    def load(self, device):
        return Computation(lambda pixels: [self._row] * len(pixels), self._dim, TINY)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (Record(text="alone"), "in place of a list of records"),
        ("text", "in place of a list of records"),
        ([Record("text")], "its times and score finite numbers"),
        ([Record(0, 1, 0.7)], "its text must be a string"),
        ([Record(score=math.inf)], "its times and score finite numbers"),
        ([Record(1, 0)], "from 1 to 0 in a row of 1 s"),
        ([Record(-1, 1)], "in seconds from the row's start"),
        ([Record(8000, 16_000)], "in seconds from the row's start"),
        ([Record(math.nan)], "from nan to inf"),
        ([Record(0, math.nan)], "from 0 to nan"),
    ],
)
def test_a_faulty_record_fails_its_video(row, cause):
    report = framebank.extract(write_video("v.mp4", 10), "store", steps=[Giving(row)])
    assert cause in report.failures[0]["error"]


def test_a_step_must_agree_with_its_spec():
    with pytest.raises(FramebankError, match="its row_type is records, and its dim is 3"):
        framebank.extract(write_video("v.mp4", 10), "store", steps=[Giving([], dim=3)])
    with pytest.raises(UsageError, match="embeddings are vectors"):
        FeatureSpec("words", "", Sampling("fps", 1.0), row_type="records")


def test_a_records_numbers_may_be_tensors():
    row = [Record(torch.tensor(0.25), np.float32(0.5), score=torch.tensor(2))]
    framebank.extract(write_video("v.mp4", 10), "store", steps=[Giving(row)])
    assert read("store") == {"v": [Record(0.25, 0.5, "", 2)]}


def test_a_steps_exception_names_its_line():
    class Failing(Giving):
        def load(self, device):
            return Computation(lambda pixels: pixels.reshape(7, 7), 0, TINY)

    with pytest.raises(FramebankError, match=r"words failed: RuntimeError: .*test_records.py, line \d+\)"):
        framebank.extract(write_video("v.mp4", 10), "store", steps=[Failing([])])


def test_a_store_of_records_alone_does_not_look_empty(capsys):
    store_in_chunks("store", "a", [[]])
    with pytest.raises(FramebankError, match="has no embeddings; its other steps are heard-words@1fps"):
        framebank.search("word", "store")
    with pytest.raises(UsageError, match="has no feature 'heard-words@2fps'; it has heard-words@1fps"):
        framebank.open("store")["heard-words@2fps"]
    app(["info", "--store", "store"], standalone_mode=False)
    assert SPEC.name in capsys.readouterr().out
