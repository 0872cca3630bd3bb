"""Spaces: rows that can be searched, each with the encoder that makes a query comparable to them."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np
import torch

from framebank.errors import FramebankError, UsageError
from framebank.index.ann.access import IndexAccess
from framebank.index.scoring.bank import VERSION, QueryBank, bank_embeddings
from framebank.index.scoring.exact import Scanner, Scanners, SelectedUnits
from framebank.index.scoring.hits import Hit, Matches
from framebank.index.scoring.named import rescored, table_of_scores
from framebank.index.scoring.rule import PENALISED_POOLS, Rule
from framebank.index.scoring.sentences import SENTENCES
from framebank.index.scoring.spans import span_scores
from framebank.index.scoring.timelines import Timelines
from framebank.index.scoring.vectors import unit_length
from framebank.index.search.cluster import Cluster, score_table_on
from framebank.pipeline.queries.encoders import Encoder, has_text_side, text_side_of, vector_dim
from framebank.pipeline.store.backends.paths import StorePath
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.store import DERIVED, Store
from framebank.pipeline.store.video_ids import digests_of

if TYPE_CHECKING:
    from framebank.index.ann.searcher import BaseSearcher

T = TypeVar("T")

_VIDEOS_FOR_KIND = 16


class Host(NamedTuple):
    """What searches a space: a process that answers once or many times, and the machines that help it, if any."""

    is_long_lived: bool = False
    cluster: Cluster | None = None


class Like(NamedTuple):
    """A stored video or shot, or its moment at a time."""

    id: str
    time: float | None = None


class Vector(NamedTuple):
    """A ready embedding, and whether it is of a `text` or a `picture`."""

    values: np.ndarray
    kind: str
    text: str | None = None
    """The text that it was made from, if its words are to count too."""


Query = str | torch.Tensor | Like | Vector
"""A text, uint8 (3, height, width) pixels, something stored, or an embedding."""


def kind_of(query: Query) -> str:
    """Return `text` or `picture`. The two are scored by different rules, and need different search parameters."""
    return query.kind if isinstance(query, Vector) else "text" if isinstance(query, str) else "picture"


class Embedded(NamedTuple):
    """The embeddings of queries of one kind in one space."""

    vectors: np.ndarray
    kind: str
    in_frame_space: np.ndarray | None = None
    """For a head, the same queries as embeddings of its `frame_space`, which narrows the spans of hits."""

    def take(self, which: slice | np.ndarray) -> "Embedded":
        in_frame_space = None if self.in_frame_space is None else self.in_frame_space[which]
        return Embedded(self.vectors[which], self.kind, in_frame_space)


class Space(ABC):
    """Searchable rows, with the encoder that turns a query into an embedding comparable to them."""

    has_text_side: bool
    uses_bank = False
    """Whether a text's score loses a penalty here. If so, `make_bank` gives the bank."""

    def __init__(self, name: str, feature: Feature, index_folder: StorePath, host: Host) -> None:
        self.name, self.feature, self.index_folder, self._host = name, feature, index_folder, host
        self.scanners = Scanners(host.is_long_lived)
        open_searcher = host.cluster.open_searcher if host.cluster else None
        self._index = IndexAccess(index_folder, self.scanners, host.is_long_lived, open_searcher)
        self._selected: tuple[Feature, frozenset[str], SelectedUnits] | None = None

    @property
    def dim(self) -> int:
        """The length of a query's embedding."""
        return vector_dim(self.feature)

    @abstractmethod
    def encode_texts(self, texts: Sequence[str]) -> np.ndarray:
        """Return an embedding for each text."""

    @abstractmethod
    def encode_picture(self, pixels: torch.Tensor) -> np.ndarray:
        """Return the embedding of uint8 (3, height, width) pixels."""

    @abstractmethod
    def follow(self, store: Store) -> None:
        """Take in what the store has gained or lost. Raise KeyError if a feature of the space is gone."""

    @property
    def frame_space(self) -> "Space":
        """The space of the stored rows that say where in a video a match is."""
        return self

    def part_read(self, text: str) -> str:
        """Return as much of a text as `encode_texts` reads."""
        return text

    def make_bank(self) -> QueryBank:
        """Embed the bank's sentences in this space."""
        return QueryBank(self.encode_texts(SENTENCES))

    @functools.cached_property
    def _bank(self) -> QueryBank:
        return self.make_bank()

    def bank_version(self, pool: str) -> str:
        """Return the version of the bank that texts are scored with under a pooling rule, or "" for none."""
        return VERSION if self.uses_bank and pool in PENALISED_POOLS else ""

    def rule(self, kind: str, pool: str) -> Rule:
        """Return the rule that queries of a kind are scored by under a pooling rule."""
        return Rule(pool, self._bank if kind == "text" and self.bank_version(pool) else None)

    def kind_of_vector(self, values: np.ndarray) -> str:
        """Tell an embedding's kind by whether it lies nearer to the bank's sentences or to stored rows.

        Models put texts and pictures into regions that are far apart, whatever they show.
        """
        return "text" if self.uses_bank and values @ self._towards_texts > 0 else "picture"

    @functools.cached_property
    def _towards_texts(self) -> np.ndarray:
        """The direction from the mean of a few videos' rows to the mean of the bank."""
        some_videos = self.feature.blocks_of(np.arange(len(self.feature))[:_VIDEOS_FOR_KIND])
        pictures = (unit_length(block.rows.features.reshape(-1, self.dim)).sum(0) for block in some_videos)
        text_direction, picture_direction = unit_length(
            np.stack([self._bank.vectors.sum(0), sum(pictures, np.zeros(self.dim))])
        )
        return text_direction - picture_direction

    def encode(self, queries: Sequence[Query]) -> Embedded:
        """Return an embedding for each query. They must be of one kind, and all texts are encoded in one batch."""
        texts = [query for query in queries if isinstance(query, str)]
        text_embeddings = iter(self.encode_texts(texts) if texts else ())
        embeddings = []
        for query in queries:
            if isinstance(query, str):
                embeddings.append(next(text_embeddings))
            elif isinstance(query, Like):
                embeddings.append(self._like(query))
            elif isinstance(query, Vector):
                if query.values.shape != (self.dim,):
                    raise UsageError(f"{self.name}: takes vectors of {self.dim} values, not {query.values.size}")
                embeddings.append(query.values)
            else:
                embeddings.append(self.encode_picture(query))
        return Embedded(np.stack(embeddings), kind_of(queries[0]))

    def best(self, queries: Embedded, top: int, pool: str, ids: Iterable[str] | None, exact: bool) -> list[Matches]:
        """Return each query's best matches among these ids or all, from the index if that can serve and is faster."""
        vectors, rule = queries.vectors, self.rule(queries.kind, pool)
        selection = None if ids is None else self.selection(ids)

        def search() -> list[Matches]:
            if not exact and (found := self._index.best(self.feature, vectors, queries.kind, rule, top, selection)):
                return found
            scanner = self.scanner(rule, selection.videos if selection else None)
            return scanner.best(vectors, rule, top, selection) if scanner else [Matches.joined([])] * len(vectors)

        return self.despite_compaction(search)

    def uses_index(self, queries: Embedded, top: int, pool: str, ids: Iterable[str] | None) -> bool:
        """Tell whether `best` would ask the index."""
        rule, selection = self.rule(queries.kind, pool), None if ids is None else self.selection(ids)
        return self._index.is_faster(self.feature, queries.vectors, queries.kind, rule, top, selection)

    def rescored(self, queries: Embedded, pool: str, candidates: Sequence[Matches]) -> list[Matches]:
        """Return each query's candidates with their exact scores and spans here, and with -inf if they are lacking."""
        rule, digests = self.rule(queries.kind, pool), np.concatenate([matches.video_digests for matches in candidates])

        def rescore() -> list[Matches]:
            if scanner := self.scanner(rule, lambda feature: feature.numbers_of_ids(digests)):
                return rescored(scanner, queries.vectors, rule, candidates)
            return [matches._replace(scores=np.full(len(matches.scores), -np.inf)) for matches in candidates]

        return self.despite_compaction(rescore)

    def whole_units(self, videos: Iterable[str], rule: Rule, ids: Iterable[str] | None) -> Matches:
        """Return those of the videos, or of their shots, that are stored and among `ids`, with their whole spans."""
        digests, selection = digests_of(videos), None if ids is None else self.selection(ids)

        def look_up() -> Matches:
            numbers = self.feature.numbers_of_ids(digests)
            if (numbers >= 0).any() and (scanner := self.scanner(rule, lambda _: numbers)):
                return scanner.whole_units(selection, numbers[numbers >= 0])
            return Matches.joined([])

        return self.despite_compaction(look_up)

    def table(self, queries: Embedded, ids: list[str], pool: str) -> np.ndarray:
        """Return the exact scores as queries x ids, all of which must be stored."""
        rule, selection = self.rule(queries.kind, pool), self.selection(ids)

        def score() -> np.ndarray:
            if self._host.cluster and ids:
                return score_table_on(self._host.cluster, self.feature, queries.vectors, ids, rule)
            scanner = self.scanner(rule, selection.videos)
            shape = len(queries.vectors), len(ids)
            return table_of_scores(scanner, queries.vectors, rule, ids) if scanner else np.full(shape, -np.inf, "f4")

        return self.despite_compaction(score)

    def timelines(self, queries: Embedded, videos: Iterable[str], selection: SelectedUnits | None = None) -> Timelines:
        """Return the rows and row scores of those of the videos that are stored, in any order.

        If the selection has only some shots of a video, the other shots are left out.
        """
        rule, digests = self.rule(queries.kind, "row"), digests_of(videos)

        def read() -> Timelines:
            numbers = self.feature.numbers_of_ids(digests)
            if (numbers >= 0).any() and (scanner := self.scanner(rule, lambda _: numbers)):
                return scanner.timelines(queries.vectors, rule, numbers[numbers >= 0], selection)
            return Timelines.empty(len(queries.vectors))

        return self.despite_compaction(read)

    def span_scores(self, query: Embedded, pool: str, spans: Sequence[Hit]) -> np.ndarray:
        """Return one query's score for the rows within each span, or -inf if there are none."""
        rule, digests = self.rule(query.kind, pool), digests_of(span.video for span in spans)

        def score() -> np.ndarray:
            numbers = self.feature.numbers_of_ids(digests)
            if (numbers >= 0).any() and (scanner := self.scanner(rule, lambda _: numbers)):
                of_rows = rule._replace(pool="row")
                return span_scores(scanner, query.vectors[0], of_rows, rule.best_row_weight, numbers, spans)
            return np.full(len(spans), -np.inf)

        return self.despite_compaction(score)

    def narrowed(self, queries: Embedded, matches: list[Matches]) -> list[Matches]:
        """Return each query's matches with narrower spans, if the space can tell times more finely than its rows."""
        return matches

    def selection(self, ids: Iterable[str]) -> SelectedUnits:
        """Look up these video and shot ids. The latest ones are remembered, which costs least with a frozenset."""
        wanted, latest = frozenset(ids), self._selected
        if not latest or latest[0] is not self.feature or (latest[1] is not wanted and latest[1] != wanted):
            self._selected = latest = self.feature, wanted, SelectedUnits.of(self.feature, wanted)
        return latest[2]

    def scanner(self, rule: Rule, videos: Callable[[Feature], np.ndarray] | None = None) -> Scanner | None:
        """Return a scanner that has the videos whose numbers the function gives, or all. None if there are none.

        A process that answers many queries alone prepares all videos at once, and not a few for each query.
        """
        numbers = None if videos is None or self._host == Host(is_long_lived=True) else videos(self.feature)
        numbers = None if numbers is None else numbers[numbers >= 0]
        is_empty = not len(self.feature if numbers is None else numbers)
        return None if is_empty else self.scanners.of(self.feature, self.dim, rule.bank, numbers)

    def searcher(self) -> "BaseSearcher | None":
        """Return the searcher of the current index, or None if there is no usable one."""
        return self._index.searcher(self.feature)

    def despite_compaction(self, work: Callable[[], T]) -> T:
        """Call `work`, and repeat it on a newer snapshot if a compaction has deleted a shard that it needs."""
        while True:
            try:
                return work()
            except FileNotFoundError:
                if self.feature.is_current():
                    raise
                self.feature = self.feature.reopened()

    def _like(self, like: Like) -> np.ndarray:
        """Return the mean direction of a stored video's rows, or that of the row nearest to the time."""
        block = next(self.feature.blocks([like.id]), None)
        if block is None:
            raise FramebankError(f"{self.feature.folder}: has no {like.id!r}")
        features, start, end, _ = block.rows
        if like.time is not None and not np.isnan(start).any():
            features = features[[np.abs((start + end) / 2 - like.time).argmin()]]
        return unit_length(features.reshape(-1, self.dim)).mean(0)


class FeatureSpace(Space):
    """A stored feature, searched with the model that extracted it."""

    def __init__(self, feature: Feature, named: str | None, host: Host) -> None:
        self._store = feature.folder.parent
        super().__init__(feature.name, feature, self._store / DERIVED / "indexes" / feature.folder.name, host)
        self.has_text_side = self.uses_bank = has_text_side(feature.spec)
        self.encoder = Encoder.of(feature, named)

    def follow(self, store: Store) -> None:
        if store[self.name].spec != self.feature.spec:  # the folder was deleted, and filled with other weights' rows
            raise KeyError(self.name)
        self.feature = store[self.name]

    def part_read(self, text: str) -> str:
        return self.encoder.part_read(text)

    def encode_texts(self, texts: Sequence[str]) -> np.ndarray:
        if not self.has_text_side:
            text_side_of(self.feature)
        return self._checked_width(self.encoder.encode_texts(texts, cache_in=self._store))

    def make_bank(self) -> QueryBank:
        return QueryBank(self._checked_width(bank_embeddings(self.encoder, self._store)))

    def encode_picture(self, pixels: torch.Tensor) -> np.ndarray:
        if self.feature.spec.imported and not self.has_text_side and not self.encoder.weights:
            raise UsageError(f"{self.name} was imported, and its model is unknown, so it cannot be searched by image")
        return unit_length(self.encoder.encode_picture(pixels).reshape(-1, self.dim)).mean(0)

    def _checked_width(self, vectors: np.ndarray) -> np.ndarray:
        """Return the embeddings if they have the width of the rows, and raise otherwise."""
        if vectors.shape[1] != self.dim:
            raise FramebankError(f"{self.name}: its rows have {self.dim} values, and its texts {vectors.shape[1]}")
        return vectors
