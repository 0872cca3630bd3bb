"""Sources behind a proxy that adds 50 ms to each request: python -m benchmarks.buckets [extract] [rerun] [ranges]"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import framebank
from benchmarks import workloads
from framebank.pipeline.sources.finding.listing import Sources
from framebank.pipeline.store.format.entries import Entry, FileState, Identity, Kind, Rows, digest
from framebank.pipeline.store.format.shard_writing import write_shard
from framebank.pipeline.store.store import Store
from tests.buckets import FileServer, Proxy, aws_environment
from tests.videos import write_video

# The tests' stand-in model `number` costs next to nothing, which is the hardest case for hiding the network.
sys.path.append(str(Path(__file__).parents[1] / "tests/plugin"))

LATENCY_SECONDS = 0.05
OBJECTS = 10_000


def extract(scratch: Path, proxy: Proxy, options: argparse.Namespace) -> None:
    videos = workloads.small_clips(scratch / "bucket/clips", options.clips)
    (scratch / "urls.txt").write_text("\n".join(f"{proxy.url}/bucket/clips/{name}" for name in os.listdir(videos)))
    places = {"local": videos, "S3": "s3://bucket/clips", "HTTP": scratch / "urls.txt"}
    _compare(places, scratch / "whole", options)


def ranges(scratch: Path, proxy: Proxy, options: argparse.Namespace) -> None:
    """Cut a clip of 10 s from each of many long files. Each has its own name, so that no range is cached."""
    videos = workloads.reels(scratch / "bucket/reels", options.clips // 2, 360, workloads.FOOTAGE)
    places = {}
    for name, folder in {"local": videos, "S3": "s3://bucket/reels"}.items():
        places[name] = scratch / f"{name}.csv"
        places[name].write_text("path,start,end\n" + "".join(f"{folder}/{file},15,25\n" for file in os.listdir(videos)))
    _compare(places, scratch / "clips", options)


def _compare(places: dict[str, Path | str], stores: Path, options: argparse.Namespace) -> None:
    for model in options.models:
        rates = {}
        for name, place in places.items():
            report = framebank.extract(place, f"{stores}-{model}-{name}", model=model, ray=options.ray)
            assert not report.failures
            rates[name] = report.rows / report.working_seconds
            ratio = rates[name] / rates["local"]
            print(f"{stores.name}, {model}, {name}: {rates[name]:.1f} rows/s, {ratio:.2f} of local")


def rerun(scratch: Path, proxy: Proxy, _: argparse.Namespace) -> None:
    folder, store = scratch / "bucket/many", scratch / "store"
    write_video(folder / "first.mp4")
    framebank.extract("s3://bucket/many", store, model="number")
    for number in range(1, OBJECTS):
        (folder / f"video{number:05}.mp4").write_text(str(number))
    # Only the entries matter to a rerun, so they are written directly.
    feature, rows = Store(store).feature(), Rows(np.zeros((1, 16), np.float16), np.zeros(1), np.ones(1))
    sources, entries = list(Sources("s3://bucket/many")), []
    for source in sources[1:]:
        identity, state = Identity(source.ids()[0], digest(source.path), 1), FileState(*source.describe()[:2])
        state = state._replace(stamp=source.stamp())
        entries.append(Entry(Kind.ROWS, 1, identity, source.path, state=state, rows=rows, total_rows=1))
    write_shard(feature.folder, feature.spec, entries, "benchmark")
    (scratch / "many.txt").write_text("\n".join(source.path for source in reversed(sources)))
    for name, argument in {"a prefix": "s3://bucket/many", "a manifest": scratch / "many.txt"}.items():
        proxy.reset()
        began = time.perf_counter()
        assert framebank.extract(argument, store).unchanged == OBJECTS
        seconds = time.perf_counter() - began
        print(f"a rerun over {OBJECTS:,} objects by {name}: {len(proxy.requests)} requests, {seconds:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["extract", "rerun"])
    parser.add_argument("--clips", type=int, default=100)
    parser.add_argument("--models", nargs="+", default=["clip-vit-b32", "number"])
    parser.add_argument("--ray")
    options = parser.parse_args()
    # moto would take a good part of the cores that are being measured, so a light server speaks for S3.
    with tempfile.TemporaryDirectory() as scratch, FileServer(scratch) as server, Proxy(server.url) as proxy:
        proxy.latency = LATENCY_SECONDS
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
        os.environ |= aws_environment(proxy.url) | dict.fromkeys(("NO_PROXY", "no_proxy"), "127.0.0.1")
        for part in options.parts:
            {"extract": extract, "ranges": ranges, "rerun": rerun}[part](Path(scratch), proxy, options)


if __name__ == "__main__":
    main()
