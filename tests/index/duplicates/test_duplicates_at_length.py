"""`duplicates` on long videos and on very many short ones: what it finds, and how its memory and work grow."""

import tracemalloc
from pathlib import Path

import faiss
import numpy as np
import pytest

import framebank
from framebank.index.duplicates import alignment, tracks
from framebank.pipeline.store.format.entries import Rows
from tests.stores import fill

pytestmark = pytest.mark.usefixtures("here")

DIM = 512


def film(seed, seconds, scene_seconds=16, dim=DIM):
    chance = np.random.default_rng(seed)
    looks = chance.standard_normal((seconds // scene_seconds + 1, dim), np.float32).repeat(scene_seconds, 0)
    return 1 + looks[:seconds] + 0.3 * chance.standard_normal((seconds, dim), np.float32)


FOOTAGE = {
    "changing": lambda seconds: film(1, seconds),
    "static": lambda seconds: np.tile(film(1, 1), (seconds, 1)),
    "repeating": lambda seconds: np.tile(film(1, 50), (seconds // 50, 1)),
}


def spans(store="store", **options):
    pairs = framebank.duplicates(store, **options)
    return {(p["video"], p["other"]): (p["start"], p["end"], p["other_start"], p["other_end"]) for p in pairs}


@pytest.mark.slow
@pytest.mark.parametrize("kind", FOOTAGE)
def test_memory_grows_only_by_the_rows_of_the_two_videos_compared(kind):
    def peak_bytes(seconds):
        fill(store := f"{seconds}", "plain", dict.fromkeys("abc", FOOTAGE[kind](seconds)))
        tracemalloc.start()
        found = spans(store, keep=f"{store}.txt")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert set(found.values()) == {(0, seconds, 0, seconds)}
        # One row that repeats is no proof of a copy.
        assert Path(f"{store}.txt").read_text().split() == (["a", "b", "c"] if kind == "static" else ["a"])
        return peak

    fill("warm", "plain", {"a": film(1, 5)})
    spans("warm", keep="warm.txt")  # so that no import is traced
    short, long = 4_200, 12_200
    added_rows_bytes = 2 * (long - short) * DIM * 2
    assert peak_bytes(long) - peak_bytes(short) < 1.25 * added_rows_bytes


def test_the_rows_converted_grow_in_proportion_to_the_length(monkeypatch):
    converted, decode = [], faiss.ScalarQuantizer.decode
    monkeypatch.setattr(
        faiss.ScalarQuantizer, "decode", lambda quantizer, rows: converted.append(len(rows)) or decode(quantizer, rows)
    )

    def converted_rows(seconds):
        whole = film(1, seconds, dim=64)
        excerpts = {f"z{first}": whole[first : first + 12] for first in range(0, seconds, 100)}
        fill(store := f"{seconds}", "plain", excerpts)
        fill(f"whole{store}", "plain", {"whole": whole})
        converted.clear()
        assert spans(store, against=f"whole{store}") == {
            (name, "whole"): (0, 12, int(name[1:]), int(name[1:]) + 12) for name in excerpts
        }
        return sum(converted)

    assert converted_rows(15_000) < 3.3 * converted_rows(5_000)


@pytest.mark.parametrize("first", [1_015, 4_090, 5_980])
def test_a_stretch_is_found_anywhere_in_long_videos_of_one_studio(first):
    studio = film(0, 6_000, dim=64)
    one, other = (studio + np.random.default_rng(seed).normal(0, 0.4, studio.shape) for seed in (1, 2))
    other = other.reshape(-1, 8, 64)[np.random.default_rng(3).permutation(750)].reshape(-1, 64)
    other[3_060:3_080] = one[first : first + 20] = film(4, 20, 4, dim=64)
    fill("store", "plain", {"a": one, "b": other})
    assert spans() == {("a", "b"): (first, first + 20, 3_060, 3_080)}


@pytest.mark.parametrize("fps", [1, 3])
def test_a_long_video_has_the_rows_that_its_parts_have(fps):
    values, times = film(1, 4_500 * fps, dim=32).astype(np.float16), np.arange(4_500 * fps + 1) / fps
    track = tracks.Tracks([0], [("v", Rows(values, times[:-1], times[1:]))], 32)
    units = values / np.linalg.norm(values.astype(float), axis=1, keepdims=True)
    means = units.reshape(-1, fps, 32).sum(1)
    np.testing.assert_allclose(track.vectors(slice(None)), means / np.linalg.norm(means, axis=1)[:, None], atol=3e-4)
    np.testing.assert_allclose([track.start, track.end], [np.arange(4_500), np.arange(4_500) + 1])


def plain_evidence(one, other):
    """The rule of docs/internals.md for rows that meet, with every step written out."""

    def steps(rows, row):
        moves = [rows[min(row + reach, len(rows) - 1)] - rows[row] for reach in (1, 2, 3)]
        return np.concatenate([move / max(np.linalg.norm(move), 0.1) for move in moves]) / 3**0.5

    for row in range(len(one) - 1):
        ones, others = steps(one, row), steps(other, row)
        is_alike = min(one[row] @ other[row], one[row + 1] @ other[row + 1]) >= 0.75
        yield ones @ others - 0.05 * np.linalg.norm(ones) * np.linalg.norm(others) if is_alike else -0.3
    yield 0


@pytest.mark.parametrize("seed", range(5))
def test_trials_side_by_side_each_have_the_evidence_of_the_plain_rule(seed):
    chance = np.random.default_rng(seed)
    source = 1 + np.cumsum(chance.normal(size=(40, 16)) * chance.choice([0, 0.01, 0.3], (40, 1)), 0)
    videos = [source[: chance.integers(1, 40)] for _ in range(8)]
    videos = [(rows + chance.normal(0, chance.choice([0, 0.05, 0.8]), rows.shape)).astype("f2") for rows in videos]
    stored = [("v", Rows(rows, np.arange(len(rows)) + 0.0, np.arange(len(rows)) + 1.0)) for rows in videos]
    batch = tracks.Tracks(range(8), stored, 16)
    seekers, sought, offsets = *chance.integers(8, size=(2, 30)), chance.integers(-2, 3, 30)
    trials = alignment._Trials(np.arange(30), batch.bounds[seekers], batch.counts[seekers], sought, offsets)
    units = [rows / np.linalg.norm(rows.astype(float), axis=1, keepdims=True) for rows in videos]
    expected = []
    for one, other, offset in zip(seekers, sought, offsets, strict=True):
        partners = (np.arange(len(units[one])) + offset).clip(0, len(units[other]) - 1)
        expected += plain_evidence(units[one], units[other][partners])
    evidence, _ = alignment._Alignments(batch, batch, trials).evidence_and_motion()
    np.testing.assert_allclose(evidence, expected, atol=1e-3)


def test_copies_among_thousands_of_pictures():
    pictures = 1 + np.random.default_rng(0).normal(size=(2_500, 1, 64))
    copies = {f"copy{n}": pictures[n] + 0.05 for n in range(0, 2_500, 250)}
    fill("store", "plain", {f"p{n}": rows for n, rows in enumerate(pictures)} | copies)
    assert spans() == {(name, f"p{name[4:]}"): (0, 1, 0, 1) for name in copies}
