"""Moments that a picture and words give together."""

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from framebank.index.fusion.evidence import CLEAR_EVIDENCE
from framebank.index.fusion.fusing import with_bonuses
from framebank.index.moments.appearances import Moments, appearances, size_of
from framebank.index.moments.best_hits import BestHits
from framebank.index.moments.choosing import batches, chosen_timelines
from framebank.index.moments.sequences import SOFTNESS, sequences
from framebank.index.scoring.hits import Hit
from framebank.index.scoring.timelines import Timelines
from framebank.index.search.places import FIRST_PLACES, NEAR_SECONDS, Places, by_rank, by_video
from framebank.index.search.same_moment import Stage, scored_pieces
from framebank.index.search.spaces import Embedded, Space
from framebank.pipeline.store.video_ids import digests_of


def add_at_words(space: Space, texts: Embedded, places: Places, best: BestHits) -> None:
    """Add to the best hits the moments, or the sequences that begin, where the asked words are."""
    query, (ids,) = best.query, places.ids_by_feature
    found = places.found(query.asked, FIRST_PLACES)
    if not found.ceiling and len(query.texts) == query.has_first_text:
        for hit in _first_parts(space, texts, places, found.places):
            best.keep(hit)
        return
    of_videos = by_video(found.places)
    chosen = chosen_timelines(space, texts, ids, best) if found.ceiling else _timelines(space, texts, ids, of_videos)
    for timelines in chosen:
        best.untimed.update(itertools.compress(timelines.videos, ~timelines.have_times))
        if found.ceiling:
            firsts = places.all_in(query.asked, timelines.videos)
        else:
            firsts = [place for video in timelines.videos for place in of_videos[video]]
        firsts = _first_parts(space, texts, places, firsts) if query.has_first_text else places.as_moments(firsts)
        if len(query.texts) > query.has_first_text:
            _add_sequences(timelines, by_video(firsts), best)
        else:
            for hit in firsts:
                best.keep(hit)


def clear_places(places: Places, text: str) -> list[Hit]:
    """Return the places whose words speak clearly for a plain text, scored by their evidence."""
    return places.evidence(text, every_place=True, least=CLEAR_EVIDENCE)


def blended(space: Space, text: Embedded | None, hits: list[Hit], clear: list[Hit], weight: float) -> list[Hit]:
    """Add `clear_places` to the moments of the picture, with the bonus of a search. Of two that overlap, one stays.

    One video's scores may hardly differ, so the bonus is at least of the size of a good score.
    """
    near = [place._replace(start=place.start - NEAR_SECONDS, end=place.end + NEAR_SECONDS) for place in clear]
    seen = space.span_scores(text, "blend", near) if text else np.full(len(clear), -np.inf)
    leader = max((hit.score for hit in hits), default=-math.inf)
    evidence = np.array([[*(place.score for place in clear), 0]])
    scores = with_bonuses(np.append(seen, leader), evidence, np.array([weight]), size_of(0.0)).tolist()
    placed = apart(place._replace(score=score) for place, score in zip(clear, scores, strict=False))
    of_videos, kept, beaten = by_video(placed), [], set[Hit]()
    for hit in hits:
        there = [place for place in of_videos.get(hit.video, ()) if place.start < hit.end and hit.start < place.end]
        if not there or there[0].score < hit.score:
            kept.append(hit._replace(passages=there[0].passages) if there else hit)
            beaten.update(there)
    return sorted([*kept, *(place for place in placed if place not in beaten)], key=by_rank)


def apart(hits: Iterable[Hit]) -> list[Hit]:
    """Return the hits that overlap no better one that is kept, best first."""
    kept, spans_by_video = [], dict[str, list[tuple[float, float]]]()
    for hit in sorted(hits, key=by_rank):
        spans, span = spans_by_video.setdefault(hit.video, []), (hit.start, hit.end)
        position = bisect.bisect(spans, span)
        neighbours = [*spans[max(0, position - 1) : position], span, *spans[position : position + 1]]
        if all(one[1] <= other[0] and one != other for one, other in itertools.pairwise(neighbours)):
            spans.insert(position, span)
            kept.append(hit)
    return kept


def _first_parts(space: Space, texts: Embedded, places: Places, found: Sequence[Hit]) -> list[Hit]:
    """Return each place's best piece, scored for the first text."""
    best: dict[int, Hit] = {}
    for piece in scored_pieces(places, found, [Stage(space, texts.take(slice(1)), "blend", 1.0)]):
        best.setdefault(piece.place, piece.hit)
    return apart(best.values())


def _timelines(space: Space, texts: Embedded, ids: frozenset[str] | None, videos: Iterable[str]) -> Iterator[Timelines]:
    names = list(videos)
    row_counts = np.append(space.feature.row_counts, 0)[space.feature.numbers_of_ids(digests_of(names))]
    for batch in batches(row_counts):
        if (timelines := space.timelines(texts, names[batch], None if ids is None else space.selection(ids))).videos:
            yield timelines


def _add_sequences(timelines: Timelines, firsts: dict[str, list[Hit]], best: BestHits) -> None:
    """Add the sequences that begin with one of a video's `firsts`, and go on with the other texts."""
    query = best.query
    timelines = timelines.only(timelines.have_times & np.array([video in firsts for video in timelines.videos], bool))
    for number, (video, clauses) in enumerate(zip(timelines.videos, appearances(timelines), strict=True)):
        hits = sorted(apart(firsts[video]), key=lambda hit: hit.start)
        first = Moments(*np.array([(hit.start, hit.end, hit.score) for hit in hits]).T)
        moments = sequences([first, *clauses[query.has_first_text :]], query.within)
        if not query.has_first_text:
            # A part that is only words scores far above a picture, and must not lift the soft minimum of the others.
            moments = moments._replace(scores=moments.scores - SOFTNESS * math.log(1 + 1 / len(clauses)))
        best.add(video, timelines.rows_of(number), moments, {hit.start: hit.passages for hit in hits})
