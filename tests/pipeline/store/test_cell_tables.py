"""The columns of many videos and shots as tables, against what is read for one at a time."""

import random

import numpy as np
import pytest

from framebank.pipeline.store.decisions.column_updates import column_updates
from framebank.pipeline.store.decisions.corrections import Line
from framebank.pipeline.store.decisions.metadata import Metadata, alias_entry, shot_origins
from framebank.pipeline.store.format.entries import digest
from framebank.pipeline.store.format.shard_writing import write_shard
from framebank.pipeline.store.job_remarks import Remarks
from framebank.pipeline.store.spec import COLUMNS
from framebank.pipeline.store.store import Label, Store
from framebank.pipeline.store.video_ids import digests_of
from tests.stores import fill

VIDEOS = [f"v{n}" for n in range(30)]
TEXTS = ["", "a", "2027-01-02", "007", 'say "é"\n\\', "😀"]


@pytest.fixture(autouse=True)
def store(here):
    fill("store", "number", {video: np.ones((2, 4)) for video in VIDEOS}, rows_per_shot=1)


def commit(entries):
    write_shard(Store("store").claim(Label(COLUMNS)).folder, COLUMNS, entries, "test")


def read(table, cells_by_id, video_origin=0):
    store = Store("store")
    origins = shot_origins(np.full(len(cells_by_id), video_origin), cells_by_id) if video_origin else None
    origins = (digests_of(cells_by_id) if origins is None else origins).tolist()
    lines = [
        [Line(name, origin, cells, table, store.new_generation(), video_origin=video_origin)]
        for origin, (name, cells) in zip(origins, cells_by_id.items(), strict=True)
    ]
    commit(list(column_updates(store, lines, Remarks())))


def filled(table):
    return [{name: text for name, text in row.items() if text is not None} for row in table.to_pylist()]


def test_a_table_has_the_newest_cells_where_manifests_disagree():
    rng, digests = random.Random(0), digests_of([*VIDEOS, "unknown"])
    assert Metadata(Store("store")).table(digests, digests).shape == (31, 0)
    for turn in range(8):
        names = ["day", "b.c", 'q"'][turn % 2 : 2 + turn // 2 % 2]
        read(f"{turn % 4}.csv", {video: {n: rng.choice(TEXTS) for n in names} for video in rng.sample(VIDEOS, 20)})
        metadata = Metadata(Store("store"))
        expected = metadata.of([*VIDEOS, "unknown"])
        assert filled(metadata.table(digests, digests)) == expected
    assert metadata.table(digests, digests, ["day", "no"]).to_pydict() == {"day": [c.get("day") for c in expected]}
    assert metadata.counts(digests, digests) == ({n: sum(n in c for c in expected) for n in ("day", "b.c", 'q"')}, {})
    assert metadata.table(digests[:0], digests[:0]).shape == (0, 0)


def test_dates_stay_text_and_a_name_that_is_no_unicode_is_shown():
    read("m.csv", {"v0": {"file": "a\udcff.mp4"}, "v1": {"day": "2027-01-02T03:04"}, "v2": {"file": "b\ud800"}})
    digests = digests_of(VIDEOS[:3])
    found = filled(Metadata(Store("store")).table(digests, digests))
    assert found == [{"file": "a?.mp4"}, {"day": "2027-01-02T03:04"}, {"file": "b?"}]


def test_a_shots_cells_lie_over_its_videos_also_through_an_alias():
    read("m.csv", {"v0": {"label": "good", "team": "ads"}})
    read("s.csv", {"shotv0_1": {"label": "bad"}}, digest("v0"))
    read("s.csv", {"shotv0_2": {"blur": "1"}}, 77)
    commit([alias_entry("v0", digest("v0"), 77, 1)])
    metadata, videos, shots = Metadata(Store("store")), ["v0", "v0", "v1"], ["shotv0_1", "shotv0_2", "shotv1_1"]
    expected = [{"label": "bad", "team": "ads"}, {"label": "good", "team": "ads", "blur": "1"}, {}]
    digests = digests_of(videos)
    assert metadata.of_shots(videos, shots) == expected
    assert filled(metadata.table_of_shots(digests, digests, digests_of(shots))) == expected
    assert metadata.of(["v0"]) == [{"label": "good", "team": "ads"}]
    assert metadata.counts(digests[1:], digests[1:]) == ({"label": 1, "team": 1}, {"label": 1, "blur": 1})
