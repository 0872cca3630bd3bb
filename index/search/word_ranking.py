"""Ranking by words alone. This module imports no torch."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from framebank.errors import FramebankError
from framebank.index.scoring.checks import check_top
from framebank.index.scoring.hits import Hit
from framebank.index.search.asked_words import AskedWords
from framebank.index.search.places import Words, by_rank
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.store import Store

if TYPE_CHECKING:
    from framebank.index.search.spaces import Query, Space


@dataclass
class WordRanker:
    """Ranks videos, or the shots of the `searched` features, by the words that are `asked` or else by a query's own."""

    words: Words
    asked: AskedWords
    searched: Sequence[Feature]
    spaces: ClassVar[Sequence[tuple["Space", float]]] = ()
    reranker: ClassVar[None] = None

    @property
    def features(self) -> list[Feature]:
        """The features whose videos can be named."""
        return self.words.store.content_features

    @staticmethod
    def refusal(store: Store) -> FramebankError:
        """Return the error for a query about the picture."""
        return FramebankError(f"{store.path}: has no embeddings, so only its words can be searched")

    def search(self, queries: "Sequence[Query | None]", top: int, ids: Iterable[str] | None = None) -> list[list[Hit]]:
        """Return each query's `top` hits, best first. A query is None where words are asked, and otherwise a text."""
        check_top(top)
        if not all(query is None if self.asked else isinstance(query, str) for query in queries):
            raise self.refusal(self.words.store)
        places = self.words.among(ids, self.searched)
        places.check(self.asked)
        return [places.best(self.asked or str(query), top) for query in queries]

    def table(self, queries: "Sequence[Query]", ids: list[str]) -> np.ndarray:
        """Return the scores as queries x ids, with 0 where no word matches."""
        table, column_of = np.zeros((len(queries), len(ids))), {name: column for column, name in enumerate(ids)}
        for row, hits in zip(table, self.search(queries, len(ids), ids), strict=True):
            for hit in sorted(hits, key=by_rank, reverse=True):
                row[[column_of[name] for name in hit.key if name in column_of]] = hit.score
        return table
