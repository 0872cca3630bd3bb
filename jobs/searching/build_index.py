"""The indexing job, on this machine or with its sub-indexes as Ray tasks."""

import os
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import cast

from framebank.errors import UsageError
from framebank.heads.datasets.captions import read_captions
from framebank.index.ann.building import IndexOptions, build
from framebank.index.ann.subindex import SubindexRequest, build_subindex
from framebank.index.search.library import Library
from framebank.index.words.upkeep import index_words
from framebank.jobs.ray_index.cluster import joined_cluster
from framebank.options.definition import takes
from framebank.options.searching import IndexingOptions
from framebank.pipeline.formats.trec import read_topics
from framebank.pipeline.store.selection import selected_ids
from framebank.pipeline.store.store import Store
from framebank.pipeline.store.transcripts import Transcripts
from framebank.results import IndexReport
from framebank.spelling import option
from framebank.system.resources import usable_memory

# Without a `memory`, an index may take a quarter of the usable memory.
_MEMORY_SHARE = 4


@takes(IndexingOptions)
def build_index(options: IndexingOptions) -> IndexReport:
    """Build the index of a feature or a head, or add the videos that it lacks. Returns its type, size and recall.

    `memory` is in bytes or like `4G`. `queries` are texts, or a file of topics or captions, to tune it with.
    All of the store's words are indexed too, whatever `ids` and `where` choose.
    """
    queries = options.queries
    if options.model and options.head:
        raise UsageError(f"give either {option('model')} or {option('head')}")
    texts = _read_queries(Path(queries)) if isinstance(queries, str | os.PathLike) else queries
    default_budget_bytes = usable_memory() // _MEMORY_SHARE
    budget_bytes, library = _size_bytes(options.memory), Library(options.store)
    has_words = bool(Transcripts(library.store))
    if has_words and not (options.model or options.head or library.store.searchable):
        return _only_words(library.store, options.rebuild)
    space = library.head_space(options.head) if options.head else library.feature_space(options.model)
    wanted = selected_ids(library.store, options.ids, options.where, [space.feature])
    index_options = IndexOptions(
        options.over, options.pool, budget_bytes, default_budget_bytes, texts, options.rebuild, wanted
    )

    def build_subindexes(requests: Sequence[SubindexRequest]) -> list[str]:
        if options.ray:
            with joined_cluster(options.ray) as cluster:
                return cluster.map(build_subindex, space.feature, requests)
        return [build_subindex(request, space.feature, space.scanners) for request in requests]

    report = cast(IndexReport, space.despite_compaction(lambda: build(space, index_options, build_subindexes)))
    if has_words:
        report["words"] = index_words(library.store, options.rebuild)
    return report


def _only_words(store: Store, rebuild: bool) -> IndexReport:
    began = time.monotonic()
    words = index_words(store, rebuild)
    return IndexReport(
        name="words",
        over="records",
        type="tantivy",
        vectors=0,
        added_videos=words["added_videos"],
        rebuilt=rebuild,
        parts=words["parts"],
        bytes=words["bytes"],
        efforts={},
        seconds=time.monotonic() - began,
        words=words,
    )


def _read_queries(path: Path) -> list[str]:
    """Read the texts of a file of topics (.txt) or of captions."""
    if path.suffix.lower() == ".txt":
        return list(read_topics(path).values())
    return [caption.text for caption in read_captions(path)]


def _size_bytes(size: str | int | None) -> int | None:
    """Parse a size such as `500M` or `4 GiB`. Every unit is a power of 1024."""
    if size is None:
        return None
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) *([KMGT]?)(?:I?B)?", str(size).strip().upper())
    size_bytes = int(float(match[1]) * 1024 ** ["", "K", "M", "G", "T"].index(match[2])) if match else 0
    if not size_bytes:
        raise UsageError(f"{option('memory')} takes a size such as 500M or 4G, not {size!r}")
    return size_bytes
