"""How `locate` saves work: by its kernel, by dividing videos together, and by passing most of them over."""

import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import framebank
from framebank.errors import FramebankError
from framebank.heads.datasets.moments import Moment
from framebank.heads.moments.task import by_video
from framebank.index.moments import choosing, locating, loops
from framebank.index.moments.appearances import appearances, once_each
from framebank.index.moments.segments import Segmenter
from framebank.index.scoring import timelines
from framebank.index.scoring.exact import Scanner
from framebank.index.scoring.timelines import Timelines
from framebank.index.search.library import Library
from framebank.jobs.evaluating.zero_shot import zero_shot_candidates
from framebank.pipeline.store.format.entries import Rows
from tests.heads.world import with_moments
from tests.index.moments.test_appearances import edited
from tests.index.moments.test_locating import SMALL_SETTINGS
from tests.indexes import use_the_index
from tests.stores import fill

pytestmark = pytest.mark.usefixtures("here")


def made_up(random, count, row_seconds, noise, dim=21):
    """Scenes with uneven rows, a gap now and then and a row of zeros, and scores that follow the pictures."""
    scenes = np.cumsum(random.random(count) < 0.05)
    features = random.normal(size=(count + 1, dim))[scenes] + noise * random.normal(size=(count, dim))
    features[random.integers(count)] = 0
    seconds = row_seconds * random.uniform(0.6, 1.4, count)
    end = np.cumsum(seconds + 2 * (random.random(count) < 0.02))
    return Rows(features.astype(np.float16), end - seconds, end), 0.03 * features[:, 0]


def plain_costs(rows, scores):
    """Return the cost of each run of up to 48 rows of at least a step each, straight from its definition."""
    features, seconds = rows.features.astype(float), rows.end - rows.start
    pictures = features / np.maximum(np.linalg.norm(features, axis=1, keepdims=True), 1e-12)
    differences = 1 - (pictures[1:] * pictures[:-1]).sum(1), np.abs(np.diff(scores))
    picture_noise, score_noise = (np.quantile(values, 0.25, method="lower") for values in differences)
    points, costs = np.c_[6**0.5 * pictures, 0.15**0.5 * scores / np.hypot(score_noise / 0.45, 0.01)], {}
    for first, stop in itertools.combinations(range(len(scores) + 1), 2):
        segment, weights = points[first:stop], seconds[first:stop]
        if stop - first <= 48 and (rows.start[first + 1 : stop] - rows.end[first : stop - 1] < 0.5).all():
            deviation = weights @ np.square(segment - np.average(segment, 0, weights)).sum(1)
            costs[first, stop] = deviation + 18 / weights.sum() + 0.055 * weights.sum() ** 2 + 6 * picture_noise
    return costs


@pytest.mark.slow
@settings(max_examples=25, deadline=None)
@given(st.integers(0, 10**6), st.sampled_from([0.42, 1, 4]), st.sampled_from([0, 0.3, 5]), st.booleans())
def test_the_cuts_are_the_cheapest_of_all(seed, row_seconds, noise, has_kernel):
    rows, scores = made_up(np.random.default_rng(seed), 56, row_seconds, noise)
    costs, least = plain_costs(rows, scores), np.append(0, np.full(56, np.inf))
    for (first, stop), cost in costs.items():
        least[stop] = min(least[stop], least[first] + cost)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loops, "kernel", loops.kernel if has_kernel else None)
        cuts = Segmenter(Timelines.of([("v", rows, scores[None])])).cuts(scores).tolist()
    assert sum(costs[run] for run in itertools.pairwise([*cuts, 56])) == pytest.approx(least[-1], rel=1e-5)


@settings(max_examples=25, deadline=None)
@given(st.integers(0, 10**6), st.booleans(), st.booleans())
def test_a_video_has_the_same_moments_alone_and_among_others(seed, has_shots, has_kernel):
    random, videos = np.random.default_rng(seed), []
    for count in random.permutation([1, 2, 3, 20, 60, 300]):
        rows, scores = made_up(random, count, random.choice([0.04, 0.3, 1, 5]), random.choice([0.1, 3]))
        shots = np.cumsum(random.random(count) < 0.1).astype(str) if has_shots else None
        videos.append(("v", rows._replace(shots=shots), np.stack([scores, -scores])))

    def divided(videos):
        found = appearances(Timelines.of(videos))
        return [np.array(once_each(moments)).tolist() for clauses in found for moments in clauses]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loops, "kernel", loops.kernel if has_kernel else None)
        assert divided(videos) == [moments for video in videos for moments in divided([video])]


@pytest.mark.skipif(not loops.kernel, reason="the machine cannot run the kernel, or it was not built")
@pytest.mark.parametrize(("dim", "lags"), [(3, 2), (21, 5), (64, 48)])
def test_the_kernel_does_what_numpy_does(monkeypatch, dim, lags):
    random = np.random.default_rng(0)
    features, numbers = made_up(random, 700, 1, 1, dim)[0].features, np.flatnonzero(random.random(700) < 0.9)
    # Whole numbers, so that there are ties.
    costs, values = random.integers(9, size=(lags, 300)).astype(np.float32), random.integers(9, size=300) / 1
    after_gap = random.random(300) < 0.03

    def results():
        cosines = loops.neighbour_cosines(features, numbers, lags)
        return cosines, loops.cheapest_cuts(costs, after_gap), loops.peaks(values, values - 3, after_gap)

    with pytest.raises(ValueError, match="do not fit"):
        loops.neighbour_cosines(features, np.array([700]), lags)
    with_kernel = results()
    monkeypatch.setattr(loops, "kernel", None)
    for found, expected in zip(with_kernel, results(), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("rows_per_shot", [None, 4])
def test_few_videos_are_divided_and_the_index_finds_what_scoring_every_row_does(monkeypatch, rows_per_shot):
    videos = {
        f"v{n}": edited((f"x{n}", 8), ("bird" if n % 8 == 0 else f"y{n}", 4), (f"z{n % 5}", 8), seed=n)
        for n in range(600)
    }
    fill("store", "words", videos, rows_per_shot)
    store, divided, scans, scan = framebank.open("store"), [], [], Scanner.video_scores
    monkeypatch.setattr(locating, "appearances", lambda batch: divided.extend(batch.videos) or appearances(batch))
    monkeypatch.setattr(Scanner, "video_scores", lambda *arguments: scans.append(1) or scan(*arguments))
    some = [f"shotv{n}_3" if rows_per_shot else f"v{n}" for n in range(0, 600, 2)] + list(videos)[1::2]
    calls = [{"top": 3}, {"min_score": 0.7}, {"then": "z1", "min_score": 0.7}, {"top": 3, "ids": some}]

    def found():
        for options, most in zip(calls, (40, 75, 15, 40), strict=True):
            divided.clear()
            yield store.locate("bird", **options)
            assert 0 < len(divided) <= most

    expected = list(found())
    assert [len(hits) for hits in expected] == [3, 75, 15, 3]
    each = [hit for video in list(videos)[::8] for hit in store.locate("bird", video=video, top=1)]
    assert expected[1] == sorted(each, reverse=True)

    framebank.build_index("store")
    assert list(found()) == expected
    assert len(scans) == 2 * len(calls)
    use_the_index(monkeypatch)
    monkeypatch.setattr(choosing, "VALUES_TO_SCAN", 0)
    monkeypatch.setattr(choosing, "FIRST_DEPTH", 40)
    assert list(found()) == expected
    assert len(scans) == 2 * len(calls)
    assert store.locate("bird", top=2000) == store.locate("bird", top=2000, ids=list(videos))
    assert len(scans) > 2 * len(calls)
    fill("store", "words", {"new": edited(("a", 5), ("bird", 5), noise=0)}, rows_per_shot)
    assert store.locate("bird")[0].video == "new"


def test_a_handle_keeps_the_latest_long_videos_and_serves_none_that_has_changed(monkeypatch):
    monkeypatch.setattr(timelines, "KEPT_ROWS", 2500)
    fill("store", "words", {name: edited(("a", 600), ("bird", 9), ("cat", 600), seed=ord(name)) for name in "xyz"})
    store, made, make = framebank.open("store"), [], Segmenter.__init__
    expected = {call: framebank.locate(call[0], "store", video=call[1]) for call in itertools.product("ab", "xyz")}
    monkeypatch.setattr(Segmenter, "__init__", lambda *arguments: made.append(1) or make(*arguments))
    for text, video, count in zip("aabaaba", "xyxzxyy", (1, 2, 2, 3, 3, 4, 4), strict=True):
        assert store.locate(text, video=video) == expected[text, video]
        assert len(made) == count

    [shard] = Path("store").glob("*/*.h5")
    data = bytearray(shard.read_bytes())
    data[data.index(store["words"]["y"].features[5].tobytes())] ^= 1
    shard.write_bytes(data)
    with pytest.raises(FramebankError, match="checksum"):
        store.locate("bird", video="y")
    fill("store", "words", {"y": edited(("a", 300), ("bird", 9), ("cat", 900))})
    assert store.locate("bird", video="y")[0][3:5] == (300, 309)


@pytest.mark.slow
def test_a_handle_loads_a_moment_head_once_and_again_when_it_is_replaced(here, monkeypatch):
    with_moments("store", here / "train.csv", count=12)
    store, loaded, load = framebank.open("store"), [], locating.load_moment_head
    monkeypatch.setattr(locating, "load_moment_head", lambda *arguments: loaded.append(1) or load(*arguments))
    for epochs in (1, 2):
        framebank.train("mgqp", "store", "train.csv", f"new{epochs}", settings=SMALL_SETTINGS | {"epochs": epochs})
        shutil.rmtree("head", ignore_errors=True)
        Path(f"new{epochs}").rename("head")
        expected = framebank.locate("w1", "store", head="head")
        loaded.clear()
        assert store.locate("w1", head="head") == store.locate("w1", head="head") == expected
        assert len(loaded) == 1


def test_evaluation_measures_the_very_moments_that_locate_finds():
    videos = {f"v{n}": edited(("a", 3 + n), ("bird", 5), ("cat", 4), seed=n) for n in range(40)}
    fill("store", "words", videos)
    texts = {video: ["bird", "cat", video][: 1 + n % 3] for n, video in enumerate(videos)}
    moments = [Moment(video, text, [(0, 1)]) for video in videos for text in texts[video]]
    space, store = Library("store").feature_space(None), framebank.open("store")
    annotated = by_video(space.feature, moments)
    asked = [moment for video in annotated for moment in video.moments]
    for moment, (spans, scores) in zip(asked, zero_shot_candidates(space, annotated), strict=True):
        hits = store.locate(moment.text, video=moment.video, top=100)
        expected = sorted((hit.start, hit.end, hit.score) for hit in hits)
        np.testing.assert_allclose(np.c_[spans, scores], expected, atol=1e-6)
