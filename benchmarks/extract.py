"""Extraction speed at --fps 1 with CLIP ViT-B/32: the usual script, an expert's script (the peer), and framebank.

    python -m benchmarks.extract                                      # 720p and small clips, on the CPU
    python -m benchmarks.extract --contenders peer default            # only these two
    python -m benchmarks.extract --device cuda --random-weights       # 1080p, with nothing to download

Every contender runs in new processes, and none is timed while it starts up. A cosine compares a contender's rows with
the usual script's. Without decord that script is not timed, and gives its rows through PyAV. The peer first tries each
engine, and runs on the fastest. `limits` stands for framebank's decoding alone and its model alone.
"""

import argparse
import importlib.util
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import framebank
from benchmarks import engines, limits, peer, towers, usual_script, workloads
from benchmarks.options import new_parser
from benchmarks.precision import row_cosines, stored_embeddings
from benchmarks.processes import in_new_process
from benchmarks.usual_script import Extraction
from framebank.extractors import registry
from framebank.jobs.runners.hardware import WORKER_ENVIRONMENT

_PRECISIONS = {"default": "auto", "fp32": "fp32", "int8": "int8"}
_CONTENDERS = ["usual", "peer", *_PRECISIONS, "limits"]
_GPU_CONTENDERS = ["usual", "default", "limits"]
# On a GPU the usual script would take most of the run, and this many videos show its speed.
_USUAL_VIDEOS_ON_GPU = 8
_SMALL_CLIPS = "small clips"
_USUAL = "usual script"
# The usual script's stand-in on a machine without decord, which is not timed.
_REFERENCE, _REFERENCE_VIDEOS = "reference", 2
_COLUMN_FORMATS = {
    "rows/s": ".1f",
    "x usual": ".2f",
    "x peer": ".2f",
    "decode alone": ".1f",
    "model alone": ".1f",
    "of the limit": ".0%",
    "mean cosine": ".5f",
    "lowest cosine": ".5f",
}

Figures = dict[str, float]
"""One row of the table, by column."""


@dataclass(frozen=True)
class Comparison:
    """The contenders, and what they all run with."""

    contenders: list[str]
    weights: Path
    device: str
    scratch: Path
    model_seconds: float | None
    """How long the model alone is timed, if not as long as suits the device."""
    chosen_peer: peer.Peer | None

    @property
    def model(self) -> str:
        return f"clip-vit-b32={self.weights}"

    @property
    def precisions(self) -> dict[str, str]:
        """Return the precision of each contender that is framebank."""
        return {name: precision for name, precision in _PRECISIONS.items() if name in self.contenders}

    def run_round(self, folders: dict[str, Path]) -> dict[tuple[str, str], Figures]:
        """Run each contender once on each workload, and return the figures by workload and contender."""
        model_rates = {}
        if "limits" in self.contenders:
            for name, precision in self.precisions.items():
                arguments = (self.model, self.device, precision, self.model_seconds)
                model_rates[name] = in_new_process(WORKER_ENVIRONMENT, limits.model_alone, *arguments)
        return {
            (workload, label): figures
            for workload, folder in folders.items()
            for label, figures in self._run_workload(folder, model_rates).items()
        }

    def _run_workload(self, folder: Path, model_rates: dict[str, float]) -> dict[str, Figures]:
        videos = sorted(folder.iterdir())
        extractions: dict[str, Extraction] = {}
        figures = defaultdict[str, Figures](dict)
        scripts: dict[str, Extraction] = {}
        reference = None
        if "usual" in self.contenders:
            usual_videos = videos if self.device == "cpu" else videos[:_USUAL_VIDEOS_ON_GPU]
            reference = self._run_usual_script(usual_videos, usual_script.frames_by_decord)
            extractions[_USUAL] = scripts["x usual"] = reference
        elif _REFERENCE in self.contenders:
            reference = self._run_usual_script(videos[:_REFERENCE_VIDEOS], usual_script.frames_by_pyav)
        if self.chosen_peer:
            scripts["x peer"] = peer.extract(videos, self.chosen_peer)
            extractions[f"peer ({self.chosen_peer.engine})"] = scripts["x peer"]
        if model_rates:
            decode_rate = in_new_process(WORKER_ENVIRONMENT, limits.decode_alone, videos, self.device)
        for name, precision in self.precisions.items():
            extraction, precision_used = self._run_framebank(folder, precision)
            label = f"framebank, default ({precision_used})" if name == "default" else f"framebank, {name}"
            extractions[label] = extraction
            if model_rates:
                limit = limits.combined(decode_rate, model_rates[name], self.device)
                figures[label]["decode alone"], figures[label]["model alone"] = decode_rate, model_rates[name]
                figures[label]["of the limit"] = extraction.rows_per_second / limit
        return {label: figures[label] | _compared(each, scripts, reference) for label, each in extractions.items()}

    def _run_usual_script(self, videos: list[Path], read_frames: Callable[[Path], np.ndarray]) -> Extraction:
        return in_new_process({}, usual_script.extract, videos, self.weights, self.device, read_frames)

    def _run_framebank(self, folder: Path, precision: str) -> tuple[Extraction, str]:
        """Extract into a new store, and return the result with the precision that the workers chose."""
        with tempfile.TemporaryDirectory(dir=self.scratch) as store:
            # decord ignores the shape of pixels, so this does too; it costs the same either way.
            report = framebank.extract(
                folder, store, model=self.model, device=self.device, precision=precision, pixels="stored"
            )
            embeddings = stored_embeddings(Path(store))
        print(report.workers[0], report.pictures, report.stage_seconds, file=sys.stderr)
        return Extraction(embeddings, report.working_seconds), str(report.workers[0]["precision"])


def _compared(extraction: Extraction, scripts: dict[str, Extraction], reference: Extraction | None) -> Figures:
    """Return a contender's speed, its ratio to each of the scripts by column, and its cosines to the reference."""
    rate = extraction.rows_per_second
    figures = {"rows/s": rate} | {column: rate / script.rows_per_second for column, script in scripts.items()}
    if reference and extraction is not reference:
        cosines = row_cosines(extraction.embeddings, reference.embeddings)
        figures |= {"mean cosine": cosines.mean(), "lowest cosine": cosines.min()}
    return figures


def _print_table(rounds: list[dict[tuple[str, str], Figures]]) -> None:
    """Print the median of each figure over the rounds, in which the contenders took turns: shared machines drift."""
    headings = ["workload", "contender", *_COLUMN_FORMATS]
    print(f"| {' | '.join(headings)} |\n|{'---|' * len(headings)}")
    for row, first_figures in rounds[0].items():
        cells = [
            format(np.median([table[row][column] for table in rounds]), style) if column in first_figures else ""
            for column, style in _COLUMN_FORMATS.items()
        ]
        print(f"| {' | '.join([*row, *cells])} |")


def _make_workloads(options: argparse.Namespace, scratch: Path) -> dict[str, Path]:
    """Return each workload's folder of videos."""
    is_on_cpu = options.device == "cpu"

    def videos_of(name: str) -> Path:
        if name == _SMALL_CLIPS:
            return workloads.small_clips(scratch / "small", options.clips or options.videos or 50)
        count, height = options.videos or (20 if is_on_cpu else 300), int(name.removesuffix("p"))
        return workloads.reels(scratch / name, count, height, options.footage, options.video_seconds)

    return {name: videos_of(name) for name in options.workloads or (["720p", _SMALL_CLIPS] if is_on_cpu else ["1080p"])}


def _contenders_that_can_run(options: argparse.Namespace) -> list[str]:
    """Return the contenders, and say which of those that were asked for are left out."""
    contenders = options.contenders or (_CONTENDERS if options.device == "cpu" else _GPU_CONTENDERS)
    if "usual" in contenders and not importlib.util.find_spec("decord"):
        print("The usual script is left out: it needs decord", file=sys.stderr)
        contenders = [_REFERENCE if name == "usual" else name for name in contenders]
    if "peer" in contenders and (obstacle := peer.obstacle(options.device)):
        print(f"The peer is left out: {obstacle}", file=sys.stderr)
        contenders = [name for name in contenders if name != "peer"]
    return contenders


def _choose_peer(options: argparse.Namespace, folders: dict[str, Path], weights: Path, scratch: Path) -> peer.Peer:
    # A workload of reels is copies of one video, and the small clips come last.
    videos = sorted([*folders.values()][-1].iterdir())
    seconds = 1 if options.model_seconds is None else options.model_seconds
    arguments = (engines.installed(options.engines), tuple(options.batch_sizes), videos, weights, scratch, seconds)
    return in_new_process(WORKER_ENVIRONMENT, peer.choose, *arguments)


def main() -> None:
    parser = new_parser(__doc__, keeps_stores=True)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--contenders", nargs="+", choices=_CONTENDERS, help="default: all that suit the device")
    parser.add_argument("--random-weights", action="store_true")
    parser.add_argument("--footage", type=Path, nargs="*", default=workloads.present_footage())
    parser.add_argument("--videos", type=int, help="how many videos each workload has")
    parser.add_argument("--clips", type=int, help="how many small clips, if not as many as --videos")
    parser.add_argument("--workloads", nargs="+", choices=["720p", "1080p", _SMALL_CLIPS], help="default: by device")
    parser.add_argument("--video-seconds", type=float, default=workloads.REEL_SECONDS, help="at 720p and 1080p")
    parser.add_argument("--model-seconds", type=float, help="for timing the model alone; default: 4, or 2 on a GPU")
    parser.add_argument("--engines", nargs="+", choices=engines.NAMES, default=engines.NAMES, help="the peer's")
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=towers.CLIP_BATCH_SIZES, help="the peer's")
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()

    contenders = _contenders_that_can_run(options)
    options.scratch.mkdir(parents=True, exist_ok=True)
    if options.random_weights:
        weights = workloads.random_clip_weights(options.scratch)
    else:
        weights = registry.resolve("clip-vit-b32").path
    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
        folders = _make_workloads(options, Path(scratch))
        chosen_peer = _choose_peer(options, folders, weights, Path(scratch)) if "peer" in contenders else None
        comparison = Comparison(contenders, weights, options.device, Path(scratch), options.model_seconds, chosen_peer)
        _print_table([comparison.run_round(folders) for _ in range(options.rounds)])


if __name__ == "__main__":
    main()
