"""What models cost: python -m benchmarks.models [cost] [speed] [passes] [--device D]

    python -m benchmarks.models speed --depth 0.15                               # against the peer, in some minutes
    python -m benchmarks.models speed --models beit --engines --precisions auto fp32    # framebank alone

`cost` times the models that docs/results.md compares, with their published weights. `speed` times each model alone
against the peer's fastest engine, on real frames and one thread, by CPU time. The two take turns, and each figure is
a median. Its cosines are to the fp32 rows of the model's own library. `passes` extracts 720p video with small
instances of `rucmm`'s seven models, in one pass and in seven, which shows what decoding once saves.
"""

import argparse
import functools
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import framebank
from benchmarks import engines, subjects, trials, workloads
from benchmarks.options import new_parser
from benchmarks.processes import in_new_process
from benchmarks.timing import repeated_rate
from framebank.extractors import registry
from framebank.extractors.base import Extractor
from framebank.extractors.cards import RUCMM
from framebank.jobs.runners.hardware import WORKER_ENVIRONMENT
from framebank.options.extracting import PRECISIONS
from tests.extractors import checkpoints

COMPARED = (
    "clip-vit-b32",
    "siglip-b16",
    "hf:google/siglip2-base-patch16-224",
    "hf:microsoft/xclip-base-patch32",
    "hf:facebook/dinov2-small",
)


def _rows_a_second(model: Extractor, options: argparse.Namespace) -> float:
    with torch.inference_mode():
        model.warm_up()
        pixels = torch.cat([model.test_input()] * (options.batch_size or model.batch_size))
    return repeated_rate(lambda: len(model.encode(pixels).cpu()), options.seconds * options.rounds)


def cost(_: Path, options: argparse.Namespace) -> None:
    names = options.models or COMPARED
    print(f"| model | precision | rows a second | seconds per minute of video | x {names[0]} |\n|---|---|---|---|---|")
    seconds = {}
    for name in names:
        model = registry.load(registry.resolve(name), torch.device(options.device))
        rate = _rows_a_second(model, options)
        seconds[name] = 60 / (model.segment.stride if model.segment else 1) / rate
        ratio = seconds[name] / seconds[names[0]]
        print(f"| {name} | {model.precision} | {rate:.3g} | {seconds[name]:.2g} | {ratio:.1f} |", flush=True)


def speed(scratch: Path, options: argparse.Namespace) -> None:
    options.engines = engines.installed(options.engines) if options.device == "cpu" else []
    in_new_process(WORKER_ENVIRONMENT, _print_speeds, scratch, options)


def _print_speeds(scratch: Path, options: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    headings = ["model", "weights", "precision", "rows/s", "lowest cosine", "peer", "rows/s", "mean cosine", "x peer"]
    print(f"| {' | '.join(headings)} |\n|{'---|' * len(headings)}")
    others = {}
    for name in options.models or subjects.DEFAULT:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            others[name] = _print_speed(name, Path(folder), options)
    for name in filter(others.get, others):
        print(f"\nThe peer's other trials of {name}:", *others[name], sep="\n- ", flush=True)


def _print_speed(name: str, folder: Path, options: argparse.Namespace) -> list[trials.Trial]:
    """Print a model's line for each precision, and return the trials that the peer did not choose."""
    subject, device = subjects.subject(name, folder, options.depth), torch.device(options.device)
    models = [registry.load(subject.checkpoint, device, precision) for precision in options.precisions]
    with torch.inference_mode():
        for model in models:
            model.warm_up()
    preprocess, segment = models[0].preprocess, models[0].segment
    batch_sizes = (options.batch_size,) if options.batch_size else subject.batch_sizes
    frames = segment.frames if segment else 1
    pixels = trials.sample_pixels(workloads.msrvtt_clips(), preprocess, max(batch_sizes) * frames, frames)
    pixels = pixels.unflatten(0, (-1, frames)) if segment else pixels
    encoders = [(functools.partial(_encode, model), options.batch_size or model.batch_size) for model in models]
    best, others = None, []
    if subject.tower and options.engines:
        build = functools.cache(functools.partial(subject.tower, preprocess))
        peer_model = engines.PeerModel(build, tuple(pixels.shape[1:]), folder / "peer.onnx")
        expected = trials.own_rows(peer_model, pixels)
        candidates = engines.candidates(options.engines, batch_sizes)
        best, encode, others = trials.run_trials(peer_model, candidates, pixels, expected, options.seconds / 2)
        encoders.append((encode, best.engine.batch_size))
    rates = _rates_in_turns(encoders, pixels.to(device), options)
    for number, model in enumerate(models):
        cells = [name, subject.weights, model.precision, f"{np.median(rates[:, number]):.3g}", *[""] * 5]
        if best:
            cells[4:] = [
                f"{trials.cosines(_encode(model, pixels), expected).min():.5f}",
                str(best.engine),
                f"{np.median(rates[:, -1]):.3g}",
                f"{best.mean_cosine:.5f}",
                f"{np.median(rates[:, number] / rates[:, -1]):.2f}",
            ]
        print(f"| {' | '.join(cells)} |", flush=True)
    return others


@torch.inference_mode()
def _encode(model: Extractor, pixels: torch.Tensor) -> np.ndarray:
    return model.encode(pixels).float().cpu().numpy()


def _rates_in_turns(
    encoders: list[tuple[engines.Encoder, int]], pixels: torch.Tensor, options: argparse.Namespace
) -> np.ndarray:
    """Return the rows a second by round and by encoder, each of which comes with its batch size."""
    clock = time.process_time if options.device == "cpu" else time.perf_counter

    def rate(encode: engines.Encoder, batch_size: int) -> float:
        batch = pixels[torch.arange(batch_size) % len(pixels)]
        return repeated_rate(lambda: len(encode(batch)), options.seconds, clock)

    return np.array([[rate(*encoder) for encoder in encoders] for _ in range(options.rounds)])


def passes(scratch: Path, options: argparse.Namespace) -> None:
    checkpoints.rucmm(scratch / "weights")
    videos = workloads.reels(scratch / "videos", 2, 720, workloads.present_footage(), options.video_seconds)
    models = [f"{name}={scratch / 'weights' / name}" for name in options.models or RUCMM]
    for title, groups in {"one pass": [models], f"{len(models)} passes": [[model] for model in models]}.items():
        store = scratch / title
        reports = [framebank.extract(videos, store, model=group, fps=2, device=options.device) for group in groups]
        decoding = sum(report.stage_seconds[stage] for report in reports for stage in ("open", "decode"))
        working, pictures = sum(r.working_seconds for r in reports), sum(sum(r.pictures.values()) for r in reports)
        print(
            f"{title}: {working:.1f} s without start-up; {decoding:.1f} core-seconds of decoding; {pictures} pictures"
        )


def main() -> None:
    measures = {"cost": cost, "speed": speed, "passes": passes}
    parser = new_parser(__doc__, measures)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--models", nargs="+", help="any, except that `passes` takes only some of the seven")
    parser.add_argument("--seconds", type=float, default=1, help="for which a model is timed in a turn, at least")
    parser.add_argument("--batch-size", type=int, help="if not the model's")
    parser.add_argument("--rounds", type=int, default=3, help="how many turns each model has")
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=["auto"], help="for `speed`")
    parser.add_argument("--engines", nargs="*", choices=engines.NAMES, default=engines.NAMES, help="the peer's")
    parser.add_argument("--depth", type=float, default=1, help="the share of the largest models' blocks that is kept")
    parser.add_argument("--video-seconds", type=float, default=workloads.REEL_SECONDS, help="for `passes`")
    options = parser.parse_args()
    for name in options.measures:
        with tempfile.TemporaryDirectory() as folder:
            measures[name](Path(folder), options)


if __name__ == "__main__":
    main()
