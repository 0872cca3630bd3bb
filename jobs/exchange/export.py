"""The export job: a feature in a plain format, or with annotations as a data set."""

import logging
from pathlib import Path

from framebank.errors import UsageError
from framebank.index.search.names import Names, listed
from framebank.jobs.exchange.moment_detr import CLIP_SECONDS, MOMENT_DETR, hand_over
from framebank.pipeline.exchange.writing import exporting
from framebank.pipeline.exchange.writing.writers import FILE_FORMATS, FORMATS
from framebank.pipeline.filters.conditions import Where
from framebank.pipeline.formats.suffixes import chosen_format
from framebank.pipeline.store.backends.paths import StrPath
from framebank.pipeline.store.id_lists import Ids
from framebank.spelling import option

log = logging.getLogger("framebank")


def export(
    store: StrPath,
    out: StrPath,
    *,
    format: str | None = None,
    model: str | None = None,
    pool: str | None = None,
    annotations: Names = None,
    clip_length: int | None = None,
    ids: Ids | None = None,
    where: Where = None,
) -> int:
    """Write a feature as float32, per row or pooled per video or shot. Returns how many videos or shots.

    Without `format`, the suffix of `out` chooses it, and a name that has none is a folder of `npz` files.
    The format `moment-detr` is a whole data set for Moment-DETR and lighthouse: the queries of `annotations` with
    their token features, and their videos as a row per `clip_length` seconds, which is 2 if left out.
    It replaces nothing but an unchanged export of the same feature.
    """
    format = chosen_format(out, format, (*FORMATS, MOMENT_DETR), default="npz")
    exporting.check_export_output(out, format, [*listed(annotations), ids])
    if format not in FILE_FORMATS and Path(out).suffix.lower() == f".{format}":
        log.warning("%s: is written as a folder, with an .%s file for each video or shot", out, format)
    if format != MOMENT_DETR:
        if annotations or clip_length is not None:
            raise UsageError(
                f"{option('annotations')} and {option('clip_length')} are for {option('format', MOMENT_DETR)}"
            )
        return exporting.export(store, out, format=format, model=model, pool=pool, ids=ids, where=where)
    if pool or not annotations:
        raise UsageError(
            f"{option('format', MOMENT_DETR)} needs {option('annotations')}, and takes no {option('pool')}"
        )
    files = [Path(name) for name in listed(annotations)]
    return hand_over(store, out, files, model, CLIP_SECONDS if clip_length is None else clip_length, ids, where)
