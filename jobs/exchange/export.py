"""The export job: a feature in a plain format, or with annotations as a data set."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

from framebank.arguments import StrPath, listed
from framebank.errors import UsageError
from framebank.jobs.exchange.head_export import export_head
from framebank.jobs.exchange.moment_detr import CLIP_SECONDS, MOMENT_DETR, write_data_set
from framebank.options.definition import takes
from framebank.options.exchange import ExportOptions
from framebank.pipeline.exchange.provenance import described_files, described_hints, described_videos, sent_records
from framebank.pipeline.exchange.succession import described_stretch
from framebank.pipeline.exchange.writing import exporting
from framebank.pipeline.exchange.writing.contents import Passed, choose_contents
from framebank.pipeline.exchange.writing.writers import FILE_FORMATS, FORMATS
from framebank.pipeline.formats.suffixes import chosen_format
from framebank.pipeline.store.changes import Since, end_run
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.format.listing import new_run_name
from framebank.pipeline.store.id_lists import read_ids
from framebank.pipeline.store.job_remarks import counted
from framebank.pipeline.store.store import Store
from framebank.spelling import option

log = logging.getLogger("framebank")


class Exported(int):
    """The number of videos or shots that `export` wrote."""

    out: str
    run: str | None
    """What the next export takes as `since`. It is None unless one was asked for, and the store can be written."""
    videos: list[str]
    """The ids of the exported videos. A head's export and a data set do not list them."""
    removed: list[str]
    """The ids of the videos and shots that have left the feature."""

    @classmethod
    def of(
        cls, count: int, out: StrPath, run: str | None, videos: Sequence[str] = (), removed: Sequence[str] = ()
    ) -> Self:
        exported = cls(count)
        exported.out, exported.run, exported.videos, exported.removed = str(out), run, list(videos), list(removed)
        return exported

    def summary(self) -> str:
        """Return the line that the command prints at its end."""
        text = f"wrote {counted(self, 'item')}" + (
            f" and {counted(len(self.removed), 'removed id')}" if self.removed else ""
        )
        return f"{text} to {self.out}" + (f"; the next export follows {option('since', self.run)}" if self.run else "")

    def as_json(self) -> dict[str, Any]:
        """Return what the command prints as JSON."""
        head = {"run": self.run, "changed": bool(self or self.removed), "out": self.out, "items": int(self)}
        return head | {"exported": self.videos, "removed": self.removed, "failed": []}


@takes(ExportOptions)
def export(options: ExportOptions) -> Exported:
    """Write a feature as float32, per row or pooled per video or shot. Returns how many videos or shots.

    Without `format`, the suffix of `out` chooses it, and a name that has none is a folder of `npz` files.
    With `since`, it has only the videos whose rows or columns are new, and lists the ids that were removed. Then, or
    with `as_run`, the result has a `run` for the next export's `since`. Any other export writes nothing to the store.
    The format `moment-detr` is a whole data set for Moment-DETR and lighthouse: the queries of `annotations` with
    their token features, and their videos as a row per `clip_length` seconds, which is 2 if left out.
    It replaces nothing but an unchanged export of the same feature.
    """
    out, annotations = options.out, options.annotations
    if options.head:
        return _whole(options, option("head"), lambda: export_head(options))
    format = chosen_format(out, options.format, (*FORMATS, MOMENT_DETR), default="npz")
    exporting.check_export_output(out, format, [*listed(annotations), options.ids])
    if format not in FILE_FORMATS and Path(out).suffix.lower() == f".{format}":
        log.warning("%s: is written as a folder, with an .%s file for each video or shot", out, format)
    if format != MOMENT_DETR:
        if annotations or options.clip_length is not None:
            raise UsageError(
                f"{option('annotations')} and {option('clip_length')} are for {option('format', MOMENT_DETR)}"
            )
        if options.pool not in (None, "mean", "max"):
            raise UsageError(f"unknown {option('pool')} {options.pool!r}; choose mean or max")
        if options.paths and format != "parquet":
            raise UsageError(f"{option('paths')} is for {option('format', 'parquet')}, which has columns")
        return _export_feature(options, format)
    if options.pool or not annotations:
        raise UsageError(
            f"{option('format', MOMENT_DETR)} needs {option('annotations')}, and takes no {option('pool')}"
        )
    files = [Path(name) for name in listed(annotations)]
    clip_seconds = CLIP_SECONDS if options.clip_length is None else options.clip_length
    return _whole(
        options,
        option("format", MOMENT_DETR),
        lambda: write_data_set(options.store, out, files, options.model, clip_seconds, options.ids, options.where),
    )


def _whole(options: ExportOptions, kind: str, write: Callable[[], int]) -> Exported:
    """Write a kind of export that no later one can follow."""
    if options.since is not None or options.paths:
        raise UsageError(f"{kind} takes neither {option('since')} nor {option('paths')}")
    store = Store(options.store)
    run, count = _begin_run(store, options.as_run), write()
    if run:
        end_run(store, run)
    return Exported.of(count, options.out, run)


def _export_feature(options: ExportOptions, format: str) -> Exported:
    store, where = Store(options.store), options.where
    since = None if options.since is None else Since.parse(store, options.since)
    named, run = read_ids(options.ids, store, may_be_empty=True), _begin_run(store, bool(since) or options.as_run)
    while True:
        feature = store.feature(options.model, may_be_empty=True)
        feature.spec.require_vectors()
        before = Passed.read(store, options.since.strip(), feature, where) if options.since else None
        try:
            passed_before, columns = before.origins if before else None, None
            contents = choose_contents(store, feature, named, where, since, passed_before, options.paths)
            if format == "parquet":
                from framebank.pipeline.exchange.writing.exported_columns import ExportedColumns, StoreTypes

                types = StoreTypes(store, from_last_run=bool(since))
                # Even the name of a column may be more than a selection's receiver is to know.
                names = (before.columns if before else []) if where or (named is not None and not since) else None
                columns = ExportedColumns(store, feature, contents.numbers, contents.units, types, names, options.paths)
            break
        except FileNotFoundError:
            if all(folder.is_current() for folder in store.all_features):
                raise
            store.refresh()  # a compaction has replaced a shard
            run = _begin_run(store, bool(run))

    description = exporting.described_feature(feature, format, options.pool) | described_hints(feature)
    description |= {"since": options.since, "run": run} | described_stretch(store, feature, since, may_write=bool(run))
    description |= {"removed": contents.removed, "removals": contents.removals}
    description |= described_videos(sent_records(store, feature, contents.numbers))
    # Shots that a filter leaves out are like removed ones, so that each day's export is of one feature.
    if not (options.pool or feature.spec.imported or _names_shots(feature, named)):
        description |= described_files(feature, contents.numbers)
    blocks = feature.blocks_of(contents.numbers) if contents.units is None else feature.blocks(contents.units)
    count, videos = exporting.write_blocks(blocks, description, columns, options.out)
    if run:
        if contents.passed is not None:
            Passed(contents.passed, columns.names if columns else []).save(store, run, feature, where)
        end_run(store, run)
        if columns:
            types.save(run)
    return Exported.of(count, options.out, run, videos, contents.removed)


def _names_shots(feature: Feature, named: set[str] | None) -> bool:
    return any(unit != video for unit, video in feature.videos_of(named or ()).items())


def _begin_run(store: Store, is_wanted: bool) -> str | None:
    """Name a run, and open every feature now, so that the run ends on the snapshot that is exported."""
    if not is_wanted:
        return None
    if not store.path.is_writable():
        advice = f"give the next one the time at which this one began, as {option('since')}"
        log.warning("%s: is read-only, so this export has no run; %s", store.path, advice)
        return None
    _ = store.all_features
    return new_run_name()
