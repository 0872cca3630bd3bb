"""The options of the functions that index, search and serve a store. docs/search.md explains them."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from framebank.arguments import Names, StrPath
from framebank.index.scoring.checks import POOLS, check_top
from framebank.index.search.asked_words import AskedWords
from framebank.options.definition import Option, Options
from framebank.options.shared import (
    STORE,
    HeadOption,
    ModelOption,
    Ranking,
    Selection,
    SelectionOnRay,
    StoreOption,
    WordsOption,
    check_store,
)

if TYPE_CHECKING:
    from framebank.index.search.inputs import Inputs
    from framebank.index.search.scorer import Scorer

THEN = Option("What must follow; repeat it.", "TEXT", list[str])
WITHIN = Option("The most seconds between two parts.", "S")


class Wording(Options):
    """The words that a hit must have."""

    _: KW_ONLY
    said: Annotated[str | None, Option('Words or "a phrase" in speech or subtitles.', "WORDS")] = None
    written: Annotated[str | None, Option('Words or "a phrase" on screen.', "WORDS")] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        AskedWords.of(self.said, self.written)


class SearchRanking(Wording):
    """The keywords of `Library.ranker` that a search has, and an evaluation lacks."""

    _: KW_ONLY
    match: Annotated[str | None, Option("Rescore the top 32 by its matching head.", "MODEL")] = None
    exact: Annotated[bool, Option("Use no index.")] = False
    scorers: "Sequence[Scorer]" = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.scorers:
            from framebank.index.search.scorer import check_scorers  # which imports NumPy

            check_scorers(self.scorers)


class SearchSettings(Ranking, SearchRanking, SelectionOnRay):
    """The options that `search` and `search_topics` share."""


class SearchKeywords(SearchSettings):
    """The options of `search` on which the shape of its result does not depend."""

    _: KW_ONLY
    like: Annotated[str | None, Option("Search by a stored video or shot.", "ID")] = None
    kind: str | None = None
    top: int = 10

    def __post_init__(self) -> None:
        check_top(self.top)
        super().__post_init__()


class SearchOptions(SearchKeywords):
    """The options of `search`."""

    text: Annotated["Inputs | None", Option(None, "[TEXT]", is_argument=True)] = None
    store: Annotated[StrPath | None, STORE._replace(is_required=True)] = None
    _: KW_ONLY
    image: Annotated["Inputs | None", Option("Search by an image.", "FILE", Path)] = None

    def check_stores(self) -> None:
        check_store(self.store, self.model, self.rerank)


class TopicsOptions(SearchSettings):
    """The options of `search_topics`."""

    topics: StrPath
    store: StrPath
    _: KW_ONLY
    top: int = 1000


class LocateOptions(Wording, Selection):
    """The options of `locate`."""

    text: Annotated[str | None, Option(None, "[TEXT]", is_argument=True)] = None
    store: Annotated[StrPath | None, STORE._replace(is_required=True)] = None
    _: KW_ONLY
    video: Annotated[str | None, Option("Only this video.", "ID")] = None
    then: Annotated[str | Sequence[str] | None, THEN] = None
    within: Annotated[float | None, WITHIN] = None
    model: ModelOption = None
    head: HeadOption = None
    words: WordsOption = None
    top: Annotated[int | None, Option("How many hits: 5, or all that reach {min_score}.", "K")] = None
    min_score: Annotated[float | None, Option("The lowest score; try 0.11 with CLIP.", "X")] = None
    plot: Annotated[StrPath | None, Option("Draw the score over time.", "FILE.png", Path)] = None
    clip: Annotated[StrPath | None, Option("Write the best hit as a video.", "FILE.mp4", Path)] = None
    clips: Annotated[StrPath | None, Option("Write every hit as a video.", "DIR", Path)] = None

    def __post_init__(self) -> None:
        from framebank.index.moments.query import MomentQuery  # which imports NumPy

        super().__post_init__()
        self.query = MomentQuery.of(
            self.text,
            self.then,
            self.top,
            self.min_score,
            self.within,
            said=self.said,
            written=self.written,
            words=self.words,
        )

    def check_stores(self) -> None:
        check_store(self.store, self.model)


class IndexingOptions(Selection):
    """The options of `build_index`."""

    store: StoreOption
    _: KW_ONLY
    model: ModelOption = None
    head: HeadOption = None
    over: Annotated[str | None, Option("Frames, if they fit.", choices=("auto", "frames", "shots", "videos"))] = None
    memory: Annotated[str | int | None, Option("Such as 4G; a quarter of what is free.", "SIZE")] = None
    queries: Annotated[StrPath | Sequence[str] | None, Option("Topics or captions to tune it with.", "FILE", Path)] = (
        None
    )
    pool: Annotated[str | None, Option("The rule that it serves.", choices=POOLS)] = None
    rebuild: Annotated[bool, Option("Train it anew.")] = False
    ray: Annotated[str | None, Option("Build its parts as Ray tasks.", "ADDRESS|local")] = None

    def check_stores(self) -> None:
        check_store(self.store, self.model)


class EmbedOptions(Options):
    """The options of `embed`."""

    texts_or_images: Annotated["Inputs", Option(None, "TEXTS_OR_IMAGES...", list[str], is_argument=True)]
    store: StoreOption
    _: KW_ONLY
    out: Annotated[
        StrPath | None, Option("A float32 matrix, with a row of length 1 for each.", "FILE.npy", is_required=True)
    ] = None
    model: ModelOption = None
    head: HeadOption = None
    kind: Annotated[str | None, Option("What all of the arguments are.", "text|image")] = None

    def check_stores(self) -> None:
        check_store(self.store, self.model)


class DuplicatesOptions(SelectionOnRay):
    """The options of `duplicates`."""

    store: StoreOption
    _: KW_ONLY
    model: ModelOption = None
    against: Annotated[StrPath | None, Option("Find the copies that this store has.", "STORE")] = None
    keep: Annotated[StrPath | None, Option("Write the ids to keep, for {ids}.", "FILE", Path)] = None
    drop_shared: Annotated[bool, Option("With {against}, keep no video that has a pair, however short.")] = False

    def check_stores(self) -> None:
        check_store(self.store, self.model)
        check_store(self.against)


class AppOptions(SelectionOnRay):
    """The options of `create_app`."""

    store: StoreOption
    _: KW_ONLY
    head: Annotated[Names, Option("A head to offer; repeat it.", "DIR", list[Path])] = None
    token: Annotated[str | None, Option("Better set in the environment.", "TEXT", variable="FRAMEBANK_TOKEN")] = None

    def check_stores(self) -> None:
        check_store(self.store)


class ServeOptions(AppOptions):
    """The options of `serve`."""

    _: KW_ONLY
    port: Annotated[int, Option("0 takes a free one.", "N")] = 8000
    host: Annotated[str, Option("Any but loopback needs a token.", "ADDRESS")] = "127.0.0.1"
