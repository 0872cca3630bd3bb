"""The options of the functions that look after a store."""

from collections.abc import Mapping
from dataclasses import KW_ONLY
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Protocol, runtime_checkable

from framebank.arguments import Ids, Names, StrPath, Where
from framebank.options.definition import Option, Options
from framebank.options.shared import (
    IDS,
    STORE,
    WHERE,
    DryRunOption,
    ModelOption,
    Selection,
    SinceOption,
    StoreOption,
)

if TYPE_CHECKING:
    from framebank.pipeline.store.backends.paths import StorePath

DeletedOption = Annotated[Names, Option("With {missing}: this folder is gone for good.", "FOLDER", list[str])]


@runtime_checkable
class DataFrame(Protocol):
    """A table of pyarrow, pandas or Polars."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


class InspectOptions(Selection):
    """The options of `info` and `verify`."""

    store: StoreOption


class ListOptions(Selection):
    """The options of `list_videos`."""

    store: StoreOption
    _: KW_ONLY
    shots: Annotated[bool, Option("A line for each shot.")] = False
    since: SinceOption = None
    missing: Annotated[bool, Option("Only the videos whose files are gone.")] = False
    deleted: DeletedOption = None
    removed: Annotated[bool, Option("What was removed, instead of what is stored.")] = False
    out: Annotated[StrPath | None, Option("A .csv, .tsv, .json, .jsonl or .parquet.", "FILE", Path)] = None


class MetadataOptions(Options):
    """The options of `set_metadata`."""

    table: Annotated[
        StrPath | Mapping[Any, Mapping[str, Any]] | DataFrame,
        Option("A table with `id` and the columns; - for a pipe.", "TABLE", Path, is_argument=True),
    ]
    store: StoreOption
    _: KW_ONLY
    dry_run: DryRunOption = False


class RemoveOptions(Options):
    """The options of `remove`."""

    store: StoreOption
    ids: Annotated[Ids | None, IDS] = None
    _: KW_ONLY
    where: Annotated[Where, WHERE] = None
    missing: Annotated[bool, Option("The videos whose files are gone.")] = False
    deleted: DeletedOption = None
    model: Annotated[str | None, Option("From this feature only.", "NAME")] = None
    all: Annotated[bool, Option("With {model}: the whole feature, and what was derived from it.")] = False
    dry_run: DryRunOption = False


class RelocateOptions(Selection):
    """The options of `relocate`."""

    old: Annotated[StrPath, Option("The folder or URL where the files were.", "OLD", is_argument=True)]
    new: Annotated[StrPath, Option("Where they are now.", "NEW", is_argument=True)]
    store: StoreOption
    _: KW_ONLY
    dry_run: DryRunOption = False


class CopyOptions(Selection):
    """The options of `copy`."""

    store: StoreOption
    to: Annotated[StrPath, Option("The store to merge into; it is made if it is new.", "DIR")]
    _: KW_ONLY
    prefix: Annotated[str | None, Option("Put this before each id, as in site-b/.", "TEXT")] = None
    dry_run: DryRunOption = False


class CompactOptions(Options):
    """The options of `compact`."""

    store: Annotated["StrPath | StorePath", STORE]
    _: KW_ONLY
    model: ModelOption = None
