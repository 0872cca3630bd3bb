"""Writing an export of a feature to a disk or a bucket. docs/exchange.md has the formats."""

import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

import framebank
from framebank.arguments import StrPath
from framebank.errors import FramebankError
from framebank.pipeline.exchange.buckets import Write, export_to_bucket
from framebank.pipeline.exchange.description import Description
from framebank.pipeline.exchange.writing.ownership import changed_meanwhile, replaceable_files
from framebank.pipeline.exchange.writing.replacing import replace_folder, staged
from framebank.pipeline.exchange.writing.writers import FILE_FORMATS, write
from framebank.pipeline.outputs import OutputKind, check_output
from framebank.pipeline.store.backends.paths import bucket_path
from framebank.pipeline.store.blocks import Block
from framebank.pipeline.store.feature import Feature
from framebank.system.atomic import sync, sync_tree

if TYPE_CHECKING:
    from framebank.pipeline.exchange.writing.exported_columns import ExportedColumns


def check_export_output(out: StrPath, format: str, inputs: Iterable[object]) -> None:
    """Refuse a local path that no export can be written to. `write_export` checks an earlier export at that path."""
    if not bucket_path(out):
        kind = OutputKind(f"an export as {format}", Path.exists, is_folder=format not in FILE_FORMATS)
        check_output(out, kind, inputs=inputs)


def write_blocks(
    blocks: Iterable[Block], description: Description, columns: "ExportedColumns | None", out: StrPath
) -> tuple[int, list[str]]:
    """Write blocks as float32, pooled if the description says so. Returns how many videos or shots, and the videos."""
    item_count, videos, pool = 0, list[str](), description["pool"]
    description = description | (columns.description if columns else {})

    def converted() -> Iterator[Block]:
        nonlocal item_count
        for block in blocks:
            item_count += len(block.ids)
            videos.extend(dict.fromkeys(block.videos))
            rows = block.rows._replace(features=block.rows.features.astype(np.float32))
            yield block.pooled(pool) if pool else Block(block.ids, block.videos, block.bounds, rows)

    def write_at(path: Path) -> None:
        if description["format"] not in FILE_FORMATS:
            path.mkdir(exist_ok=True)
        write(path, converted(), description, columns)

    write_export(out, description, write_at)
    return item_count, videos


def described_feature(feature: Feature, format: str, pool: str | None) -> Description:
    """Return the keys that every export's description begins with."""
    made_by = {"made_by": f"framebank {framebank.__version__}", "feature": feature.name, "dim": feature.dim}
    return made_by | {"format": format, "pool": pool, "spec": feature.spec.to_dict()}


def write_export(out: StrPath, description: Description, write_at: Write) -> None:
    """Put what `write_at` writes at `out`, on a disk or in a bucket, replacing at most an unchanged export.

    However it ends, `out` is what it was before, or the whole new export; but a prefix in a bucket may be left marked
    as unfinished.
    """
    if place := bucket_path(out):
        export_to_bucket(place, description, write_at)
    else:
        _export_to_disk(out, description, write_at)


def _export_to_disk(out: StrPath, description: Description, write_at: Write) -> None:
    # `published` would not do: it cannot replace a folder, and what a killed export left would stay for ever.
    path = Path(os.path.realpath(out))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with staged(path) as staged_path:
            state_before = _state_of(path)
            old_files = replaceable_files(path, description)
            if description["format"] in FILE_FORMATS:
                staged_path.touch()
            else:
                staged_path.mkdir()
            if path.exists():
                shutil.copymode(path, staged_path)
            write_at(staged_path)
            sync_tree(staged_path)
            if old_files:
                replace_folder(staged_path, path, old_files)
            elif _state_of(path) == state_before:
                os.replace(staged_path, path)
                sync(path.parent)
            else:
                raise changed_meanwhile(out)
    except OSError as error:
        raise FramebankError(f"{out}: cannot be written: {error.strerror or error}") from error


def _state_of(path: Path) -> tuple[int, int] | None:
    """Return a path's size in bytes and modification time in nanoseconds, or None if it is absent."""
    return (path.stat().st_size, path.stat().st_mtime_ns) if path.exists() else None
