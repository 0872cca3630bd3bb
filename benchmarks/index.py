"""Searching with and without the index, against flat FAISS on the same rows, with real text queries.

python -m benchmarks.index [SHAPE...] [--vectors-from DIR --fps F] [--scratch DIR] [--msrvtt STORE] [--reuse-index]

The shapes are `charades` (1,334 real short videos), `shots` (1.4 million synthetic shots of one row) and `mixed` (two
million synthetic rows, half in hour-long videos). DIR has real videos' `<id>.npy` from CLIP ViT-B/32.
The stores are made once, and reused by later runs.
"""

import functools
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import faiss
import numpy as np

import framebank
from benchmarks.options import new_parser
from benchmarks.vectors import grown_store, unseen_queries
from benchmarks.workloads import CHARADES_ROWS, data
from framebank.index.ann.tuning import agreement
from framebank.index.scoring.checks import MAX_TOP
from framebank.index.scoring.hits import Hit, Matches
from framebank.index.scoring.vectors import unit_length
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.store import DERIVED, Store

# The rows of each synthetic shape, and their share that is in hour-long videos.
_GROWN = {"shots": (1_400_000, 0.0), "mixed": (2_000_000, 0.5)}
_BATCHES, _DEEP = 2, 1000
# How many queries are timed where a search is slow, and how many with each filter.
_FEW, _FILTERED = 15, 50


def imported_store(scratch: Path, vectors: Path, fps: float) -> Path:
    """Return a store of the vectors in a folder. Videos that the store has are not imported again."""
    path = scratch / f"imported-{vectors.resolve().name}-{fps:g}fps"
    framebank.import_features(vectors, path, "clip-vit-b32", fps=fps)
    return path


def timed(search: Callable[[np.ndarray], Any], queries: np.ndarray) -> tuple[list[Any], float]:
    """Ask the last query to warm up, and then each in turn. Return their answers and the median milliseconds."""
    search(queries[-1])
    found, seconds = [], []
    for query in queries:
        began = time.perf_counter()
        found.append(search(query))
        seconds.append(time.perf_counter() - began)
    return found, 1000 * float(np.median(seconds))


def flat_times(feature: Feature, queries: np.ndarray, batches: np.ndarray) -> tuple[float, float]:
    """Return the milliseconds that `IndexFlatIP` takes for one query, and for a batch."""
    index, first = faiss.IndexFlatIP(feature.dim), 0
    # Growing by `add` would take three times the memory.
    index.codes.resize(feature.row_count * index.code_size)
    index.ntotal = feature.row_count
    rows = faiss.rev_swig_ptr(index.get_xb(), index.ntotal * index.d).reshape(index.ntotal, -1)
    for block in feature.blocks():
        rows[first : (first := first + block.bounds[-1])] = unit_length(block.rows.features)
    one = timed(lambda query: index.search(query[None], 100), queries[:_FEW])[1]
    return one, timed(lambda batch: index.search(batch, _DEEP), batches)[1]


def quality(found: list[list[Hit]], truth: list[list[Hit]], top: int) -> str:
    """Return two cells: the recall, and the share of the hits whose score and span are not those of exact search."""

    def matches(hits: list[Hit]) -> Matches:
        named = Matches.named([hit.video for hit in hits], [hit.id if hit.is_shot else None for hit in hits])
        return named._replace(scores=np.array([hit.score for hit in hits]))

    recall, misplaced = agreement([matches(hits) for hits in found], [matches(hits[:top]) for hits in truth], top)
    return f"{recall:.4f} | {100 * misplaced:.2f}%"


def filters(store: Any, feature: Feature, units: int) -> Iterator[tuple[str, frozenset[str]]]:
    """Yield the name and the ids of each filter."""
    random = np.random.default_rng(0)
    for share in (0.5, 0.05, 0.005):
        ids = random.choice(feature.ids, max(1, round(share * len(feature))), replace=False)
        yield f"{100 * share:g}% of the videos", frozenset(ids.tolist())
    # Such a filter leaves most queries nothing in the lists that are nearest to them.
    alike = store.search(like=feature.ids[0], top=min(MAX_TOP, max(1, units // 5)), exact=True)
    yield f"the {len(alike):,} that are most like one", frozenset(hit.id for hit in alike)


def measure(name: str, path: Path, reuses_index: bool) -> None:
    """Print a store's two tables."""
    store, feature = framebank.open(path), Store(path).feature()
    queries = unit_length(store.embed(unseen_queries()))
    batches = queries.reshape(_BATCHES, -1, queries.shape[1])
    for derived in () if reuses_index else ("indexes", "windows"):
        shutil.rmtree(path / DERIVED / derived, ignore_errors=True)
    built = framebank.build_index(path)
    print(built, file=sys.stderr)
    flat_ms, flat_batch_ms = flat_times(feature, queries, batches)
    search = functools.partial(store.search, kind="text")

    def row(label: str, ms: float, against_ms: float, cells: str = "| ") -> None:
        print(f"| {label} | {ms:.2f} | {against_ms / ms:.2f} | {cells} |", flush=True)

    print(f"\n{name}: {len(feature):,} videos, {feature.row_count:,} rows. `{built['type']}`, ", end="")
    print(f"{built['bytes'] >> 20} MiB, built in {built['seconds']:.0f} s ", end="")
    print(f"({1000 * built['seconds'] / flat_ms:,.0f} flat queries)\n")
    print("| | ms | x flat | recall | misplaced |\n|---|---|---|---|---|")
    row("flat FAISS, one query", flat_ms, flat_ms)
    row(
        "one query, top 100, exact", timed(lambda query: search(query, top=100, exact=True), queries[:_FEW])[1], flat_ms
    )
    found, exact_batch_ms = timed(lambda batch: search(batch, top=_DEEP, exact=True), batches)
    truth = [hits for batch in found for hits in batch]
    for top in (10, 100):
        found, ms = timed(functools.partial(search, top=top), queries)
        row(f"one query, top {top}", ms, flat_ms, quality(found, truth, top))
    row(f"flat FAISS, {batches.shape[1]} queries, top {_DEEP:,}", flat_batch_ms, flat_batch_ms)
    row("the same, exact", exact_batch_ms, flat_batch_ms)
    found, ms = timed(functools.partial(search, top=_DEEP), batches)
    row("the same", ms, flat_batch_ms, quality([hits for batch in found for hits in batch], truth, _DEEP))

    print("\n| top 100 among | ms | x exact | recall | misplaced |\n|---|---|---|---|---|")
    some, units = queries[:: max(1, len(queries) // _FILTERED)], sum(len(block.ids) for block in feature.blocks())
    for label, ids in filters(store, feature, units):
        exact_ms = timed(functools.partial(search, top=100, ids=ids, exact=True), some[:_FEW])[1]
        found, ms = timed(functools.partial(search, top=100, ids=ids), some)
        row(label, ms, exact_ms, quality(found, search(some, top=100, ids=ids, exact=True), 100))


def main() -> None:
    parser = new_parser(__doc__, ["charades", *_GROWN], keeps_stores=True)
    parser.set_defaults(measures=[])
    parser.add_argument("--rows", type=int, help="of each synthetic store, in place of its usual size")
    parser.add_argument("--vectors-from", type=Path, metavar="DIR", help="if given, only the named shapes follow")
    parser.add_argument("--fps", type=float, default=1.0, help="of the vectors in DIR")
    parser.add_argument("--msrvtt", type=Path, metavar="STORE", help="has MSR-VTT's rows at 1 fps, to grow stores from")
    parser.add_argument("--reuse-index", action="store_true", help="time only an update of the index, not its build")
    options = parser.parse_args()
    if folder := options.vectors_from:
        measure(folder.name, imported_store(options.scratch, folder, options.fps), options.reuse_index)
    for name in options.measures or ([] if folder else ["charades", *_GROWN]):
        if name == "charades":
            store = imported_store(options.scratch, data(CHARADES_ROWS), 1.0)
        else:
            row_count, long_share = _GROWN[name]
            store = grown_store(options.scratch, options.rows or row_count, long_share, options.msrvtt)
        measure(name, store, options.reuse_index)


if __name__ == "__main__":
    main()
