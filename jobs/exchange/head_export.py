"""Exporting a head's embeddings."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from framebank.errors import UsageError
from framebank.index.scoring.vectors import unit_length
from framebank.options.exchange import ExportOptions
from framebank.pipeline.exchange.writing import exporting
from framebank.pipeline.exchange.writing.writers import FORMATS
from framebank.pipeline.formats.suffixes import chosen_format
from framebank.pipeline.store.blocks import Block
from framebank.pipeline.store.selection import selected_ids
from framebank.pipeline.store.spec import Sampling
from framebank.pipeline.store.video_ids import digests_of
from framebank.spelling import option


def export_head(options: ExportOptions) -> int:
    """Write the embeddings that a retrieval head gives a store's videos or shots. Returns how many videos or shots.

    Each has length 1, so that its product with a text from `embed` is the cosine that search scores by.
    """
    # These import torch, which no other export needs.
    from framebank.heads.folder import read_card
    from framebank.index.search.library import Library

    folder, pool, format = Path(options.head or ""), options.pool, _checked_format(options)
    if (card := read_card(folder)).kind == "mgqp":
        raise UsageError(f"{folder}: a moment head scores each span together with its text, and has no embeddings")
    library = Library(options.store)
    store, feature = library.store, library.head_space(folder).feature
    selected, columns = selected_ids(store, options.ids, options.where, [feature]), None
    if format == "parquet":
        from framebank.pipeline.exchange.writing.exported_columns import ExportedColumns, StoreTypes

        videos = None if selected is None else digests_of(set(feature.require(selected).values()))
        numbers = np.arange(len(feature)) if videos is None else feature.numbers_of_ids(videos)
        types, names = StoreTypes(store, from_last_run=False), None if selected is None else list[str]()
        columns = ExportedColumns(store, feature, numbers, selected, types, names)

    # With no fingerprints, no import takes the rows for an extracted feature.
    spec = replace(feature.spec, sampling=Sampling("rows"))
    description = exporting.described_feature(feature, format, pool) | {"feature": spec.name, "spec": spec.to_dict()}
    description["head"] = {"kind": card.kind, "digest": card.digest}

    def blocks() -> Iterator[Block]:
        for block in map(_with_unit_rows, feature.blocks(selected)):
            yield _with_unit_rows(block.pooled(pool)) if pool else block

    return exporting.write_blocks(blocks(), description, columns, options.out)[0]


def _checked_format(options: ExportOptions) -> str:
    """Refuse what a head's export cannot do, before any video is embedded, and return its format."""
    for keyword in ("model", "annotations", "clip_length"):
        if getattr(options, keyword) is not None:
            raise UsageError(f"{option('head')} takes no {option(keyword)}")
    if options.pool not in (None, "mean"):
        raise UsageError(f"{option('head')} takes only {option('pool', 'mean')}, since no other gives the head's score")
    if options.format not in (None, *FORMATS):
        raise UsageError(f"with {option('head')}, {option('format')} is one of {', '.join(FORMATS)}")
    format = chosen_format(options.out, options.format, FORMATS, default="npz")
    exporting.check_export_output(options.out, format, [options.ids, options.head])
    return format


def _with_unit_rows(block: Block) -> Block:
    return replace(block, rows=block.rows._replace(features=unit_length(block.rows.features)))
