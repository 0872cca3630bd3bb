"""Copies are planted in made-up footage, so the pairs and their spans are known."""

import json
from pathlib import Path

import numpy as np
import pytest

import framebank
from framebank import FramebankError, UsageError, results
from framebank.cli import app
from framebank.index.duplicates.alignment import shared_stretches
from framebank.index.duplicates.tracks import Tracks
from framebank.pipeline.store.format.entries import Rows
from framebank.pipeline.store.id_lists import read_ids
from tests.buckets import upload
from tests.stores import fill, scenes

pytestmark = pytest.mark.usefixtures("here")

DIM = 64
BLACK = np.random.default_rng(10**6).normal(size=DIM) + 1


def footage(seed, seconds=20, studio=None, motion=0.4):
    """As with CLIP, unrelated rows have a cosine of about 0.5, and those of one studio of over 0.9."""
    look = np.random.default_rng([1, seed if studio is None else studio]).normal(size=DIM)
    return 1 + look + motion * np.random.default_rng([2, seed]).normal(size=(seconds, DIM))


def edited(rows, seed=0, shift=0.5):
    """An edit moves all rows one way, and each a little on its own."""
    chance = np.random.default_rng([3, seed])
    return rows + shift * chance.normal(size=DIM) + shift / 4 * chance.normal(size=rows.shape)


def spans(store="store", **options):
    pairs = framebank.duplicates(store, **options)
    found = {(p["video"], p["other"]): (p["start"], p["end"], p["other_start"], p["other_end"]) for p in pairs}
    assert len(found) == len(pairs)
    return found


def kept(**options):
    framebank.duplicates("store", keep="keep.txt", **options)
    return read_ids("keep.txt")


COPIES = {
    "a": footage(1),
    "a-edited": edited(footage(1)),
    "b": footage(2),
    "b-trimmed": edited(footage(2)[7:15]),
    "c": footage(3),
    "compilation": np.vstack([footage(4, 5), footage(3)[10:18], footage(5, 4)]),
}
TRUTH = {
    ("a", "a-edited"): (0, 20, 0, 20),
    ("b", "b-trimmed"): (7, 15, 0, 8),
    ("c", "compilation"): (10, 18, 5, 13),
}


@pytest.mark.parametrize("rows_per_shot", [None, 4])
def test_each_pair_is_found_once_with_both_spans(rows_per_shot):
    fill("store", "plain", COPIES | scenes(60, 12), rows_per_shot)
    assert spans() == TRUTH


@pytest.mark.parametrize("rows_per_shot", [None, 4])
def test_an_index_gives_the_same_pairs_also_with_videos_that_it_lacks(rows_per_shot, monkeypatch):
    monkeypatch.setattr("framebank.jobs.searching.duplicates.MOST_ROWS_WITHOUT_INDEX", 0)
    late = ("a", "a-edited", "b")
    fill(
        "store",
        "plain",
        {name: rows for name, rows in COPIES.items() if name not in late} | scenes(30, 12),
        rows_per_shot,
    )
    framebank.build_index("store")
    fill("store", "plain", {name: COPIES[name] for name in late}, rows_per_shot)
    assert spans() == TRUTH
    fill("test", "plain", {"x": edited(footage(1)), "y": edited(footage(5, 4), shift=0.1)})
    assert spans("test", against="store").keys() == {("x", "a"), ("x", "a-edited"), ("y", "compilation")}


def after_black(rows):
    return np.vstack([np.tile(BLACK, (8, 1)), rows])


def still(seed, seconds):
    return footage(seed, seconds, studio=0, motion=0.02)


@pytest.mark.parametrize(
    ("one", "other", "is_copy"),
    [
        pytest.param(footage(1), edited(footage(1)), True, id="edited"),
        pytest.param(footage(1), footage(2), False, id="unrelated"),
        pytest.param(footage(1, studio=0), footage(2, studio=0), False, id="studio"),
        pytest.param(footage(1, studio=0, motion=0.2), footage(2, studio=0, motion=0.2), False, id="calm studio"),
        pytest.param(after_black(footage(1)), after_black(footage(2)), False, id="black"),
        pytest.param(after_black(footage(1, studio=0)), after_black(footage(2, studio=0)), False, id="black, studio"),
        pytest.param(still(1, 20), still(2, 14), False, id="one still scene"),
        pytest.param(still(1, 20), edited(still(1, 20), shift=0.05), True, id="a whole still video"),
        pytest.param(footage(1), footage(1)[::-1], False, id="backwards"),
        pytest.param(footage(1, 1), edited(footage(1, 1), shift=0.2), True, id="pictures"),
        pytest.param(footage(1, 1, studio=0), footage(2, 1, studio=0, motion=0.7), False, id="other pictures"),
        pytest.param(np.zeros((5, DIM)), np.zeros((5, DIM)), False, id="zeros"),
    ],
)
def test_a_store_of_two(one, other, is_copy):
    fill("store", "plain", {"one": one, "other": other})
    assert len(spans()) == is_copy


def test_long_videos_that_share_a_little():
    def programme(seed):
        return np.vstack([footage(1000 * seed + scene, 10) for scene in range(60)])

    fill("store", "plain", {"a": programme(1), "b": np.insert(programme(2), 100, edited(programme(1)[433:445]), 0)})
    assert spans() == {("a", "b"): (433, 445, 100, 112)}


@pytest.mark.parametrize(
    "cut",
    [
        lambda seconds: np.arange(0, seconds + 0.1, 0.25),
        lambda seconds: np.arange(0, seconds + 0.1, 2),
        lambda seconds: np.linspace(0, seconds, 17),
        lambda seconds: np.r_[0, np.sort(np.random.default_rng(seconds).uniform(0, seconds, 20)), seconds],
    ],
    ids=["4 fps", "0.5 fps", "16 frames", "irregular"],
)
def test_rows_are_lined_up_by_time_however_they_were_sampled(cut):
    keys = footage(1, 21)

    def track(begins, seconds):
        bounds = cut(seconds)
        middles = begins + (bounds[1:] + bounds[:-1]) / 2
        rows = np.stack([np.interp(middles, 2 * np.arange(21), values) for values in keys.T], 1)
        return Tracks([0], [("v", Rows(rows.astype(np.float16), bounds[:-1], bounds[1:]))], DIM)

    first = np.zeros(1, int)
    (stretch,) = shared_stretches(track(0, 40), first, np.zeros((1, 4), int), track(9.6, 24), first, 0.05).values()
    assert stretch.span == pytest.approx((9.6, 33.6), abs=3)
    assert stretch.other_span == pytest.approx((0, 24), abs=3)


def test_a_large_group_is_linked_without_listing_every_pair(monkeypatch):
    monkeypatch.setattr("framebank.index.duplicates.scenes.SCENES_AT_ONCE", 32)
    copies = {f"{n:03}": footage(1, 9)[n % 2 :][: 8 + (n == 100)] for n in range(150)}
    fill("store", "plain", copies | {"alone": footage(2)})
    assert len(framebank.duplicates("store", keep="keep.txt")) < 20 * len(copies)
    assert read_ids("keep.txt") == {"100", "alone"}


def test_the_ids_to_keep():
    titles = footage(9, 6)
    episodes = {f'"episode {n}"': np.vstack([titles, footage(10 + n)]) for n in range(2)}
    fill(
        "store", "plain", COPIES | episodes | {"titles": titles, "a-edited": footage(1), "b-trimmed": footage(2)[7:15]}
    )
    assert kept() == {"a", "b", "c", "compilation", *episodes}
    assert spans(ids="keep.txt").keys() == {("c", "compilation"), tuple(episodes)}
    assert kept(ids=["a-edited", "b", "b-trimmed"]) == {"a-edited", "b"}
    assert len(framebank.open("store").feature()) == 9


def test_against_finds_leaks_and_keeps_the_rest():
    fill("store", "plain", {"a": edited(footage(2)[3:]), "clean": footage(7), "clean-too": footage(7)})
    fill("training", "plain", COPIES)
    assert spans(against="training") == {("a", "b"): (0, 17, 3, 20), ("a", "b-trimmed"): (4, 12, 0, 8)}
    assert kept(against="training") == {"a", "clean", "clean-too"}
    assert kept(against="training", drop_shared=True) == {"clean", "clean-too"}
    with pytest.raises(UsageError, match="needs `against`"):
        kept(drop_shared=True)
    assert spans("training", against="./training", ids=["b-trimmed", "a", "a-edited"]) == {
        ("b-trimmed", "b"): (0, 8, 7, 15)
    }
    with pytest.raises(UsageError, match="is the store itself"):
        spans(against="store")


@pytest.mark.parametrize(("model", "weights"), [("plain", "other"), ("another", "same")])
def test_against_needs_the_same_weights(model, weights):
    fill("store", "plain", COPIES, weights="same")
    fill("training", model, COPIES, weights=weights)
    with pytest.raises(FramebankError, match="training: has no rows made with the weights of plain@1fps"):
        spans(against="training")


def test_rows_of_unknown_time_have_no_spans():
    Path("rows").mkdir()
    for name in ("b", "b-trimmed"):
        np.save(f"rows/{name}.npy", COPIES[name])
    framebank.import_features("rows", "store", "plain")
    assert spans() == {("b", "b-trimmed"): (None,) * 4}


def test_a_store_in_a_bucket(s3, here):
    fill("store", "plain", COPIES)
    upload(here / "store", f"{s3}/store")
    assert spans(f"{s3}/store") == TRUTH


def test_the_command_writes_nothing_into_the_store(capsys):
    fill("store", "plain", COPIES)
    files = sorted(Path("store").rglob("*"))
    app(["duplicates", "--store", "store", "--json"], standalone_mode=False)
    pairs = json.loads(capsys.readouterr().out)
    assert [list(pair) for pair in pairs] == [list(results.Duplicate.__annotations__)] * 3
    assert pairs[0]["score"] == 1
    app(["duplicates", "--store", "store"], standalone_mode=False)
    assert capsys.readouterr().out.splitlines()[1].split() == [
        "1.0000",
        "c",
        "10.00-18.00",
        "compilation",
        "5.00-13.00",
    ]
    with pytest.raises(FramebankError, match="write somewhere else"):
        spans(keep="store/plain@1fps/keep.txt")
    assert sorted(Path("store").rglob("*")) == files
