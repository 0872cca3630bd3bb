"""Shot detection: how right it is, what it costs beside a plain decode, and its memory on a long video.

    python -m benchmarks.shots                  # ../shared/data/shots; PySceneDetect too, if it is installed
    python -m benchmarks.shots --part edits     # edits of ../shared/data/demo, at 10 to 60 frames a second
    python -m benchmarks.shots --part lectures  # slides, and uncut takes with subtitles, a clock or a cursor
    python -m benchmarks.shots --part memory    # shots, extract and locate, on ten minutes and on two hours
    python -m benchmarks.shots --part together  # extract --shots auto, against shots and then extract --shots FILE

A detector's times are processor seconds on one thread, from opening a file to its boundaries, and the best of several
rounds. Those of `together` are on the clock, but for its last column.
"""

import csv
import functools
import importlib.util
import itertools
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import av
import psutil
import torch

import framebank
from benchmarks import edits, lectures, workloads
from benchmarks.options import new_parser
from benchmarks.workloads import data
from framebank.pipeline.decode.pictures.picture import pyav_pictures
from framebank.pipeline.planning.task import MissingRows, Task
from framebank.pipeline.sources.kinds import source_at
from framebank.pipeline.steps.shot_finding import ShotFinding, shots_in
from framebank.pipeline.store.format.entries import Identity
from framebank.pipeline.store.format.records import encoded_records
from framebank.pipeline.worker.feed_choosing import feed_of
from framebank.pipeline.worker.lane import Computed, Planned
from framebank.pipeline.worker.thread_lane import ThreadLane

_ROUNDS = 5
_WORKLOADS = ("clips", "edited", "360p", "720p", "1080p", "2160p")
_SAMPLINGS = {"fps": 1, "frames": 1, "keyframes": True}

Detector = Callable[[Path], list[float]]
"""From a video to the seconds at which its shots meet."""
Labelled = dict[Path, tuple[int, edits.Transitions]]
"""Each video's frame rate and true transitions."""


def plain_decode(path: Path) -> list[float]:
    with av.open(path) as container:
        container.streams.video[0].codec_context.thread_count = 1
        for _ in container.decode(video=0):
            pass
    return []


def with_framebank(path: Path) -> list[float]:
    """Do all that a worker's lane does for the video, its fingerprint and its timeline included."""
    step = ShotFinding()
    lane = ThreadLane([feed_of(step.spec, step.load(torch.device("cpu")))], pyav_pictures, False)
    task = Task(source_at(str(path.absolute())), Identity(path.stem, 0, 0), {0: MissingRows(0)})
    planned, *outputs = lane.run(task, lambda: True)
    assert isinstance(planned, Planned), planned
    (buffer,) = planned.buffers
    rows = [output.row for output in outputs if isinstance(output, Computed)]
    buffer.unwritten = dict(enumerate(map(encoded_records, rows, buffer.plan.start, buffer.plan.end)))
    (entry,) = buffer.take_chunks(has_records=True)
    assert entry.rows
    return [shot.start for shot in shots_in(entry.rows, path.stem)[1:]]


def with_pyscenedetect(path: Path) -> list[float]:
    import cv2
    import scenedetect

    cv2.setNumThreads(1)
    return [start.seconds for start, _ in scenedetect.detect(str(path), scenedetect.AdaptiveDetector())[1:]]


def compare(videos: Labelled, rounds: int) -> None:
    """Print each detector's F1 and time."""
    detectors: dict[str, Detector] = {"plain decode": plain_decode, "framebank": with_framebank}
    if importlib.util.find_spec("scenedetect"):
        detectors["PySceneDetect"] = with_pyscenedetect
    seconds, found = dict.fromkeys(detectors, math.inf), {}
    for _ in range(rounds):
        for name, detect in detectors.items():
            began = time.process_time()
            found[name] = [([round(at * rate) for at in detect(path)], true) for path, (rate, true) in videos.items()]
            seconds[name] = min(seconds[name], time.process_time() - began)
    print(f"{len(videos)} videos, {sum(len(true) for _, true in videos.values())} transitions")
    for name, spent in seconds.items():
        each = " ".join(f"{edits.f1([video]):.0f}" for video in found[name] if video[1])
        in_uncut = sum(len(frames) for frames, true in found[name] if not true)
        result = f"F1 {edits.f1(found[name]):.1f} (per video: {each}); {in_uncut} boundaries in uncut videos"
        score = "" if name == "plain decode" else result
        print(f"{name:14} {spent:6.2f} s {spent / seconds['plain decode']:5.2f}x  {score}")


def labelled_videos() -> Labelled:
    videos: Labelled = {}
    for row in csv.DictReader(data("shots/transitions.csv").read_text().splitlines()):
        _, transitions = videos.setdefault(data(f"shots/{row['video']}.mp4"), (30, []))
        transitions.append((int(row["first_frame"]), int(row["last_frame"])))
    return videos


def edited_videos(folder: Path, seed: int, rates: list[int], shot_count: int) -> Labelled:
    videos = {}
    for number, rate in enumerate(rates):
        pictures, transitions = edits.edit(_demo_clips(), rate, shot_count, seed + number)
        videos[edits.write(folder / f"{rate}.mp4", pictures, rate)] = rate, transitions
    return videos


def lecture_videos(folder: Path, seed: int, count: int) -> Labelled:
    """Write lectures and as many uncut takes, from fine to very coarse, with a keyframe every 2.5 s."""
    videos = {}
    for number, make in itertools.product(range(count), (lectures.lecture, lectures.take)):
        pictures, transitions = make(_demo_clips(), seed + number)
        path, quality = folder / f"{make.__name__}-{number}.mp4", ("20", "30", "40")[number % 3]
        videos[edits.write(path, pictures, lectures.RATE, crf=quality, g="25")] = lectures.RATE, transitions
    return videos


def compare_memory(folder: Path, minutes: list[float], model: str) -> None:
    """Print the peak memory of the largest process of each command, for each length."""
    clips = _demo_clips()
    # Shots of twenty seconds, so that the model has few rows to make.
    pictures = [clip.pictures[abs(n % 100 - 50), ::2, ::2] for clip in clips[2:5] for n in range(500)]
    minute = edits.write(folder / "minute.mp4", pictures, 25)
    for length in minutes:
        video, store = _repeated(minute, round(length), folder / f"{length:g}.mp4"), folder / f"store-{length:g}"
        for command in (
            ["shots", video, "--out", folder / "shots.csv"],
            ["extract", video, "--model", model, "--fps", "0.15", "--shots", "auto"],
            ["locate", "a red flower"],
        ):
            began = time.perf_counter()
            words = [sys.executable, "-m", "framebank", *map(str, command), "--store", str(store)]
            mebibytes = _peak_bytes(words) >> 20
            print(f"{length:5g} min {command[0]:8} {mebibytes:6} MiB {time.perf_counter() - began:6.1f} s")


def compare_together(folder: Path, videos: dict[str, Path], samplings: list[str], model: str) -> None:
    """Print how many times as fast `extract --shots auto` is as the two commands in turn."""
    print("| workload | sampling | rows | in turn, s | together, s | x | x, without start-up | x, processor time |")
    print("|---|---|---|---|---|---|---|---|")
    for (workload, sources), sampling in itertools.product(videos.items(), samplings):
        out, options = folder / f"{workload}-{sampling}", {"model": model, sampling: _SAMPLINGS[sampling]}
        out.mkdir()
        # It goes first, so that whatever is still cold counts against it.
        began = _processor_seconds()
        together = framebank.extract(sources, out / "together", shots="auto", **options)
        between = _processor_seconds()
        finding = framebank.shots(sources, out / "shots.csv").report
        embedding = framebank.extract(sources, out / "in-turn", shots=out / "shots.csv", **options)
        if together.rows != embedding.rows:
            sys.exit(f"{workload}: {together.rows} rows together, and {embedding.rows} in turn")
        in_turn = finding.seconds + embedding.seconds
        ratios = (
            in_turn / together.seconds,
            (finding.working_seconds + embedding.working_seconds) / together.working_seconds,
            (_processor_seconds() - between) / (between - began),
        )
        cells = f"{in_turn:.1f} | {together.seconds:.1f} | " + " | ".join(f"{ratio:.2f}" for ratio in ratios)
        print(f"| {workload} | {sampling} | {together.rows} | {cells} |", flush=True)


def together_videos(folder: Path, names: list[str], count: int, seconds: float) -> dict[str, Path]:
    """Return a folder for each name. A reel of 720p lasts `seconds`, and any other has as many pixels in all."""
    videos = {}
    for name in names:
        if name == "clips":
            videos[name] = workloads.small_clips(folder / name, 5 * count)
        elif name == "edited":
            videos[name] = data("shots")
        else:
            height, footage = int(name.removesuffix("p")), workloads.present_footage()
            videos[name] = workloads.reels(folder / name, count, height, footage, seconds * (720 / height) ** 2)
    return videos


def _processor_seconds() -> float:
    """Return the processor time of this process and of its workers that have ended."""
    return sum(os.times()[:4])


def _peak_bytes(command: list[str]) -> int:
    """Run a command, and sample its processes. The kernel's peak would include this process, from before the exec."""
    peak = 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            time.sleep(0.05)
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, *(each.memory_info().rss for each in (process, *process.children())))
    if process.returncode:
        sys.exit(f"failed: {command}")
    return peak


@functools.cache
def _demo_clips() -> list[edits.Clip]:
    return [edits.Clip.read(path) for path in sorted(data("demo").iterdir())]


def _repeated(minute: Path, count: int, out: Path) -> Path:
    """Join copies of a video of one minute, without encoding it again."""
    with av.open(out, "w") as target, av.open(minute) as template:
        stream = target.add_stream_from_template(template.streams.video[0])
        for number in range(count):
            with av.open(minute) as source:
                for packet in source.demux(video=0):
                    if packet.size:
                        shift = round(60 * number / packet.time_base)
                        packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                        target.mux(packet)
    return out


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--part", choices=("labelled", "edits", "lectures", "memory", "together"), default="labelled")
    parser.add_argument(
        "--seed", type=int, default=100, help="of generated videos; those below 300 were used to set thresholds"
    )
    parser.add_argument("--rates", type=int, nargs="+", default=[10, 15, 24, 30, 50, 60], help="an edit for each")
    parser.add_argument("--shots", type=int, default=25, help="of each edit")
    parser.add_argument("--lectures", type=int, default=50)
    parser.add_argument("--minutes", type=float, nargs="+", default=[10, 120])
    parser.add_argument("--model", default="clip-vit-b32")
    parser.add_argument("--workloads", nargs="+", choices=_WORKLOADS, default=["clips", "edited", "720p"])
    parser.add_argument("--videos", type=int, default=4, help="reels of each size; there are five times as many clips")
    parser.add_argument("--video-seconds", type=float, default=workloads.REEL_SECONDS, help="of a reel of 720p")
    parser.add_argument("--samplings", nargs="+", choices=_SAMPLINGS, default=["fps"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.part == "labelled":
            compare(labelled_videos(), _ROUNDS)
        elif options.part == "edits":
            compare(edited_videos(Path(folder), options.seed, options.rates, options.shots), 1)
        elif options.part == "lectures":
            compare(lecture_videos(Path(folder), options.seed, options.lectures), 1)
        elif options.part == "together":
            videos = together_videos(Path(folder), options.workloads, options.videos, options.video_seconds)
            compare_together(Path(folder), videos, options.samplings, options.model)
        else:
            compare_memory(Path(folder), options.minutes, options.model)


if __name__ == "__main__":
    main()
