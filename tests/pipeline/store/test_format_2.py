"""A store that the release of format 2 made, with columns, shots, captions, heads and an index, in today's hands."""

import json
import os
from pathlib import Path

import h5py
import pytest
from stand_in_models import Number

import framebank
from framebank import Record
from framebank.index.search.library import Library
from framebank.pipeline.steps.captioning import Captioning
from framebank.pipeline.steps.step import Computation
from framebank.pipeline.store.decisions.removals import standing_removals
from framebank.pipeline.store.store import Store
from tests.pipeline.store.decisions import columns, extract_table
from tests.pipeline.store.old_stores import assert_same_hits, copied_here, made_by
from tests.scenes import write_cuts

pytestmark = pytest.mark.usefixtures("in_process")

MAKE = """
from framebank.jobs.runners import job
from framebank.pipeline.steps import captioning
from framebank.pipeline.steps.step import Computation
from tests.conftest import InProcessRunner

def load_captioner(step, device):
    import stand_in_models, torch
    row = torch.from_numpy(captioning._as_row("a caf\\u00e9"))
    return Computation(lambda pixels: row.repeat(len(pixels), 1), len(row), stand_in_models.Number.preprocess)

job.LocalRunner, captioning.Captioning.load = InProcessRunner, load_captioner
framebank.extract("m.csv", "store", model="number", shots="auto")
framebank.extract("fix.csv", "store", shots="edited.csv")
framebank.caption("store", "captions.jsonl")
framebank.remove("store", ["removed"])
framebank.extract(["videos/kept.mp4"], "store", shots="auto")  # which forgets the failure of late.mp4
framebank.export("store", "old.parquet", format="parquet")
framebank.import_features("old.parquet", "received", "number")
framebank.compact("store")
store = framebank.open("store")
videos = {v: [[values.tolist() for values in rows], store.metadata(v)] for v, rows in store["number"].items()}
found = {"videos": videos}
"""


@pytest.fixture(scope="module")
def made(second_release, tmp_path_factory):
    folder, names = tmp_path_factory.mktemp("format-2"), ["kept", "corrected", "removed"]
    for number, name in enumerate(names, start=1):
        write_cuts(folder / f"videos/{name}.mp4", [number], 4)
    lines = [f"videos/{name}.mp4,{len(name)},ok\n" for name in (*names, "late")]
    (folder / "m.csv").write_text("path,views,rights\n" + "".join(lines))
    (folder / "fix.csv").write_text("path,rights\nvideos/corrected.mp4,revoked\n")
    (folder / "edited.csv").write_text("video,shot,start,end\ncorrected,intro,0,1\ncorrected,main,1,4\n")
    return made_by(second_release, 2, folder, MAKE)


@pytest.fixture
def before(made, here):
    return copied_here(made, "received")


def videos(path="store"):
    store = framebank.open(path)
    return {v: [[values.tolist() for values in rows], store.metadata(v)] for v, rows in store["number"].items()}


def test_it_opens_whole_before_and_after_its_migration(before):
    assert before["videos"]["corrected"][1] == {"views": "9", "rights": "revoked"}
    for _ in range(3):
        assert videos() == videos("received") == before["videos"]
        assert framebank.info("store", where="rights=revoked")["features"][0]["videos"] == 1
        captions = Store("store")["caption-blip@1frames-shots"]["corrected"]
        assert ([record.text for record in captions.records], captions.shots.tolist()) == (
            ["a café"] * 2,
            ["intro", "main"],
        )
        found = Store("store")["shots-auto@0.5fps"]
        assert {video: found[video].records for video in found.ids} == {
            "kept": [Record(1, 1)],
            "corrected": [Record(2, 2)],
        }
        assert framebank.verify("store").problems == []
        framebank.compact("store")
        framebank.compact("received")


def test_a_copy_of_it_is_whole_and_leaves_it_as_it_is(made, before):
    files = sorted(Path("store").rglob("*"))
    assert [framebank.copy("store", "b").changed for _ in range(2)] == [True, False]
    assert (videos("b"), sorted(Path("store").rglob("*"))) == (before["videos"], files)
    assert [record.text for record in Store("b")["caption-blip@1frames-shots"]["kept"].records] == ["a café"] * 2
    assert [removal.id for removal in standing_removals(Store("b"))] == ["removed"]
    assert framebank.verify("b").problems == []


def test_its_captions_are_not_made_again_and_merge_with_new_ones(made, before, monkeypatch):
    def load_captioner(step, device):
        return Computation(lambda pixels: [[Record(text="new")]] * len(pixels), 0, Number.preprocess)

    monkeypatch.setattr(Captioning, "load", load_captioner)
    framebank.extract(write_cuts("more/added.mp4", [], 2), "store", shots="auto")
    for _ in range(2):
        assert framebank.caption("store", "captions.jsonl") == (5, [])
        lines = map(json.loads, Path("captions.jsonl").read_text().splitlines())
        assert sorted(line["caption"] for line in lines) == [*["a café"] * 4, "new"]
        os.remove("captions.jsonl")
        framebank.compact("store")
    (shard,) = Path("store/caption-blip@1frames-shots").glob("*.h5")
    with h5py.File(shard) as file:
        assert file["features"].shape == (5, 0)
    assert framebank.verify("store").problems == []


def test_a_replay_keeps_its_corrections_and_removals(made, before):
    late = write_cuts(made[0] / "videos/late.mp4", [], 2)
    try:
        report = framebank.extract(made[0] / "m.csv", "store", shots="auto")
    finally:
        os.remove(late)
    assert (report.extracted, report.shots_found, report.remarks.removed.ids) == (1, 1, ["removed"])
    assert {video: content for video, content in videos().items() if video != "late"} == before["videos"]
    assert columns("late") == {"views": "4", "rights": "ok"}
    extract_table("new.csv", f"path,rights\n{made[0]}/videos/corrected.mp4,granted\n")
    framebank.import_features(made[0] / "old.parquet", "store", "number")
    assert columns("corrected") == {"views": "9", "rights": "granted"}


def test_its_columns_go_with_their_video(before):
    assert framebank.remove("store", where="rights=revoked", dry_run=True).ids == ["corrected"]
    framebank.remove("store", ["kept"])
    framebank.extract(write_cuts("other/kept.mp4", [], 2), "store", shots="auto")
    assert (len(videos()), columns("kept")) == (2, {})


def test_its_head_still_serves_and_its_index_is_passed_over(before, caplog):
    assert not Library("trained").feature_space("words").searcher()
    assert "`framebank index` makes it anew" in caplog.text
    rankings = [framebank.search("w1 w2", "trained", **ranking) for ranking in ({"model": "words"}, {"head": "head"})]
    assert_same_hits(rankings, before["hits"])
    assert not Path("trained/removals-videos@rows-imported").exists()
