"""The one thread that owns the models and indexes. Queries that wait together are answered together."""

import contextlib
import functools
import logging
import queue
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache

from framebank.arguments import TEXT_KINDS, StrPath
from framebank.errors import FramebankError, UsageError
from framebank.heads.folder import read_card
from framebank.index.moments.locating import Locator
from framebank.index.moments.query import MomentQuery
from framebank.index.scoring.hits import Hit
from framebank.index.search.asked_words import AskedWords
from framebank.index.search.cluster import Cluster
from framebank.index.search.library import Library
from framebank.index.search.ranking import Ranker
from framebank.index.search.spaces import Embedded, FeatureSpace, Like, Query, Space, Vector
from framebank.index.search.word_ranking import WordRanker
from framebank.jobs.server.served import ServedVideos
from framebank.pipeline.queries.encoders import Encoder, has_text_side
from framebank.spelling import Spelling, spelled

REQUEST_SPELLING = Spelling(
    with_value="{alone} {value}", irregular={"where": "the filter", "since": "since", "json": "a command's JSON"}
)

log = logging.getLogger("framebank")

MAX_WAITING = 256
_MAX_BATCH_REQUESTS = 32
RECENT_TEXTS = 256
"""How many texts' vectors are kept."""


class ServerBusy(FramebankError):
    """The server is at one of its limits, and the request may be repeated soon."""


class RankingChoice(NamedTuple):
    """The model, head and reranker that a request names, its tests and its words. A name is never a path."""

    model: str | None = None
    head: str | None = None
    rerank: str | None = None
    where: tuple[str, ...] = ()
    asked: AskedWords = AskedWords()
    words: float | None = None
    """The weight of a plain text's own words."""


class _Search(NamedTuple):
    choice: RankingChoice
    query: Query | None
    top: int
    finish: Callable[[list[Hit]], Any]


_Request = tuple[_Search | Callable[[], Any], Future[Any]]
"""Work for the thread, with the future that receives its result."""


class Service:
    """Runs all work on a store's models and indexes in one thread, and gives the results as futures.

    `ids` and `where` limit the videos that are served. `on_batch` is called with the size of each batch of searches.
    Of its methods, only `search`, `call` and `close` are for other threads.
    """

    def __init__(
        self,
        store: StrPath,
        heads: Sequence[str],
        ids: frozenset[str] | None,
        where: tuple[str, ...],
        on_batch: Callable[[int], None],
        cluster: Cluster | None = None,
    ) -> None:
        self.library = Library(store, cluster, is_long_lived=True)
        self.served = ServedVideos(self.library.store, ids, where, self.library.refresh)
        for video in ids or ():
            if not self.library.store.has_video(video):
                raise FramebankError(f"{store}: has no video {video!r}")
        folders = [Path(head).resolve() for head in heads]
        self.heads = {folder.name: (str(folder), read_card(folder).kind) for folder in folders}
        if len(self.heads) < len(heads):
            raise UsageError("two heads have folders of the same name")
        self._on_batch = on_batch
        self._locators: dict[tuple[str | None, str | None], Locator] = {}
        self._recent_texts = LRUCache[tuple[Encoder, Query], np.ndarray](RECENT_TEXTS)
        self._waiting: queue.Queue[_Request | None] = queue.Queue(MAX_WAITING)
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()
        try:
            # In this thread it would start a second team of OpenMP threads, and with two, OpenMP wakes them slowly.
            self.call(self._warm_up).result()
        except Exception:
            self.close()
            raise

    def close(self) -> None:
        """Answer the requests that are waiting, and end the thread."""
        self._waiting.put(None)
        self._thread.join()

    def search(
        self, choice: RankingChoice, query: Query | None, top: int, finish: Callable[[list[Hit]], Any] = list
    ) -> "Future[Any]":
        """Queue a search for the `top` best hits.

        `finish` makes the result from them. It runs in the thread, and sees the store as the search saw it.
        """
        return self.call(_Search(choice, query, top, finish))

    def call(self, work: _Search | Callable[[], Any]) -> "Future[Any]":
        """Queue a search or a function for the thread. Raises `ServerBusy` if the queue is full."""
        future = Future[Any]()
        try:
            self._waiting.put_nowait((work, future))
        except queue.Full:
            raise ServerBusy(f"{MAX_WAITING} requests are waiting already; try again soon") from None
        return future

    def feature_name(self, name: str | None) -> str | None:
        """Return `name`, refusing NAME=PATH. With no name, prefer the first feature that text can search."""
        store = self.library.store
        if name is not None:
            if "=" in name:
                raise UsageError(f"there is no feature {name!r}")
            return name
        searchable = sorted(store.searchable, key=lambda feature: not has_text_side(feature.spec))
        return searchable[0].name if searchable else None

    def ranker(self, choice: RankingChoice) -> Ranker | WordRanker:
        """Return the ranker of videos and shots for a choice."""
        model = None if choice.head and not choice.model else self.feature_name(choice.model)
        rerank = choice.rerank and self.feature_name(choice.rerank)
        head, wording = self._head_folder(choice.head), choice.asked._asdict()
        return self.library.ranker(model=model, head=head, rerank=rerank, words=choice.words, **wording)

    def ranked(self, choice: RankingChoice, queries: Sequence[Query | None], top: int) -> list[list[Hit]]:
        """Return each query's best videos or shots. A query is None where only words are asked for."""
        for query in queries:
            self.check_query(query)
        ranker = self.ranker(choice)
        spaces = [space for space, _ in ranker.spaces]
        for like in (query for query in queries if isinstance(query, Like) and spaces):
            if not any(space.feature.videos_of([like.id]) for space in spaces):
                name = spaces[0].name
                raise UsageError(f"{name} has no rows of {like.id!r}, so it cannot find more like it. Choose another")
        ids = self.served.ids_in(ranker.features, choice.where)
        texts = [query for query in queries if isinstance(query, str)]
        if texts and spaces and spaces[0].has_text_side and not (choice.head or choice.rerank):
            vectors = self.embedded(spaces[0], texts).vectors
            queries = [Vector(values, "text", text) for values, text in zip(vectors, texts, strict=True)]
        return self.library.with_metadata(ranker.search(queries, top, ids))

    def embedded(self, space: Space, queries: Sequence[Query]) -> Embedded:
        """Encode queries. Recent texts are remembered, since the page asks several times with each."""
        if not (isinstance(space, FeatureSpace) and space.has_text_side and all(isinstance(q, str) for q in queries)):
            return space.encode(queries)
        keys = [(space.encoder, text) for text in queries]
        vectors = {key: self._recent_texts[key] for key in keys if key in self._recent_texts}
        if new := [key for key in dict.fromkeys(keys) if key not in vectors]:
            vectors.update(zip(new, space.encode([text for _, text in new]).vectors, strict=True))
            self._recent_texts.update(vectors)
        return Embedded(np.stack([vectors[key] for key in keys]), "text")

    def check_query(self, query: Query | None) -> None:
        """Refuse a stored video as the query if it is not served. A shot can be one where all videos are."""
        if isinstance(query, Like) and not self.served.has(query.id):
            features = () if self.served.is_narrowed else self.library.store.features
            if not any(feature.videos_of([query.id]) for feature in features):
                self.served.check(query.id)

    def locator(self, choice: RankingChoice) -> Locator:
        """Return the locator of moments for a choice, which is loaded on first use."""
        model = choice.model
        if not choice.head and (model or not self.library.has_only_words):
            # A model's name can come to stand for more features.
            model = self.library.feature_space(self.feature_name(model)).name
        if (model, choice.head) not in self._locators:
            self._locators[model, choice.head] = Locator(self.library, model, self._head_folder(choice.head))
        return self._locators[model, choice.head]

    def located(self, choice: RankingChoice, query: MomentQuery, video: str | None = None) -> list[Hit]:
        """Return the best moments of one video, or of all."""
        locator = self.locator(choice)
        ids = self.served.ids_in(locator.features, choice.where)
        is_zero_shot = query.texts and locator.has_pictures and not locator.head
        texts = self.embedded(locator.space, query.texts) if is_zero_shot else None
        return self.library.with_metadata([locator.find(query, video and self.served.check(video), ids, texts)])[0]

    def is_moment_head(self, name: str | None) -> bool:
        return name in self.heads and self.heads[name][1] == "mgqp"

    def _head_folder(self, name: str | None) -> str | None:
        if name is not None and name not in self.heads:
            raise UsageError(f"there is no head {name!r}; the server has {', '.join(self.heads) or 'none'}")
        return None if name is None else self.heads[name][0]

    def _warm_up(self) -> None:
        """Load the models, heads and words. A head that cannot work raises; other faults are only logged."""
        try:
            if self.library.words:
                self.library.words.searcher.find("a", TEXT_KINDS, 1)
        except FramebankError as error:
            log.warning("%s", error)
        for feature in self.library.store.searchable:
            if has_text_side(feature.spec):
                try:
                    self.ranked(RankingChoice(feature.name), ["a"], 1)
                except FramebankError as error:
                    log.warning("%s", error)
        for name in self.heads:
            if self.is_moment_head(name):
                self.locator(RankingChoice(head=name))
            else:
                self.ranked(RankingChoice(head=name), ["a"], 1)

    def _next_batch(self) -> list[_Request]:
        """Wait for a request, and return it with those queued behind it. After `close`, the batch is empty."""
        first = self._waiting.get()
        if first is None:
            return []
        batch = [first]
        with contextlib.suppress(queue.Empty):
            while len(batch) < _MAX_BATCH_REQUESTS:
                following = self._waiting.get_nowait()
                if following is None:
                    # Put the signal to stop back, so that this batch is answered first.
                    self._waiting.put(None)
                    break
                batch.append(following)
        return batch

    @spelled(REQUEST_SPELLING)
    def _serve(self) -> None:
        """Answer requests until `close`. Searches with the same ranking and kind of query are ranked together."""
        while batch := self._next_batch():
            self.served.keep_current()
            groups = defaultdict(list)
            for work, future in batch:
                if not future.set_running_or_notify_cancel():
                    continue
                if isinstance(work, _Search):
                    groups[work.choice, isinstance(work.query, str), work.query is None].append((work, future))
                else:
                    settle(future, work)
            for (choice, *_), searches in groups.items():
                self._answer(choice, searches)

    def _answer(self, choice: RankingChoice, searches: "list[tuple[_Search, Future[Any]]]") -> None:
        """Rank searches as one batch. If that fails, rank each alone, so that only the faulty one gets the error."""
        self._on_batch(len(searches))
        try:
            hits_per_search = self.ranked(
                choice, [work.query for work, _ in searches], max(work.top for work, _ in searches)
            )
        except Exception as error:  # it goes to whoever asked, and costs the others nothing
            if len(searches) == 1:
                searches[0][1].set_exception(error)
            else:
                for search in searches:
                    self._answer(choice, [search])
        else:
            for (work, future), hits in zip(searches, hits_per_search, strict=True):
                settle(future, functools.partial(work.finish, hits[: work.top]))


def settle(future: "Future[Any]", work: Callable[[], Any]) -> None:
    """Run `work`, and give its result or its error to the future."""
    try:
        future.set_result(work())
    except Exception as error:  # it goes to whoever asked
        future.set_exception(error)
