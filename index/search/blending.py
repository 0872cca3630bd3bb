"""Blending words into a plain search: which hits they speak for, and the passages that those hits carry."""

import functools
from collections.abc import Iterable, Mapping, Sequence

from framebank.index.fusion.fusing import RANGE_RANK
from framebank.index.scoring.hits import Hit
from framebank.index.search.asked_words import AskedWords
from framebank.index.search.places import NEAR_SECONDS, Words
from framebank.index.search.spaces import Embedded, Query, Space, Vector


class WordBlend:
    """The words of the videos and shots that some spaces search, among `ids` or all."""

    def __init__(
        self,
        words: Words,
        spaces: Sequence[Space],
        ids: Iterable[str] | None,
        pool: str = "blend",
        exact: bool = False,
    ) -> None:
        self._spaces, self._pool, self._exact = spaces, pool, exact
        self._places = words.among(ids, [space.feature for space in spaces])
        self.ids_by_space = self._places.ids_by_feature

    def evidence(self, queries: Sequence[Query], embedded: Mapping[Space, Embedded]) -> list[list[Hit]]:
        """Return for each query the hits that its words speak for, scored by how much. A picture has none."""
        texts = [query.text if isinstance(query, Vector) else query for query in queries]
        if any(isinstance(text, str) for text in texts):
            self._places.check(AskedWords())
        return [
            self._places.evidence(text, functools.partial(self._best_by_picture, embedded, number))
            if isinstance(text, str)
            else []
            for number, text in enumerate(texts)
        ]

    def _best_by_picture(self, embedded: Mapping[Space, Embedded], query: int) -> set[str]:
        videos = set[str]()
        for space, ids in zip(self._spaces, self.ids_by_space, strict=True):
            (best,) = space.best(
                embedded[space].take(slice(query, query + 1)), RANGE_RANK, self._pool, ids, self._exact
            )
            videos.update(best.videos.tolist())
        return videos


def with_passages(hits: list[Hit], evidence: Sequence[Hit]) -> list[Hit]:
    """Give each hit the passages of its evidence, if they are at the hit's time."""
    if not evidence:
        return hits
    by_key = {place.key: place for place in evidence}
    return [
        hit._replace(passages=place.passages)
        if (place := by_key.get(hit.key)) and max(place.start - hit.end, hit.start - place.end) <= NEAR_SECONDS
        else hit
        for hit in hits
    ]
