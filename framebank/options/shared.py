"""The options that commands of several groups have."""

import re
from collections.abc import Sequence
from dataclasses import KW_ONLY
from pathlib import Path
from typing import Annotated

from framebank.arguments import TEXT_KINDS, Ids, Names, StrPath, Where, check_choice, listed
from framebank.errors import UsageError
from framebank.index.scoring.checks import POOLS
from framebank.index.search.asked_words import checked_word_weight
from framebank.options.definition import Option, Options

DEFAULT_DEVICE = "auto"
DEFAULT_TAG = "framebank"


def _check_device(device: str) -> None:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", device):
        raise UsageError(f"unknown device {device!r}; choose auto, cpu, cuda, cuda:N or mps")


TextKinds = str | Sequence[str] | None


def _check_text_kinds(kinds: TextKinds) -> None:
    for kind in listed(kinds):
        check_choice("text", kind, TEXT_KINDS)


TEXT = Option("Only these words; repeat for several.", "|".join(TEXT_KINDS), list[str], check=_check_text_kinds)
STORE = Option("The store: a folder, or s3://BUCKET/PATH.", "DIR")
IDS = Option("Only these ids, one a line; repeat it, or give - for stdin.", "FILE", list[Path])
WHERE = Option("Only videos with such metadata: 'year>=2020'.", "TEST", list[str])

StoreOption = Annotated[StrPath, STORE]
ModelOption = Annotated[str | None, Option("A feature or its model, if several fit.", "NAME")]
ModelsOption = Annotated[Names, Option("A feature or its model; repeat to fuse.", "NAME", list[str])]
HeadOption = Annotated[StrPath | None, Option("A trained head.", "DIR", Path)]
HeadsOption = Annotated[Names, Option("A head; repeat to fuse.", "DIR", list[Path])]
CaptionsOption = Annotated[str | None, Option("A column of metadata, in place of {annotations}.", "COLUMN")]
TopicsOption = Annotated[StrPath | None, Option("`NUMBER TEXT` a line, or a table.", "FILE", Path)]
TagOption = Annotated[str, Option("The run's name in a TREC file.", "NAME")]
DeviceOption = Annotated[str, Option("auto, cpu, cuda, cuda:N or mps.", "D", check=_check_device)]
SinceOption = Annotated[str | None, Option("Only what changed after this run, or from this time on.", "RUN|TIME")]
WordsOption = Annotated[
    float | None, Option("The weight of videos' own words: 1, or 0 for none.", "W", check=checked_word_weight)
]
DryRunOption = Annotated[bool, Option("Change nothing; say what would be done.")]
RestoreOption = Annotated[bool, Option("Take removed videos back; with {ids}, undo corrections of columns too.")]


class Selection(Options):
    """Which videos a function works on."""

    _: KW_ONLY
    ids: Annotated[Ids | None, IDS] = None
    where: Annotated[Where, WHERE] = None


class SelectionOnRay(Selection):
    """Which videos a function searches, and the cluster that holds their index."""

    _: KW_ONLY
    ray: Annotated[str | None, Option("Search on the nodes of a Ray cluster.", "ADDRESS|local")] = None


class Ranking(Options):
    """How videos are scored, in a search and in its evaluation. These are keywords of `Library.ranker`."""

    _: KW_ONLY
    model: ModelsOption = None
    head: HeadsOption = None
    fusion: Annotated[StrPath | None, Option("What `fuse` wrote.", "FILE", Path)] = None
    rerank: Annotated[str | None, Option("Rescore the top 5,000 by its best frame.", "MODEL")] = None
    pool: Annotated[str, Option("blend mixes the best row and the mean, less a text's penalty.", choices=POOLS)] = (
        "blend"
    )
    words: WordsOption = None


def check_store(store: StrPath | None, *models: Names) -> None:
    """Refuse a store that is not there, and a feature or model that it lacks."""
    if store is None:
        return
    from framebank.pipeline.store.backends.paths import bucket_path
    from framebank.pipeline.store.store import Store

    if bucket_path(store):
        return  # the function lists it, and a second listing would slow down every right call
    opened = Store(store)
    for model in (name for names in models for name in listed(names) if name):
        if not opened.names_for(model):
            opened.feature(model)  # raises, and says what the store has
