"""The options of the functions that read videos. docs/extracting.md explains them."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from framebank.arguments import StrPath, listed
from framebank.errors import UsageError
from framebank.options.definition import Option, Options
from framebank.options.shared import (
    DEFAULT_DEVICE,
    STORE,
    TEXT,
    DeviceOption,
    RestoreOption,
    Selection,
    StoreOption,
    TextKinds,
)
from framebank.spelling import option

if TYPE_CHECKING:
    from framebank.pipeline.steps.step import Step

PRECISIONS = ("auto", "fp32", "fp16", "bf16", "int16", "int8")


def _at_least_one(keyword: str, count: int) -> None:
    if count < 1:
        raise UsageError(f"{option(keyword)} must be at least 1, not {count}")


_SOURCES = "Files, folders, globs, manifests, archives or URLs."
SourcesArgument = Annotated[StrPath | Iterable[StrPath], Option(_SOURCES, "SOURCE...", list[str], is_argument=True)]
FrameFoldersOption = Annotated[float | None, Option("Folders of numbered images are videos.", "FPS")]
PartOption = Annotated[str | None, Option("One of N shares, for array jobs.", "I/N")]


class Workers(Options):
    """Where a job's workers run, and whether their progress is shown."""

    _: KW_ONLY
    ray: Annotated[str | None, Option("Join a cluster, or start a Ray.", "ADDRESS|local")] = None
    workers: Annotated[
        int | None, Option("Worker processes.", "N", check=functools.partial(_at_least_one, "workers"))
    ] = None
    progress: bool = False


class Execution(Options):
    """How a job goes through its videos, whatever it computes. The runners get these as `RunOptions`."""

    _: KW_ONLY
    decoder: Annotated[str, Option("pyav-cpu is pyav without NVDEC.", choices=("pyav", "pyav-cpu", "decord"))] = "pyav"
    limit: Annotated[
        int | None, Option("Stop after N videos, as a trial.", "N", check=functools.partial(_at_least_one, "limit"))
    ] = None
    redo: Annotated[bool, Option("Extract these videos again, even if they are stored.")] = False
    restore: RestoreOption = False
    commit_seconds: Annotated[float, Option("How often finished rows are written.", "S")] = 30
    stall_seconds: Annotated[float, Option("When a silent decoder counts as hung.", "S")] = 60

    def __post_init__(self) -> None:
        super().__post_init__()
        if not min(self.commit_seconds, self.stall_seconds) > 0:
            raise UsageError(f"{option('commit_seconds')} and {option('stall_seconds')} must be above 0")


class ExtractOptions(Workers, Selection, Execution):
    """The options of `extract`, which are also the keys of a job file."""

    sources: Annotated[
        StrPath | Iterable[StrPath] | None,
        Option(f"{_SOURCES} If left out, all that is stored.", "[SOURCE]...", list[str], is_argument=True),
    ] = None
    store: Annotated[StrPath, STORE._replace(is_required=True)] = ""
    _: KW_ONLY
    model: Annotated[
        str | Sequence[str] | None, Option("NAME or NAME=PATH; repeat for several.", "NAME", list[str])
    ] = None
    steps: "Sequence[Step]" = ()
    text: Annotated[TextKinds, TEXT._replace(help="Store these words; repeat for several.")] = None
    speech_model: Annotated[str | None, Option("A Whisper model, or its folder.", "hf:OWNER/NAME")] = None
    language: Annotated[str | None, Option("The one language that is spoken, or auto.", "CODE")] = None
    subtitle_encoding: Annotated[str | None, Option("That of subtitle files that are not UTF-8.", "NAME")] = None
    fps: Annotated[float | None, Option("A row per 1/F seconds.", "F")] = None
    frames: Annotated[int | None, Option("N rows per video or shot.", "N")] = None
    keyframes: Annotated[bool, Option("A row per keyframe.")] = False
    shots: Annotated[StrPath | None, Option("Find shots, or read a table or folder.", "auto|PATH")] = None
    frame_folders: FrameFoldersOption = None
    images: Annotated[bool, Option("Each still is an item of one row.")] = False
    pixels: Annotated[str | None, Option("Correct pixel shape, or not.", choices=("square", "stored"))] = None
    device: DeviceOption = DEFAULT_DEVICE
    precision: Annotated[str | None, Option("auto, fp32, fp16, bf16, int16 or int8.", "P", choices=PRECISIONS)] = None
    dry_run: Annotated[bool, Option("Write nothing; count the work and estimate it.")] = False
    part: PartOption = None
    replace: Annotated[bool, Option("A manifest's or named file with a stored id is that video's new file.")] = False

    def __post_init__(self) -> None:
        if self.text is not None:
            self.text = [kind.strip().lower() for kinds in listed(self.text) for kind in kinds.split(",")]
        super().__post_init__()
        if self.store == "":
            raise UsageError(f"{option('store')} is missing")
        for keyword in ("replace", "restore") if self.sources is None else ():
            if getattr(self, keyword):
                raise UsageError(f"{option(keyword)} needs a source that names the videos' files")


class ShotsOptions(Workers, Selection):
    """The options of `shots`."""

    sources: SourcesArgument
    out: Annotated[
        StrPath | None, Option("The table, which `extract {shots}` reads.", "FILE.csv", Path, is_required=True)
    ] = None
    _: KW_ONLY
    store: Annotated[StrPath | None, Option("Reuse this store's shots, and keep new ones.", "DIR")] = None
    frame_folders: FrameFoldersOption = None


class CaptionOptions(Workers, Selection):
    """The options of `caption`."""

    store: StoreOption
    out: Annotated[StrPath, Option("Run again to resume it.", "FILE.jsonl", Path)]
    _: KW_ONLY
    model: Annotated[str, Option("The captioner, as NAME or NAME=PATH.", "blip|blip2")] = "blip"
    device: DeviceOption = DEFAULT_DEVICE
    part: PartOption = None


class DoctorOptions(Options):
    """The options of `doctor`."""

    device: DeviceOption = DEFAULT_DEVICE
