"""What the driver and Ray cost: python -m benchmarks.cluster [ray] [scaling] [rerun] [manifest]"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

import framebank
from benchmarks import workloads
from benchmarks.options import new_parser
from benchmarks.reruns import store_as_extracted
from benchmarks.timing import seconds_of
from framebank.pipeline.sources.finding.listing import Sources
from framebank.pipeline.sources.fingerprint import Content
from tests.videos import write_video


def _rate(report: framebank.Report) -> float:
    return report.rows / report.working_seconds


def ray(scratch: Path, options: argparse.Namespace) -> None:
    videos, model = workloads.small_clips(scratch / "videos", options.videos), options.model
    local, on_ray = (_rate(framebank.extract(videos, scratch / str(at), model=model, ray=at)) for at in (None, "local"))
    print(f"{model} on {options.videos} clips: local {local:.1f} rows/s, Ray {on_ray:.1f} rows/s: {on_ray / local:.2f}")


def scaling(scratch: Path, options: argparse.Namespace) -> None:
    os.environ["SECONDS_PER_ROW"] = "0.25"
    video, rates = write_video(scratch / "v.mp4", 40), []
    for workers in options.workers:
        (folder := scratch / f"videos{workers}").mkdir()
        for number in range(options.videos * workers):
            (folder / f"{number}.mp4").hardlink_to(video)
        report = framebank.extract(folder, scratch / f"store{workers}", model="waiting", ray="local", workers=workers)
        # A lone worker takes a lane per core, so the rates are per lane.
        lanes = sum(int(worker["lanes"]) for worker in report.workers)
        rates.append(_rate(report) / lanes)
        print(f"a model that waits: {workers} workers with {lanes} lanes, {_rate(report):.2f} rows/s")
    print(f"{rates[-1] / rates[0]:.2f} of linear")


def rerun(scratch: Path, options: argparse.Namespace) -> None:
    videos, store = scratch / "videos", scratch / "store"
    framebank.extract(write_video(videos / "first.mp4"), store, model="number")
    for number in range(1, options.stored):
        path = videos / f"{number // 1000:03}" / f"video{number:06}.mp4"
        path.parent.mkdir(exist_ok=True)
        path.write_text(str(number))
    sources = list(Sources([videos]))
    store_as_extracted(store, sources[1:], lambda source: Content(source).state(), per_shard=5000)
    paths = [source.path for source in sources]
    del sources

    def stat() -> None:
        for path in paths:
            os.stat(path)

    def list_and_stat() -> None:
        for folder, _, names in os.walk(videos):
            for name in names:
                os.stat(f"{folder}/{name}")

    def extract() -> None:
        assert framebank.extract(videos, store).unchanged == options.stored

    bare, listed, again = (min(seconds_of(job) for _ in range(5)) for job in (stat, list_and_stat, extract))
    print(f"{options.stored:,} stored videos: rerun {again:.3f} s; stat {bare:.3f} s: {again / bare:.2f}x; ", end="")
    print(f"list and stat {listed:.3f} s: {again / listed:.2f}x")


def manifest(scratch: Path, options: argparse.Namespace) -> None:
    """Extract a manifest that names one file under very many ids, and interrupt that after two minutes."""
    video = write_video(scratch / "v.mp4")
    with (scratch / "list.csv").open("w") as file:
        file.write("path,id\n")
        file.writelines(f"{video},clip{number}\n" for number in range(options.lines))
    os.environ["SECONDS_PER_ROW"] = "1"
    command = [sys.executable, "-m", "framebank", "extract", "list.csv", "--store=store", "--model=waiting"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    driver, memory = psutil.Popen(command, cwd=scratch, env=environment, stderr=subprocess.DEVNULL), []
    for _ in range(4):
        with suppress(subprocess.TimeoutExpired):
            driver.communicate(timeout=30)
            break
        memory.append(driver.memory_info().rss >> 20)
    else:
        driver.terminate()
        driver.wait()
    report = json.loads(next(scratch.glob("store/runs/*.json")).read_text())
    print(f"a manifest of {options.lines:,}: first video after {report['startup_seconds']:.1f} s, ", end="")
    print(f"{report['found']:,} planned; the driver's MiB every 30 s: {memory}")


def main() -> None:
    measures = {"ray": ray, "scaling": scaling, "rerun": rerun, "manifest": manifest}
    parser = new_parser(__doc__, measures)
    parser.add_argument("--model", default="clip-vit-b32", help="for `ray`")
    parser.add_argument("--videos", type=int, default=100, help="for `ray`, and for each worker of `scaling`")
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 16], help="for `scaling`")
    parser.add_argument("--stored", type=int, default=100_000, help="videos, for `rerun`")
    parser.add_argument("--lines", type=int, default=10_000_000, help="of the manifest")
    options = parser.parse_args()
    workloads.register_stand_ins()
    for name in options.measures:
        with tempfile.TemporaryDirectory() as folder:
            measures[name](Path(folder), options)


if __name__ == "__main__":
    main()
