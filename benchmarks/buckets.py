"""Sources behind a proxy that adds 50 ms to each request: python -m benchmarks.buckets [extract] [rerun] [ranges]"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import framebank
from benchmarks import workloads
from benchmarks.options import new_parser
from benchmarks.reruns import store_as_extracted
from framebank.pipeline.sources.finding.listing import Sources
from framebank.pipeline.sources.source import Source
from framebank.pipeline.store.format.entries import FileState
from tests.buckets import FileServer, Proxy, aws_environment
from tests.videos import write_video

LATENCY_SECONDS = 0.05


def use_endpoint(url: str) -> None:
    """Point this process and its children at an S3 server on this machine, whatever AWS settings the user has."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ |= aws_environment(url)


def extract(scratch: Path, proxy: Proxy, options: argparse.Namespace) -> None:
    videos = workloads.small_clips(scratch / "bucket/clips", options.clips)
    (scratch / "urls.txt").write_text("\n".join(f"{proxy.url}/bucket/clips/{name}" for name in os.listdir(videos)))
    places = {"local": videos, "S3": "s3://bucket/clips", "HTTP": scratch / "urls.txt"}
    _compare(places, scratch / "whole", options)


def ranges(scratch: Path, proxy: Proxy, options: argparse.Namespace) -> None:
    """Cut a third out of each of many long files. Their names differ, so that no range is cached."""
    seconds = options.video_seconds
    videos = workloads.reels(scratch / "bucket/reels", options.clips // 2, 360, workloads.present_footage(), seconds)
    places, span = {}, f"{seconds / 2:g},{seconds * 5 / 6:g}"
    for name, folder in {"local": videos, "S3": "s3://bucket/reels"}.items():
        places[name] = scratch / f"{name}.csv"
        places[name].write_text(
            "path,start,end\n" + "".join(f"{folder}/{file},{span}\n" for file in os.listdir(videos))
        )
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


def rerun(scratch: Path, proxy: Proxy, options: argparse.Namespace) -> None:
    folder, store = scratch / "bucket/many", scratch / "store"
    write_video(folder / "first.mp4")
    framebank.extract("s3://bucket/many", store, model="number")
    for number in range(1, options.objects):
        (folder / f"video{number:05}.mp4").write_text(str(number))

    def state_of(source: Source) -> FileState:
        return FileState(*source.describe()[:2])._replace(stamp=source.stamp())

    sources = list(Sources("s3://bucket/many"))
    store_as_extracted(store, sources[1:], state_of, per_shard=options.objects)
    (scratch / "many.txt").write_text("\n".join(source.path for source in reversed(sources)))
    for name, argument in {"a prefix": "s3://bucket/many", "a manifest": scratch / "many.txt"}.items():
        proxy.reset()
        began = time.perf_counter()
        assert framebank.extract(argument, store).unchanged == options.objects
        seconds = time.perf_counter() - began
        print(f"a rerun over {options.objects:,} objects by {name}: {len(proxy.requests)} requests, {seconds:.1f} s")


def main() -> None:
    measures = {"extract": extract, "ranges": ranges, "rerun": rerun}
    parser = new_parser(__doc__, measures)
    parser.set_defaults(measures=["extract", "rerun"])
    parser.add_argument("--clips", type=int, default=100)
    parser.add_argument("--objects", type=int, default=10_000, help="of the rerun")
    parser.add_argument("--video-seconds", type=float, default=workloads.REEL_SECONDS, help="for `ranges`")
    # `number` costs next to nothing, which is the hardest case for hiding the network.
    parser.add_argument("--models", nargs="+", default=["clip-vit-b32", "number"])
    parser.add_argument("--ray")
    options = parser.parse_args()
    workloads.register_stand_ins()
    # moto would take a good part of the cores that are being measured, so a light server speaks for S3.
    with tempfile.TemporaryDirectory() as scratch, FileServer(scratch) as server, Proxy(server.url) as proxy:
        proxy.latency = LATENCY_SECONDS
        use_endpoint(proxy.url)
        for name in options.measures:
            measures[name](Path(scratch), proxy, options)


if __name__ == "__main__":
    main()
