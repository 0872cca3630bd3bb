"""From queries to ranked hits: candidates, late fusion, reranking, matching."""

import functools
import logging
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import cast

import numpy as np

from framebank.errors import FramebankError, UsageError
from framebank.index.fusion.evidence import CLEAR_EVIDENCE
from framebank.index.fusion.fusing import RANGE_RANK, SECOND_STAGE_WEIGHT
from framebank.index.fusion.list_scorers import ListScorer, WordScorer
from framebank.index.fusion.loop import Candidates, GroupScorer, candidates_of, final_scores
from framebank.index.scoring.checks import MAX_TOP, RERANK_DEPTH, check_top
from framebank.index.scoring.hits import Hit, Matches, collector_paused, contenders
from framebank.index.search.asked_words import AskedWords
from framebank.index.search.blending import WordBlend, with_passages
from framebank.index.search.matching_head import MATCH_DEPTH, MatchingHead
from framebank.index.search.places import Words
from framebank.index.search.same_moment import Stage, best_at_words
from framebank.index.search.scorer import Scorer
from framebank.index.search.scorer_hits import listed_by
from framebank.index.search.spaces import Embedded, Like, Query, Space
from framebank.index.search.word_ranking import WordRanker
from framebank.pipeline.sequences import taken
from framebank.pipeline.store.feature import Feature, some_of
from framebank.spelling import option

log = logging.getLogger("framebank")

# The candidates of so many queries are in memory at once.
QUERIES_TO_FUSE_AT_ONCE = 128
_FIRST_DEPTH_PER_HIT = 6


class SpaceScorer:
    """A space as the `GroupScorer` of some queries, among `ids` or all."""

    def __init__(
        self,
        space: Space,
        queries: Embedded,
        pool: str = "blend",
        ids: Iterable[str] | None = None,
        exact: bool = False,
    ) -> None:
        self.space, self.queries, self._pool, self._ids, self._exact = space, queries, pool, ids, exact
        self.lacked: set[tuple[str, str]] = set()
        """The candidates that the space lacks, each as its id and its video's id."""

    def best(self, depth: int) -> list[Matches]:
        return self.space.best(self.queries, depth, self._pool, self._ids, self._exact)

    def uses_index(self, depth: int) -> bool:
        return not self._exact and self.space.uses_index(self.queries, depth, self._pool, self._ids)

    def whole_units(self, videos: Iterable[str]) -> Matches:
        return self.space.whole_units(videos, self.space.rule(self.queries.kind, self._pool), self._ids)

    def rescored(self, candidates: Sequence[Matches]) -> list[Matches]:
        found = self.space.rescored(self.queries, self._pool, candidates)
        for lacked in (matches.take(np.isneginf(matches.scores)) for matches in found):
            self.lacked.update(zip(lacked.ids.tolist(), lacked.videos.tolist(), strict=True))
        return found


@dataclass
class Ranker:
    """Ranks videos or shots by the fused scores of spaces and users' scorers, and then by the optional later stages.

    A video that a space or the reranker lacks is ranked by the others. If words are `asked`, only the rows at their
    places are scored. Otherwise a text's own words, where they are said or written, add a bonus.
    """

    spaces: list[tuple[Space, float]]
    """The spaces to fuse, with weights that add up to 1."""
    reranker: Space | None = None
    matching_head: MatchingHead | None = None
    pool: str = "blend"
    exact: bool = False
    scorers: Sequence[Scorer] = ()
    """Users' scorers, whose scores are added to the fused ones."""
    store: str = ""
    """The path or URL that those scorers are given."""
    words: Words | None = None
    """The store's words, if they count."""
    word_weight: float = 0
    asked: AskedWords = field(default_factory=AskedWords)

    @property
    def features(self) -> list[Feature]:
        """The features whose videos can be hits: those of the spaces that are fused, and then those of words."""
        return self._fused_features + (self.words.features if self.words else [])

    def search(self, queries: Sequence[Query | None], top: int, ids: Iterable[str] | None = None) -> list[list[Hit]]:
        """Return each query's `top` hits, best first. All queries are texts, or all pictures, or all None."""
        check_top(top)
        if not self.asked and any(query is None for query in queries):
            raise UsageError(f"give a query, {option('said')} or {option('written')}")
        if self.words is not None and (queries[0] is None or self._reads_no_text(queries[0])):
            return WordRanker(self.words, self.asked, self._fused_features).search(queries, top, ids)
        return self._search(cast(Sequence[Query], queries), top, ids)

    def _search(self, queries: Sequence[Query], top: int, ids: Iterable[str] | None) -> list[list[Hit]]:
        if (self.matching_head or self.scorers) and not all(isinstance(query, str) for query in queries):
            raise UsageError(f"{option('match' if self.matching_head else 'scorers')} needs a text")
        rankers = [self._able_to_encode(query) for query in queries]
        if any(ranker is not self for ranker in rankers):
            return [ranker.search([query], top, ids)[0] for ranker, query in zip(rankers, queries, strict=True)]
        depth = max(top, MATCH_DEPTH) if self.matching_head else top
        if self.asked:
            hits, evidence = self._at_words(queries, depth, ids), [list[Hit]()] * len(queries)
        else:
            embedded = {space: space.encode(queries) for space in self._all_spaces}
            ids_by_space, evidence = self._selected(queries, embedded, ids)
            if self._is_single_stage and not any(evidence):
                ((space, texts),) = embedded.items()
                matches = space.narrowed(texts, space.best(texts, depth, self.pool, ids_by_space[0], self.exact))
            else:
                matches = self._fused_matches(queries, embedded, depth, ids_by_space, evidence)
            with collector_paused():
                hits = list(map(with_passages, (query_matches.hits(depth) for query_matches in matches), evidence))
        if self.matching_head:
            hits = [
                self.matching_head(str(query), query_hits, self._known_by_words(of_words))[:top]
                for query, query_hits, of_words in zip(queries, hits, evidence, strict=True)
            ]
        return hits

    def table(self, queries: Sequence[Query], ids: list[str]) -> np.ndarray:
        """Return the fused and reranked scores as queries x ids. `ids` must be sorted."""
        if self.scorers:
            raise UsageError(f"{option('scorers')} can be searched with, but not evaluated")
        if self.words and self._reads_no_text(queries[0]):
            return WordRanker(self.words, self.asked, self._fused_features).table(queries, ids)
        embedded = {space: space.encode(queries) for space in self._all_spaces}
        require_in_any(self.features, ids)
        tables = [table_with_gaps(space, embedded[space], ids, pool) for space, pool in self._stages]
        table, weights = tables[0], (self._weights, self._bonus_weights)
        if not self._is_single_stage:
            table = np.array([final_scores(np.array(scores, float), *weights) for scores in zip(*tables, strict=True)])
        if self.words:
            self._lift_by_words(table, queries, embedded, ids)
        return table

    def _lift_by_words(
        self, table: np.ndarray, queries: Sequence[Query], embedded: dict[Space, Embedded], ids: list[str]
    ) -> None:
        """Give the videos and shots of a table that words speak for the scores that a search among `ids` gives them."""
        ids_by_space, evidence = self._selected(queries, embedded, ids)
        column_of, exact = {name: column for column, name in enumerate(ids)}, replace(self, exact=True)
        lifted = np.flatnonzero(list(map(len, evidence)))
        for group in filter(
            len, np.split(lifted, range(QUERIES_TO_FUSE_AT_ONCE, len(lifted), QUERIES_TO_FUSE_AT_ONCE))
        ):
            texts = {space: of_space.take(group) for space, of_space in embedded.items()}
            of_group = taken(evidence, group)
            found = exact._fused_matches(taken(list(queries), group), texts, 1, ids_by_space, of_group, kept=MAX_TOP)
            for query, matches, hits in zip(group, found, of_group, strict=True):
                matches = matches.take(np.isin(matches.keys, Matches.of(hits).keys))
                for score, *names in zip(matches.scores, matches.ids, matches.videos, strict=True):
                    columns = [column_of[name] for name in names if name in column_of]
                    table[query, columns] = np.maximum(table[query, columns], score)

    @property
    def _fused_features(self) -> list[Feature]:
        return [space.feature for space, _ in self.spaces]

    @property
    def _is_single_stage(self) -> bool:
        return len(self.spaces) == 1 and not self.reranker and not self.scorers

    @property
    def _weights(self) -> np.ndarray:
        return np.array([weight for _, weight in self.spaces])

    @property
    def _bonus_weights(self) -> np.ndarray:
        return np.array([scorer.weight for scorer in self.scorers], float)

    @property
    def _stages(self) -> list[tuple[Space, str]]:
        """The fused spaces and then the reranker, each with its pooling rule.

        The reranker goes by the best row, less its penalty unless the user has asked for plain cosines.
        """
        reranking = [(self.reranker, "peak" if self.pool == "blend" else "max")] if self.reranker else []
        return [(space, self.pool) for space, _ in self.spaces] + reranking

    @property
    def _all_spaces(self) -> list[Space]:
        """The reranker, and then the fused spaces from the heaviest on, each once."""
        spaces = [space for space, _ in sorted(self.spaces, key=lambda weighted: -weighted[1])]
        return list(dict.fromkeys([self.reranker, *spaces] if self.reranker else spaces))

    def _able_to_encode(self, query: Query) -> "Ranker":
        """Return this ranker, without the spaces that lack the stored video which is the query."""
        if self._is_single_stage or not isinstance(query, Like):
            return self
        lacking = [space for space in self._all_spaces if not space.feature.videos_of([query.id])]
        kept = [(space, weight) for space, weight in self.spaces if space not in lacking]
        if not (lacking and kept):
            return self
        log.warning("%s: lacks %r, and is left out", " and ".join(space.name for space in lacking), query.id)
        total_weight = sum(weight for _, weight in kept)
        kept = [(space, weight / total_weight) for space, weight in kept]
        return replace(self, spaces=kept, reranker=None if self.reranker in lacking else self.reranker)

    def _reads_no_text(self, query: Query) -> bool:
        """Tell whether a query is a plain text that only the words can answer."""
        return isinstance(query, str) and not (self.asked or any(space.has_text_side for space in self._all_spaces))

    def _selected(
        self, queries: Sequence[Query], embedded: dict[Space, Embedded], ids: Iterable[str] | None
    ) -> tuple[Sequence[Iterable[str] | None], list[list[Hit]]]:
        """Return those of the ids that each fused space has, or None for all, and each query's evidence of words."""
        if self.words:
            blend = WordBlend(self.words, [space for space, _ in self.spaces], ids, self.pool, self.exact)
            return blend.ids_by_space, blend.evidence(queries, embedded)
        if ids is None or len(self.spaces) == 1:
            return [ids] * len(self.spaces), [[]] * len(queries)
        return require_in_any(self.features, set(ids)), [[]] * len(queries)

    def _known_by_words(self, evidence: list[Hit]) -> dict[tuple[str, str], float]:
        """Return the probabilities that a matching head is to take for the hits that it cannot or need not see."""
        return {
            hit.key: min(1.0, self.word_weight * hit.score)
            for hit in evidence
            if hit.score >= CLEAR_EVIDENCE or not any(hit.video in feature for feature in self._fused_features)
        }

    def _at_words(self, queries: Sequence[Query], top: int, ids: Iterable[str] | None) -> list[list[Hit]]:
        """Return each query's best hits where the asked words are. The reranker scores every place."""
        assert self.words is not None
        places = self.words.among(ids, [space.feature for space, _ in self._stages])
        places.check(self.asked)
        first_weight = 1 - SECOND_STAGE_WEIGHT * bool(self.reranker)
        weights = [*(first_weight * self._weights).tolist(), SECOND_STAGE_WEIGHT]
        embedded, results = {space: space.encode(queries) for space in self._all_spaces}, []
        for query in range(len(queries)):
            stages = [
                Stage(space, embedded[space].take(slice(query, query + 1)), pool, weight, held, self.exact)
                for (space, pool), weight, held in zip(self._stages, weights, places.ids_by_feature, strict=False)
            ]
            results.append(best_at_words(places, self.asked, stages, top))
        return results

    def _fused_matches(
        self,
        queries: Sequence[Query],
        embedded: dict[Space, Embedded],
        top: int,
        ids_by_space: Sequence[Iterable[str] | None],
        evidence: list[list[Hit]],
        kept: int | None = None,
    ) -> list[Matches]:
        """Find, fuse and rerank each query's candidates, and report the videos among them that a space lacks.

        The candidates hold the `top` best. So many are returned, or else up to `kept`.
        """
        stages, matches = list(zip(self._stages, [*ids_by_space, None], strict=False)), []
        lacked = {space: set[str]() for space in self._all_spaces}
        for first in range(0, len(queries), QUERIES_TO_FUSE_AT_ONCE):
            group = slice(first, first + QUERIES_TO_FUSE_AT_ONCE)
            scorers = [
                SpaceScorer(space, embedded[space].take(group), pool, held_ids, self.exact)
                for (space, pool), held_ids in stages
            ]
            models, reranker = scorers[: len(self.spaces)], scorers[len(self.spaces) :]
            texts, units_of = cast(Sequence[str], queries[group]), functools.partial(_whole_units, models)
            lists = [listed_by(scorer, self.store, texts, units_of) for scorer in self.scorers]
            word_weight = self.word_weight if any(evidence[group]) else 0
            lists += [WordScorer(evidence[group])] if word_weight else []
            candidates = self._candidates(models, lists, reranker, top)
            for scorer in scorers:
                # A space that has the video and lacks its shot has other shots, or none.
                if missing := {name for name, video in scorer.lacked if video in scorer.space.feature}:
                    raise FramebankError(f"{scorer.space.feature.folder}: lacks {some_of(missing)}")
                lacked[scorer.space].update(video for _, video in scorer.lacked)
            matches += self._best_of(candidates, [*models, *lists, *reranker], kept or top, word_weight)
        only_words = set.intersection(*(lacked[space] for space, _ in self.spaces))
        for space, videos in lacked.items():
            report_lacking(space, videos - only_words)
        return matches

    def _candidates(
        self, models: list[SpaceScorer], lists: list[ListScorer], reranker: list[SpaceScorer], top: int
    ) -> list[Candidates]:
        """Gather the models' best and all hits of users' scorers, and have every scorer score them, in that order.

        An index is quicker the fewer hits it is asked for, so it is first asked for few, which mostly prove enough.
        A bonus only lifts the hits of `lists`, so no other item can overtake the models' `top` best.
        """
        proposers: list[GroupScorer] = [*models, *lists]
        needed = max(top, RANGE_RANK) if lists else top
        if self._is_single_stage:
            return candidates_of(proposers, needed)
        depth = _FIRST_DEPTH_PER_HIT * needed
        while depth < RERANK_DEPTH / 2 and not reranker and all(model.uses_index(depth) for model in models):
            # Where a model lacks videos, scores depend on which others are candidates.
            if len({int(feature.id_digests().sum()) for feature in self._fused_features}) > 1:
                break
            by_query = candidates_of(proposers, depth)
            if all(candidates.has_the_best(self._weights, needed) for candidates in by_query):
                return by_query
            depth *= _FIRST_DEPTH_PER_HIT
        return candidates_of(proposers, max(top, RERANK_DEPTH), reranker)

    def _best_of(
        self, by_query: list[Candidates], scorers: list[SpaceScorer | ListScorer], top: int, word_weight: float
    ) -> list[Matches]:
        """Return each query's best, with their spans.

        The heaviest user's scorer that has a span for an item gives it, or else words that are clear evidence, or
        else the reranker, or else the heaviest model that has the item, or else any words.
        """
        weights, bonus_weights = self._weights, self._bonus_weights
        users = len(weights) + np.argsort(-bonus_weights, kind="stable")
        words, reranker = np.split(np.arange(len(weights) + len(users), len(scorers)), [int(word_weight > 0)])
        by_precedence = np.concatenate([users, words, reranker, np.argsort(-weights, kind="stable")])
        by_scorer: list[list[Matches]] = [[] for _ in scorers]
        for items, scores, start, end, _ in by_query:
            final = final_scores(scores, weights, bonus_weights, word_weight)
            best = contenders(final, top)
            has_span = np.isfinite(scores[:, best])
            for number in users:
                has_span[number] = (scores[number, best] > 0) & ~np.isnan(start[number, best])
            has_span[words] = (scores[words][:, best] >= CLEAR_EVIDENCE) | ~has_span[: len(weights)].any(0)
            span_givers = by_precedence[has_span[by_precedence].argmax(0)]
            for number, timed in enumerate(by_scorer):
                given = best[span_givers == number]
                timed.append(
                    items.take(given)._replace(scores=final[given], start=start[number, given], end=end[number, given])
                )
        narrowed = (
            scorer.space.narrowed(scorer.queries, timed) if isinstance(scorer, SpaceScorer) else timed
            for scorer, timed in zip(scorers, by_scorer, strict=True)
        )
        return [Matches.joined(of_query) for of_query in zip(*narrowed, strict=True)]


def _whole_units(models: Sequence[SpaceScorer], videos: set[str]) -> Matches:
    """Return those of the videos, or of their shots, that any of the models may return, each once."""
    units = Matches.joined([model.whole_units(videos) for model in models])
    return units.take(np.unique(units.keys, return_index=True)[1])


def require_in_any(features: Sequence[Feature], ids: Collection[str]) -> list[set[str]]:
    """Return for each feature those of these video and shot ids that it has. Raise if one is in none of them."""
    held = [set(feature.videos_of(ids)) for feature in features]
    if missing := set(ids).difference(*held):
        raise FramebankError(f"{features[0].folder}: lacks {some_of(missing)}")
    return held


def table_with_gaps(space: Space, queries: Embedded, ids: list[str], pool: str) -> np.ndarray:
    """Return a space's scores as queries x ids, with -inf for those that it lacks, which are reported."""
    held = space.feature.videos_of(ids)
    report_lacking(space, set(ids) - held.keys())
    is_held = np.array([name in held for name in ids], bool)
    if is_held.all():
        return space.table(queries, ids, pool)
    table = np.full((len(queries.vectors), len(ids)), -np.inf, np.float32)
    table[:, is_held] = space.table(queries, list(compress(ids, is_held)), pool)
    return table


def report_lacking(space: Space, ids: set[str]) -> None:
    """Say how many of the items that were ranked a space lacks, if any."""
    if ids:
        log.warning("%s: lacks %s. They are ranked without it", space.name, some_of(ids))
