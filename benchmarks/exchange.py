"""Import, export and --where, each against a plain NumPy, h5py or pyarrow script that checks nothing.

python -m benchmarks.exchange [--videos N] [--rows N] [--dim N] [--files N]
"""

import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.compute
import pyarrow.parquet as pq

import framebank
from benchmarks.options import new_parser
from benchmarks.timing import seconds_of
from framebank.pipeline.store.decisions.metadata import Metadata
from framebank.pipeline.store.selection import selected_ids
from framebank.pipeline.store.store import Store

Work = Callable[[], object]
Comparison = tuple[str, Work, Work | None]
"""What is done, by framebank and by a plain script."""


def _table(ids: np.ndarray, features: np.ndarray, **columns: object) -> pa.Table:
    vectors = pa.FixedSizeListArray.from_arrays(features.ravel(), features.shape[1])
    return pa.table({"id": ids, "features": vectors, **columns})


def _write_sources(ids: list[str], features: np.ndarray, folder: Path, files: int) -> None:
    """Write the same rows in each layout, and a Parquet file that describes itself as an export with columns."""
    rows = len(features) // len(ids)
    row_ids = np.repeat(ids, rows)
    pq.write_table(_table(row_ids, features), folder / "plain.parquet")
    shots = np.array([f"shot{n}" for n in range(len(features))])
    pq.write_table(
        _table(shots, features, video=np.repeat(ids, max(rows, 100))[: len(shots)]), folder / "shots.parquet"
    )
    with h5py.File(folder / "plain.h5", "w") as file:
        file["features"], file["ids"] = features, row_ids.astype("S")
    for name in ("matrix", "bigfile", "files"):
        (folder / name).mkdir()
    np.save(folder / "matrix/embeddings.npy", features)
    (folder / "matrix/ids.txt").write_text("\n".join(row_ids))
    features.tofile(folder / "bigfile/feature.bin")
    (folder / "bigfile/id.txt").write_text(" ".join(f"{video}_{row}" for video in ids for row in range(rows)))
    (folder / "bigfile/shape.txt").write_text(f"{len(features)} {features.shape[1]}")
    for number, video in enumerate(ids[:files]):
        np.save(folder / f"files/{video}.npy", features[number * rows : (number + 1) * rows])
    numbers = np.repeat(np.arange(len(ids)), rows)
    columns = {"team": np.array(["ads", "news", "sport"])[numbers % 3], "year": (1990 + numbers % 35).astype(str)}
    columns["views"] = (7 * numbers).astype(str)
    framebank.import_features(folder / "files" / f"{ids[0]}.npy", folder / "one", "m", fps=1)
    framebank.export(folder / "one", folder / "one.parquet")
    described = pq.read_schema(folder / "one.parquet").metadata[b"framebank"]
    described = described[:-1] + b', "columns": {"team": "team", "year": "year", "views": "views"}}'
    start = np.tile(np.arange(rows, dtype=float), len(ids))
    table = _table(row_ids, features, video=row_ids, start=start, end=start + 1, **columns)
    pq.write_table(table.replace_schema_metadata({"framebank": described}), folder / "columns.parquet")


def _read_plainly(path: Path) -> tuple[np.ndarray, dict[str, list[str]]]:
    """Return a source's rows, and its texts by column."""
    if path.suffix == ".parquet":
        table = pq.read_table(path)
        texts = {field.name: table[field.name].to_pylist() for field in table.schema if field.type == pa.string()}
        return table["features"].combine_chunks().flatten().to_numpy().reshape(len(table), -1), texts
    if path.suffix == ".h5":
        with h5py.File(path) as file:
            return file["features"][:], {"id": file["ids"].asstr()[:].tolist()}
    if (path / "embeddings.npy").exists():
        return np.load(path / "embeddings.npy"), {"id": (path / "ids.txt").read_text().split()}
    if (path / "id.txt").exists():
        ids = (path / "id.txt").read_text().split()
        return np.fromfile(path / "feature.bin", "f4").reshape(len(ids), -1), {"id": ids}
    files = sorted(path.iterdir())
    return np.concatenate([np.load(file) for file in files]), {"id": [file.stem for file in files]}


def _import_plainly(path: Path, out: Path) -> None:
    features, texts = _read_plainly(path)
    features = features.astype(np.float16)
    assert np.isfinite(features).all()
    with h5py.File(out, "w") as file:
        file.update(texts, features=features)


def _export_plainly(stored: Path, out: Path, format: str, rows: int, pool: str | None) -> None:
    with h5py.File(stored) as file:
        features = file["features"][:].astype(np.float32)
        texts = {name: file[name].asstr()[:] for name in file if name != "features"}
    if pool:
        features = features.reshape(-1, rows, features.shape[1]).mean(1)
        texts = {name: cells[::rows] for name, cells in texts.items()}
    ids = texts.pop("id")
    if format == "parquet":
        pq.write_table(_table(ids, features, **texts), out)
    elif format == "h5":
        with h5py.File(out, "w") as file:
            file.update(features=features, ids=ids)
    elif format == "bigfile":
        out.mkdir()
        features.tofile(out / "feature.bin")
        (out / "id.txt").write_text(" ".join(ids))
    else:
        out.mkdir()
        for video, video_rows in zip(ids, np.split(features, len(ids)), strict=True):
            (np.save if format == "npy" else np.savez)(out / video, video_rows)


def _comparisons(folder: Path, ids: list[str], rows: int) -> Iterator[Comparison]:
    """Yield the comparisons in order. Later ones read what earlier ones have written."""

    def importing(what: str, source: str, store: str, model: str = "m") -> Comparison:
        return (
            f"import {what}",
            lambda: framebank.import_features(folder / source, folder / f"{store}.store", model, fps=1),
            lambda: _import_plainly(folder / source, folder / f"{store}.stored"),
        )

    def exporting(what: str, store: str, format: str, pool: str | None = None) -> Comparison:
        out = folder / f"{store}-{format}-{pool}{'.parquet' * (format == 'parquet')}"
        return (
            f"export {what}" + ", pooled" * bool(pool),
            lambda: framebank.export(folder / f"{store}.store", out, format=format, pool=pool),
            lambda: _export_plainly(folder / f"{store}.stored", out.with_suffix(".plain"), format, rows, pool),
        )

    yield importing("Parquet", "plain.parquet", "plain")
    yield importing("Parquet again", "plain.parquet", "plain")
    yield importing("Parquet of shots", "shots.parquet", "shots")
    yield importing("HDF5", "plain.h5", "h5")
    yield importing("HDF5 as a second model", "plain.h5", "h5", "other")
    yield importing("a matrix with ids.txt", "matrix", "matrix")
    yield importing("BigFile", "bigfile", "bigfile")
    yield importing("a folder of .npy files", "files", "files")
    yield importing("Parquet with columns", "columns.parquet", "columns")
    for pool in (None, "mean"):
        yield exporting("Parquet", "plain", "parquet", pool)
        yield exporting("HDF5", "plain", "h5", pool)
        yield exporting("BigFile", "plain", "bigfile", pool)
    yield exporting("a folder of .npy files", "files", "npy")
    yield exporting("a folder of .npz files", "files", "npz")
    yield exporting("Parquet with columns", "columns", "parquet")
    yield importing("that export", "columns-parquet-None.parquet", "copy")
    yield importing("that export again", "columns-parquet-None.parquet", "copy")

    def select_plainly() -> set[str]:
        table = pq.read_table(folder / "columns.parquet", columns=["video", "team"])
        return set(table.filter(pyarrow.compute.field("team") == "news")["video"].to_pylist())

    store = Store(folder / "columns.store")
    yield "--where team=news", lambda: selected_ids(store, None, "team=news"), select_plainly
    for where in ("team=news", "team=ads", "year>=2020", "views>1000"):
        yield f"then --where {where}", lambda where=where: selected_ids(store, None, where), None  # type: ignore[misc]
    tens = np.random.default_rng(0).choice(ids, (1000, 10)).tolist()
    yield "the columns of ten hits, 1,000 times", lambda: [Metadata(store).of(ten) for ten in tens], None
    yield "the columns of a million hits of ten videos", lambda: Metadata(store).of(tens[0] * 100_000), None


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--videos", type=int, default=200_000)
    parser.add_argument("--rows", type=int, default=1, help="of each video")
    parser.add_argument("--dim", type=int, default=64)
    parser.add_argument("--files", type=int, default=5000, help="the most videos in a folder of a file for each")
    options = parser.parse_args()
    ids = [f"v{n}" for n in range(options.videos)]
    features = np.random.default_rng(0).random((len(ids) * options.rows, options.dim), np.float32)
    print("| | framebank, CPU s | a plain script, CPU s |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        _write_sources(ids, features, Path(scratch), options.files)
        for what, ours, plain in _comparisons(Path(scratch), ids, options.rows):
            cells = (f"{seconds_of(work, time.process_time):.2f}" if work else "" for work in (ours, plain))
            print(f"| {what} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
