"""A scene is found as readily inside a long video as it is on its own, and length alone earns nothing."""

import numpy as np
import pytest

from framebank.index.scoring import windowing
from framebank.index.scoring.bank import QueryBank
from framebank.index.scoring.rule import Rule, unit_scores
from framebank.pipeline.store.blocks import Block
from framebank.pipeline.store.format.entries import Rows
from tests.rule import normalised, scored

DIM = 128


def block_of(videos, step=1.0):
    times = [step * np.arange(len(rows) + 1) for rows in videos]
    rows = [Rows(rows.astype(np.float16), edges[:-1], edges[1:]) for rows, edges in zip(videos, times, strict=True)]
    return Block.of([(str(number), str(number), video) for number, video in enumerate(rows)])


@pytest.mark.parametrize(("shared", "is_pooled"), [(0, False), (0.4, True)])
def test_long_and_short_videos_share_the_first_hits(shared, is_pooled):
    """Texts and rows are centred, as LAFF's are, or have a direction in common and are pooled, as TeachCLIP's are."""
    random, common = np.random.default_rng(0), shared * np.eye(DIM)[0]

    def directions(*shape):
        return normalised(random.normal(size=(*shape, DIM)))

    topics = directions(400)
    clips = normalised(topics[:, None] + 0.3 * directions(400, 12)) + common
    texts = normalised(topics + 3.5 * directions(5, 400)).reshape(-1, DIM) + common
    # Every second clip is cut in two, and the pieces make four videos of ten minutes.
    long_videos = random.permutation(clips[::2].reshape(-1, 6, DIM)).reshape(4, -1, DIM)
    short_videos = clips[1::2].mean(1, keepdims=True) if is_pooled else clips[1::2]
    rule = Rule("blend", QueryBank(directions(500) + common, is_pooled=is_pooled))
    first_hits = unit_scores(block_of([*long_videos, *short_videos]), texts, rule).argmax(1)
    assert 0.4 < (first_hits < len(long_videos)).mean() < 0.6


@pytest.mark.parametrize(("pool", "is_pooled"), [("blend", False), ("blend", True), ("peak", True)])
@pytest.mark.parametrize(("vectors", "step"), [(1, 1.0), (3, 1.0), (1, 0.25), (1, 40.0)])
def test_scores_follow_the_rule_at_any_length(monkeypatch, pool, is_pooled, vectors, step):
    monkeypatch.setattr(windowing, "WINDOWS_AT_ONCE", 3)
    random = np.random.default_rng(1)
    bank, query = random.normal(size=(500, DIM)), random.normal(size=DIM)
    block = block_of([random.normal(size=(rows, vectors * DIM)) for rows in (1, 200, 2, 32, 33, 3, 129)], step)
    expected = [scored(*rows[:3], query, pool, bank, is_pooled=is_pooled)[0] for _, _, rows in block]
    scores = unit_scores(block, query[None], Rule(pool, QueryBank(bank, is_pooled=is_pooled)))
    assert scores[0] == pytest.approx(expected, abs=2e-6)


@pytest.mark.parametrize("vectors", [1, 3])
def test_a_still_picture_scores_the_same_however_long_it_is_shown(vectors):
    random = np.random.default_rng(2)
    picture, bank = random.normal(size=(1, vectors * DIM)), QueryBank(random.normal(size=(500, DIM)), is_pooled=True)
    block = block_of([picture.repeat(seconds, 0) for seconds in (2, 32, 33, 600)])
    scores = unit_scores(block, random.normal(size=(5, DIM)), Rule("blend", bank))
    assert np.ptp(scores, axis=1).max() < 1e-6
