"""The indexing job, on this machine or with its parts as Ray tasks."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import cast

from framebank.errors import UsageError
from framebank.heads.datasets.captions import read_captions
from framebank.index.ann.building import LEVELS, IndexOptions, build
from framebank.index.ann.subindex import PartRequest, build_part
from framebank.index.scoring.checks import check_pool
from framebank.index.search.library import Library
from framebank.jobs.ray_index.cluster import joined_cluster
from framebank.pipeline.filters.conditions import Where
from framebank.pipeline.formats.trec import read_topics
from framebank.pipeline.store.backends.paths import StrPath
from framebank.pipeline.store.id_lists import Ids
from framebank.pipeline.store.selection import selected_ids
from framebank.results import IndexReport
from framebank.spelling import option
from framebank.system.resources import usable_memory

# Without a `memory`, an index may take a quarter of the usable memory.
_MEMORY_SHARE = 4


def build_index(
    store: StrPath,
    *,
    model: str | None = None,
    head: StrPath | None = None,
    over: str | None = None,
    pool: str | None = None,
    memory: str | int | None = None,
    queries: StrPath | Sequence[str] | None = None,
    rebuild: bool = False,
    ray: str | None = None,
    ids: Ids | None = None,
    where: Where = None,
) -> IndexReport:
    """Build the index of a feature or a head, or add the videos that it lacks. Returns its type, size and recall.

    `memory` is in bytes or like `4G`. `queries` are texts, or a file of topics or captions, to tune it with.
    """
    if model and head:
        raise UsageError(f"give either {option('model')} or {option('head')}")
    if over not in (None, *LEVELS):
        raise UsageError(f"unknown {option('over')} {over!r}; choose {', '.join(LEVELS)}")
    check_pool(pool or "blend")
    texts = _read_queries(Path(queries)) if isinstance(queries, str | os.PathLike) else queries
    default_budget_bytes = usable_memory() // _MEMORY_SHARE
    budget_bytes, library = _size_bytes(memory), Library(store)
    space = library.head_space(head) if head else library.feature_space(model)
    wanted = selected_ids(library.store, ids, where, [space.feature])
    options = IndexOptions(over, pool, budget_bytes, default_budget_bytes, texts, rebuild, wanted)

    def run_parts(requests: Sequence[PartRequest]) -> list[str]:
        if ray:
            with joined_cluster(ray) as cluster:
                return cluster.map(build_part, space.feature, requests)
        return [build_part(request, space.feature, space.scanners) for request in requests]

    return cast(IndexReport, space.despite_compaction(lambda: build(space, options, run_parts)))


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
