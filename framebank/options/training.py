"""The options of the functions that train heads, measure a search, and rework runs."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from pathlib import Path
from typing import Annotated, Any

from framebank.arguments import Names, StrPath, listed
from framebank.errors import UsageError
from framebank.index.scoring.checks import RERANK_DEPTH, check_top
from framebank.options.definition import Option, Options
from framebank.options.shared import (
    DEFAULT_DEVICE,
    DEFAULT_TAG,
    CaptionsOption,
    DeviceOption,
    HeadOption,
    HeadsOption,
    ModelOption,
    ModelsOption,
    Ranking,
    Selection,
    SelectionOnRay,
    StoreOption,
    TagOption,
    TopicsOption,
    WordsOption,
    check_store,
)

HEAD_KINDS = ("laff", "teachclip", "mgqp")


def _check_head_kind(kind: str) -> None:
    if kind not in HEAD_KINDS:
        raise UsageError(f"unknown head {kind!r}; choose {', '.join(HEAD_KINDS)}")


class TrainOptions(Selection):
    """The options of `train`."""

    kind: Annotated[str, Option(None, "|".join(HEAD_KINDS), check=_check_head_kind, is_argument=True)]
    store: Annotated[Names, Option("One for all annotations, or one for each.", "DIR", list[str])]
    annotations: Annotated[Names, Option("Captions or moments; repeat it.", "FILE", list[Path], is_required=False)]
    out: Annotated[StrPath, Option("The head. Run the command again to resume it.", "DIR", Path)]
    _: KW_ONLY
    captions: CaptionsOption = None
    model: Annotated[Names, Option("Its features; laff takes all.", "NAME", list[str])] = None
    text: Annotated[Names, Option("laff's text encoders; the features' own.", "NAME", list[str])] = None
    validation: Annotated[StrPath | None, Option("Instead of videos that it holds out.", "FILE", Path)] = None
    validation_store: Annotated[StrPath | None, Option("If not the first store.", "DIR")] = None
    init: Annotated[StrPath | None, Option("A head to fine-tune.", "DIR", Path)] = None
    preset: Annotated[str | None, Option("`published` is the paper's recipe.", "NAME")] = None
    variant: Annotated[str | None, Option("One of mgqp's ablations or baselines.", "NAME")] = None
    epochs: Annotated[int | None, Option("At most this many.", "N")] = None
    seed: Annotated[int | None, Option("The seed.", "N")] = None
    settings: Mapping[str, Any] | None = None
    device: DeviceOption = DEFAULT_DEVICE
    overwrite: Annotated[bool, Option("Replace another head in {out}.")] = False

    @property
    def named_settings(self) -> dict[str, Any]:
        """The settings that are given by an option of the same name."""
        return {name: value for name in ("variant", "epochs", "seed") if (value := getattr(self, name)) is not None}

    def check_stores(self) -> None:
        for number, store in enumerate([*listed(self.store), *listed(self.validation_store)]):
            check_store(store, None if number else self.model)


class EvaluateRetrievalOptions(Ranking, SelectionOnRay):
    """The options of `evaluate_retrieval`."""

    store: StoreOption
    annotations: Annotated[StrPath | None, Option("Captions with their video ids.", "FILE", Path)] = None
    _: KW_ONLY
    captions: CaptionsOption = None

    def check_stores(self) -> None:
        check_store(self.store, self.model, self.rerank)


class EvaluateMomentsOptions(Selection):
    """The options of `evaluate_moments`."""

    store: Annotated[StrPath | None, Option("The store.", "DIR", is_required=False)]
    annotations: Annotated[StrPath, Option("Sentences with their videos and times.", "FILE", Path)]
    _: KW_ONLY
    model: ModelOption = None
    head: HeadOption = None
    words: WordsOption = None
    predictions: Annotated[StrPath | None, Option("Measure these, with no store.", "FILE", Path)] = None
    strict: Annotated[bool, Option("A hit needs an IoU above m, and not just m.")] = False

    def check_stores(self) -> None:
        check_store(None if self.predictions else self.store, self.model)


class EvaluateTrecOptions(Options):
    """The options of `evaluate_trec`."""

    qrels: Annotated[StrPath, Option("NIST's judgments.", "FILE", Path)]
    run: Annotated[StrPath, Option("A run, as text or XML.", "FILE", Path)]


class RerankOptions(Selection):
    """The options of `rerank`."""

    run: Annotated[StrPath, Option("A TREC run, as text or XML.", "RUN", Path, is_argument=True)]
    store: StoreOption
    out: Annotated[StrPath, Option("The new run; XML if it ends in .xml.", "FILE", Path)]
    _: KW_ONLY
    topics: Annotated[StrPath, Option("The run's topics.", "FILE", Path)]
    model: ModelOption = None
    depth: Annotated[int, Option("How many items of each topic to rescore.", "N")] = RERANK_DEPTH
    top: Annotated[int | None, Option("How many to keep.", "K")] = None
    tag: TagOption = DEFAULT_TAG

    def __post_init__(self) -> None:
        super().__post_init__()
        check_top(min(self.depth, self.top or self.depth))

    def check_stores(self) -> None:
        check_store(self.store, self.model)


class FuseOptions(Selection):
    """The options of `fuse`."""

    out: Annotated[StrPath, Option("A fusion for `search` (.json), or the fused run.", "FILE", Path)]
    _: KW_ONLY
    store: Annotated[StrPath | None, Option("The store.", "DIR")] = None
    model: ModelsOption = None
    head: HeadsOption = None
    run: Annotated[Names, Option("A run from elsewhere; repeat it.", "FILE", list[Path])] = None
    weights: Sequence[float] | None = None
    words: WordsOption = None
    topics: TopicsOption = None
    qrels: Annotated[StrPath | None, Option("Learn the weights from these judgments.", "FILE", Path)] = None
    top: Annotated[int, Option("Items a topic, in a run.", "K", check=check_top)] = RERANK_DEPTH
    tag: TagOption = DEFAULT_TAG

    def check_stores(self) -> None:
        check_store(self.store if self.model or self.head else None, self.model)
