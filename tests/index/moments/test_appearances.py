"""`locate` without a head: every appearance, sequences, and what is written of them."""

import csv
import itertools
import json
import math
import tracemalloc
from fractions import Fraction

import av
import numpy as np
import opentimelineio as otio
import pytest
from hypothesis import given
from hypothesis import strategies as st
from stand_in_models import word_vector

import framebank
from framebank.cli import app
from framebank.errors import FramebankError, UsageError
from framebank.index.moments.appearances import Moments, appearances
from framebank.index.moments.sequences import NEARLY_AS_GOOD, SOFTNESS, sequences
from framebank.index.scoring.hits import Hit
from framebank.index.scoring.rule import row_scores
from framebank.index.scoring.timelines import Timelines
from framebank.pipeline.store.blocks import Block
from framebank.pipeline.store.format.entries import Rows
from tests.stores import fill
from tests.videos import SHARED, needs_shared, write_colours

pytestmark = pytest.mark.usefixtures("here")

RED, GREEN, BLUE = np.eye(3)


def edited(*scenes, seed=0, noise=0.3):
    """Rows of scenes, each a word and its number of rows."""
    rows = np.concatenate([np.tile(word_vector(word), (count, 1)) for word, count in scenes])
    return rows + noise * np.random.default_rng(seed).normal(size=rows.shape)


def moments_of(rows, scores):
    [[moments]] = appearances(Timelines.of([("v", rows, scores[None])]))
    return moments


def spans(hits):
    return sorted((hit.start, hit.end) for hit in hits)


def assert_disjoint(hits):
    for one, other in itertools.pairwise(sorted(hits, key=lambda hit: (hit.video, hit.start))):
        assert one.video != other.video or one.end <= other.start


def import_rows(features, start, end):
    np.savez("v.npz", features=features, start=start, end=end)
    framebank.import_features("v.npz", "store", "colour")


@pytest.mark.parametrize("noise", [0, 0.3, 1])
def test_each_appearance_comes_once_however_long(noise):
    scenes = [("a", 10), ("bird", 4), ("b", 3), ("bird", 5), ("c", 60), ("bird", 90), ("d", 30)]
    fill("store", "words", {"v": edited(*scenes, noise=noise), "other": edited(("a", 20), ("b", 20))})
    hits = framebank.locate("bird", "store", top=20)
    assert spans(hits[:3]) == [(10, 14), (17, 22), (82, 172)]
    assert_disjoint(hits)
    assert framebank.locate("bird", "store", video="v", top=3) == [pytest.approx(hit) for hit in hits[:3]]
    assert framebank.locate("bird", "store", min_score=0.5) == hits[:3]
    assert framebank.locate("giraffe", "store", video="v", min_score=0.5) == []


def test_a_lapse_within_one_shot_does_not_split_an_appearance():
    shot = 1.2 * edited(("bird", 14), noise=0) + word_vector("cage").numpy()
    shot[4:9] -= 0.6 * word_vector("bird").numpy()
    fill("store", "words", {"v": np.concatenate([edited(("a", 10), noise=0), shot, edited(("b", 10), noise=0)])})
    assert spans(framebank.locate("bird", "store", top=1)) == [(10, 24)]


def test_a_video_that_matches_throughout_takes_one_place():
    drift = 0.03 * np.cumsum(np.random.default_rng(0).normal(size=(300, 64)), axis=0)
    weaker = edited(("a", 9), ("bird", 6), ("a", 9), noise=0.7)
    fill("store", "words", {"all": edited(("bird", 300)) + drift / 3, "weaker": weaker})
    assert [hit.video for hit in framebank.locate("bird", "store", top=2)] == ["all", "weaker"]


@pytest.mark.parametrize(
    ("edges", "red", "expected"),
    [
        ([*range(11), 10.1], slice(5, 10), (5, 10)),
        ([0, 0.4, 7, 7.5, 9, 30, 31], slice(2, 4), (7, 9)),
        (100 + np.arange(601) / 30, slice(150, 330), (105, 111)),
        (range(5), slice(2, 3), (2, 3)),
    ],
    ids=["short last row", "keyframes", "every frame", "one second"],
)
def test_times_are_the_rows_own(edges, red, expected):
    features = np.tile(BLUE, (len(edges) - 1, 1))
    features[red] = RED
    import_rows(features, edges[:-1], edges[1:])
    assert spans(framebank.locate("red", "store", top=1)) == [pytest.approx(expected, abs=0.11)]


@pytest.mark.parametrize("sliver", [0, 0.02, 0.1])
def test_a_sliver_does_not_win(sliver):
    edges = [*range(7), 6 + sliver]
    import_rows([RED + GREEN] * 3 + [BLUE] * 3 + [RED], edges[:-1], edges[1:])
    hits = framebank.locate("red", "store")
    assert spans(hits[:1]) == [(0, 3)]
    assert all(hit.end - hit.start >= 1 for hit in hits)


def test_a_row_of_no_length_is_no_hit():
    import_rows([RED], [6.0], [6.0])
    assert framebank.locate("red", "store") == []


def test_rows_that_overlap_give_hits_that_do_not():
    import_rows([BLUE] * 5 + [RED] * 5 + [BLUE] * 5, np.arange(15.0), np.arange(15.0) + 2)
    hits = framebank.locate("red", "store")
    assert spans(hits[:1]) == [(5.5, 10.5)]
    assert_disjoint(hits)


def test_hits_keep_to_the_chosen_shots():
    fill("store", "words", {"v": edited(("bird", 12), ("a", 8))}, rows_per_shot=4)
    hits = framebank.locate("bird", "store", ids=["shotv_1", "shotv_3", "shotv_4"], min_score=0.5)
    assert sorted((hit.id, hit.start, hit.end) for hit in hits) == [("shotv_1", 0, 4), ("shotv_3", 8, 12)]


def test_two_hours_take_little_memory_beside_their_rows():
    times = np.arange(7201.0)
    rows = Rows(np.random.default_rng(0).normal(size=(7200, 512)).astype(np.float16), times[:-1], times[1:])
    rows.features[5000:5007] = 1
    scores = row_scores(Block.of([("v", "v", rows)]), np.ones((1, 512)))[0]
    tracemalloc.start()
    moments = moments_of(rows, scores)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert moments.take(moments.scores.argmax())[:2] == (5000, 5007)
    assert peak_bytes < rows.features.nbytes / 2


def test_sequences_are_found_in_order_and_each_repeat_apart():
    gap = [("x", 20)]
    videos = {
        "twice": edited(("cat", 5), ("dog", 5), *gap, ("cat", 5), ("dog", 5), noise=0.1),
        "far": edited(*gap, ("cat", 5), *gap, ("dog", 5), ("owl", 4), noise=0.1),
        "reversed": edited(("dog", 5), ("cat", 5), *gap, noise=0.1),
    }
    fill("store", "words", videos)

    def found(*then, within=None):
        hits = framebank.locate("cat", "store", then=then, within=within, min_score=0.5)
        return sorted((hit.video, hit.start, hit.end) for hit in hits)

    assert found("dog") == found("dog", within=20) == [("far", 20, 50), ("twice", 0, 10), ("twice", 30, 40)]
    assert found("dog", within=19) == [("twice", 0, 10), ("twice", 30, 40)]
    assert found("dog", "owl") == [("far", 20, 54)]
    assert found("cat") == [("twice", 0, 35)]
    assert found("giraffe") == []


def soft_minimum(scores):
    return -SOFTNESS * math.log(np.mean(np.exp(-np.array(scores) / SOFTNESS)))


@given(st.integers(0, 10**6), st.integers(2, 4), st.sampled_from([0, 3, 10, math.inf]))
def test_sequences_agree_with_brute_force(seed, count, within):
    random, clauses = np.random.default_rng(seed), []
    for _ in range(count):
        edges = np.cumsum(random.integers(1, 8, random.integers(2, 9))).astype(float)
        clauses.append(Moments(edges[:-1], edges[1:], random.uniform(0.1, 0.35, len(edges) - 1)))
    possible = [
        (chain[0][0], chain[-1][1], soft_minimum([score for *_, score in chain]))
        for chain in itertools.product(*(zip(*clause, strict=True) for clause in clauses))
        if all(
            (a[0] + a[1]) / 2 < b[0] and a[1] < (b[0] + b[1]) / 2 and b[0] - a[1] <= within
            for a, b in itertools.pairwise(chain)
        )
    ]
    found = list(zip(*sequences(clauses, within), strict=True))
    assert all(any(np.allclose(hit, chain) for chain in possible) for hit in found)
    assert all(one[1] <= other[0] for one, other in itertools.pairwise(found))
    best_found, best_possible = (max((score for *_, score in chains), default=0) for chains in (found, possible))
    assert best_found >= best_possible - count * NEARLY_AS_GOOD
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("framebank.index.moments.sequences.NEARLY_AS_GOOD", 0)
        assert sequences(clauses, within).scores.max(initial=0) == pytest.approx(best_possible)


@pytest.mark.parametrize(
    "options",
    [{"within": 3}, {"then": "b", "within": -1}, {"then": " "}, {"then": ["b"] * 10}, {"min_score": math.nan}],
)
def test_a_wrong_call_is_refused(options):
    with pytest.raises(UsageError):
        framebank.locate("a", "no store", **options)


@pytest.mark.usefixtures("in_process")
def test_every_hit_is_cut_out_and_listed(here, capsys):
    name = "=a b/é: x"
    video = write_colours(f"videos/{name}.mp4", *["blue"] * 3, *["red"] * 2, *["green"] * 4, *["red"] * 3)
    framebank.extract("videos", "store", model="colour")
    call = ["locate", "red", "--store=store", "--min-score=0.9"]
    app([*call, "--clips=clips", "--json"], standalone_mode=False)
    hits = json.loads(capsys.readouterr().out)
    times = [(hit["start"], hit["end"]) for hit in hits]
    assert sorted(times) == [(3, 5), (9, 12)]
    clips = sorted((here / "clips").iterdir())
    assert [path.name for path in clips] == [f"0{n}_-a-b-é--x_{a}-{b}.mp4" for n, (a, b) in enumerate(times, 1)]
    for path, (start, end) in zip(clips, times, strict=True):
        with av.open(path) as clip:
            assert clip.duration / av.time_base == pytest.approx(end - start, abs=0.2)
            assert all(frame.to_ndarray(format="rgb24")[..., 0].mean() > 240 for frame in clip.decode())

    clips[0].unlink()
    clips[1].write_text("mine")
    with pytest.raises(FramebankError, match="exists"):
        framebank.locate("red", "store", min_score=0.9, clips="clips")
    assert [path.read_text() for path in (here / "clips").iterdir()] == ["mine"]

    for suffix in ("csv", "otio", "edl"):
        app([*call, f"--out=hits.{suffix}"], standalone_mode=False)
    with open("hits.csv", newline="") as file:
        assert [(float(row["start"]), float(row["end"])) for row in csv.DictReader(file)] == times
    rate = float((here / "hits.edl").read_text().split()[2])
    timelines = otio.adapters.read_from_file("hits.otio"), otio.adapters.read_from_file("hits.edl", rate=rate)
    for timeline in timelines:
        ranges = [clip.source_range for clip in timeline.find_clips()]
        seconds = [(span.start_time.to_seconds(), span.end_time_exclusive().to_seconds()) for span in ranges]
        assert np.allclose(seconds, times, atol=0.03)
        assert timeline.duration().to_seconds() == pytest.approx(5, abs=0.03)
    assert timelines[0].find_clips()[0].media_reference.target_url == (here / video).as_uri()


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize("timecode", ["01:02:03:04", "01:02:03;04"])
def test_an_edit_list_counts_from_the_files_timecode(timecode):
    rate = Fraction(30000, 1001)
    with av.open("camera.mov", "w") as file:
        stream = file.add_stream("mpeg4", rate, width=32, height=32)
        stream.metadata["timecode"] = timecode
        for _ in range(60):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8), "rgb24")))
        file.mux(stream.encode())
    framebank.extract("camera.mov", "store", model="colour")
    expected = otio.opentime.from_timecode(timecode, float(rate)).value + 30
    for format, adapter, options in (("otio", "otio_json", {}), ("edl", "cmx_3600", {"rate": float(rate)})):
        text = framebank.edit_list([Hit(1, "camera", "camera", 1, 2)], "store", format)
        [clip] = otio.adapters.read_from_string(text, adapter, **options).find_clips()
        assert (clip.source_range.start_time.value, clip.source_range.duration.value) == (expected, 30)


@needs_shared
@pytest.mark.usefixtures("in_process")
def test_an_edit_list_has_sound_and_names_a_video_whose_file_is_unknown():
    framebank.extract(SHARED / "data/formats/mpeg4.avi", "store", model="colour")
    import_rows([RED], [0], [1])
    hits = [Hit(1, video, video, 0, 1) for video in ("mpeg4", "v")]
    pictures, sounds = otio.adapters.read_from_string(framebank.edit_list(hits, "store")).tracks
    assert [clip.media_reference.is_missing_reference for clip in pictures] == [False, True]
    assert [type(item) for item in sounds] == [otio.schema.Clip, otio.schema.Gap]
    timeline = otio.adapters.read_from_string(framebank.edit_list(hits, "store", "edl"), "cmx_3600", rate=30)
    assert [clip.name for clip in timeline.audio_tracks()[0].find_clips()] == ["mpeg4.avi"]


def test_a_hit_does_not_cross_a_short_shot_that_is_left_out():
    start, shots = np.array([0, 1, 2.3, 3.3]), np.array(["s1", "s1", "s3", "s3"])
    moments = moments_of(Rows(edited(("red", 4)), start, start + 1, shots), np.ones(4))
    assert np.c_[moments.start, moments.end].tolist() == [[0, 2], [2.3, 4.3]]


@pytest.mark.usefixtures("in_process")
def test_a_hit_over_several_shots_names_them_all(here, capsys):
    write_colours("v.mp4", *["blue"] * 3, *["red"] * 6, *["green"] * 3)
    (here / "shots.csv").write_text("video,shot,start,end\nv,a,0,3\nv,b,3,5\nv,c,5,7\nv,d,7,9\nv,e,9,12\n")
    framebank.extract("v.mp4", "store", model="colour", shots="shots.csv")
    red, green = (framebank.locate(text, "store")[0].to_json() for text in ("red", "green"))
    assert (red["start"], red["end"], red["shot"], red["shots"]) == (3, 9, "c", ["b", "c", "d"])
    assert (green["shot"], "shots" in green) == ("e", False)
    for options in ([], ["--format=csv"]):
        app(["locate", "red", "--store=store", "--top=1", *options], standalone_mode=False)
        assert "b to d" in capsys.readouterr().out
    for text in ("red", "green"):
        app(["locate", text, "--store=store", "--top=1", "--out=hits.json"], standalone_mode=False)
    assert framebank.locate("green", "store", top=1)[0].to_json() == json.loads((here / "hits.json").read_text())[0]
