"""A store's spaces by name. A long-lived process keeps one library, and so loads each model and index once.

torch is imported with the first space, so a search for words does without it.
"""

from __future__ import annotations

import logging
import operator
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from framebank.arguments import Ids, Names, StrPath, Where, listed
from framebank.errors import UsageError
from framebank.extractors.registry import ModelChoice
from framebank.index.scoring.checks import check_pool
from framebank.index.scoring.hits import Hit, collector_paused
from framebank.index.search.asked_words import AskedWords, checked_word_weight
from framebank.index.search.places import Words
from framebank.index.search.scorer import Scorer, check_scorers
from framebank.index.search.word_ranking import WordRanker
from framebank.pipeline.queries.encoders import has_text_side
from framebank.pipeline.store.decisions.metadata import Metadata
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.selection import selected_ids, videos_passing
from framebank.pipeline.store.store import Store
from framebank.spelling import option

if TYPE_CHECKING:
    from framebank.index.search.cluster import Cluster
    from framebank.index.search.ranking import Ranker
    from framebank.index.search.spaces import Space

log = logging.getLogger("framebank")


class Library:
    """Opens a store's features and heads for searching, and keeps each one loaded. A `cluster` holds their indexes.

    A library that `is_long_lived` spends time and memory on its first queries, to make later ones faster.
    """

    def __init__(self, store: StrPath | Store, cluster: Cluster | None = None, is_long_lived: bool = False) -> None:
        self.store = store if isinstance(store, Store) else Store(store)
        self.cluster, self._is_long_lived = cluster, is_long_lived
        self._spaces: dict[tuple[str, str], Space] = {}
        self._head_cards: dict[str, bytes] = {}
        self.words = Words(self.store)

    def refresh(self, heads_too: bool = True) -> None:
        """Update the loaded spaces from the store. Without `heads_too`, a head catches up on its next use."""
        self.store.refresh()
        for key, space in list(self._spaces.items()):
            if (heads_too or space.frame_space is space) and not self._follows(space):
                del self._spaces[key]

    def _follows(self, space: Space) -> bool:
        """Have a space follow the store, and tell whether its features are still there."""
        try:
            space.follow(self.store)
        except KeyError:
            return False
        return True

    def feature_space(self, model: str | None) -> Space:
        """Return the space of the named feature, of a model's rows, or of the store's default for text search."""
        from framebank.index.search.spaces import FeatureSpace, Host

        feature = self.store.searched(model, has_text_side)
        key = feature.name, str(ModelChoice.parse(model or "").path or "")
        if key not in self._spaces:
            self._spaces[key] = FeatureSpace(feature, model, Host(self._is_long_lived, self.cluster))
        return self._spaces[key]

    def head_space(self, head: StrPath) -> Space:
        """Return the space of the retrieval head that is in a folder now."""
        from framebank.heads.folder import CARD
        from framebank.index.search.head_space import HeadSpace
        from framebank.index.search.spaces import Host

        folder = os.path.abspath(head)
        space = self._spaces.pop(("", folder), None)
        with suppress(OSError):  # a head that is loaded outlasts its folder
            card = Path(folder, CARD).read_bytes()
            space, self._head_cards[folder] = space if card == self._head_cards.get(folder) else None, card
        if not (space and self._follows(space)):
            space = HeadSpace(self.store, Path(head), Host(self._is_long_lived, self.cluster))
        return self._spaces.setdefault(("", folder), space)

    def spaces(self, model: Names, head: Names) -> list[Space]:
        """Return the spaces of the named features, followed by those of the heads."""
        return [*map(self.feature_space, listed(model)), *map(self.head_space, listed(head))]

    def selected(
        self, ids: Ids | None, where: Where, features: Sequence[Feature], may_be_empty: bool = True
    ) -> frozenset[str] | None:
        """Return the ids that a search is narrowed to, or None for all. A repeated `where` gives the same object."""
        if where and ids is None and (passing := videos_passing(self.store, where, features)):
            return passing
        selected = selected_ids(self.store, ids, where, features, may_be_empty)
        return None if selected is None else frozenset(selected)

    def with_metadata(self, results: list[list[Hit]]) -> list[list[Hit]]:
        """Return each query's hits, each with the columns of its video and its shot if they have any."""
        if not (metadata := Metadata(self.store)):
            return results
        # The key is the video's id alone where that will do, since there may be a million hits.
        key = operator.attrgetter("video", "id") if metadata.has_shots else operator.attrgetter("video")
        keys: list[Any] = list({key(hit) for hits in results for hit in hits})
        found = metadata.of_shots(*zip(*keys, strict=True)) if metadata.has_shots and keys else metadata.of(keys)
        columns = dict(zip(keys, found, strict=True))
        with collector_paused():
            return [[Hit(*hit[:6], dict(columns[key(hit)]) or None, *hit[7:]) for hit in hits] for hits in results]

    @property
    def has_only_words(self) -> bool:
        return bool(self.words) and not any(map(len, self.store.features))

    def word_ranker(self, asked: AskedWords, model: Names = None) -> WordRanker:
        """Build the ranker that goes by words alone. It gives the shots of the named model, or of the default one."""
        features = [self.store.searched(name) for name in listed(model)]
        if not features and any(label.spec.shots for label in self.store.labels.values()):
            features = [feature for feature in self.store.features if len(feature)]
            features = [feature for feature in features if has_text_side(feature.spec)] or features
        return WordRanker(self.words, asked, features)

    def ranker(
        self,
        *,
        model: Names = None,
        head: Names = None,
        fusion: StrPath | None = None,
        rerank: str | None = None,
        match: str | None = None,
        pool: str = "blend",
        words: float | None = None,
        said: str | None = None,
        written: str | None = None,
        exact: bool = False,
        scorers: Sequence[Scorer] = (),
    ) -> Ranker | WordRanker:
        """Build the ranker that the search options describe. Several models and heads get equal weights."""
        check_pool(pool)
        check_scorers(scorers)
        asked, word_weight = AskedWords.of(said, written), checked_word_weight(words)
        if asked and scorers:
            raise UsageError(f"{option('scorers')} score whole videos, so they do not go with {asked.option}")
        if (
            (asked or word_weight)
            and not (model or head or fusion or rerank or match or scorers)
            and self.has_only_words
        ):
            return self.word_ranker(asked)
        from framebank.index.search.matching_head import MatchingHead
        from framebank.index.search.ranking import Ranker

        if fusion and (model or head):
            raise UsageError(
                f"{option('fusion')} names its own features and heads; leave out {option('model')} and {option('head')}"
            )
        if fusion:
            from framebank.index.fusion.fusion_file import read_fusion

            content = read_fusion(Path(fusion))
            named = [(term.model, term.head, term.weight) for term in content.members if term.weight]
            word_weight = checked_word_weight(content.words if words is None else words)
        else:
            named = [(name, None, 1.0) for name in listed(model)] + [(None, name, 1.0) for name in listed(head)]
        if len(named) > 1:
            named = [term for term in named if not self._is_yet_to_be_filled(term[0])] or named
        rerank = None if self._is_yet_to_be_filled(rerank) else rerank
        weighted = [(self.spaces(model, head)[0], weight) for model, head, weight in named]
        weighted = weighted or [(self._first_stage(rerank), 1.0)]
        total_weight = sum(weight for _, weight in weighted)
        reranker = self.feature_space(rerank) if rerank else None
        matching_head = MatchingHead(self.store, match) if match else None
        weighted = [(space, weight / total_weight) for space, weight in weighted]
        scorers = [scorer for scorer in scorers if scorer.weight]
        of_words = (self.words if asked or (word_weight and self.words) else None), word_weight, asked
        return Ranker(weighted, reranker, matching_head, pool, exact, scorers, str(self.store.path), *of_words)

    def _first_stage(self, rerank: str | None) -> Space:
        """Choose the feature to search when none is named.

        If exactly one feature besides the reranker has a text side, it is chosen. Otherwise the default is.
        """
        if not rerank:
            return self.feature_space(None)
        reranker = self.store.searched(rerank)
        others = self.store.joined(
            self.store[name]
            for name, label in self.store.labels.items()
            if has_text_side(label.spec) and len(self.store[name]) and self.store[name] not in reranker.constituents
        )
        return self.feature_space(others[0].name if len(others) == 1 else None)

    def _is_yet_to_be_filled(self, model: str | None) -> bool:
        """Tell, with a warning, whether a model has a feature and no rows, as it has when its extraction begins."""
        names = self.store.names_for(model) if model else []
        is_empty = bool(names) and not any(len(self.store[name]) for name in names)
        if is_empty:
            log.warning("%s: holds no videos yet, and is left out", model)
        return is_empty
