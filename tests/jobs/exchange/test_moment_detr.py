"""The data set for Moment-DETR and lighthouse."""

import json
from pathlib import Path

import numpy as np
import open_clip
import pytest
import torch

import framebank
from framebank import FramebankError, UsageError
from framebank.cli import app
from tests.extractors import checkpoints
from tests.stores import fill

ROWS = {"a b/c": np.arange(7 * 32).reshape(7, 32), "d": np.ones((1, 32)), "unannotated": np.ones((3, 32))}
RATED = {"qid": 70, "query": "A dog.", "duration": 7, "vid": "a b/c", "relevant_windows": [[0, 2], [4, 6]]}
RATED |= {"relevant_clip_ids": [0, 2], "saliency_scores": [[1, 2, 3], [0, 4, 2]]}


@pytest.fixture(scope="module")
def small_clip(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clip")
    return f"clip-vit-b32={folder}", checkpoints.clip(folder)


@pytest.fixture
def export(here, small_clip):
    fill("store", "clip-vit-b32", ROWS)
    Path("train.csv").write_text("video,start,end,sentence\nabsent,0,1,gone\na b/c,2.5,9,a cat sits\nd,0,1,a dog\n")
    Path("rated.jsonl").write_text(json.dumps(RATED))

    def export(annotations="train.csv", out="out", **options):
        options = {"format": "moment-detr", "model": small_clip[0]} | options
        return framebank.export("store", out, annotations=annotations, **options)

    return export


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.mark.usefixtures("export")
def test_it_has_what_the_loaders_read(small_clip, caplog):
    command = "export --store store --format moment-detr --annotations train.csv --out out --model"
    app([*command.split(), small_clip[0]], standalone_mode=False)
    assert "lacks 1 of the ids: absent" in caplog.text
    first, second = lines("out/train.jsonl")
    assert first == {
        "qid": 1,
        "query": "a cat sits",
        "duration": 7,
        "vid": "a b/c",
        "relevant_windows": [[2.5, 7]],
        "relevant_clip_ids": [1, 2, 3],
        "saliency_scores": [[4, 4, 4]] * 3,
    }
    assert (second["qid"], second["relevant_clip_ids"]) == (2, [0])
    with np.load("out/clip/a b/c.npz") as video:
        assert (video["features"].dtype, video["end"].tolist()) == (np.float32, [2, 4, 6, 7])
        np.testing.assert_array_equal(video["features"], ROWS["a b/c"][[1, 3, 5, 6]])
    with np.load("out/clip_text/qid1.npz") as query, torch.no_grad():
        assert query["last_hidden_state"].shape == (5, 64)
        expected = small_clip[1].encode_text(open_clip.tokenize(["a cat sits"]))[0]
        np.testing.assert_allclose(query["pooler_output"], expected, atol=2e-3)
    description = json.loads(Path("out/description.json").read_text())
    assert description["options"] == {"clip_length": 2, "max_v_l": 4, "v_feat_dim": 32, "t_feat_dim": 64}
    assert "clip/unannotated.npz" not in description["files"]


def test_clips_as_long_as_the_rows_are_the_rows(export):
    assert export(clip_length=1, ids=["a b/c"]) == 1
    np.testing.assert_array_equal(np.load("out/clip/a b/c.npz")["features"], ROWS["a b/c"])


def test_ids_and_ratings_are_kept_unless_the_ids_cannot_name_files(export):
    export("rated.jsonl")
    assert lines("out/rated.jsonl") == [RATED]
    Path("other.jsonl").write_text(json.dumps(RATED | {"saliency_scores": [[0, 0, 1]] * 2}))
    export(["rated.jsonl", "other.jsonl"])
    assert lines("out/rated.jsonl") == [RATED | {"qid": 0}]
    assert lines("out/other.jsonl") == [RATED | {"qid": 1, "saliency_scores": [[0, 0, 1]] * 2}]
    Path("rated.jsonl").write_text(json.dumps(RATED | {"qid": "/../../x"}))
    export("rated.jsonl")
    assert [path.name for path in Path("out/clip_text").iterdir()] == ["qid0.npz"]


def test_an_edited_data_set_is_kept(export):
    export()
    Path("out/train.jsonl").write_text("mine")
    with pytest.raises(FramebankError, match=r"train\.jsonl, which was changed"):
        export()
    assert Path("out/train.jsonl").read_text() == "mine"


def test_into_a_bucket(export, s3):
    assert export(out=f"{s3}/out") == export(out=f"{s3}/out") == 2


def test_what_cannot_be_exported_is_refused(export):
    fill("store", "colour", {"d": [[1, 0, 0]]})
    for options, message in [
        ({"annotations": None}, "needs `annotations`"),
        ({"pool": "mean"}, "no `pool`"),
        ({"format": "npz"}, "are for format='moment-detr'"),
        ({"clip_length": 0}, "at least 1"),
        ({"annotations": ["train.csv", "x/train.txt"]}, "names must differ"),
        ({"annotations": "rated.jsonl", "clip_length": 1}, "for clips of 2 s"),
        ({"model": "colour"}, "OpenAI's CLIP"),
    ]:
        with pytest.raises(UsageError, match=message):
            export(**options)
    assert not Path("out").exists()
