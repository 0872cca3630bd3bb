"""What `info`, `verify` and `compact` report."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import framebank
from framebank.cli import app
from framebank.pipeline.store.format.shard_writing import write_shard
from framebank.pipeline.store.store import Store
from tests.stores import fill, scenes

pytestmark = pytest.mark.usefixtures("store")


@pytest.fixture
def store(here):
    fill("store", "cut", {"a": np.ones((6, 4)), "b": np.ones((3, 4)), "c": np.ones((1, 4))}, rows_per_shot=2)
    fill("store", "mean", {"a": np.ones((1, 4))}, step="light")
    framebank.set_metadata({"a": {"team": "x"}, "b": {"team": "y"}, "shota_2": {"blur": "1"}}, "store")
    framebank.remove("store", ["c"])


def size(*folders):
    return sum(path.stat().st_size for folder in folders for path in Path(folder).rglob("*") if path.is_file())


def printed(capsys, *arguments):
    status = app([*arguments, "--store=store"], standalone_mode=False)
    return capsys.readouterr().out, status or 0


def test_info_gives_sizes_shots_and_columns(capsys):
    fill("store", "words", scenes(30, 5))
    framebank.build_index("store", model="words")
    info = framebank.info("store")
    cut, words = info["features"]
    assert (info["videos"], info["shots"], info["removals"], cut["shots"], words["shots"]) == (32, 5, 1, 5, 0)
    assert (cut["bytes"], cut["derived_bytes"]) == (size("store/cut@1fps-shots"), 0)
    assert words["derived_bytes"] == size("store/derived") > 0
    assert info["bytes"] == size("store") - size("store/runs")
    assert info["columns"] == [{"name": "team", "videos": 2, "shots": 0}, {"name": "blur", "videos": 0, "shots": 1}]
    text, _ = printed(capsys, "info")
    assert all(word in text for word in ("light-mean@1fps", "blur", "videos: 32; shots: 5; removals: 1"))


def test_info_is_narrowed_to_videos_and_shots():
    narrowed = [framebank.info("store", where=test) for test in ("team=y", "blur=1", "team=z")]
    assert [(info["videos"], info["shots"]) for info in narrowed] == [(1, 2), (1, 1), (0, 0)]


def test_a_shot_in_two_chunks_counts_once():
    feature = Store("store")["cut@1fps-shots"]
    entry, rows = feature.location(feature.number_of("a")), feature["a"]
    for first in (0, 3):
        chunk = replace(
            entry, generation=entry.generation + 1, first_row=first, rows=rows.take(slice(first, first + 3))
        )
        write_shard(feature.folder, feature.spec, [chunk], "test")
    assert framebank.info("store")["shots"] == 5


def test_compact_and_verify_print_json(capsys):
    bytes_before, shards_before = size("store") - size("store/runs"), len(list(Path("store").glob("*/*.h5")))
    first = json.loads(printed(capsys, "compact", "--json")[0])
    assert (first["changed"], first["shards_before"], first["shards_after"]) == (True, shards_before, 4)
    assert (first["bytes_before"], first["bytes_after"]) == (bytes_before, size("store") - size("store/runs"))
    second = framebank.compact("store")
    assert (second, second.changed) == ((4, 4), False)
    text, status = printed(capsys, "verify", "--json")
    assert (json.loads(text), status) == ({"sound": True, "shards": 4, "rows": 10, "problems": []}, 0)
    next(Path("store").glob("cut*/*.h5")).unlink()
    text, status = printed(capsys, "verify", "--json")
    assert (json.loads(text)["sound"], status) == (False, 1)
