"""Searching a store from Python. torch is imported only once the call is known to be right."""

import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, overload

import framebank
from framebank.arguments import StrPath, listed
from framebank.errors import UsageError
from framebank.index.search.asked_words import AskedWords
from framebank.index.search.inputs import (
    Input,
    Inputs,
    Item,
    PilImage,
    check_items,
    check_kind,
    is_vector,
    items_of,
    pixels_of,
)
from framebank.index.search.keeping import library_of
from framebank.index.search.negation import is_found_by_words, warn_of_negations
from framebank.index.search.scorer import Scorer
from framebank.index.search.word_ranking import WordRanker
from framebank.options.definition import takes
from framebank.options.searching import SearchKeywords, SearchOptions, SearchRanking, SearchSettings, TopicsOptions
from framebank.options.shared import Ranking
from framebank.pipeline.formats.trec import read_topics
from framebank.spelling import option

if TYPE_CHECKING:
    from framebank.index.search.spaces import Query, Space

log = logging.getLogger("framebank")

# Decoded photos are large, so a long list of them is searched a few at a time.
_IMAGES_AT_ONCE = 32


Keywords = ParamSpec("Keywords")


class _SearchFunction(Protocol[Keywords]):
    """The type of `search`, whose result is a list of hits for one query, and a list of such lists for several."""

    @overload
    def __call__(  # type: ignore[overload-overlap]  # a string is a sequence of strings too
        self,
        text: str | os.PathLike[str] | PilImage | None = None,
        store: StrPath = ...,
        image: StrPath | PilImage | None = None,
        *_: Keywords.args,
        **keywords: Keywords.kwargs,
    ) -> list["framebank.Hit"]: ...
    @overload
    def __call__(
        self, text: Sequence[Input], store: StrPath, *_: Keywords.args, **keywords: Keywords.kwargs
    ) -> list[list["framebank.Hit"]]: ...
    @overload
    def __call__(
        self,
        text: Inputs | None = None,
        store: StrPath = ...,
        image: Inputs | None = None,
        *_: Keywords.args,
        **keywords: Keywords.kwargs,
    ) -> list[Any]: ...


def _overloaded(_: Callable[Keywords, object]) -> Callable[[Any], _SearchFunction[Keywords]]:
    """Tell type checkers that a function is a `_SearchFunction` with the keywords of a class. It changes nothing."""
    return lambda function: function


@_overloaded(SearchKeywords)
@takes(SearchOptions, Inputs=Inputs, Scorer=Scorer)
def search(options: SearchOptions) -> list["framebank.Hit"] | list[list["framebank.Hit"]]:
    """Return the videos or shots that best match a text, a vector, an image or a stored video, best first.

    A list of queries, or a matrix of vectors, gives a list of hits for each. A string is always a text, and in `image`
    always a path. A vector ranks as the text or image that `embed` made it from; `kind` says which of the two it is,
    and otherwise the vector shows it. `said` and `written` are words that must be there at the same moment, and may
    stand alone. docs/search.md explains the other options.
    """
    text, image, like, kind = options.text, options.image, options.like, options.kind
    asked, count = AskedWords(options.said, options.written), sum(given is not None for given in (text, image, like))
    if count > 1 or not (count or asked):
        raise UsageError("search: give one of text, image= and like=, or said= or written=")
    if options.store is None:
        raise UsageError("search: missing a required argument: 'store'")
    check_kind(kind)
    if options.ray and options.exact:
        raise UsageError(f"{option('ray')} holds an index, and {option('exact')} uses none; leave out one of them")
    if not count:
        return _by_words(options, options.store, asked)
    items, is_list = items_of(next(given for given in (text, image, like) if given is not None))
    if image is not None:
        items, kind = [Path(item) if isinstance(item, str) else item for item in items], "image"
    elif kind == "image" and any(isinstance(item, str) for item in items):
        raise UsageError("search: kind= says what a vector was made from; give the path of an image as image=")
    check_items(items)
    if any(map(is_vector, items)) and (
        len(listed(options.model)) > 1 or options.head or options.fusion or options.rerank or options.match
    ):
        raise UsageError("search: a vector fits one feature, so give one model= and no head, fusion, rerank or match")

    from framebank.jobs.searching.library import opened_library

    with opened_library(options.store, options.ray) as library:
        ranker = library.ranker(**options.keywords(Ranking, SearchRanking))
        wanted = library.selected(options.ids, options.where, ranker.features)
        if not ranker.spaces:
            if like is not None or not all(isinstance(item, str) for item in items):
                raise WordRanker.refusal(library.store)
            found = library.with_metadata(ranker.search(list(map(str, items)), options.top, wanted))
            return found if is_list else found[0]
        from framebank.index.search.spaces import Like

        for space, _ in ranker.spaces if options.ray else ():
            if not (space.index_folder.as_listed() / "index.json").exists():
                log.warning("%s: has no index for Ray to hold, so this process reads all of its rows", space.name)
        space = ranker.spaces[0][0]
        kinds = [_kind_of(item, kind, space) for item in items]
        results: list[list[framebank.Hit]] = [[] for _ in items]
        for positions in _groups(items, kinds) if wanted != set() else ():
            queries = [Like(like) if like else _query(items[position], kinds[position]) for position in positions]
            for position, hits in zip(positions, ranker.search(queries, options.top, wanted), strict=True):
                results[position] = hits
        results = library.with_metadata(results)
    warn_of_negations(
        item
        for item, hits in zip(items, results, strict=True)
        if isinstance(item, str) and like is None and (asked or not is_found_by_words(hits))
    )
    return results if is_list else results[0]


@takes(TopicsOptions, Scorer=Scorer)
def search_topics(options: TopicsOptions) -> dict[str, list["framebank.Hit"]]:
    """Search for each topic of a file, and return the hits by topic number."""
    texts = read_topics(Path(options.topics))
    hits = search(list(texts.values()), options.store, top=options.top, **options.keywords(SearchSettings))
    return dict(zip(texts, hits, strict=True))


def _by_words(options: SearchOptions, store: StrPath, asked: AskedWords) -> list["framebank.Hit"]:
    """Search for words alone, which takes no model and no Ray."""
    for name in ("head", "fusion", "rerank", "match", "scorers"):
        if getattr(options, name):
            raise UsageError(f"{option(name)} needs a text or a picture to score; {asked.option} alone has none")
    with library_of(store) as library:
        ranker = library.word_ranker(asked, options.model)
        wanted = library.selected(options.ids, options.where, ranker.features)
        return library.with_metadata(ranker.search([None], options.top, wanted))[0]


def _kind_of(item: Item, stated_kind: str | None, space: "Space") -> Any:
    """Return whether an item is scored as a `text` or as a `picture`."""
    if not is_vector(item):
        return "text" if isinstance(item, str) else "picture"
    if len(item) != space.dim:
        raise UsageError(f"the vector has {len(item):,} values, and those of {space.name} have {space.dim:,}")
    return {"text": "text", "image": "picture"}[stated_kind] if stated_kind else space.kind_of_vector(item)


def _groups(items: Sequence[Item], kinds: Sequence[str]) -> list[list[int]]:
    """Split the items' positions into groups that are of one kind, and can be searched for at once."""
    texts, vectors, images = list[int](), list[int](), list[int]()
    for position, (item, kind) in enumerate(zip(items, kinds, strict=True)):
        (texts if kind == "text" else vectors if is_vector(item) else images).append(position)
    image_groups = (images[first : first + _IMAGES_AT_ONCE] for first in range(0, len(images), _IMAGES_AT_ONCE))
    return [group for group in (texts, vectors, *image_groups) if group]


def _query(item: Item, kind: Any) -> "Query":
    from framebank.index.search.spaces import Vector

    if is_vector(item):
        return Vector(item, kind)
    return item if isinstance(item, str) else pixels_of(item)
