"""Choosing which videos of a store to divide into moments, so that most are passed over."""

import functools
from collections.abc import Generator, Iterable, Iterator

import numpy as np

from framebank.index.moments.best_hits import BestHits
from framebank.index.moments.sequences import ceilings_of
from framebank.index.scoring.hits import Matches
from framebank.index.scoring.timelines import Timelines
from framebank.index.search.spaces import Embedded, Space
from framebank.pipeline.sequences import bounds_of
from framebank.pipeline.store.feature import Feature

# So many rows stay in the processor's cache while they are divided.
_ROWS_AT_ONCE = 4096
VALUES_TO_SCAN = 128_000_000
"""Scoring so many stored values takes hardly longer than asking an index, and misses nothing."""
FIRST_DEPTH = 200
"""The index is first asked for this many videos or shots a text, or for `_DEPTH_PER_HIT` for each wanted hit."""
_DEPTH_PER_HIT = 4
# A proposed video's best row is taken to be at most so much better than the rows on both sides of its search hits.
_MARGIN, _ROWS_ON_EACH_SIDE = 0.01, 8


def chosen_timelines(space: Space, texts: Embedded, ids: Iterable[str] | None, best: BestHits) -> Iterator[Timelines]:
    """Yield, a few at a time, the videos that can add to the best hits, of those in `ids` or of the store.

    The caller adds each batch's moments to `best` before it asks for more. Of shots, only those in `ids` are kept.
    """
    chooser = _Chooser(space, texts, None if ids is None else frozenset(ids), best)
    if not (yield from chooser.by_the_index()):
        yield from chooser.by_best_rows()


class _Chooser:
    def __init__(self, space: Space, texts: Embedded, ids: frozenset[str] | None, best: BestHits) -> None:
        self._space, self._texts, self._ids, self._best = space, texts, ids, best
        self._selection = None if ids is None else space.selection(ids)
        self._chosen = set[str]()

    def by_the_index(self) -> Generator[Timelines, None, bool]:
        """Yield the promising ones of the videos that an index proposes. Return whether no others need be looked at."""
        space, query, selection = self._space, self._best.query, self._selection
        rows = space.feature.row_count * (selection.share if selection else 1)
        if rows * space.feature.dim <= VALUES_TO_SCAN or not (searcher := space.searcher()):
            return False
        pool, has_threshold = searcher.description.pool, query.min_score > -np.inf
        depth = max(FIRST_DEPTH, 0 if has_threshold else _DEPTH_PER_HIT * query.top)
        # Past that depth, scoring every row costs less than asking again.
        while searcher.description.bank == space.bank_version(pool) and depth * (2 * _ROWS_ON_EACH_SIDE + 1) < rows / 2:
            proposed = space.best(self._texts, depth, pool, self._ids, exact=False)
            numbers, estimates = space.despite_compaction(functools.partial(self._estimates, proposed))
            yield from self._highest_first(space.feature, numbers, ceilings_of(estimates) + _MARGIN)
            leading, hits = (
                {video for matches in proposed for video in matches.best(depth // 2).videos},
                self._best.ranked(),
            )
            # A few long videos can fill all places with their shots, and then nothing has been learned.
            has_learned = len(numbers) > len(leading)
            if has_learned and all(hit.video in leading for hit in hits) and (has_threshold or len(hits) == query.top):
                return True
            depth *= 2
        return False

    def _estimates(self, proposed: list[Matches]) -> tuple[np.ndarray, np.ndarray]:
        """Return the numbers of the proposed videos, and as texts x videos the best row near each one's matches."""
        space, rule, matches = self._space, self._space.rule("text", "row"), Matches.joined(proposed)
        numbers = space.feature.numbers_of_ids(matches.video_digests)
        if not (numbers >= 0).any() or not (scanner := space.scanner(rule, lambda _: numbers)):
            return np.zeros(0, int), np.zeros((1, 0))
        texts = np.repeat(np.arange(len(proposed)), [len(of_text.scores) for of_text in proposed])[numbers >= 0]
        middles, numbers = (matches.start + matches.end)[numbers >= 0] / 2, numbers[numbers >= 0]
        table, positions = scanner.table, scanner.positions[numbers]
        firsts, stops = table.video_row_bounds[positions, None], table.video_row_bounds[positions + 1, None]
        spans = zip(firsts.ravel().tolist(), stops.ravel().tolist(), middles.tolist(), strict=True)
        places = firsts + np.array([[table.end[first:stop].searchsorted(middle)] for first, stop, middle in spans])
        near = np.clip(places + np.arange(-_ROWS_ON_EACH_SIDE, _ROWS_ON_EACH_SIDE + 1), firsts, stops - 1)
        rows, repeats = np.unique(near, return_inverse=True)
        scores = scanner.row_scores(self._texts.vectors, rule, rows)[texts[:, None], repeats].max(1)
        distinct, videos = np.unique(numbers, return_inverse=True)
        estimates = np.full((len(proposed), len(distinct)), -np.inf)
        np.maximum.at(estimates, (texts, videos), scores)
        # A video that is not proposed for one text of a sequence is hardly better for it than most that are.
        for of_text in estimates:
            of_text[of_text == -np.inf] = np.median(known) if len(known := of_text[of_text > -np.inf]) else 1
        return distinct, estimates

    def by_best_rows(self) -> Iterator[Timelines]:
        """Score every row, and yield the videos whose best rows are good enough. No moment is missed."""
        space, selection, rule = self._space, self._selection, self._space.rule("text", "row")

        def scan() -> tuple[np.ndarray, np.ndarray]:
            scanner = space.scanner(rule, selection.videos if selection else None)
            nothing = np.zeros(0, int), np.zeros((1, 0))
            return scanner.video_scores(self._texts.vectors, rule, selection) if scanner else nothing

        numbers, best_rows = space.despite_compaction(scan)
        return self._highest_first(space.feature, numbers, ceilings_of(best_rows))

    def _highest_first(self, feature: Feature, numbers: np.ndarray, ceilings: np.ndarray) -> Iterator[Timelines]:
        """Yield the videos with these numbers, as long as their ceilings are not below the score to reach."""
        while len(left := np.flatnonzero(ceilings >= self._best.score_to_reach)):
            numbers, ceilings = numbers[left], ceilings[left]
            count = min(len(left), max(2 * self._best.query.top, len(self._chosen)), _ROWS_AT_ONCE)
            best = np.argpartition(-ceilings, count - 1)[:count]
            best = best[np.argsort(-ceilings[best])]
            best = best[next(batches(feature.row_counts[numbers[best]]))]
            ceilings[best] = np.nan
            videos = [video for video in feature.ids_of(numbers[best]) if video and video not in self._chosen]
            self._chosen.update(videos)
            if videos and (timelines := self._space.timelines(self._texts, videos, self._selection)).videos:
                best_rows = np.maximum.reduceat(timelines.scores, timelines.bounds[:-1], 1)
                yield timelines.only(ceilings_of(best_rows) >= self._best.score_to_reach)


def batches(row_counts: np.ndarray, most_videos: int = _ROWS_AT_ONCE) -> Iterator[slice]:
    """Cut a list of videos with so many rows into the runs to divide together. A long video is alone."""
    totals, first = bounds_of(row_counts), 0
    while first < len(row_counts):
        fitting = int(totals.searchsorted(totals[first] + _ROWS_AT_ONCE, "right")) - 1 - first
        yield slice(first, first := first + min(max(fitting, 1), most_videos))
