"""Finding the moments that match a text, or a sequence of texts."""

import functools
import heapq
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from framebank.errors import FramebankError, UsageError
from framebank.heads.moments.footage import Footage
from framebank.heads.moments.head import MomentHead, load_moment_head
from framebank.heads.moments.queries import FrozenTextTower
from framebank.heads.moments.spans import suppressed
from framebank.index.moments.appearances import Moments, appearances, once_each, size_of
from framebank.index.moments.moment_files import CLIP, CLIP_FOLDER, PLOT
from framebank.index.moments.query import MomentQuery
from framebank.index.moments.sequences import sequences
from framebank.index.scoring.bank import Bank
from framebank.index.scoring.hits import Hit, contenders
from framebank.index.scoring.rule import row_scores
from framebank.index.scoring.selection import Selection
from framebank.index.scoring.sentences import SENTENCES
from framebank.index.search.keeping import library_of
from framebank.index.search.library import Library
from framebank.index.search.negation import warn_of_negations
from framebank.index.search.spaces import Embedded
from framebank.pipeline.encoders import default_device, text_side_of
from framebank.pipeline.formats.conditions import Where
from framebank.pipeline.store.blocks import Block
from framebank.pipeline.store.entries import Rows
from framebank.pipeline.store.feature import some_of
from framebank.pipeline.store.id_lists import Ids
from framebank.pipeline.store.outputs import check_distinct, check_output
from framebank.pipeline.store.paths import StrPath
from framebank.pipeline.store.videos import digests_of

log = logging.getLogger("framebank")

# A hit that reaches fewer seconds into a shot holds no frame of it.
_ROUNDING = 0.001
_MIN_VIDEOS_FOR_HEAD, _MAX_VIDEOS_FOR_HEAD = 10, 1000


class ZeroShot:
    """Gives what `locate` finds without a head in the form of a head's candidates, for measuring both alike."""

    # No two moments overlap, so non-maximum suppression drops none.
    nms = 0.0

    def __init__(self, tower: FrozenTextTower) -> None:
        self._tower = tower

    @functools.cached_property
    def _bank(self) -> Bank:
        return Bank(self._tower.sentences(SENTENCES).numpy())

    def candidates(self, videos: Sequence[tuple[Footage, Sequence[str]]]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return the spans and their scores for each text of each video, in order."""
        # Encoding all texts in one batch fills the cache that the calls below read.
        self._tower.sentences([text for _, texts in videos for text in texts])
        candidates = []
        for footage, texts in videos:
            rows = Rows(footage.rows.numpy(), footage.starts, footage.ends)
            for scores in row_scores(Block.of([("", "", rows)]), self._tower.sentences(texts).numpy(), self._bank):
                moments = once_each(appearances(rows, scores))
                candidates.append((np.c_[moments.start, moments.end], moments.scores))
        return candidates


class _BestHits:
    """The best hits so far for a query."""

    def __init__(self, query: MomentQuery) -> None:
        self._query = query
        self._heap: list[Hit] = []
        self.untimed: set[str] = set()
        """The videos that were passed over because the times of their rows are unknown."""

    @property
    def score_to_reach(self) -> float:
        return self._heap[0].score if len(self._heap) == self._query.top else self._query.min_score

    def offer(self, video: str, rows: Rows, moments: Moments) -> None:
        """Keep those of a video's moments that are among the best. A hit names its shots, if there are any."""
        moments = moments.take(moments.scores >= self.score_to_reach)
        moments = moments.take(contenders(moments.scores, self._query.top))
        for start, end, score in zip(*(column.tolist() for column in moments), strict=True):
            hit = Hit(score, video, video, start, end)
            if rows.shots is not None:
                middle_row = max(0, int(rows.start.searchsorted((start + end) / 2)) - 1)
                spanned = slice(rows.end.searchsorted(start + _ROUNDING), rows.start.searchsorted(end - _ROUNDING))
                shots = tuple(dict.fromkeys(rows.shots[spanned].tolist()))
                hit = hit._replace(id=rows.shots[middle_row], is_shot=True, shots=shots if len(shots) > 1 else None)
            (heapq.heappush if len(self._heap) < self._query.top else heapq.heappushpop)(self._heap, hit)

    def can_take(self, video: str, rows: Rows) -> bool:
        """Tell whether a video's rows have times, and note it if not."""
        if not rows.has_times:
            self.untimed.add(video)
        return video not in self.untimed

    def ranked(self) -> list[Hit]:
        return sorted(self._heap, reverse=True)


class Locator:
    """Finds moments in a store's videos, with a trained head or else zero-shot."""

    def __init__(self, library: Library, model: str | None, head: StrPath | None) -> None:
        if model and head:
            raise UsageError("a head names its own feature; leave out --model")
        self._proposer: MomentHead | ZeroShot
        if head:
            card, moment_head = load_moment_head(Path(head), library.store)
            self.space = library.feature_space(card.features[0].found_in(library.store, head).name)
            self._proposer, self.nms = moment_head.to(default_device()), moment_head.settings.nms
        else:
            self.space = library.feature_space(model)
            tower = FrozenTextTower(text_side_of(self.space.feature, model), library.store.path)
            self._proposer, self.nms = ZeroShot(tower), ZeroShot.nms
        self.candidates = self._proposer.candidates

    def find(self, query: MomentQuery, video: str | None = None, ids: Iterable[str] | None = None) -> list[Hit]:
        """Return the best moments of one video, or else of the videos and shots in `ids`, or else of the store."""
        feature, best = self.space.feature, _BestHits(query)
        if video and video not in feature:
            raise FramebankError(f"{feature.folder}: has no video {video!r}")
        if isinstance(self._proposer, MomentHead):
            self._with_head(query, {video: None} if video else self._best_videos(query, ids), best)
        else:
            self._zero_shot(query, video, ids, best)
        hits = best.ranked()
        if best.untimed:
            problem = f"{self.space.name}: the times of its rows are unknown for {some_of(best.untimed)}"
            if not hits:
                raise FramebankError(f"{problem}; import them with --fps")
            log.warning("%s. They are left out", problem)
        return hits

    def _zero_shot(self, query: MomentQuery, video: str | None, ids: Iterable[str] | None, best: _BestHits) -> None:
        """Offer the moments that are found without a head. A video is passed over if its best rows are too weak."""
        texts = self.space.encode(query.texts)
        selection = None if ids is None or video else self.space.selection(ids)
        for name, ceiling in [(video, np.inf)] if video else self._ceilings(texts, selection):
            if ceiling < best.score_to_reach:
                break
            rows, scores = self.space.timeline(texts, name)
            if selection and rows.shots is not None and name not in ids:
                is_kept = np.isin(digests_of(rows.shots), selection.shots)
                rows, scores = rows.take(is_kept), scores[:, is_kept]
            if best.can_take(name, rows):
                parts = [appearances(rows, text_scores) for text_scores in scores]
                best.offer(name, rows, sequences(parts, query.within) if len(parts) > 1 else once_each(parts[0]))

    def _ceilings(self, texts: Embedded, selection: Selection | None) -> list[tuple[str, float]]:
        """Return the videos, each with a score that none of its moments exceeds, from the highest down."""
        space, rule = self.space, self.space.rule("text", "row")

        def scan() -> list[tuple[str, float]]:
            videos = np.unique(selection.videos(space.feature)) if selection else np.arange(len(space.feature))
            if not (scanner := space.scanner(rule, lambda _: videos)):
                return []
            # No moment scores above its best row, and no sequence above the mean of its parts.
            ceilings = scanner.video_scores(texts.vectors, rule, videos).mean(1) + 1e-6
            order = np.argsort(-ceilings)
            pairs = zip(space.feature.ids_of(videos[order]), ceilings[order].tolist(), strict=True)
            return [(name, ceiling) for name, ceiling in pairs if name]

        return space.despite_compaction(scan)

    def _best_videos(self, query: MomentQuery, ids: Iterable[str] | None) -> dict[str, float | None]:
        """Choose the videos for a head to look in, and return each one's mean search score for the texts."""
        count = min(max(query.top, _MIN_VIDEOS_FOR_HEAD), _MAX_VIDEOS_FOR_HEAD)
        texts = self.space.encode(query.texts)
        proposed = self.space.best(texts, count, "blend", ids, exact=False)
        videos = sorted({hit.video for matches in proposed for hit in matches.hits(count)})
        return dict(zip(videos, self.space.table(texts, videos, "blend").mean(0).tolist(), strict=True))

    def _with_head(self, query: MomentQuery, video_scores: dict[str, float | None], best: _BestHits) -> None:
        """Offer the head's moments of these videos.

        A head finds a moment in any video, so its scores do not compare between videos. Where a video has a search
        score, its best moment gets that, and its other moments less.
        """
        for video, video_score in video_scores.items():
            rows = self.space.feature[video]
            if not best.can_take(video, rows):
                continue
            parts = []
            for spans, scores in self.candidates([(Footage.of(rows, self.space.dim), query.texts)]):
                # The parts of a sequence are chosen from all moments that do not overlap.
                nms, count = (0, len(scores)) if len(query.texts) > 1 else (self.nms, query.top)
                kept = sorted(suppressed(spans, scores, nms, count), key=lambda position: spans[position, 0])
                parts.append(Moments(spans[kept, 0], spans[kept, 1], scores[kept].astype(float)))
            moments = sequences(parts, query.within) if len(parts) > 1 else parts[0]
            if video_score is not None:
                shares = moments.scores / (moments.scores.max(initial=0) or 1)
                moments = moments._replace(scores=video_score - size_of(video_score) * (1 - shares))
            best.offer(video, rows, moments)


def locate(
    text: str,
    store: StrPath,
    *,
    video: str | None = None,
    model: str | None = None,
    head: StrPath | None = None,
    then: str | Sequence[str] | None = None,
    within: float | None = None,
    top: int | None = None,
    min_score: float | None = None,
    ids: Ids | None = None,
    where: Where = None,
    plot: StrPath | None = None,
    clip: StrPath | None = None,
    clips: StrPath | None = None,
) -> list[Hit]:
    """Return the moments that match `text`, best first, from one video or from the whole store.

    The texts in `then` must follow in that order, each at most `within` seconds after the one before. Without `top`
    there are 5 hits, or all that reach `min_score`. `plot` is a picture to draw the best hit's video in, `clip` a
    video file to write that hit to, and `clips` a folder to write every hit to.
    """
    query = MomentQuery.of(text, then, top, min_score, within)
    with library_of(store) as library:
        check_distinct(plot, clip, clips)
        for out, kind in ((plot, PLOT), (clip, CLIP)):
            if out:
                check_output(out, kind, inputs=[ids], store=library.store)
        if clips:
            check_output(clips, CLIP_FOLDER)
        warn_of_negations(query.texts)
        locator = Locator(library, model, head)
        wanted = library.selected(ids, where, [locator.space.feature], may_be_empty=not (plot or clip))
        hits = library.with_metadata([locator.find(query, video, wanted)])[0]
        if not hits and (plot or clip):
            raise FramebankError(f"{plot or clip}: is not written, since nothing was found")
        if clip or clips:
            from framebank.index.moments.cutting import write_clip_files

            write_clip_files(library.store, hits, clip, clips)
        if plot:
            from framebank.index.moments.plots import plot_moments

            plot_moments(Path(plot), query.texts, locator.space, [hit for hit in hits if hit.video == hits[0].video])
    return hits
