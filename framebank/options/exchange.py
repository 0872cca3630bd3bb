"""The options of the functions that export from a store, and import into it."""

from dataclasses import KW_ONLY
from pathlib import Path
from typing import Annotated

from framebank.arguments import Names, StrPath
from framebank.options.definition import Option
from framebank.options.shared import (
    TEXT,
    HeadOption,
    ModelOption,
    RestoreOption,
    Selection,
    SinceOption,
    StoreOption,
    TextKinds,
)


class ExportOptions(Selection):
    """The options of `export`."""

    store: StoreOption
    out: Annotated[StrPath, Option("Where to write.", "PATH")]
    _: KW_ONLY
    format: Annotated[
        str | None, Option("That of {out}'s suffix, or npz.", "npz|npy|h5|parquet|bigfile|moment-detr")
    ] = None
    model: ModelOption = None
    pool: Annotated[str | None, Option("One row per video or shot.", "mean|max")] = None
    since: SinceOption = None
    paths: Annotated[bool, Option("In Parquet, a column with each video's path.")] = False
    head: HeadOption = None
    annotations: Annotated[Names, Option("For moment-detr; repeat it.", "FILE", list[Path])] = None
    clip_length: Annotated[int | None, Option("For moment-detr: seconds a row; 2.", "S")] = None
    as_run: bool = False


class TranscriptOptions(Selection):
    """The options of `transcript`."""

    store: StoreOption
    _: KW_ONLY
    video: Annotated[str | None, Option("Only this video or shot.", "ID")] = None
    text: Annotated[TextKinds, TEXT] = None
    language: Annotated[str | None, Option("Only the speech and subtitles in this language.", "CODE")] = None
    format: Annotated[str | None, Option("That of {out}'s suffix, or a table.", "srt|vtt|txt|parquet")] = None
    out: Annotated[StrPath | None, Option("A file, or a folder with a file for each video.", "PATH")] = None


class ImportOptions(Selection):
    """The options of `import_features`."""

    path: Annotated[StrPath, Option("An export, or a folder of <id>.npy.", "PATH", is_argument=True)]
    store: StoreOption
    model: Annotated[
        str | None, Option("The export's own if left out. A known model's name gives the rows its text side.", "NAME")
    ] = None
    _: KW_ONLY
    fps: Annotated[float | None, Option("Rows a second, if the file gives no times.", "F")] = None
    offset: Annotated[float | None, Option("Where the first row's span begins.", "S")] = None
    transpose: Annotated[bool, Option("The arrays are dim x time.")] = False
    restore: RestoreOption = False
