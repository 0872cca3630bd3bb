"""A feature as a torch Dataset, in a DataLoader that is given no collate function."""

import math

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import framebank
from framebank.errors import UsageError
from tests.stores import fill

pytestmark = pytest.mark.usefixtures("here")

VIDEOS = {"a": [[1, 1]], "b": [[2, 0], [3, 0], [4, 0]], "c": [[n, 5] for n in range(8)]}
TABLE = """id,label,score,ok,title,code,day,mixed,big,start
a,3,0.5,true,a cat,007,2027-01-01,1,9007199254740993,x
b,10,2,false,,12,,2,1,y
c,,,,7,13,2027-01-03,many,,z
"""


def set_columns(here, text):
    (here / "columns.csv").write_text(text)
    framebank.set_metadata("columns.csv", "store")


@pytest.fixture
def feature(here):
    fill("store", "words", VIDEOS)
    set_columns(here, TABLE)
    return framebank.open("store").feature()


def whole(dataset, **options):
    (batch,) = DataLoader(dataset, batch_size=len(dataset), **options)
    return batch


def test_videos_of_different_lengths_are_padded_in_a_batch_and_nowhere_else(feature):
    dataset = feature.dataset()
    batch = whole(dataset)
    assert (batch["id"], batch["length"].tolist(), batch["features"].shape) == (list("abc"), [1, 3, 8], (3, 8, 2))
    assert batch["features"][1].tolist() == VIDEOS["b"] + [[0, 0]] * 5
    np.testing.assert_equal(batch["end"][1].numpy(), [1, 2, 3] + [math.nan] * 5)
    assert list(dataset[0]) == ["id", "video", "features", "start", "end"]
    assert [item["features"].tolist() for item in whole(dataset, collate_fn=list)] == list(VIDEOS.values())


def test_an_item_that_a_transform_has_changed_still_batches(feature):
    items = list(feature.dataset())
    for number, item in enumerate(items):
        item["features"], item["target"] = item["features"][:2], number
    batch = whole(items)
    assert (batch["length"].tolist(), batch["target"].tolist()) == ([1, 2, 2], [0, 1, 2])


def test_frames_are_the_rows_at_the_middles_of_equal_parts(feature):
    batch = whole(feature.dataset(frames=4))
    assert batch["features"][:, :, 0].tolist() == [[1, 1, 1, 1], [2, 3, 3, 4], [1, 3, 5, 7]]
    assert batch["start"][2].tolist() == [1, 3, 5, 7]
    assert feature.dataset(frames=2, pool="mean")[2]["features"].tolist() == [4, 5]
    with pytest.raises(UsageError, match="frames"):
        feature.dataset(frames=0)


def test_columns_have_one_type_in_every_batch(feature):
    batch = whole(feature.dataset(columns=TABLE.partition("\n")[0].split(",")[1:]))
    np.testing.assert_equal(batch["label"].numpy(), [3, 10, math.nan])
    np.testing.assert_equal(batch["score"].numpy(), [0.5, 2, math.nan])
    np.testing.assert_equal(batch["ok"].numpy(), [1, 0, math.nan])
    assert (batch["title"], batch["code"]) == (["a cat", "", "7"], ["007", "12", "13"])
    assert (batch["day"], batch["mixed"]) == (["2027-01-01", "", "2027-01-03"], ["1", "2", "many"])
    assert batch["big"] == ["9007199254740993", "1", ""]
    assert (batch["metadata_start"], batch["start"][:, 0].tolist()) == (list("xyz"), [0, 0, 0])


def test_the_whole_store_decides_what_is_a_number(feature):
    batch = whole(feature.dataset(["a", "b"], columns=["label", "ok", "mixed", "big"]))
    assert (batch["label"].dtype, batch["label"].tolist()) == (torch.int64, [3, 10])
    assert (batch["ok"].dtype, batch["big"].tolist(), batch["mixed"]) == (torch.bool, [2**53 + 1, 1], ["1", "2"])
    assert repr(feature.dataset(["b"], columns="score")[0]["score"]) == "2.0"
    assert feature.dataset(["c"], columns="title")[0]["title"] == "7"
    assert math.isnan(feature.dataset(["c"], columns="label")[0]["label"])


def test_a_mistyped_column_is_refused_with_the_known_ones(feature):
    with pytest.raises(UsageError, match=r"has no column 'lable'; the columns are .*label"):
        feature.dataset(columns=["lable"])
    assert feature.dataset(columns="Title")[0]["Title"] == "a cat"


def test_shots_have_their_own_cells_over_those_of_their_video(here):
    fill("store", "words", {"a": VIDEOS["b"], "b": VIDEOS["a"]}, rows_per_shot=2)
    set_columns(here, "id,label\na,1\nb,2\nshota_2,5\n")
    batch = whole(framebank.open("store").feature().dataset(columns="label"))
    assert (batch["id"], batch["video"]) == (["shota_1", "shota_2", "shotb_1"], list("aab"))
    assert (batch["label"].tolist(), batch["length"].tolist()) == ([1, 5, 2], [2, 1, 1])


def test_rows_of_unknown_times_batch(here):
    (here / "rows").mkdir()
    for name, rows in VIDEOS.items():
        np.save(f"rows/{name}.npy", np.array(rows, np.float32))
    framebank.import_features("rows", "store", "mine")
    feature = framebank.open("store").feature()
    for options, shape in (({}, (3, 8)), ({"frames": 2}, (3, 2)), ({"pool": "max"}, (3,))):
        batch = whole(feature.dataset(**options))
        assert (batch["features"].shape, batch["start"].shape) == ((*shape, 2), shape)
        assert batch["start"].isnan().all()


@pytest.mark.slow
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_give_the_same_batch(feature, start):
    batch = whole(feature.dataset(columns=["title", "score"]), num_workers=1, multiprocessing_context=start)
    assert (batch["length"].tolist(), batch["title"]) == ([1, 3, 8], ["a cat", "", "7"])
    assert (batch["features"].sum().item(), batch["score"][0].item()) == (79, 0.5)
