"""Asking a user's scorer, and turning its hits into scores of the videos or shots that are searched."""

import math
import numbers
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from framebank.errors import FramebankError
from framebank.index.fusion.list_scorers import ListScorer, scaled
from framebank.index.scoring.hits import Hit, Matches
from framebank.index.search.scorer import Scorer, is_finite_from_zero, name_of


def listed_by(scorer: Scorer, store: str, texts: Sequence[str], units_of: Callable[[set[str]], Matches]) -> ListScorer:
    """Ask a user's scorer about each text, and return its answers in the form that the fusion loop takes.

    `units_of` gives those of some videos, or of their shots, that the search may return, each with its whole span.
    Other hits are dropped before scaling, so that a removed or excluded video does not set the scale.
    """
    answers = [_checked_hits(scorer, store, text) for text in texts]
    units, positions_by_video = units_of({hit.video for hits in answers for hit in hits}), defaultdict(list)
    for position, video in enumerate(units.videos.tolist()):
        positions_by_video[video].append(position)
    positions = {video: np.array(found) for video, found in positions_by_video.items()}
    proposals = [_best_by_unit(hits, units, positions) for hits in answers]
    # The 0 of "no match" is scaled too, so that the weakest hit, or a lone one, still gains something.
    scores = [{None: 0.0, **dict(zip(matches.keys.tolist(), matches.scores, strict=True))} for matches in proposals]
    return ListScorer(proposals, list(map(scaled, scores)), lambda matches: matches.keys)


def _checked_hits(scorer: Scorer, store: str, text: str) -> list[Hit]:
    """Return a scorer's hits that score above 0, or raise an error that names the scorer if any is faulty."""
    answer: object = scorer.search(store, text)
    who = f"{name_of(scorer)}: for the query {text[:200]!r}"
    if not isinstance(answer, Iterable) or isinstance(answer, Hit | str | Mapping):
        raise FramebankError(f"{who} it gave {answer!r:.200}, which is not a list of hits")
    hits = list(answer)
    for hit in hits:
        if fault := _fault_of(hit):
            raise FramebankError(f"{who} it gave {hit!r:.200}, {fault}")
    return [hit for hit in hits if hit.score > 0]


def _fault_of(hit: object) -> str | None:
    if not isinstance(hit, Hit):
        return "which is not a `Hit`"
    if not all(isinstance(name, str) for name in hit.key):
        return "whose video and shot must be ids, as strings"
    if not is_finite_from_zero(hit.score):
        return "whose score must be a finite number from 0 up"
    span: tuple[object, object] = hit.start, hit.end
    has_no_span = all(isinstance(seconds, numbers.Real) and math.isnan(seconds) for seconds in span)
    if not (has_no_span or (all(map(is_finite_from_zero, span)) and hit.start <= hit.end)):
        return "whose start and end must be seconds from 0 up, in that order, or both be left out"
    return None


def _best_by_unit(hits: list[Hit], units: Matches, positions: Mapping[str, np.ndarray]) -> Matches:
    """Return the units that the hits count for, each with the score and span of its best hit.

    `positions` has each video's positions in `units`. Of hits with equal scores, the first counts.
    """
    best: dict[int, tuple[float, float, float]] = {}
    for hit in sorted((hit for hit in hits if hit.video in positions), key=lambda hit: hit.score, reverse=True):
        for position, start, end in _units_of_hit(hit, units, positions[hit.video]):
            best.setdefault(position, (hit.score, start, end))
    scores, starts, ends = np.array(list(best.values()), float).reshape(-1, 3).T
    return units.take(np.array(list(best), int))._replace(scores=scores, start=starts, end=ends)


def _units_of_hit(hit: Hit, units: Matches, positions: np.ndarray) -> Iterator[tuple[int, float, float]]:
    """Yield those of a video's units that a hit counts for, each with the hit's span inside it, or else NaN."""
    if units.shots[positions[0]] is None:
        yield int(positions[0]), hit.start, hit.end
        return
    start, end = np.maximum(units.start[positions], float(hit.start)), np.minimum(units.end[positions], float(hit.end))
    # A span that only touches a shot is outside it, unless the span is an instant.
    is_outside = start > end if hit.start == hit.end else start >= end
    counts = units.shots[positions] == hit.id if hit.is_shot else ~is_outside
    start[is_outside] = end[is_outside] = np.nan
    yield from zip(*(column[counts].tolist() for column in (positions, start, end)), strict=True)
