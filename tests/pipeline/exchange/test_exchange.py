import json

import h5py
import numpy as np
import pyarrow.parquet
import pytest
import torch

import framebank
from framebank.errors import FramebankError
from tests.stores import fill, scenes
from tests.videos import SHARED, needs_shared, write_colours

pytestmark = pytest.mark.usefixtures("here")

FORMATS = ["npz", "npy", "h5", "parquet", "bigfile"]
VIDEOS = dict(zip(["00607", "50E06", "folder/x.y", "a_1"], scenes(4, 12).values(), strict=True))
STORED = {name: rows.astype(np.float16).astype(np.float32) for name, rows in VIDEOS.items()}


def by_its_usual_reader(format, path, name, is_pooled):
    if format in ("npz", "npy"):
        content = np.load(path / f"{name}.{format}")
        return content["features"] if format == "npz" else np.atleast_2d(content)
    if format == "h5":
        with h5py.File(path) as file:
            at = list(file["ids"].asstr()).index(name)
            return file["features"][slice(*file["offsets"][at : at + 2])]
    if format == "parquet":
        return np.array(pyarrow.parquet.read_table(path, filters=[("id", "==", name)])["features"].to_pylist())
    count, dim = map(int, (path / "shape.txt").read_text().split(" "))
    ids = [one if is_pooled else one.rpartition("_")[0] for one in (path / "id.txt").read_text().split(" ")]
    return np.fromfile(path / "feature.bin", "<f4").reshape(count, dim)[np.array(ids) == name]


@pytest.mark.parametrize("pool", [None, "mean", "max"])
@pytest.mark.parametrize("format", FORMATS)
def test_an_export_is_read_by_its_usual_reader_and_by_import(here, format, pool):
    fill("store", "words", VIDEOS)
    out = here / f"out.{format}"
    assert framebank.export("store", out, format=format, pool=pool) == 4
    result = framebank.import_features(out, "other", "words")
    assert (result.videos, result.failures) == (4, [])
    assert result.feature == (f"words@{pool}-imported" if pool else "words@1fps")
    for name, rows in STORED.items():
        expected = getattr(rows, pool)(0, keepdims=True) if pool else rows
        np.testing.assert_allclose(by_its_usual_reader(format, out, name, pool), expected, atol=1e-5)
        back = framebank.open("other")["words"][name]
        np.testing.assert_allclose(back.features, expected, atol=1e-5, rtol=1e-3 if pool else 0)
        assert (back.start[0], back.end[-1], len(back.start)) == (0, len(rows), len(expected))
    assert framebank.import_features(out, "other", "words").unchanged == 4
    assert framebank.search("a cat", "other")


@pytest.mark.parametrize("format", FORMATS)
def test_shots_and_unknown_times_survive_a_round_trip(here, format):
    fill("store", "words", {"v": np.arange(24 * 64).reshape(24, 64)}, rows_per_shot=2)
    framebank.export("store", f"shots.{format}", format=format)
    framebank.import_features(f"shots.{format}", "other", "words")
    for ours, theirs in zip(*(framebank.open(name).feature()["v"] for name in ("store", "other")), strict=True):
        np.testing.assert_array_equal(ours, theirs)
    np.save("x.npy", np.ones((3, 5)))
    framebank.import_features("x.npy", "timeless", "c3d")
    framebank.export("timeless", f"timeless.{format}", format=format)
    assert framebank.import_features(f"timeless.{format}", "again", "c3d").feature == "c3d@rows-imported"
    assert np.isnan(framebank.open("again").feature()["x"].start).all()


@pytest.mark.parametrize("format", ["npz", "h5", "parquet"])
def test_an_export_replaces_only_an_untouched_one_like_itself(here, format):
    fill("store", "words", VIDEOS)
    framebank.export("store", "out", format=format)
    framebank.export("store", "out", format=format, ids=["a_1"])
    assert framebank.import_features("out", "other", "words").videos == 1
    with pytest.raises(FramebankError, match="not an earlier export like this one"):
        framebank.export("store", "out", format=format, pool="mean")
    if format == "npz":
        (here / "out/notes.txt").write_text("mine")
        with pytest.raises(FramebankError, match="exists"):
            framebank.export("store", "out")


def test_an_export_replaces_no_other_file_and_leaves_nothing_when_it_fails(here):
    fill("store", "words", {"my video": np.ones((1, 64))})
    (here / "out.h5").write_text("mine")
    with pytest.raises(FramebankError, match="exists"):
        framebank.export("store", "out.h5", format="h5")
    with pytest.raises(FramebankError, match="lacks 1 of the ids"):
        framebank.export("store", "big", format="bigfile", ids=["my video", "absent"])
    assert sorted(path.name for path in here.iterdir()) == ["out.h5", "store"]


@pytest.mark.slow
def test_a_bad_file_costs_only_itself(here, command):
    (here / "in").mkdir()
    arrays = {"good": np.ones((3, 64)), "narrow": np.ones((3, 5)), "huge": np.full((1, 64), 1e6)}
    for name, values in (arrays | {"pickled": np.array([{}]), "empty": np.ones((0, 64))}).items():
        np.save(f"in/{name}.npy", values)
    (here / "in/cut.npy").write_bytes((here / "in/good.npy").read_bytes()[:200])
    done = command("import", "in", "--store=store", "--model=words", "--fps=2", "--offset=-0.25", status=3)
    assert all(f"{name}.npy" in done.stderr for name in ("narrow", "huge", "pickled", "empty", "cut"))
    rows = framebank.open("store").feature()["good"]
    assert (rows.start.tolist(), rows.end.tolist()) == ([0, 0.25, 0.75], [0.25, 0.75, 1.25])
    np.save("good.npy", np.zeros((3, 64)))
    with pytest.raises(FramebankError, match="good is stored from"):
        framebank.import_features("good.npy", "store", "words", fps=2)


def test_published_layouts(here):
    with h5py.File("secret.h5", "w") as file:
        file["x"] = np.ones((1, 4))
    with h5py.File("c3d.hdf5", "w") as file:
        file["v_a/c3d_features"], file["v_b"] = np.ones((2, 4)), np.ones((3, 4))
        file["v_c"] = h5py.ExternalLink("secret.h5", "x")
    result = framebank.import_features("c3d.hdf5", "store", "c3d")
    assert (result.videos, result.rows, len(result.failures)) == (2, 5, 1)

    (folder := here / "frame/resnet").mkdir(parents=True)
    (folder / "shape.txt").write_text("3 1\n")
    (folder / "id.txt").write_text("shot1_2_100\nshot1_2_25\nshot1_3_0\n")
    np.array([1, 2, 3], "<f4").tofile(folder / "feature.bin")
    framebank.import_features(folder, "store", "resnet", fps=25)
    rows = framebank.open("store")["resnet"]["shot1_2"]
    assert (rows.features.ravel().tolist(), rows.start.tolist()) == ([2, 1], [1, 4])
    (folder / "shape.txt").write_text("4 1")
    with pytest.raises(FramebankError, match="4 rows of 1 do not fit its 3 ids"):
        framebank.import_features(folder, "store", "resnet")


@pytest.mark.usefixtures("in_process")
def test_imported_and_extracted_rows_share_their_ids():
    np.save("red.npy", np.ones((2, 64)))
    framebank.import_features("red.npy", "store", "words")
    framebank.extract(write_colours("red.mp4", "red"), "store", model="colour")
    assert [hit.id for hit in framebank.search("red", "store", model=["words", "colour"])] == ["red"]
    assert framebank.extract("red.mp4", "store").unchanged == 1


@pytest.mark.slow
@needs_shared
def test_the_charades_features_are_imported(command):
    folder = SHARED / "data/moments/charades_sta/clip_vit_b32_1fps"
    command("import", folder, "--store", "store", "--model", "clip-vit-b32", "--fps", 1)
    [feature] = json.loads(command("info", "--store", "store", "--json").stdout)["features"]
    assert (feature["videos"], feature["rows"], feature["dim"]) == (1334, 40049, 512)


def test_access_by_id_and_time():
    fill("store", "words", {"v": np.arange(4)[:, None] * np.ones(64)}, rows_per_shot=2)
    feature = framebank.open("store")["words"]
    assert (list(feature), "v" in feature, "w" in feature) == (["v"], True, False)
    assert [feature.at("v", time)[0] for time in (0, 1, 2.9, 4)] == [0, 1, 2, 3]
    assert feature.between("v", 1, 2.5).start.tolist() == [1, 2]
    assert feature["shotv_2"].start.tolist() == [2, 3]
    assert feature.dataset(pool="mean")[1]["features"][0] == 2.5
    with pytest.raises(KeyError):
        feature.at("v", 5)


@pytest.mark.slow
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_loader_workers_read_on_through_a_compaction(start):
    for name, rows in VIDEOS.items():
        fill("store", "words", {name: rows})
    dataset = framebank.open("store").feature().dataset()
    framebank.compact("store")
    loader = torch.utils.data.DataLoader(dataset, batch_size=None, num_workers=2, multiprocessing_context=start)
    assert {item["id"]: item["features"].tolist() for item in loader} == {k: v.tolist() for k, v in STORED.items()}
