"""How an index's build and search grow from a tenth of the vectors to all, in processor time on one thread.

python -m benchmarks.scale [--vectors N] [--dim D] [--scratch DIR] [--msrvtt STORE]

The rows are those of benchmarks/vectors.py. With `--dim`, they and the texts keep only their main directions.
"""

import shutil
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from benchmarks.options import new_parser
from benchmarks.processes import in_new_process
from benchmarks.vectors import real_queries, real_seeds, write_grown
from framebank.index.ann.building import IndexOptions, build
from framebank.index.ann.subindex import SubindexRequest, build_subindex
from framebank.index.scoring.sentences import SENTENCES
from framebank.index.scoring.vectors import unit_length
from framebank.index.search.spaces import Host, Space
from framebank.pipeline.queries.encoders import Encoder
from framebank.pipeline.store.store import DERIVED, Store

_ONE_THREAD = {"OMP_NUM_THREADS": "1"}
_QUERIES = 20


class _KnownTexts(Space):
    """A store whose texts are already encoded, so that no model counts in the time or the memory."""

    has_text_side = uses_bank = True

    def __init__(self, store: Path, embeddings: dict[str, np.ndarray]) -> None:
        opened = Store(store)
        super().__init__("grown", opened.feature(), opened.path / DERIVED / "index", Host(is_long_lived=True))
        self._embeddings = embeddings

    def encode_texts(self, texts: Sequence[str]) -> np.ndarray:
        return np.stack([self._embeddings[text] for text in texts])

    def encode_picture(self, pixels: torch.Tensor) -> np.ndarray:
        raise NotImplementedError

    def follow(self, store: Store) -> None:
        raise NotImplementedError


def _mib(name: str) -> int:
    return int(Path("/proc/self/status").read_text().split(f"{name}:")[1].split()[0]) >> 10


def _built(store: Path, embeddings: dict[str, np.ndarray]) -> dict[str, object]:
    space, clock, figures = _KnownTexts(store, embeddings), [time.process_time()], dict[str, object]()

    def build_subindexes(requests: Sequence[SubindexRequest]) -> list[str]:
        clock.append(time.process_time())
        names = [build_subindex(request, space.feature, space.scanners) for request in requests]
        clock.append(time.process_time())
        figures["peak memory before tuning, MiB"] = _mib("VmHWM")
        return names

    report = build(space, IndexOptions(None, None, None, sys.maxsize, None, True, None), build_subindexes)
    clock.append(time.process_time())
    tuned = report["efforts"]["text"]
    return {
        "type": f"`{report['type']}`",
        "sub-indexes": report["parts"],
        "index, MiB": report["bytes"] >> 20,
        "build, s": round(clock[-1] - clock[0]),
        "of which training, sub-indexes, tuning": ", ".join(f"{seconds:.0f}" for seconds in np.diff(clock)),
        **figures,
        "peak memory, with mapped pages, MiB": _mib("VmHWM"),
        "for texts: lists, candidates, recall@100": ", ".join(
            str(tuned[key]) for key in ("lists", "candidates", "recall")
        ),
    }


def _searched(store: Path, embeddings: dict[str, np.ndarray], queries: list[str]) -> dict[str, object]:
    before_mib, began = _mib("RssAnon"), time.process_time()
    space = _KnownTexts(store, embeddings)
    assert space.searcher()
    clock = [time.process_time()]
    opened_mib = _mib("RssAnon") - before_mib
    # The first round opens the window table, and maps the shards.
    for query in queries * 2:
        space.best(space.encode([query]), 100, "blend", None, False)[0].hits(100)
        clock.append(time.process_time())
    return {
        "opening it, s": round(clock[0] - began, 2),
        "memory once open, without mapped pages, MiB": opened_mib,
        "the same after the queries": _mib("RssAnon") - before_mib,
        "a query, ms": round(1000 * float(np.median(np.diff(clock)[len(queries) :])), 1),
    }


def main() -> None:
    parser = new_parser(__doc__, keeps_stores=True)
    parser.add_argument("--vectors", type=int, default=10_000_000)
    parser.add_argument("--dim", type=int, default=512)
    parser.add_argument("--msrvtt", type=Path, metavar="STORE", help="has MSR-VTT's rows at 1 fps, to grow stores from")
    options = parser.parse_args()
    _, frames, spec = seeds = real_seeds(options.scratch, options.msrvtt)
    queries = real_queries()[:_QUERIES]
    texts = [*queries, *SENTENCES]
    embeddings = torch.from_numpy(unit_length(Encoder(spec.model, spec.weights, spec.model).encode_texts(texts)))
    moments = sum(vectors.T @ vectors / len(vectors) for vectors in (frames, embeddings))
    directions = torch.linalg.eigh(moments)[1][:, -options.dim :]
    seeds = seeds._replace(frames=torch.nn.functional.normalize(frames @ directions))
    known = dict(zip(texts, (embeddings @ directions).numpy(), strict=True))

    for count in (options.vectors // 10, options.vectors):
        store = options.scratch / f"scale-{count}"
        try:
            write_grown(store, seeds, count)
            print(f"\n| {count:,} vectors of {options.dim} values | |\n|---|---|", flush=True)
            for measure, *arguments in ((_built,), (_searched, queries)):
                for name, value in in_new_process(_ONE_THREAD, measure, store, known, *arguments).items():
                    print(f"| {name} | {value} |", flush=True)
        finally:
            shutil.rmtree(store, ignore_errors=True)


if __name__ == "__main__":
    main()
