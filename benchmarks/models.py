"""What models cost: python -m benchmarks.models [cost] [speed] [passes] [--device D]

`cost` times the models that docs/results.md compares, with their published weights. `speed` times each of `rucmm`'s
seven alone at its full size, with random weights. `passes` extracts 720p video with small instances of the seven, in
one pass and in seven, which shows what decoding once saves.
"""

import argparse
import tempfile
from pathlib import Path
from unittest import mock

import torch

import framebank
from benchmarks import workloads
from benchmarks.options import new_parser
from benchmarks.timing import repeated_rate
from framebank.extractors import registry
from framebank.extractors.base import Checkpoint, Extractor
from framebank.extractors.cards import RUCMM
from tests.extractors import checkpoints
from tests.extractors.full_size import STATES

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
    return repeated_rate(lambda: len(model.encode(pixels).cpu()), options.seconds)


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


def _filled(shapes: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return tensors of these shapes. Repeating one run of noise is much quicker than drawing a billion numbers."""
    noise = torch.randn(1_000_003)

    def values(name: str, like: torch.Tensor) -> torch.Tensor:
        if like.ndim < 2:
            return torch.full(like.shape, name.endswith(("weight", "running_var")), dtype=like.dtype)
        return noise.repeat(like.numel() // len(noise) + 1)[: like.numel()].view(like.shape) / like[0].numel() ** 0.5

    return {name: values(name, like) for name, like in shapes.items()}


def speed(scratch: Path, options: argparse.Namespace) -> None:
    checkpoints.tokenizer(scratch)
    (path := scratch / "random.pth").touch()
    files = {"vocab.txt": scratch / "vocab.txt", "blip2_pretrained_flant5xxl.pth": path}
    print("| model | precision | rows a second |\n|---|---|---|")
    for name in options.models or RUCMM:
        with torch.device("meta"):
            shapes = STATES[name]()
        # CLIP reads its weights only when it first encodes, so the patch lasts until the timing is done.
        with mock.patch("torch.load", return_value=_filled(shapes)):
            model = registry.load(
                Checkpoint(registry.registered()[name], (path,), files, ""), torch.device(options.device)
            )
            rate = _rows_a_second(model, options)
        print(f"| {name} | {model.precision} | {rate:.3g} |", flush=True)
        del model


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
    parser.add_argument("--models", nargs="+", help="any for `cost`, and otherwise some of the seven")
    parser.add_argument("--seconds", type=float, default=3, help="for which each model alone is timed, at least")
    parser.add_argument("--batch-size", type=int, help="if not the model's")
    parser.add_argument("--video-seconds", type=float, default=workloads.REEL_SECONDS, help="for `passes`")
    options = parser.parse_args()
    for name in options.measures:
        with tempfile.TemporaryDirectory() as folder:
            measures[name](Path(folder), options)


if __name__ == "__main__":
    main()
