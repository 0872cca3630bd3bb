"""`list`, `metadata`, `copy` and `export --since` on a large store, each against a plain pyarrow script.

python -m benchmarks.collection [--videos N] [--rows N] [--dim N] [--changes N]

The script keeps the collection as Parquet: a table of videos with their columns, and files of rows. It checks nothing.
Both sides sync what they write, and start with the files in the page cache.
"""

import functools
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.dataset
import pyarrow.parquet as pq

import framebank
from benchmarks.options import new_parser
from benchmarks.timing import seconds_of
from framebank.pipeline.store.format.entries import ENTRY, WHOLE, Rows
from framebank.pipeline.store.format.shard_writing import EntryTable, write_shard
from framebank.pipeline.store.spec import FeatureSpec, Sampling
from framebank.pipeline.store.store import Label, Store
from framebank.pipeline.store.upkeep.compaction import SHARD_BYTES
from framebank.pipeline.store.video_ids import digests_of

Work = Callable[[], object]
Comparison = tuple[str, Work, Work]
"""What is done, by framebank and by a plain script."""
_SPEC = FeatureSpec("random", "", Sampling("fps", 1.0))


class _Collection:
    """The same videos as a store, and as Parquet."""

    def __init__(self, folder: Path, rows: int, dim: int) -> None:
        self.folder, self.store, self.videos = folder, folder / "store", folder / "videos.parquet"
        self._rows, self._dim, self.count, self._random = rows, dim, 0, np.random.default_rng(0)
        (folder / "rows").mkdir()

    def add(self, count: int) -> None:
        """Store more videos, as an extraction and its compaction would leave them."""
        store, parts = Store(self.store, create=True), [pq.read_table(self.videos)] if self.count else []
        folder, generation = store.claim(Label(_SPEC)).folder, store.new_generation()
        per_shard = max(1, SHARD_BYTES // (self._rows * (2 * self._dim + 16) + 400))
        for first in range(self.count, self.count + count, per_shard):
            ids = self.ids(np.arange(first, min(first + per_shard, self.count + count)))
            paths = [f"/mnt/archive/{video}.mp4" for video in ids]
            features = self._random.random((len(ids) * self._rows, self._dim), np.float32).astype(np.float16)
            start = np.tile(np.arange(float(self._rows)), len(ids))
            rows, entries = Rows(features, start, start + 1), np.zeros(len(ids), ENTRY)
            entries["generation"] = entries["claimed"] = generation
            entries["id_digest"] = digests_of(ids)
            entries["origin"] = entries["source_digest"] = entries["fingerprint"] = entries["stamp"] = digests_of(paths)
            entries["count"] = entries["total_rows"] = entries["duration"] = entries["size"] = self._rows
            entries["clip_start"], entries["clip_end"] = WHOLE
            entries["checksum"] = rows.checksums(np.arange(len(ids) + 1) * self._rows)
            write_shard(folder, _SPEC, EntryTable(entries, {"ids": ids, "sources": paths}, rows), "benchmark")
            vectors = pa.FixedSizeListArray.from_arrays(features.ravel(), self._dim)
            table = pa.table({"id": np.repeat(ids, self._rows), "start": start, "end": start + 1, "features": vectors})
            _write(table, self.folder / "rows" / f"{first}.parquet")
            times = dict.fromkeys(["added", "changed"], np.full(len(ids), generation))
            parts.append(pa.table({"id": ids, "path": paths, "duration": entries["duration"].copy(), **times}))
        _write(pa.concat_tables(parts, promote_options="default"), self.videos)
        self.count += count

    @staticmethod
    def ids(numbers: np.ndarray) -> list[str]:
        return [f"day{n // 3000}/{n * 2654435761 % 2**32:x}" for n in numbers.tolist()]

    def table(self, count: int, *headings: str) -> Path:
        """Write new cells for so many videos, in no order."""
        cells = {
            "team": self._random.choice(["ads", "news", "sport"], count),
            "rights": self._random.choice(["ok", "revoked"], count),
            "views": self._random.integers(10**6, size=count),
        }
        ids, path = self.ids(self._random.choice(self.count, count, False)), self.folder / f"{time.time_ns()}.csv"
        pyarrow.csv.write_csv(pa.table({"id": ids} | {name: cells[name] for name in headings}), path)
        return path

    def label_plainly(self, path: Path) -> None:
        videos, lines = pq.read_table(self.videos), pyarrow.csv.read_csv(path)
        line_of = pc.index_in(videos["id"], lines["id"])
        columns = dict(zip(videos.column_names, videos.columns, strict=True))
        columns["changed"] = pc.if_else(line_of.is_valid(), time.time_ns(), columns["changed"])
        for name in lines.column_names[1:]:
            columns[name] = pc.coalesce(lines[name].take(line_of), *([columns[name]] if name in columns else []))
        _write(pa.table(columns), self.videos)

    def changed_plainly(self, since_ns: int) -> pa.Table:
        return pq.read_table(self.videos, filters=pc.field("changed") >= since_ns)

    def rows_plainly(self, videos: pa.Table) -> Iterator[pa.RecordBatch]:
        """Yield these videos' rows. The ids are read first, so that a file with none of them costs little."""
        for file in (self.folder / "rows").iterdir():
            if pc.any(pc.is_in(pq.read_table(file, columns=["id"])["id"], videos["id"])).as_py():
                yield from pyarrow.dataset.dataset(file).to_batches(filter=pc.field("id").isin(videos["id"]))


def _write(table: pa.Table, path: Path) -> None:
    pq.write_table(table, path, use_dictionary=False)
    _sync(path)


def _sync(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def _comparisons(collection: _Collection, changes: int) -> Iterator[Comparison]:
    """Yield the comparisons in order. Later ones read what earlier ones have written."""
    folder, store, count = collection.folder, collection.store, collection.count

    def labelling(what: str, table: Path) -> Comparison:
        return (
            f"metadata, {what}",
            lambda: framebank.set_metadata(table, store),
            lambda: collection.label_plainly(table),
        )

    def listing(what: str, since: str | None = None, since_ns: int = 0) -> Comparison:
        def plainly() -> None:
            pyarrow.csv.write_csv(collection.changed_plainly(since_ns).sort_by("id"), folder / "plain.csv")
            _sync(folder / "plain.csv")

        return f"list, {what}", lambda: framebank.list_videos(store, since=since, out=folder / "list.csv"), plainly

    def exporting(what: str, since: str, since_ns: int) -> Comparison:
        def plainly() -> None:
            videos, writer = collection.changed_plainly(since_ns), None
            for batch in filter(len, collection.rows_plainly(videos)):
                vectors = batch["features"].cast(pa.list_(pa.float32(), batch["features"].type.list_size))
                table = videos.drop_columns("path").take(pc.index_in(batch["id"], videos["id"]))
                table = table.append_column("start", batch["start"]).append_column("features", vectors)
                writer = writer or pq.ParquetWriter(folder / "plain.parquet", table.schema, use_dictionary=False)
                writer.write_table(table)
            if writer:
                writer.close()
                _sync(folder / "plain.parquet")

        out = folder / f"{time.time_ns()}.parquet"
        return f"export --since, {what}", lambda: framebank.export(store, out, since=since), plainly

    def copying(what: str, to: str, prefix: str | None = None) -> Comparison:
        def plainly() -> None:
            (target := folder / f"plain-{to}").mkdir(exist_ok=True)
            for file in (folder / "rows").iterdir():
                if not (target / file.name).exists():
                    _write(pq.read_table(file), target / file.name)
            _write(pq.read_table(collection.videos), target / "videos.parquet")

        return f"copy, {what}", lambda: framebank.copy(store, folder / to, prefix=prefix), plainly

    def cp(*more: str) -> None:
        subprocess.run(["sh", "-c", 'cp -r "$0" "$1"' + "".join(more), store, folder / f"cp{len(more)}"], check=True)

    yield labelling("three new columns of all", collection.table(count, "team", "rights", "views"))
    yield labelling("one column of all", table := collection.table(count, "views"))
    yield labelling("the same again", table)
    yield listing("all")
    yield copying("all", "copy")
    yield "copy, all, against `cp -r`", lambda: framebank.copy(store, folder / "second"), cp
    for name in ("second", "cp0"):
        shutil.rmtree(folder / name)
    yield (
        "copy, all, against `cp -r` and `sync`",
        lambda: framebank.copy(store, folder / "second"),
        lambda: cp("; sync"),
    )
    yield copying("all, with --prefix", "prefixed", "site/")
    yield exporting("all", "1970-01-01", 0)
    for size in (changes, 30 * changes):
        framebank.copy(store, folder / "copy")
        run, began = framebank.set_metadata(collection.table(0), store).as_json()["run"], time.time_ns()
        collection.add(size)
        yield labelling(f"{size:,} lines", table := collection.table(size, "rights"))
        what = f"{size:,} new and {size:,} corrected"
        yield from (listing(what, run, began), exporting(what, run, began), copying(what, "copy"))
    yield copying("nothing new", "copy")


def _open(paths: list[Path]) -> None:
    """Read the stores' entries, and decide which count."""
    for feature in (feature for path in paths for feature in Store(path).all_features):
        len(feature)


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--videos", type=int, default=1_000_000)
    parser.add_argument("--rows", type=int, default=1, help="of each video")
    parser.add_argument("--dim", type=int, default=512)
    parser.add_argument("--changes", type=int, default=1000, help="of a small day; a large one has 30 times as many")
    options = parser.parse_args()
    print(
        "| | framebank, s | of which opening | plain, s | times as long | without opening |\n|---|---|---|---|---|---|"
    )
    with tempfile.TemporaryDirectory() as scratch:
        collection = _Collection(Path(scratch), options.rows, options.dim)
        collection.add(options.videos)
        for what, ours, plain in _comparisons(collection, options.changes):
            stores = [collection.store, *(Path(scratch).glob("copy") if what.startswith("copy") else ())]
            os.sync()
            opening = min(seconds_of(functools.partial(_open, stores[: 1 if ", all" in what else 2])) for _ in range(2))
            seconds, plain_seconds = seconds_of(ours), seconds_of(plain)
            ratios = f"{seconds / plain_seconds:.1f} | {(seconds - opening) / plain_seconds:.1f}"
            print(f"| {what} | {seconds:.2f} | {opening:.2f} | {plain_seconds:.2f} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
