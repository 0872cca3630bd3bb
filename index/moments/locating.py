"""Finding the moments that match a text, or a sequence of texts."""

import itertools
import logging
import os
import weakref
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from framebank.arguments import StrPath
from framebank.errors import FramebankError, UsageError
from framebank.heads.folder import Card, read_card
from framebank.heads.moments.head import MomentHead, load_moment_head
from framebank.heads.moments.spans import suppressed
from framebank.heads.moments.timed_rows import TimedRows
from framebank.index.moments.appearances import Moments, appearances, once_each, size_of
from framebank.index.moments.best_hits import BestHits
from framebank.index.moments.choosing import chosen_timelines
from framebank.index.moments.query import MomentQuery
from framebank.index.moments.sequences import ceilings_of, sequences
from framebank.index.moments.with_words import add_at_words, blended, clear_places
from framebank.index.moments.word_moments import word_moments
from framebank.index.scoring.checks import MAX_TOP
from framebank.index.scoring.hits import Hit
from framebank.index.scoring.timelines import Timelines
from framebank.index.search.library import Library
from framebank.index.search.spaces import Embedded, Space
from framebank.index.search.word_ranking import WordRanker
from framebank.pipeline.queries.encoders import text_side_of
from framebank.pipeline.store.feature import Feature, some_of
from framebank.spelling import option
from framebank.system.devices import default_device

log = logging.getLogger("framebank")

_MIN_VIDEOS_FOR_HEAD, _MAX_VIDEOS_FOR_HEAD = 10, 1000
_LOWEST_SCORE = -2.0

_heads = weakref.WeakKeyDictionary[Library, dict[str, tuple[Card, MomentHead]]]()


class Locator:
    """Finds moments in a store's videos, with a trained head or else zero-shot, and by their words."""

    def __init__(self, library: Library, model: str | None, head: StrPath | None) -> None:
        if model and head:
            raise UsageError(f"a head names its own feature; leave out {option('model')}")
        self._library = library
        self._space: Space | None = None
        self.head: MomentHead | None = None
        if head:
            card, self.head = _loaded_head(library, head)
            self._space = library.feature_space(card.features[0].found_in(library.store, head).name)
        elif model or not library.has_only_words:
            self._space = library.feature_space(model)
            if not (self._space.has_text_side or library.words):
                text_side_of(self._space.feature)

    @property
    def space(self) -> Space:
        """The space of the pictures. It raises if the store has only words."""
        if self._space is None:
            raise WordRanker.refusal(self._library.store)
        return self._space

    @property
    def has_pictures(self) -> bool:
        """Whether a text can be compared with rows. If not, only words are found."""
        return bool(self.head or (self._space and self._space.has_text_side))

    @property
    def features(self) -> list[Feature]:
        """The features whose videos can be hits."""
        return [*self._searched, *self._library.words.features]

    @property
    def _searched(self) -> list[Feature]:
        return [self._space.feature] if self._space else []

    def find(
        self,
        query: MomentQuery,
        video: str | None = None,
        ids: Iterable[str] | None = None,
        texts: Embedded | None = None,
    ) -> list[Hit]:
        """Return the best moments of one video, or else of the videos and shots in `ids`, or else of the store.

        `texts` are the embeddings of the query's texts in the locator's space, if the caller has them already.
        """
        words, is_plain = self._library.words, not query.asked and len(query.texts) == 1
        if self.head and query.asked:
            raise UsageError(f"a moment head chooses its own spans; leave out {option('head')} or {query.asked.option}")
        if not query.texts or (is_plain and query.word_weight and not self.has_pictures):
            return word_moments(WordRanker(words, query.asked, self._searched), query, video, ids)
        if video and not any(video in feature for feature in self.features):
            raise FramebankError(f"{self.space.feature.folder}: has no video {video!r}")
        if not (words or query.asked):
            return self._by_picture(query, video, ids, texts)
        places = words.among([video] if video else ids, self._searched)
        if query.asked:
            places.check(query.asked)
            add_at_words(self.space, texts or self.space.encode(query.texts), places, best := BestHits(query))
            return self._ranked(best)
        clear = []
        if is_plain and query.word_weight:
            places.check(query.asked)
            clear = clear_places(places, query.texts[0])
        (held,) = places.ids_by_feature
        deeper = replace(query, top=min(query.top + 2 * len(clear), MAX_TOP))
        hits = [] if held == frozenset() else self._by_picture(deeper, video, held, texts)
        hits = self.with_words(query.texts[0], hits, clear, query.word_weight, texts)
        return [hit for hit in hits if hit.score >= query.min_score][: query.top]

    def with_words(
        self, text: str, hits: list[Hit], clear: list[Hit], weight: float, embedded: Embedded | None = None
    ) -> list[Hit]:
        """Return the moments of the picture together with a text's `clear_places`, best first."""
        if not clear:
            return hits
        embedded = embedded or (self.space.encode([text]) if self.space.has_text_side else None)
        return blended(self.space, embedded, hits, clear, weight)

    def _by_picture(
        self, query: MomentQuery, video: str | None, ids: Iterable[str] | None, texts: Embedded | None
    ) -> list[Hit]:
        space, best = self.space, BestHits(query)
        if self.head and video:
            self._with_head(self.head, query, {video: None}, best)
        elif self.head:
            self._with_head(self.head, query, self._best_videos(texts or space.encode(query.texts), query, ids), best)
        else:
            texts = texts or space.encode(query.texts)
            chosen = [space.timelines(texts, [video])] if video else chosen_timelines(space, texts, ids, best)
            for timelines in chosen:
                _add_zero_shot(timelines, query, best)
        return self._ranked(best)

    def _ranked(self, best: BestHits) -> list[Hit]:
        hits = best.ranked()
        if best.untimed:
            problem = f"{self.space.name}: the times of its rows are unknown for {some_of(best.untimed)}"
            if not hits:
                raise FramebankError(f"{problem}; import them with {option('fps')}")
            log.warning("%s. They are left out", problem)
        return hits

    def _best_videos(self, texts: Embedded, query: MomentQuery, ids: Iterable[str] | None) -> dict[str, float | None]:
        """Choose the videos for a head to look in, and return each one's mean search score for the texts."""
        count = min(max(query.top, _MIN_VIDEOS_FOR_HEAD), _MAX_VIDEOS_FOR_HEAD)
        proposed = self.space.best(texts, count, "blend", ids, exact=False)
        videos = sorted({hit.video for matches in proposed for hit in matches.hits(count)})
        return dict(zip(videos, self.space.table(texts, videos, "blend").mean(0).tolist(), strict=True))

    def _with_head(
        self, head: MomentHead, query: MomentQuery, video_scores: dict[str, float | None], best: BestHits
    ) -> None:
        """Add the head's moments of these videos to the best hits.

        A head finds a moment in any video, so its scores do not compare between videos. Where a video has a search
        score, its best moment gets that, and its other moments less.
        """
        for video, video_score in video_scores.items():
            rows = self.space.feature[video]
            if not rows.has_times:
                best.untimed.add(video)
                continue
            clauses = []
            for spans, scores in head.candidates([(TimedRows.of(rows, self.space.dim), query.texts)]):
                # The clauses of a sequence are chosen from all moments that do not overlap.
                nms, count = (0, len(scores)) if len(query.texts) > 1 else (head.settings.nms, query.top)
                kept = sorted(suppressed(spans, scores, nms, count), key=lambda position: spans[position, 0])
                clauses.append(Moments(spans[kept, 0], spans[kept, 1], scores[kept].astype(float)))
            moments = sequences(clauses, query.within) if len(clauses) > 1 else clauses[0]
            if video_score is not None:
                shares = moments.scores / (moments.scores.max(initial=0) or 1)
                moments = moments._replace(scores=video_score - size_of(video_score) * (1 - shares))
            best.add(video, rows, moments)


def _add_zero_shot(timelines: Timelines, query: MomentQuery, best: BestHits) -> None:
    """Add to the best hits the moments that are found in these videos without a head."""
    have_times = timelines.have_times
    best.untimed.update(itertools.compress(timelines.videos, ~have_times))
    timelines = timelines.only(have_times)
    if not (divided := appearances(timelines)):
        return
    ceilings = ceilings_of(
        np.array([[clause.scores.max(initial=_LOWEST_SCORE) for clause in clauses] for clauses in divided]).T
    )
    # The best go first, so that most of the others need not be looked at.
    for number in np.argsort(-ceilings).tolist():
        if ceilings[number] < best.score_to_reach:
            break
        clauses = divided[number]
        moments = sequences(clauses, query.within) if len(clauses) > 1 else once_each(clauses[0])
        best.add(timelines.videos[number], timelines.rows_of(number), moments)


def _loaded_head(library: Library, folder: StrPath) -> tuple[Card, MomentHead]:
    """Return the moment head that is in a folder now. A library keeps the one that it has loaded last from there."""
    heads, path = _heads.setdefault(library, {}), os.path.abspath(folder)
    if path not in heads or heads[path][0] != read_card(Path(folder), "mgqp"):
        card, head = load_moment_head(Path(folder), library.store)
        heads[path] = card, head.to(default_device())
    return heads[path]
