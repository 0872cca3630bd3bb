"""Moments that words alone give. This module imports no torch."""

from collections.abc import Iterable

from framebank.errors import FramebankError
from framebank.index.moments.query import MomentQuery
from framebank.index.scoring.hits import Hit
from framebank.index.search.word_ranking import WordRanker


def word_moments(
    ranker: WordRanker, query: MomentQuery, video: str | None = None, ids: Iterable[str] | None = None
) -> list[Hit]:
    """Return the best places of the asked words, or else of the query's one text, in one video, in `ids`, or all."""
    store = ranker.words.store
    if len(query.texts) > (not query.asked):
        raise ranker.refusal(store)
    if video and not store.has_video(video):
        raise FramebankError(f"{store.path}: has no video {video!r}")
    places = ranker.words.among([video] if video else ids, ranker.searched)
    places.check(query.asked)
    return places.best(query.asked or query.texts[0], query.top, every_place=True, min_score=query.min_score)
