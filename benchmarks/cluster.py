"""What the driver and Ray cost: python -m benchmarks.cluster [ray] [scaling] [rerun] [manifest]"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

import framebank
from benchmarks import workloads
from framebank.pipeline.sources.finding.listing import Sources
from framebank.pipeline.sources.fingerprint import Content
from framebank.pipeline.store.format.entries import Entry, Identity, Kind, Rows, digest
from framebank.pipeline.store.format.shard_writing import write_shard
from framebank.pipeline.store.store import Store
from tests.videos import write_video

# The tests' stand-in models: `number` costs next to nothing, and `waiting` only sleeps.
sys.path.append(str(Path(__file__).parents[1] / "tests/plugin"))


def _rate(report: framebank.Report) -> float:
    return report.rows / report.working_seconds


def ray(scratch: Path) -> None:
    videos = workloads.small_clips(scratch / "videos", 100)
    local, on_ray = (_rate(framebank.extract(videos, scratch / str(at), ray=at)) for at in (None, "local"))
    print(f"CLIP on 100 clips: local {local:.1f} rows/s, Ray {on_ray:.1f} rows/s: {on_ray / local:.2f}")


def scaling(scratch: Path) -> None:
    os.environ["SECONDS_PER_ROW"] = "0.25"
    video, rates = write_video(scratch / "v.mp4", 40), []
    for workers in (1, 16):
        (folder := scratch / f"videos{workers}").mkdir()
        for number in range(100 * workers):
            (folder / f"{number}.mp4").hardlink_to(video)
        report = framebank.extract(folder, scratch / f"store{workers}", model="waiting", ray="local", workers=workers)
        # A lone worker takes a lane per core, so the rates are per lane.
        lanes = sum(int(worker["lanes"]) for worker in report.workers)
        rates.append(_rate(report) / lanes)
        print(f"a model that waits: {workers} workers with {lanes} lanes, {_rate(report):.2f} rows/s")
    print(f"{rates[1] / rates[0]:.2f} of linear")


def rerun(scratch: Path) -> None:
    videos, store = scratch / "videos", scratch / "store"
    framebank.extract(write_video(videos / "first.mp4"), store, model="number")
    for number in range(1, 100_000):
        path = videos / f"{number // 1000:03}" / f"video{number:06}.mp4"
        path.parent.mkdir(exist_ok=True)
        path.write_text(str(number))
    # Only the entries matter to a rerun, so they are written directly.
    feature, rows = Store(store).feature(), Rows(np.zeros((1, 16), np.float16), np.zeros(1), np.ones(1))
    sources = list(Sources([videos]))
    entries = [
        Entry(
            Kind.ROWS,
            1,
            Identity(s.ids()[0], digest(s.path), 1),
            s.path,
            state=Content(s).state(),
            rows=rows,
            total_rows=1,
        )
        for s in sources[1:]
    ]
    for first in range(0, len(entries), 5000):
        write_shard(feature.folder, feature.spec, entries[first : first + 5000], "made")
    paths = [source.path for source in sources]
    del entries, sources

    def stat() -> None:
        for path in paths:
            os.stat(path)

    def list_and_stat() -> None:
        for folder, _, names in os.walk(videos):
            for name in names:
                os.stat(f"{folder}/{name}")

    def extract() -> None:
        assert framebank.extract(videos, store).unchanged == 100_000

    bare, listed, again = (min(_seconds(job) for _ in range(5)) for job in (stat, list_and_stat, extract))
    print(f"100,000 stored videos: rerun {again:.3f} s; stat {bare:.3f} s: {again / bare:.2f}x; ", end="")
    print(f"list and stat {listed:.3f} s: {again / listed:.2f}x")


def _seconds(job) -> float:
    began = time.perf_counter()
    job()
    return time.perf_counter() - began


def manifest(scratch: Path) -> None:
    """Ten million clips of one file, interrupted after two minutes."""
    video = write_video(scratch / "v.mp4")
    with (scratch / "list.csv").open("w") as file:
        file.write("path,id\n")
        file.writelines(f"{video},clip{number}\n" for number in range(10_000_000))
    os.environ["SECONDS_PER_ROW"] = "1"
    command = [sys.executable, "-m", "framebank", "extract", "list.csv", "--store=store", "--model=waiting"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    driver, memory = psutil.Popen(command, cwd=scratch, env=environment, stderr=subprocess.DEVNULL), []
    for _ in range(4):
        time.sleep(30)
        memory.append(driver.memory_info().rss >> 20)
    driver.terminate()
    driver.wait()
    report = json.loads(next(scratch.glob("store/runs/*.json")).read_text())
    print(f"a manifest of ten million: first video after {report['startup_seconds']:.1f} s, ", end="")
    print(f"{report['found']:,} planned; the driver's MiB every 30 s: {memory}")


if __name__ == "__main__":
    parts = {"ray": ray, "scaling": scaling, "rerun": rerun, "manifest": manifest}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    for name in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder))
