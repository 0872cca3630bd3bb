"""Imports of other programs' layouts. Each test writes known rows, and expects them back under the right ids."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch

import framebank
from framebank.errors import FramebankError
from framebank.pipeline.exchange.reading.array_grouping import array_sets
from framebank.pipeline.sources.finding.listing import Sources
from tests.buckets import upload

pytestmark = pytest.mark.usefixtures("here")

# Whole numbers this small are exact in fp16.
A, B = np.arange(24.0).reshape(3, 8), np.arange(100.0, 132).reshape(4, 8)
CONTAINERS = ["npz", "h5", "parquet", "folder"]


def save(files):
    """Write arrays as .npy or .pt files, dicts as .npz, .pt, HDF5 or Parquet, and strings as text."""
    for name, content in files.items():
        (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            path.write_text(content)
        elif path.suffix == ".npy":
            np.save(path, content)
        elif path.suffix == ".pt":
            torch.save(torch.from_numpy(content) if isinstance(content, np.ndarray) else content, path)
        elif path.suffix == ".npz":
            np.savez(path, **content)
        elif path.suffix == ".parquet":
            columns = {key: cells.tolist() if np.ndim(cells) > 1 else cells for key, cells in content.items()}
            pyarrow.parquet.write_table(pa.table(columns), path)
        else:
            with h5py.File(path, "w") as file:
                file.update(content)


def in_container(container, arrays):
    if container == "folder":
        save({f"a/{name}.npy": cells for name, cells in arrays.items()})
        return "a"
    save({f"a.{container}": arrays})
    return f"a.{container}"


def one_video(container, arrays):
    return in_container(container, arrays | ({"id": ["a"] * 3} if container == "parquet" else {}))


def imported(path, **options):
    assert framebank.import_features(path, "store", "theirs", **options).failures == []
    feature = framebank.open("store").feature()
    return {video: feature[video] for video in feature}


def assert_imports(path, expected, **options):
    found = {video: rows.features.tolist() for video, rows in imported(path, **options).items()}
    assert found == {video: np.atleast_2d(rows).tolist() for video, rows in expected.items()}


def assert_refused(path, cause, **options):
    with pytest.raises(FramebankError, match=cause):
        framebank.import_features(path, "store", "theirs", **options)
    assert not list(Path("store").rglob("*.h5"))


def spans(rows):
    return list(zip(rows.start.tolist(), rows.end.tolist(), strict=True))


STEPS, WINDOWS = [(1, 1.5), (1.5, 2), (2, 2.5)], [(1, 3), (1.5, 3.5), (2, 4)]


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ({"start_ms": [1000, 1500, 2000], "end_ms": [3000, 3500, 4000]}, WINDOWS),
        ({"Start Time": [1, 1.5, 2], "End Time": [3, 3.5, 4]}, WINDOWS),
        ({"starts": [1, 1.5, 2], "durations": [2, 2, 2]}, WINDOWS),
        ({"start": ["0:01", "0:01.5", "0:02"], "stop": ["0:03", "3,5", "4"]}, WINDOWS),
        ({"timestamps": np.array(WINDOWS)}, WINDOWS),
        ({"timestamp": [1, 1.5, 2], "duration": [0.5, 0.25, 1]}, [(1, 1.5), (1.5, 1.75), (2, 3)]),
        ({"timestamp": [1, 1.5, 2], "duration": [60, 60, 60]}, STEPS),
        ({"timestamps_ms": [1000, 1500, 2000], "frame_idx": [30, 45, 60]}, STEPS),
        ({"start": [1, 1.5, 2]}, STEPS),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else "",
)
def test_times_under_any_heading(container, times, expected):
    rows = imported(one_video(container, {"embedding": A} | times), fps=7)["a"]
    assert (spans(rows), rows.features.tolist()) == (expected, A.tolist())


@pytest.mark.parametrize("container", ["npz", "parquet"])
@pytest.mark.parametrize("heading", ["start", "timestamp", "time_ms"])
def test_typed_durations_have_their_own_unit(container, heading):
    times = np.array([1000, 1500, 2000], "m8[ms]").astype("m8[ns]")
    assert spans(imported(one_video(container, {"features": A, heading: times}))["a"]) == STEPS


@pytest.mark.parametrize("container", ["npz", "parquet"])
@pytest.mark.parametrize(
    ("times", "cause"),
    [
        ({"start_frame": [0, 16, 32], "end_frame": [16, 32, 48]}, "'start_frame' may be a time"),
        ({"start_ms": [0, 1, 2], "end": [1, 2, 3]}, "only one names its unit"),
        ({"timestamp": [0, 500, 1000]}, "seconds, milliseconds or frames"),
        ({"start": [0, 1e6, 2e6], "end": [1e6, 2e6, 3e6]}, "past 100 hours"),
        ({"start": ["soon", "1", "2"]}, "'soon', is not a time"),
        ({"end": [1, 2, 3]}, "and no starts"),
        ({"frame": [2, 0, 1]}, "not in the order of their 'frame'"),
    ],
)
def test_unclear_times_are_refused(container, times, cause):
    assert_refused(one_video(container, {"features": A} | times), cause)


@pytest.mark.parametrize(
    "times",
    [{"timestamp": np.array(["2024-03-05"] * 3, "M8[ns]")}, {"timestamp": [1.7e9] * 3}, {"start_frame": [0, 16, 32]}],
)
def test_a_column_that_is_not_used_is_named(times, caplog):
    assert spans(imported(one_video("parquet", {"features": A} | times), fps=1)["a"]) == [(0, 1), (1, 2), (2, 3)]
    assert caplog.text.count(f"are not used: {min(times)!r}") == 1


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize(
    ("heading", "cells", "ids"),
    [
        ("ids", [11, 12, 13], ["11", "12", "13"]),
        ("Video ID", [11.0, 12.0, 13.0], ["11", "12", "13"]),
        ("clip_id", [b"x", b"007", "é".encode()], ["x", "007", "é"]),
        ("paths", ["/mnt/x.mp4", "C:\\new\\y.mp4", "old/y.mp4"], ["x", "C:/new/y", "old/y"]),
        ("video", ["x.mp4", "y.z", "http://127.0.0.1/z.mp4?key=1"], ["x", "y.z", "z"]),
        ("names", ["x", "y", "z"], ["x", "y", "z"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_ids_beside_a_matrix(container, heading, cells, ids):
    path = in_container(container, {heading: cells, "img_emb": A, "labels": np.eye(3)})
    assert_imports(path, dict(zip(ids, A, strict=True)))


@pytest.mark.parametrize("container", CONTAINERS)
def test_a_matrix_for_each_id_with_its_times(container):
    arrays = {"ids": ["x", "y"], "resnet_features": np.stack([A, B[:3]]), "times": np.array([[1, 1.5, 2], [0, 1, 2]])}
    found = imported(in_container(container, arrays))
    assert (found["y"].features.tolist(), spans(found["x"])) == (B[:3].tolist(), STEPS)


@pytest.mark.parametrize("container", ["npz", "h5"])
def test_a_repeated_id_gathers_its_rows(container):
    path = in_container(container, {"video_ids": ["x", "y", "x", "y"], "features": B, "t": [0, 5, 1, 6]})
    assert_imports(path, {"x": B[::2], "y": B[1::2]})
    assert spans(imported(path)["y"]) == [(5, 6), (6, 7)]


@pytest.mark.parametrize("headings", ["path", "id,path", "Video ID,URL", "id,video", "id,video_id,file"])
def test_an_import_and_a_manifest_name_a_row_alike(headings):
    cells = {"id": "7", "Video ID": "8", "video_id": "9"}
    row = {heading: cells.get(heading, "day/x.y.mp4") for heading in headings.split(",")}
    save({"list.jsonl": json.dumps(row), "a.parquet": {key: [cell] for key, cell in row.items()} | {"vector": A[:1]}})
    assert list(imported("a.parquet")) == [source.ids()[0] for source in Sources(["list.jsonl"])]


@pytest.mark.parametrize(("heading", "ending"), [("video_id", ""), ("video", ".mp4"), ("path", ".mp4")])
def test_several_ids_of_one_video_are_its_shots(heading, ending):
    videos = [name + ending for name in "xxy"]
    save({"a.parquet": {"id": [1, 2, 1], heading: videos, "features": A, "timestamp": [0, 1, 0]}})
    shots = {video: rows.shots.tolist() for video, rows in imported("a.parquet").items()}
    assert shots == {"x": ["shotx_1", "shotx_2"], "y": ["shoty_1"]}


CLIP_RETRIEVAL = {
    "in/img_emb/img_emb_0.npy": A[:2],
    "in/img_emb/img_emb_1.npy": A[2:],
    "in/text_emb/text_emb_0.npy": B[:2],
    "in/metadata/metadata_0.parquet": {"image_path": ["x.jpg", "y.jpg"], "caption": ["one", "two"]},
    "in/metadata/metadata_1.parquet": {"image_path": ["z.jpg"]},
}


@pytest.mark.parametrize(
    ("path", "files"),
    [
        ("in", CLIP_RETRIEVAL),
        ("in/img_emb", CLIP_RETRIEVAL),
        ("in", {"in/embeddings.npy": A, "in/ids.txt": "x\ny\nz\n"}),
        ("in", {"in/siglip.npy": A, "in/siglip.csv": "label;video_id\n1;x\n2;y\n3;z\n"}),
        ("in/feats.npy", {"in/feats.npy": A, "in/other.npy": B, "in/video_ids.json": '["x", "y", "z"]'}),
        ("in/feats.npy", {"in/feats.npy": A, "in/ids.npy": ["x", "y", "z"]}),
        ("in", {"in/emb_0.npy": A[:2], "in/ids_0.npy": ["x", "y"], "in/emb_1.npy": A[2:], "in/ids_1.txt": "z"}),
        ("in", {"in/0.npz": {"ids": ["x", "y"], "data": A[:2]}, "in/1.npz": {"ids": ["z"], "data": A[2:]}}),
    ],
)
def test_ids_in_another_file(path, files):
    save(files)
    assert_imports(path, dict(zip("xyz", A, strict=True)))


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"in/img_emb/img_emb_0.npy": A}, "no metadata/metadata_N.parquet"),
        ({"in/embeddings.npy": A, "in/ids.txt": "x\ny\n"}, "3 rows, and ids.txt names 2"),
        ({"in/siglip.npy": A, "in/ids.txt": "x\ny\n"}, "3 rows, and ids.txt names 2"),
        ({"in/a.npz": {"video": A[0], "audio": A[0, :4]}}, "2 that could be them"),
        ({"in/a.npz": {"features": A, "ids": [1, 2]}}, "does not name each of its 3 rows"),
        ({"in/a.npz": {"features": A, "youtube_ids": list("xyz")}}, "may hold the rows' ids"),
        ({"in/a.npz": {"features": A, "ids": np.array(list("xyz"), object)}}, "pickle"),
        ({"in/a.npz": {"features": A, "id": [0, 1, 2]}, "in/b.npz": {"features": B, "id": range(4)}}, "both have"),
        ({"in/a.npz": {"features": A, "id": [0, 0, 1], "path": ["x.mp4", "y.mp4", "z.mp4"]}}, "several files"),
        ({"in/img_emb.npy": A, "in/text_emb.npy": A, "in/ids.npy": list("xyz")}, "2 that could be them"),
        ({"in/a.npz": {"arr_0": A, "arr_1": list("xyz")}}, "'arr_1' may hold the rows' ids"),
        ({"in/feat.npy": A, "in/image_ids.npy": [1, 2, 3]}, "'image_ids' may hold the rows' ids"),
        ({"in/data.npy": A, "in/clips.npy": list("xyz")}, "'clips' may hold the rows' ids"),
        ({"in/resnet.npy": A, "in/c3d.npy": A, "in/ids.npy": [1, 2, 3]}, "2 that could be them"),
        ({"in/a.npz": {"labels": np.eye(3)}}, "no features, only"),
        ({"in/y.npy": [3, 1, 4]}, "as labels and ids are"),
        ({"in/a.npy": 25.0}, "not rows of numbers"),
        ({"in/a.npy": np.ones((5, 10, 8))}, "pool its crops"),
        ({"in/a.npy": np.ones((256, 5)), "in/b.npy": np.ones((256, 9))}, "dim x time"),
        ({"in/a_rgb.npy": A, "in/a_flow.npy": B}, "rgb stream has 3 rows, and its flow stream 4"),
        ({"in/a.pt": "any text"}, r"a\.pt"),
        ({"in/a.h5": "any text"}, r"a\.h5 cannot be read as HDF5"),
        ({"in/a.parquet": "any text"}, r"a\.parquet: cannot be read as Parquet"),
        ({"in/a.h5": {"x": A}, "in/b.h5": {"x": A, "y": B}}, "both have the id 'x'"),
        ({"in/a.h5": {"features": A}, "in/a.hdf5": {"features": B}}, "have one name"),
        ({"in/0.parquet": {"id": ["a"] * 3, "emb": A}, "in/1.parquet": {"id": ["b"] * 4, "v": B}}, "other columns"),
        (
            {f"in/{stream}.h5": {"ids": ids, "feat": A} for stream, ids in (("rgb", [1, 2, 3]), ("flow", [3, 2, 1]))},
            "streams differ in their ids",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_rightly_stores_nothing(files, cause):
    save(files)
    assert_refused("in", cause)


@pytest.mark.parametrize(
    ("features", "times", "labels"),
    [
        ("{}_clip", "{}_timestamps_ms", "{}_fps"),
        ("{}_clip_vit", "{}_timestamps_ms", "{}_fps"),
        ("{}", "{}.times_ms", "{}_labels"),
        ("{}/features", "{}/timestamps_ms", "{}/labels"),
        ("features/{}", "timestamps_ms/{}", "labels/{}"),
    ],
)
@pytest.mark.parametrize("path", ["in", "in.h5"])
def test_a_video_in_several_arrays(path, features, times, labels):
    arrays = {}
    for video, rows in {"a": A, "a_b": B}.items():
        parts = {features: rows, times: 1000 + 500 * np.arange(len(rows)), labels: np.eye(len(rows))}
        arrays |= {name.format(video): cells for name, cells in parts.items()}
    save({f"in/{name}.npy": cells for name, cells in arrays.items()} | {"in.h5": arrays})
    assert_imports(path, {"a": A, "a_b": B})
    assert spans(imported(path)["a"]) == STEPS


def test_an_interrupted_job_leaves_videos_without_their_companions(caplog):
    save({"in/a_clip.npy": A, "in/a_fps.npy": 2.0, "in/b_clip.npy": B, "in/c_timestamps_ms.npy": np.arange(8.0)})
    assert_imports("in", {"a": A, "b": B})
    assert "such as c_timestamps_ms.npy" in caplog.text


def test_padding_is_not_stored():
    save({"a.h5": {"ids": [1, 2], "feat": np.stack([np.pad(A, [(0, 1), (0, 0)]), B]), "lengths": [3, 4]}})
    assert_imports("a.h5", {"1": A, "2": B})


def test_one_file_is_imported_with_its_times():
    save({"a_clip.npy": A, "a_fps.npy": 2.0, "a_timestamps_ms.npy": [1000, 1500, 2000], "a_b_clip.npy": B})
    assert {video: spans(rows) for video, rows in imported("a_clip.npy").items()} == {"a": STEPS}


@pytest.mark.parametrize(
    "files",
    [
        {"in/a_rgb.npy": A, "in/a_flow.npy": -A},
        {"in/i3d_rgb/a.npy": A, "in/i3d_flow/a.npy": -A},
        {"in/a-rgb.npz": {"feature": A[None], "frame_cnt": 48}, "in/a-flow.npz": {"feature": -A[None]}},
        {"in/a.npz": {"flow": -A, "rgb": A}},
        {"in.h5": {"a/flow": -A, "a/rgb": A}},
        {"in.h5": {"flow/a": -A, "rgb/a": A}},
        {"in.parquet": {"id": ["a"] * 3, "flow": -A, "rgb": A}},
    ],
    ids=min,
)
def test_two_streams_are_one_video(files):
    save(files)
    assert_imports(min(files).partition("/")[0], {"a": np.hstack([A, -A])})


def test_i3d_windows_end_at_their_timestamps_and_a_lone_stream_is_reported():
    save({"in/a_rgb.npy": B, "in/b_rgb.npy": A, "in/b_flow.npy": A, "in/b_fps.npy": 25.0})
    save({"in/b_timestamps_ms.npy": [2000, 2500, 3000]})
    [failure] = framebank.import_features("in", "store", "i3d").failures
    assert "a: it has only its rgb stream" in failure
    assert spans(framebank.open("store").feature()["b"]) == [(0, 2), (0.5, 2.5), (1, 3)]


@pytest.mark.parametrize("shape", [(8,), (3, 8)])
def test_arrays_of_one_shape_are_a_video_each_whatever_their_names(shape):
    words, generator = (
        ["a", "b", "1", "start", "end", "t", "id", "video", "labels", "fps", "clip", "emb"],
        random.Random(0),
    )
    for _ in range(300):
        names = {generator.choice("_-./").join(generator.choices(words, k=generator.randint(1, 3))) for _ in range(12)}
        found, strays = array_sets(sorted(names), lambda name: np.ones(shape))
        assert (sorted(bundle.id for bundle in found), strays) == (sorted(names), [])


def test_videos_with_misleading_names_stay_videos(caplog):
    names = ["race", "race_start", "race_end", "video", "id", "river_flow", "rgb_test", "my_clip", "x_features"]
    save({f"in/{name}.npy": A + number for number, name in enumerate(names)})
    save({"in/labels.npy": np.arange(len(names)), "in/metadata.csv": "id\nx\ny\nz\n", "in/race.csv": "id\n0\n1\n2\n"})
    save({"in/b.npz": {"features": B, "paths": [f"frames/b/{frame}.jpg" for frame in range(4)]}})
    assert_imports("in", {name: A + number for number, name in enumerate(names)} | {"b": B})
    assert "such as labels.npy" in caplog.text


@pytest.mark.parametrize(
    ("path", "files"),
    [
        ("a.h5", {"a.h5": {"features": A}}),
        ("in.h5", {"in.h5": {"a/c3d": A, "a/scores": A[:, 0], "ids": [1], "labels": np.eye(3)}}),
        ("in", {"in/a_r21d.npy": A[:, None, None]}),
        ("in", {"in/a.npy": A[None], "in/ids.txt": "a\nb\n"}),
        ("a.npz", {"a.npz": {"features": A, "class_ids": [1, 2, 3], "said": ["a dog", "a cat", "no"]}}),
        ("a.npz", {"a.npz": {"video": A, "masks": np.ones((3, 8))}}),
        ("a.parquet", {"a.parquet": {"id": ["a"] * 3, "labels": np.eye(3), "tokens": np.eye(3, dtype=int), "x": A}}),
    ],
)
def test_the_features_are_found_among_other_arrays(path, files):
    save(files)
    assert_imports(path, {"a": A})


def test_a_tensor_in_parquet_keeps_its_shape():
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(np.stack([A, B[:3]]))
    pyarrow.parquet.write_table(pa.table({"id": ["a", "b"], "features": tensors}), "a.parquet")
    assert_imports("a.parquet", {"a": A, "b": B[:3]})


@pytest.mark.parametrize("container", ["npz", "parquet"])
@pytest.mark.parametrize(("heading", "suffix"), [("video_id", ""), ("video_name", ""), ("filename", ".mp4")])
def test_a_dump_s_row_numbers_make_no_shots_and_no_videos(container, heading, suffix):
    videos, times = np.array([f"{name}{suffix}" for name in "aaabbbb"]), np.r_[0:3, 0:4].astype(float)
    arrays = {"id": np.arange(7), heading: videos, "timestamp": times, "embedding": np.vstack([A, B])}
    framebank.import_features(in_container(container, arrays), "store", "m")
    rows = framebank.open("store").feature()
    assert (list(rows), rows["b"].end.tolist(), rows["b"].shots) == (["a", "b"], [1, 2, 3, 4], None)


def test_a_matrix_that_is_passed_over_is_named(caplog):
    framebank.import_features(in_container("npz", {"vid_feat": A, "tennis": B}), "store", "m")
    assert "passed over 'tennis'" in caplog.text


def test_times_out_of_order_are_called_so():
    with pytest.raises(FramebankError, match="not in the order of their times"):
        framebank.import_features(in_container("npz", {"features": A, "times": np.array([10.0, 0, 5])}), "store", "m")


def parts(ids, rows):
    return {"id": list(ids), "embedding": rows}


@pytest.mark.parametrize(
    "files",
    [
        {"in/a.pt": A, "in/b.pt": torch.from_numpy(B).bfloat16().requires_grad_()},
        {"in/a.pt": {"feats": torch.from_numpy(A), "config": {"x": None}, "video": "a.mp4"}, "in/b.pt": B},
        {"in/all.pt": {"ids": list("aaabbbb"), "embeddings": torch.from_numpy(np.vstack([A, B]))}},
        {"in/embeddings.pt": np.vstack([A, B]), "in/ids.txt": "\n".join("aaabbbb")},
        {"in/a.npy": A, "in/b.npy": B, "in/checkpoint.pt": A, "in/labels.h5": {"c": A}},
        {"in/a.h5": {"features": A}, "in/b.hdf5": {"features": B, "labels": [1, 2, 3, 4]}},
        {"in/a.h5": {"c3d": A}, "in/b.h5": {"c3d": B}},
        {"in/train.h5": {"a": A}, "in/val.h5": {"b/c3d_features": B}},
        {"in/a_rgb.h5": {"x": A[:, :5]}, "in/a_flow.h5": {"x": A[:, 5:]}}
        | {"in/b_rgb.h5": {"x": B[:, :5]}, "in/b_flow.h5": {"x": B[:, 5:]}},
        # as G-TAD has THUMOS
        {"in/rgb_val.h5": {"a": A[:, :5]}, "in/flow_val.h5": {"a": A[:, 5:]}}
        | {"in/rgb_test.h5": {"b": B[:, :5]}, "in/flow_test.h5": {"b": B[:, 5:]}},
        {"in/rgb.h5": {"a": A[:, :5], "b": B[:, :5]}, "in/flow.h5": {"a": A[:, 5:], "b": B[:, 5:]}},
        {
            "in/part-9.parquet": parts("aaab", np.vstack([A, B[:1]])),
            "in/part-10.parquet": parts("bbb", B[1:]),
            "in/part-11.parquet": parts("", []),
            "in/_delta_log/0.checkpoint.parquet": {"add": [1]},
            "in/_SUCCESS": "",
        },
        {"in/id=a/0.parquet": {"embedding": A}, "in/id=b/0.parquet": {"embedding": B}},
    ],
    ids=lambda files: next(iter(files)),
)
def test_folders_of_tensors_hdf5_files_and_parquet_parts(files):
    save(files)
    assert_imports("in", {"a": A, "b": B})
    assert framebank.import_features("in", "store", "theirs").unchanged == 2


def test_one_tensor_in_the_old_format():
    torch.save(torch.from_numpy(A), "a.pt", _use_new_zipfile_serialization=False)
    assert_imports("a.pt", {"a": A})


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"in/a.pt": A, "in/b.pt": MakesAFolder()}, "objects other than tensors"),
        ({"in/a.pt": A, "in/b.pt": [torch.ones(8)]}, "holds a list"),
        ({"in/a.pt": A, "in/b.pt": torch.ones(1, 1, dtype=torch.bfloat16).expand(1 << 20, 1 << 16)}, "larger than"),
        ({"in/a.h5": {"features": A}, "in/b.h5": "cut short"}, "cannot be read as HDF5"),
        ({"in/rgb.h5": {"a": A, "b": B}, "in/flow.h5": {"a": A}}, "only its rgb stream"),
    ],
)
def test_a_bad_file_in_a_folder_costs_only_its_video(files, cause):
    save(files)
    (failure,) = framebank.import_features("in", "store", "theirs").failures
    assert ": b: " in failure and cause in failure
    assert list(framebank.open("store").feature()) == ["a"] and not Path("made").exists()


@pytest.mark.parametrize("name", ["a.h5", "a.parquet"])
def test_a_store_or_an_export_in_a_folder_is_not_taken_for_another_programs_files(name):
    save({"a.npy": A})
    framebank.import_features("a.npy", "first", "theirs")
    Path("out").mkdir()
    framebank.export("first", f"out/{name}")
    assert_refused("first", "is a shard of a store")
    assert_refused("out", "import it by its own path")


@pytest.mark.parametrize(
    "files",
    [
        {"in/a.npy": A.T, "in/b.npy": B.T[None]},
        {"in/a.h5": {"rgb": A.T[:5], "flow": A.T[5:]}, "in/b.h5": {"rgb": B.T[:5], "flow": B.T[5:]}},
        {"in/0.parquet": {"id": ["a"], "emb": A.T[None]}, "in/1.parquet": {"id": ["b"], "emb": B.T[None]}},
    ],
)
def test_arrays_of_dim_x_time(files):
    save(files)
    assert_imports("in", {"a": A, "b": B}, transpose=True)


@pytest.mark.parametrize("files", [{"in/a.pt": A}, {"in/a.h5": {"features": A}}, {"in/0.parquet": parts("aaa", A)}])
def test_such_folders_in_a_bucket(files, s3):
    save(files)
    assert_imports(upload("in", f"{s3}/in"), {"a": A})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "write", "result"),
    [
        ("a.pkl", A.dump, "in-npy"),
        ("a.csv", lambda path: np.savetxt(path, A, delimiter=",", header="f0"), "in-npy"),
        ("a", lambda path: torch.save(torch.from_numpy(A), path), "in-npy"),
        ("a.npy", lambda path: np.save(path, np.stack([A - 1, A + 1], 1)), "in/pooled"),
    ],
)
def test_the_command_in_a_refusal_converts_the_files(name, write, result):
    Path("in").mkdir()
    write(f"in/{name}")
    with pytest.raises(FramebankError) as error:
        framebank.import_features("in", "store", "theirs")
    command = str(error.value).rpartition(": ")[2].replace("python", sys.executable, 1)
    subprocess.run(command, shell=True, check=True, cwd="in")
    assert_imports(result, {"a": A})
