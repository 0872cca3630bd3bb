"""Exporting a head's embeddings."""

import json

import h5py
import numpy as np
import pyarrow.parquet
import pytest

import framebank
from framebank.errors import FramebankError, UsageError
from tests.heads.world import captioned, with_moments

pytestmark = pytest.mark.slow

TEXT = "w1 w2"


@pytest.fixture(autouse=True)
def world(here):
    captioned("store", here / "train.csv", count=30)


def train(kind="laff", out="head", **settings):
    model = "words" if kind == "teachclip" else None
    framebank.train(kind, "store", "train.csv", out, model=model, settings={"epochs": 1} | settings)


def searched(pool):
    return {hit.video: hit.score for hit in framebank.search(TEXT, "store", head="head", pool=pool, top=30)}


@pytest.mark.parametrize("kind", ["laff", "teachclip"])
def test_a_product_with_an_embedded_text_is_the_heads_score(kind, here):
    train(kind)
    (query,) = framebank.embed(TEXT, "store", head="head")
    framebank.export("store", "rows", head="head")
    best_rows = {path.stem: (np.load(path)["features"] @ query).max() for path in (here / "rows").glob("*.npz")}
    assert best_rows == pytest.approx(searched("max"), abs=1e-5)
    framebank.export("store", "pooled.h5", head="head", pool="mean")
    with h5py.File("pooled.h5") as file:
        means = dict(zip(file["ids"].asstr(), file["features"][()] @ query, strict=True))
    assert means == pytest.approx(searched("mean"), abs=1e-5)
    assert len(means) == 30


def test_every_format_has_the_chosen_videos_and_parquet_their_columns(here):
    train()
    (here / "columns.csv").write_text("id,views\nv0-1,5\nv0-2,50\nv0-3,500\n")
    framebank.set_metadata("columns.csv", "store")
    framebank.export("store", "some.parquet", head="head", pool="mean", where="views>10")
    table = pyarrow.parquet.read_table("some.parquet").sort_by("id").to_pydict()
    assert (table["id"], table["views"]) == (["v0-2", "v0-3"], [50, 500])
    for format in ("npy", "bigfile", "npz", "h5"):
        framebank.export("store", format, format=format, head="head", pool="mean", ids=["v0-2", "v0-3"])
        framebank.import_features(format, f"{format}-store", "ours")
        ids, matrix = framebank.open(f"{format}-store").feature().matrix()
        assert ids == table["id"]
        np.testing.assert_allclose(matrix, table["features"], atol=1e-3)
    assert json.loads((here / "npy/description.json").read_text())["head"]["kind"] == "laff"


def test_the_export_does_not_pass_for_the_models_own_rows():
    train("teachclip")
    framebank.export("store", "head.parquet", head="head")
    with pytest.raises(UsageError, match="embeddings of a teachclip head"):
        framebank.import_features("head.parquet", "other", "words")
    framebank.import_features("head.parquet", "other", "ours")
    query = framebank.embed(TEXT, "store", head="head")[0]
    scores = {hit.video: hit.score for hit in framebank.search(query, "other", pool="max", top=30)}
    assert scores == pytest.approx(searched("max"), abs=1e-3)
    with pytest.raises(FramebankError, match="exists"):
        framebank.export("store", "head.parquet", model="words")


def test_what_has_no_such_embeddings_is_refused(here):
    with_moments("timed", here / "moments.csv", count=10)
    framebank.train("mgqp", "timed", "moments.csv", "moments", settings={"epochs": 0})
    with pytest.raises(UsageError, match="scores each span together with its text"):
        framebank.export("timed", "out", head="moments")
    train(epochs=0)
    for options in ({"model": "words"}, {"pool": "max"}, {"format": "moment-detr"}, {"since": "2027"}):
        with pytest.raises(UsageError, match="head"):
            framebank.export("store", "out", head="head", **options)
    with pytest.raises(UsageError, match="no images"):
        framebank.embed(np.zeros((8, 8, 3), np.uint8), "store", head="head")
    assert not (here / "out").exists()


def test_shots_are_exported_with_their_own_columns(here):
    captioned("cut", here / "cut.csv", count=10, rows_per_shot=2)
    (here / "cut.csv").write_text("video,caption\n" + "".join(f"shotv0-{n}_1,w{n}\n" for n in range(10)))
    framebank.train("laff", "cut", "cut.csv", "head", settings={"epochs": 0})
    framebank.set_metadata({"v0-1": {"label": "1"}, "shotv0-1_2": {"label": "2"}}, "cut")
    assert framebank.export("cut", "shots.parquet", head="head", pool="mean", where="label>0") == 2
    table = pyarrow.parquet.read_table("shots.parquet").to_pydict()
    assert (table["id"], table["start"], table["label"]) == (["shotv0-1_1", "shotv0-1_2"], [0, 2], [1, 2])
