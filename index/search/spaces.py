"""Spaces: rows that can be searched, and the way to put a query beside them."""

import functools
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from framebank.errors import FramebankError, UsageError
from framebank.extractors.resize import resize
from framebank.index.scoring.bank import VERSION, Bank, bank_embeddings
from framebank.index.scoring.checks import NARROW_SHARE
from framebank.index.scoring.exact import Hit, Key, best_hits, score_table, with_spans
from framebank.index.scoring.selection import Selection
from framebank.index.scoring.sentences import SENTENCES
from framebank.index.scoring.windows import PENALISED_POOLS, unit_length
from framebank.pipeline.encoders import Encoder, has_text_side, text_side_of, vector_dim
from framebank.pipeline.store.blocks import Block
from framebank.pipeline.store.feature import Feature, some_of
from framebank.pipeline.store.paths import StorePath
from framebank.pipeline.store.shot_rows import blocks_by_key
from framebank.pipeline.store.store import DERIVED, Store

if TYPE_CHECKING:
    from framebank.index.ann.files import Manifest
    from framebank.index.ann.searcher import BaseSearcher

log = logging.getLogger("framebank")

# A long-lived process keeps a feature of up to this size in memory.
_HELD_BYTES = 256 << 20
_VIDEOS_FOR_KIND = 16


class Like(NamedTuple):
    """A stored video or shot, or its moment at a time."""

    id: str
    time: float | None = None


class Vector(NamedTuple):
    """A ready embedding, and whether it is of a `text` or a `picture`."""

    values: np.ndarray
    kind: str


Query = str | torch.Tensor | Like | Vector
"""A text, uint8 (3, height, width) pixels, something stored, or an embedding."""


def kind_of(query: Query) -> str:
    """Return `text` or `picture`. The two are scored by different rules, and cost the index different efforts."""
    return query.kind if isinstance(query, Vector) else "text" if isinstance(query, str) else "picture"


class Embedded(NamedTuple):
    """The embeddings of queries of one kind in one space."""

    vectors: np.ndarray
    kind: str


class Space(ABC):
    """Searchable rows, with the encoder that turns a query into an embedding comparable to them."""

    has_text_side: bool
    uses_bank = False
    """Whether a text's score loses a penalty here. If so, `make_bank` gives the bank."""

    def __init__(self, name: str, feature: Feature, index_folder: StorePath) -> None:
        self.name = name
        self.feature = feature
        self.index_folder = index_folder
        self.open_searcher: Callable[[StorePath, Manifest, Feature], BaseSearcher] | None = None
        """Loads the index somewhere else than in this process."""
        self._searcher: BaseSearcher | None = None
        self._selected: tuple[frozenset[str], Selection] | None = None
        self._filtered_count = 0
        self._index_modified_ns: int | None = None
        self._held_blocks: list[Block] | None = None
        self._full_scan_count = 0
        self._has_warned_of_index = False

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
        """Take in what the store has gained or lost."""

    @property
    def frame_space(self) -> "Space":
        """The space of the stored rows that say where in a video a match is."""
        return self

    def part_read(self, text: str) -> str:
        """Return as much of a text as `encode_texts` reads."""
        return text

    def make_bank(self) -> Bank:
        """Put the bank's sentences into this space."""
        return Bank(self.encode_texts(SENTENCES))

    @functools.cached_property
    def _bank(self) -> Bank:
        return self.make_bank()

    def bank_version(self, pool: str) -> str:
        """Return the version of the bank that texts are scored with under a pooling rule, or "" for none."""
        return VERSION if self.uses_bank and pool in PENALISED_POOLS else ""

    def bank(self, kind: str, pool: str) -> Bank | None:
        """Return the bank that queries of a kind are scored with under a pooling rule, if any."""
        return self._bank if kind == "text" and self.bank_version(pool) else None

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
        sums = torch.stack([self._bank.vectors.sum(0), sum(pictures, torch.zeros(self.dim))])
        text_direction, picture_direction = unit_length(sums.numpy())
        return (text_direction - picture_direction).numpy()

    def _switch_to(self, feature: Feature) -> None:
        """Search this snapshot from now on, keeping the loaded index."""
        if feature is not self.feature:
            searcher = self._searcher and self._searcher.following(feature)
            self.feature, self._searcher, self._held_blocks, self._selected = feature, searcher, None, None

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

    def best_hits(
        self, queries: Embedded, top: int, pool: str, ids: Iterable[str] | None, exact: bool
    ) -> list[list[Hit]]:
        """Return each query's best hits, from the index if it can serve."""
        vectors, kind = queries
        ids = None if ids is None else frozenset(ids)
        if not exact and (searcher := self.searcher_for(ids)) and self._can_serve(searcher, kind, pool):
            efforts, selection = searcher.manifest.efforts, None if ids is None else self.selection(ids)
            bank = self.bank(kind, pool) if len(searcher.unindexed) else None
            return searcher.best_hits(vectors, kind, top, efforts.get(kind, efforts["picture"]), selection, bank)
        if ids is not None:
            return best_hits(self.feature.blocks(ids), vectors, top, pool, self.bank(kind, pool))
        self._full_scan_count += 1
        float16_bytes = 2 * self.feature.row_count * self.feature.dim
        # A second full scan shows that the process is long-lived, so keeping the rows pays.
        if self._held_blocks is None and self._full_scan_count > 1 and float16_bytes <= _HELD_BYTES:
            self._held_blocks = list(self.feature.blocks())
        return best_hits(self._held_blocks or self.feature.blocks(), vectors, top, pool, self.bank(kind, pool))

    def selection(self, ids: Iterable[str]) -> Selection:
        """Look up these video and shot ids. The latest ones are remembered, which costs least with a frozenset."""
        wanted, latest = frozenset(ids), self._selected
        if not latest or (latest[0] is not wanted and latest[0] != wanted):
            self._selected = latest = wanted, Selection.of(self.feature, wanted)
        return latest[1]

    def searcher_for(self, ids: Iterable[str] | None) -> "BaseSearcher | None":
        """Return `searcher()`, unless the ids are so few that loading the index for one search would not pay."""
        if ids is not None and not self._searcher and self._index_modified():
            self._filtered_count += 1
            if self._filtered_count == 1 and self.selection(ids).share <= NARROW_SHARE:
                return None
        return self.searcher()

    def _can_serve(self, searcher: "BaseSearcher", kind: str, pool: str) -> bool:
        """Tell whether the index was built for the rule that these queries are scored by."""
        manifest = searcher.manifest
        if manifest.pool != pool:
            return False
        is_outdated = kind == "text" and manifest.bank != self.bank_version(pool)
        if is_outdated and not self._has_warned_of_index:
            self._has_warned_of_index = True
            cause = "was built for another version of the scoring rule"
            log.warning(
                "%s: %s, so texts are searched without it until you run `framebank index`", self.index_folder, cause
            )
        return not is_outdated

    def table(self, queries: Embedded, ids: list[str], pool: str) -> np.ndarray:
        """Return the exact scores as queries x ids."""
        return score_table(self.feature.blocks(ids), queries.vectors, ids, pool, self.bank(queries.kind, pool))

    def table_by_key(self, queries: Embedded, keys: list[Key], pool: str) -> np.ndarray:
        """Return the exact scores as queries x keys, which tells apart shots that have one id."""
        blocks = blocks_by_key(self.feature, keys)
        table = score_table(blocks, queries.vectors, keys, pool, self.bank(queries.kind, pool))
        if missing := [keys[column][0] for column in np.flatnonzero(np.isneginf(table).all(0))]:
            raise FramebankError(f"{self.feature.folder}: lacks {some_of(missing)}")
        return table

    def timed(self, queries: Embedded, hits: list[list[Hit]], pool: str) -> list[list[Hit]]:
        """Return the hits with the spans that a search of this space gives them."""
        blocks = blocks_by_key(self.feature, {hit.key for query_hits in hits for hit in query_hits})
        vectors, kind = queries
        return with_spans(blocks, vectors, hits, pool, self.bank(kind, pool)) if any(hits) else hits

    def narrowed(self, queries: Sequence[Query], hits: list[list[Hit]]) -> list[list[Hit]]:
        """Return the hits with narrower spans, if the space has something finer than its rows to go by."""
        return hits

    def searcher(self) -> "BaseSearcher | None":
        """Return the searcher of the current index, or None if there is no usable one."""
        modified_ns = self._index_modified()
        if modified_ns != self._index_modified_ns:
            self._searcher = self._open_index() if modified_ns else None
            self._index_modified_ns = modified_ns
        return self._searcher

    def _index_modified(self) -> int | None:
        """Return when the index was last built, in nanoseconds, or None if there is none."""
        try:
            return (self.index_folder.as_listed() / "index.json").modified_ns()
        except OSError:
            return None

    def _open_index(self) -> "BaseSearcher | None":
        """Load the index. FAISS is imported here, so that a store without an index does not need it."""
        from framebank.index.ann.files import Manifest, Unusable
        from framebank.index.ann.searcher import Index, Searcher

        try:
            folder = self.index_folder.as_listed()
            manifest = Manifest.read(folder)
            if manifest.spec != self.feature.spec.to_json():
                return None
            if self.open_searcher:
                searcher = self.open_searcher(folder, manifest, self.feature)
            else:
                searcher = Searcher(Index(folder, manifest), self.feature)
        except Unusable as error:
            log.warning("%s. Searching without it", error)
            return None
        if len(searcher.unindexed):
            log.info("%s videos are newer than the index, and are searched exactly", f"{len(searcher.unindexed):,}")
        return searcher

    def _like(self, like: Like) -> np.ndarray:
        """Return the mean direction of a stored video's rows, or that of the row nearest to the time."""
        block = next(self.feature.blocks([like.id]), None)
        if block is None:
            raise FramebankError(f"{self.feature.folder}: has no {like.id!r}")
        features, start, end, _ = block.rows
        if like.time is not None and not np.isnan(start).any():
            features = features[[np.abs((start + end) / 2 - like.time).argmin()]]
        return unit_length(features.reshape(-1, self.dim)).mean(0).numpy()


class FeatureSpace(Space):
    """A stored feature, searched with the model that extracted it."""

    def __init__(self, feature: Feature, named: str | None) -> None:
        self._store = feature.folder.parent
        super().__init__(feature.name, feature, self._store / DERIVED / "indexes" / feature.folder.name)
        self.has_text_side = self.uses_bank = has_text_side(feature.spec)
        self.encoder = Encoder.of(feature, named)

    def follow(self, store: Store) -> None:
        self._switch_to(store[self.name])

    def part_read(self, text: str) -> str:
        return self.encoder.loaded.part_read(text)

    def encode_texts(self, texts: Sequence[str]) -> np.ndarray:
        if not self.has_text_side:
            text_side_of(self.feature)
        return self._checked_width(self.encoder.encode_texts(texts, cache_in=self._store))

    def make_bank(self) -> Bank:
        return Bank(self._checked_width(bank_embeddings(self.encoder, self._store)))

    def encode_picture(self, pixels: torch.Tensor) -> np.ndarray:
        if self.feature.spec.imported and not self.has_text_side and not self.encoder.weights:
            raise UsageError(f"{self.name} was imported, and its model is unknown, so it cannot be searched by image")
        model = self.encoder.loaded
        pixels = resize(pixels, model.preprocess).to(model.device)
        with torch.inference_mode():
            row = model.encode((pixels.expand(model.segment.frames, -1, -1, -1) if model.segment else pixels)[None])
        return unit_length(row.float().cpu().numpy().reshape(-1, self.dim)).mean(0).numpy()

    def _checked_width(self, vectors: np.ndarray) -> np.ndarray:
        """Return the embeddings if they have the width of the rows, and raise otherwise."""
        if vectors.shape[1] != self.dim:
            raise FramebankError(f"{self.name}: its rows have {self.dim} values, and its texts {vectors.shape[1]}")
        return vectors
