"""Finding the moments that match a text, or a sequence of texts."""

import functools
import heapq
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from framebank.errors import FramebankError, UsageError
from framebank.heads.moments.footage import Footage
from framebank.heads.moments.head import MomentHead, load_moment_head
from framebank.heads.moments.queries import FrozenTextTower
from framebank.heads.moments.spans import suppressed
from framebank.index.moments.appearances import Moments, appearances, once_each, row_ceilings, row_scores, size_of
from framebank.index.moments.moment_files import CLIP, CLIP_FOLDER, PLOT
from framebank.index.moments.query import MomentQuery
from framebank.index.moments.sequences import sequences
from framebank.index.scoring.bank import Bank
from framebank.index.scoring.checks import MAX_TOP
from framebank.index.scoring.exact import Hit, contenders
from framebank.index.scoring.sentences import SENTENCES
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
from framebank.pipeline.store.selection import selected_ids

log = logging.getLogger("framebank")

# The index is first asked for this many videos or shots a text.
_FIRST_DEPTH = 50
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
            for scores in row_scores(rows, self._tower.sentences(texts).numpy(), self._bank):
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
        """Offer the moments that are found without a head, with the index where it serves."""
        texts = self.space.encode(query.texts)
        ids = None if ids is None else frozenset(ids)
        # With shots among the ids, a video that the index proposes could not be read whole.
        if video or not self.space.searcher_for(ids) or (ids is not None and self.space.selection(ids).shots):
            self._scan(self.space.feature.blocks([video] if video else ids), query, texts, best)
        else:
            self._scan_with_index(query, texts, ids, best)

    def _scan(self, blocks: Iterable[Block], query: MomentQuery, texts: Embedded, best: _BestHits) -> None:
        """Offer the moments of the blocks' videos. A video is passed over if even its best rows are too weak."""
        bank = self.space.bank("text", "blend")
        assert bank
        for video, rows in _promising_videos(blocks, texts.vectors, bank, best):
            if not best.can_take(video, rows):
                continue
            parts = [appearances(rows, text_scores) for text_scores in row_scores(rows, texts.vectors, bank)]
            best.offer(video, rows, sequences(parts, query.within) if len(parts) > 1 else once_each(parts[0]))

    def _scan_with_index(
        self, query: MomentQuery, texts: Embedded, ids: frozenset[str] | None, best: _BestHits
    ) -> None:
        """Scan the videos that the index proposes, and ask it for twice as many until the new ones add no hit."""
        feature, searcher, depth, scanned = self.space.feature, self.space.searcher(), _FIRST_DEPTH, set[str]()
        assert searcher
        vectors = searcher.vectors * (1 if ids is None else self.space.selection(ids).share)
        # Past that depth, reading every row costs less than asking again.
        while depth <= min(MAX_TOP, vectors // 4):
            proposed = self.space.best_hits(texts, depth, searcher.manifest.pool, ids, exact=False)
            videos = {hit.video for hits in proposed for hit in hits} - scanned
            self._scan(feature.blocks(videos), query, texts, best)
            hits = best.ranked()
            # A few long videos can fill all places with their shots, and then nothing has been learned.
            is_settled = bool(videos) and not any(hit.video in videos for hit in hits)
            if is_settled and (len(hits) == query.top or query.min_score > -np.inf):
                return
            scanned |= videos
            depth *= 2
        self._scan(feature.blocks(set(feature.ids if ids is None else ids) - scanned), query, texts, best)

    def _best_videos(self, query: MomentQuery, ids: Iterable[str] | None) -> dict[str, float | None]:
        """Choose the videos for a head to look in, and return each one's mean search score for the texts."""
        count = min(max(query.top, _MIN_VIDEOS_FOR_HEAD), _MAX_VIDEOS_FOR_HEAD)
        texts = self.space.encode(query.texts)
        proposed = self.space.best_hits(texts, count, "blend", ids, exact=False)
        videos = sorted({hit.video for hits in proposed for hit in hits})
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


def _promising_videos(
    blocks: Iterable[Block], vectors: np.ndarray, bank: Bank, best: _BestHits
) -> Iterator[tuple[str, Rows]]:
    """Yield the videos that may still hold one of the best hits, each with its rows."""
    for block in blocks:
        scores = row_ceilings(block.rows, vectors, bank)
        first_units = [0, *itertools.accumulate(len(list(units)) for _, units in itertools.groupby(block.videos))]
        bounds = block.bounds[first_units]
        # No moment scores above its best row, and no sequence above the mean of its parts.
        ceilings = np.maximum.reduceat(scores, bounds[:-1], axis=1).mean(0) + 1e-6
        for number in np.argsort(-ceilings).tolist():
            if ceilings[number] < best.score_to_reach:
                break
            yield block.videos[first_units[number]], block.rows.take(slice(bounds[number], bounds[number + 1]))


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
    library = Library(store)
    check_distinct(plot, clip, clips)
    for out, kind in ((plot, PLOT), (clip, CLIP)):
        if out:
            check_output(out, kind, inputs=[ids], store=library.store)
    if clips:
        check_output(clips, CLIP_FOLDER)
    warn_of_negations(query.texts)
    locator = Locator(library, model, head)
    wanted = selected_ids(library.store, ids, where, [locator.space.feature], may_be_empty=not (plot or clip))
    hits = library.with_metadata(locator.find(query, video, wanted))
    if not hits and (plot or clip):
        raise FramebankError(f"{plot or clip}: is not written, since nothing was found")
    if clip or clips:
        from framebank.index.moments.cutting import write_clip_files

        write_clip_files(library.store, hits, clip, clips)
    if plot:
        from framebank.index.moments.plots import plot_moments

        plot_moments(Path(plot), query.texts, locator.space, [hit for hit in hits if hit.video == hits[0].video])
    return hits
