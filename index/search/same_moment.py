"""A picture where words are said or written: the words choose the places, and the rows there are scored."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from framebank.index.fusion.fusing import fused
from framebank.index.scoring.hits import Hit
from framebank.index.scoring.rule import PENALISED_POOLS
from framebank.index.scoring.windows import CELL_SECONDS
from framebank.index.search.asked_words import AskedWords
from framebank.index.search.places import FIRST_PLACES, GROWTH, NEAR_SECONDS, Places, best_of_each, by_rank
from framebank.index.search.shot_spans import ShotSpans
from framebank.index.search.spaces import Embedded, Space

# What a place loses for each unit that its words' score is below 1, which is about the range of a model's scores.
_LOSS_OF_WORDS = 0.2
# What a shot loses for each second between it and the words.
_LOSS_PER_SECOND = 0.005
_FIRST_PICTURES = 16
# An index ranks windows, whose best rows score up to about this much more.
_INDEX_MARGIN, _FIRST_PICTURES_OF_INDEX = 0.02, 256


class Stage(NamedTuple):
    """A space with one query in it, its pooling rule, its weight, and those of the selected ids that it has."""

    space: Space
    query: Embedded
    pool: str
    weight: float
    ids: frozenset[str] | None = None
    exact: bool = False


class Piece(NamedTuple):
    """A place, or its part in one shot or in one stretch of a line that stays long."""

    place: int
    """The number of the place."""
    hit: Hit
    """Its span is that of the words. Its score is 0 or less, and is added to the picture's."""
    seen: Hit
    """Its span is that of the rows to score."""


def best_at_words(places: Places, asked: AskedWords, stages: Sequence[Stage], top: int) -> list[Hit]:
    """Return the `top` videos or shots whose picture matches best where the words are.

    Rare words give all their places. Common ones are looked for in the videos with the best rows, until no other video
    can be better. Both ways go deeper in turn, so the cheaper one ends the search.
    """
    depth, picture_depth, seen, gathered = FIRST_PLACES, max(2 * top, _FIRST_PICTURES), set[str](), list[Hit]()
    while (found := places.found(asked, depth)).ceiling:
        videos, ceiling = _best_by_picture(stages, picture_depth)
        gathered += places.all_in(asked, videos - seen)
        seen |= videos
        hits = best_of_each(piece.hit for piece in scored_pieces(places, gathered, stages))[:top]
        best_words = max((place.score for place in found.places), default=0)
        ceiling -= _LOSS_OF_WORDS * (1 - max(best_words, found.ceiling))
        if ceiling == -math.inf or (len(hits) == top and hits[-1].score >= ceiling):
            return hits
        depth, picture_depth = GROWTH * depth, GROWTH * picture_depth
    return best_of_each(piece.hit for piece in scored_pieces(places, found.places, stages))[:top]


def scored_pieces(places: Places, found: Sequence[Hit], stages: Sequence[Stage]) -> list[Piece]:
    """Cut places into pieces, and return those that have rows, best first. No score exceeds that of the best row."""
    found = places.as_moments(found)
    shots = places.shots_of(found)
    pieces = [
        piece
        for number, place in enumerate(found)
        for piece in _pieces(number, place, shots.get(place.video))
        if places.has(piece.hit)
    ]
    if not pieces:
        return []
    spans = [piece.seen for piece in pieces]
    table = np.array([stage.space.span_scores(stage.query, stage.pool, spans) for stage in stages])
    scores = fused(table, np.array([stage.weight for stage in stages])).tolist()
    scored = (
        piece._replace(hit=piece.hit._replace(score=piece.hit.score + score))
        for piece, score in zip(pieces, scores, strict=True)
        if score > -math.inf
    )
    return sorted(scored, key=lambda piece: (by_rank(piece.hit), piece.hit.key, piece.hit.start))


def _pieces(number: int, place: Hit, shots: ShotSpans | None) -> list[Piece]:
    start, end = place.start - NEAR_SECONDS, place.end + NEAR_SECONDS
    units: list[tuple[str | None, float, float]] = [(None, -math.inf, math.inf)]
    if shots is not None:
        is_near = shots.overlaps(start, end) > 0
        units = list(zip(*(column[is_near].tolist() for column in shots), strict=True))
    pieces = []
    for shot, unit_start, unit_end in units:
        first, last = max(place.start, unit_start), min(place.end, unit_end)
        loss = _LOSS_OF_WORDS * (1 - place.score) + _LOSS_PER_SECOND * max(0, first - last)
        if first >= last and shot is not None and not unit_start <= place.start < unit_end:
            first, last = max(start, unit_start), min(end, unit_end)
        count = max(1, math.ceil((last - first) / CELL_SECONDS))
        for span in itertools.pairwise(first + (last - first) * n / count for n in range(count + 1)):
            hit = Hit.of(place.video, -loss, *span, shot)._replace(passages=place.passages)
            near = max(span[0] - NEAR_SECONDS, start, unit_start), min(span[1] + NEAR_SECONDS, end, unit_end)
            pieces.append(Piece(number, hit, Hit.of(place.video, 0, *near)))
    return pieces


def _best_by_picture(stages: Sequence[Stage], depth: int) -> tuple[set[str], float]:
    """Return the videos that have each stage's best rows, and a score that no other exceeds: -inf if there is none."""
    videos, ceilings, are_all = set[str](), [], True
    for space, query, pool, _, ids, exact in stages:
        count, margin = max(depth, _FIRST_PICTURES_OF_INDEX), _INDEX_MARGIN
        if exact or not space.uses_index(query, count, pool, ids):
            count, margin, pool = depth, 0, "row" if pool in PENALISED_POOLS else "max"
        (matches,) = space.best(query, count, pool, ids, exact=not margin)
        videos.update(matches.videos.tolist())
        ceilings.append(float(matches.scores.min(initial=1)) + margin)
        are_all &= len(matches.scores) < count
    return videos, -math.inf if are_all else float(np.dot(ceilings, [stage.weight for stage in stages]))
