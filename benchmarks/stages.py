"""Fusion and reranking against the two searches that they join: python -m benchmarks.stages STORE

The store needs one feature with a text side, and is left as it is. The second feature is made of the same rows with
noise added, so it has the same shape and agrees with the first about as well as two real models do.
"""

import functools
import statistics
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

import framebank
from benchmarks.options import new_parser
from benchmarks.timing import seconds_of
from benchmarks.vectors import unseen_queries
from framebank.pipeline.store.format.shard_writing import write_shard
from framebank.pipeline.store.spec import Sampling
from framebank.pipeline.store.store import Label, Store


def with_a_second_feature(source: Path, path: Path) -> list[str]:
    """Write a store with the source's feature and a noisy copy of it, and return their names."""
    random, store, feature = np.random.default_rng(0), Store(path, create=True), Store(source).feature()
    (path / feature.name).symlink_to(Path(str(feature.folder)))
    copy = store.claim(Label(replace(feature.spec, sampling=Sampling("frames", 1))))
    for videos in feature.in_disk_order(np.arange(len(feature))):
        entries = [
            feature.entry_at(head, rows)
            for head, (_, rows) in zip(feature.first_entries[videos], feature.read(videos), strict=True)
        ]
        deviation = np.concatenate([entry.rows.features[:9] for entry in entries]).std(0, dtype=np.float32)
        for entry in entries:
            entry.rows.features[:] += deviation * random.standard_normal(entry.rows.features.shape, np.float32)
        write_shard(copy.folder, copy.spec, entries, "noisy")
    return [feature.name, copy.name]


def milliseconds(search: Callable[[str], object]) -> float:
    """Return the median time of a text, after one round that loads what the searches need."""
    texts = unseen_queries()[::10]
    seconds = [seconds_of(functools.partial(search, text)) for text in texts * 2]
    return 1000 * statistics.median(seconds[len(texts) :])


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("store", type=Path)
    with tempfile.TemporaryDirectory() as folder:
        first, second = with_a_second_feature(parser.parse_args().store, Path(folder))
        store = framebank.open(folder)
        print("| ten hits | the two searches, ms | fused | reranked |\n|---|---|---|---|")
        for name in ("without indexes", "with indexes"):
            for model in (first, second) if name == "with indexes" else ():
                framebank.build_index(store, model=model)
            both = milliseconds(lambda text: [store.search(text, model=model) for model in (first, second)])
            fused = milliseconds(lambda text: store.search(text, model=[first, second]))
            reranked = milliseconds(lambda text: store.search(text, model=first, rerank=second))
            print(f"| {name} | {both:.1f} | {fused / both:.2f}x | {reranked / both:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
