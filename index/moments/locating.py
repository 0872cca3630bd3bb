"""Finding the moments that match a text, or a sequence of texts."""

import itertools
import logging
import os
import weakref
from collections.abc import Iterable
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
from framebank.index.scoring.hits import Hit
from framebank.index.scoring.timelines import Timelines
from framebank.index.search.library import Library
from framebank.index.search.spaces import Embedded
from framebank.pipeline.queries.encoders import text_side_of
from framebank.pipeline.store.feature import some_of
from framebank.spelling import option
from framebank.system.devices import default_device

log = logging.getLogger("framebank")

_MIN_VIDEOS_FOR_HEAD, _MAX_VIDEOS_FOR_HEAD = 10, 1000
_LOWEST_SCORE = -2.0

_heads = weakref.WeakKeyDictionary[Library, dict[str, tuple[Card, MomentHead]]]()


class Locator:
    """Finds moments in a store's videos, with a trained head or else zero-shot."""

    def __init__(self, library: Library, model: str | None, head: StrPath | None) -> None:
        if model and head:
            raise UsageError(f"a head names its own feature; leave out {option('model')}")
        self.head: MomentHead | None = None
        if head:
            card, self.head = _loaded_head(library, head)
            self.space = library.feature_space(card.features[0].found_in(library.store, head).name)
        else:
            self.space = library.feature_space(model)
            if not self.space.has_text_side:
                text_side_of(self.space.feature)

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
        space, best = self.space, BestHits(query)
        if video and video not in space.feature:
            raise FramebankError(f"{space.feature.folder}: has no video {video!r}")
        if self.head and video:
            self._with_head(self.head, query, {video: None}, best)
        elif self.head:
            self._with_head(self.head, query, self._best_videos(texts or space.encode(query.texts), query, ids), best)
        else:
            texts = texts or space.encode(query.texts)
            chosen = [space.timelines(texts, [video])] if video else chosen_timelines(space, texts, ids, best)
            for timelines in chosen:
                _add_zero_shot(timelines, query, best)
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
