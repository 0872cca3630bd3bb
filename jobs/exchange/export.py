"""The export job: a feature in a plain format, or with annotations as a data set."""

import logging
from pathlib import Path

from framebank.arguments import listed
from framebank.errors import UsageError
from framebank.jobs.exchange.head_export import export_head
from framebank.jobs.exchange.moment_detr import CLIP_SECONDS, MOMENT_DETR, write_data_set
from framebank.options.definition import takes
from framebank.options.exchange import ExportOptions
from framebank.pipeline.exchange.writing import exporting
from framebank.pipeline.exchange.writing.writers import FILE_FORMATS, FORMATS
from framebank.pipeline.formats.suffixes import chosen_format
from framebank.pipeline.store.decisions.metadata import Metadata
from framebank.pipeline.store.selection import selected_ids
from framebank.pipeline.store.store import Store
from framebank.spelling import option

log = logging.getLogger("framebank")


@takes(ExportOptions)
def export(options: ExportOptions) -> int:
    """Write a feature as float32, per row or pooled per video or shot. Returns how many videos or shots.

    Without `format`, the suffix of `out` chooses it, and a name that has none is a folder of `npz` files.
    The format `moment-detr` is a whole data set for Moment-DETR and lighthouse: the queries of `annotations` with
    their token features, and their videos as a row per `clip_length` seconds, which is 2 if left out.
    It replaces nothing but an unchanged export of the same feature.
    """
    if options.head:
        return export_head(options)
    out, annotations = options.out, options.annotations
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
        store = Store(options.store)
        feature = store.feature(options.model)
        selected = selected_ids(store, options.ids, options.where, [feature])
        return exporting.write_feature(feature, selected, Metadata(store), out, format, options.pool)
    if options.pool or not annotations:
        raise UsageError(
            f"{option('format', MOMENT_DETR)} needs {option('annotations')}, and takes no {option('pool')}"
        )
    files = [Path(name) for name in listed(annotations)]
    clip_seconds = CLIP_SECONDS if options.clip_length is None else options.clip_length
    return write_data_set(options.store, out, files, options.model, clip_seconds, options.ids, options.where)
