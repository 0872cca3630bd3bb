"""Text on screen: `extract --text screen` against RapidOCR with its defaults, on the same cores.

subtitles  real subtitles that ffmpeg has burnt into real footage, in several sizes and styles
graphics   the pictures of ocr/born-digital

framebank is timed as a whole command, with its start. RapidOCR reads the middle frame of each second. It is timed on a
sample of those, without its start and without decoding, as one process for each core and as one with all cores.
"""

import importlib
import itertools
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable, Sequence
from difflib import SequenceMatcher
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
import pysubs2

from benchmarks.options import new_parser
from benchmarks.processes import new_processes
from benchmarks.timing import seconds_of
from benchmarks.workloads import data
from framebank.pipeline.store.format.entries import Record
from framebank.pipeline.store.store import Store
from framebank.pipeline.store.transcripts import Transcripts

FRENCH, SPANISH = "pysrt/utf-8.srt", "webvtt-py/netflix_chicas_del_cable.vtt"
ENGLISH = "ableplayer/itaccess_captions_en.vtt"


class Film(NamedTuple):
    footage: str
    size: str
    subtitles: str
    from_seconds: int
    style: str
    """In the terms of ASS, in which a picture is 288 high."""


FILMS = (
    Film("shots/ngc.mp4", "648:360", FRENCH, 600, "FontName=DejaVu Sans,FontSize=18"),
    Film("formats/cockatoo_720p_444.mp4", "1280:720", SPANISH, 300, "FontName=Liberation Sans,FontSize=16"),
    Film("demo/cartoon_rabbit.mp4", "1920:1080", ENGLISH, 10, "FontName=Liberation Serif,PrimaryColour=&H00FFFF"),
    Film("demo/people_one_by_one.mp4", "768:432", SPANISH, 1200, "FontName=Liberation Mono,BorderStyle=3"),
    Film("demo/old_film.mp4", "640:480", FRENCH, 1500, "FontName=Liberation Sans,Italic=1,Outline=0,Shadow=1"),
    Film("demo/cars.mp4", "960:540", ENGLISH, 100, "FontName=DejaVu Sans,Bold=1,FontSize=12"),
)
# A cue that the film's end leaves less of is not burnt in.
_SHORTEST_CUE_MS = 500


def words_of(texts: Iterable[str]) -> Counter[str]:
    return Counter(re.findall(r"\w+", " ".join(texts).casefold()))


def burn(film: Film, seconds: int, path: Path) -> list[Record]:
    """Make a film's video unless it is there, and return its lines."""
    source, cues = pysubs2.load(str(data("subtitles") / film.subtitles)), pysubs2.SSAFile()
    source.shift(s=-film.from_seconds)
    for cue in source:
        if 0 <= cue.start < 1000 * seconds - _SHORTEST_CUE_MS:
            cues.append(pysubs2.SSAEvent(cue.start, min(cue.end, 1000 * seconds)))
            cues[-1].plaintext = re.sub(r"<[^>]*>|&\w+;", "", cue.plaintext)
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=path.parent.parent) as folder:
            cues.save(f"{folder}/cues.srt")
            filters = f"fps=25,scale={film.size},setsar=1,subtitles=cues.srt:force_style='{film.style}'"
            command = ["ffmpeg", "-v", "error", "-stream_loop", "-1", "-i", data(film.footage).resolve(), "-an"]
            command += ["-t", str(seconds), "-vf", filters, "-preset", "veryfast", "-pix_fmt", "yuv420p", "v.mp4"]
            subprocess.run(command, cwd=folder, check=True)
            Path(folder, "v.mp4").rename(path)
    return [Record(cue.start / 1000, cue.end / 1000, line) for cue in cues for line in cue.plaintext.splitlines()]


def extracted(source: Path, *options: str) -> tuple[dict[str, list[Record]], float]:
    """Run the command, and return each video's records and the seconds that it took."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "framebank", "extract", str(source), "--store", folder, "--text", "screen"]
        seconds = seconds_of(partial(subprocess.run, [*command, "--device=cpu", *options], check=True))
        return {found.video: found.records for found in Transcripts(Store(folder)).of()}, seconds


def compared(truth: Sequence[Record], records: Sequence[Record]) -> tuple[Counter[str], list[float]]:
    """Return counts of words and lines, and by how many seconds each found line's start and end are off."""
    counts, errors, own = Counter[str](), [], [list[Record]() for _ in truth]
    for record in records:
        # A record is of the line that it is most like, among those that are shown at its time.
        likeness = [
            SequenceMatcher(None, line.text, record.text).ratio() if _meet(line, record) else 0 for line in truth
        ]
        if max(likeness, default=0) > 0.5:
            own[int(np.argmax(likeness))].append(record)
        else:
            counts["other records"] += 1
    for line, found in zip(truth, own, strict=True):
        words = words_of([line.text])
        counts["words"] += words.total()
        counts["found"] += (words & words_of(record.text for record in records if _meet(line, record))).total()
        counts["lines"] += 1
        counts["more than once"] += len(found) > 1
        errors += [abs(found[0].start - line.start), abs(found[-1].end - line.end)] if found else []
    return counts, errors


def _meet(first: Record, second: Record) -> bool:
    return min(first.end, second.end) > max(first.start, second.start)


@cache
def _peer(threads: int) -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    settings = {"EngineConfig.onnxruntime.intra_op_num_threads": threads, "Global.log_level": "error"}
    return importlib.import_module("rapidocr").RapidOCR(params=settings)


def _peer_reads(threads: int, picture: np.ndarray | Path) -> list[str]:
    return list(_peer(threads)(picture).txts or ())


def by_peer(pictures: Sequence[np.ndarray | Path], process_count: int, threads: int) -> tuple[list[list[str]], float]:
    """Return what RapidOCR reads in each picture, and the seconds that it takes once it is loaded."""
    texts: list[list[str]] = []
    with new_processes({"OMP_NUM_THREADS": str(threads)}, process_count) as processes:
        list(processes.map(partial(_peer_reads, threads), [pictures[0]] * 2 * process_count))
        return texts, seconds_of(lambda: texts.extend(processes.map(partial(_peer_reads, threads), pictures)))


def _frames_of(path: Path, seconds: Sequence[int]) -> list[np.ndarray]:
    with av.open(path) as video:
        frames = itertools.islice(video.decode(video=0), 12, None, 25)
        return [frame.to_ndarray(format="bgr24") for second, frame in enumerate(frames) if second in seconds]


def subtitles(scratch: Path, film_count: int, seconds: int, peer_frames: int) -> None:
    (folder := scratch / f"screen-{film_count}x{seconds}s").mkdir(parents=True, exist_ok=True)
    films = {Path(film.footage).stem: film for film in FILMS[:film_count]}
    truths = {name: burn(film, seconds, folder / f"{name}.mp4") for name, film in films.items()}
    records, own_seconds = extracted(folder)
    results = {name: compared(truth, records[name]) for name, truth in truths.items()}
    every_error = [error for _, errors in results.values() for error in errors]
    results["all"] = sum((counts for counts, _ in results.values()), Counter[str]()), every_error
    for name, (counts, errors) in results.items():
        print(
            f"{name:20} {counts['found'] / max(counts['words'], 1):6.1%} of {counts['words']:4} words;",
            f"{counts['more than once']} of {counts['lines']} lines more than once;",
            f"{counts['other records']} other records;",
            f"95% of times within {np.percentile(errors or [np.nan], 95):.2f} s",
        )
    sample = np.linspace(0, seconds, peer_frames, endpoint=False, dtype=int).tolist()
    frames = [frame for name in films for frame in _frames_of(folder / f"{name}.mp4", sample)]
    cores, own_rate = len(os.sched_getaffinity(0)), len(films) * seconds / own_seconds
    peer_rate = len(frames) / min(by_peer(frames, *arrangement)[1] for arrangement in {(cores, 1), (1, cores)})
    print(f"times real time on {cores} cores: framebank {own_rate:.1f}, RapidOCR {peer_rate:.1f}", end=", ")
    print(f"so {own_rate / peer_rate:.1f}x")


def graphics(count: int) -> None:
    paths = sorted(data("ocr/born-digital").glob("img_*"))[:count]
    truths = [
        words_of(line.split(",", 4)[-1] for line in path.with_name(f"gt_{path.stem}.txt").read_text().splitlines())
        for path in paths
    ]
    with tempfile.TemporaryDirectory() as folder:
        for path in paths:
            Path(folder, path.name).write_bytes(path.read_bytes())
        records, seconds = extracted(Path(folder), "--images")
    own = [[record.text for record in records[path.stem]] for path in paths], seconds
    for name, (texts, seconds) in {
        "framebank": own,
        "RapidOCR": by_peer(paths, len(os.sched_getaffinity(0)), 1),
    }.items():
        right = sum((truth & words_of(read)).total() for truth, read in zip(truths, texts, strict=True))
        print(
            f"{name:10} {right} of {sum(truth.total() for truth in truths)} words in {len(paths)} graphics,",
            f"and {words_of(itertools.chain(*texts)).total() - right} others, in {seconds:.0f} s",
        )


def main() -> None:
    parser = new_parser(__doc__, ("subtitles", "graphics"), keeps_stores=True)
    parser.add_argument("--films", type=int, default=len(FILMS))
    parser.add_argument("--seconds", type=int, default=120, help="of each film")
    parser.add_argument("--peer-frames", type=int, default=8, help="of each film")
    parser.add_argument("--graphics", type=int, default=100)
    arguments = parser.parse_args()
    if "subtitles" in arguments.measures:
        subtitles(arguments.scratch, arguments.films, arguments.seconds, arguments.peer_frames)
    if "graphics" in arguments.measures:
        graphics(arguments.graphics)


if __name__ == "__main__":
    main()
