"""What models cost: python -m benchmarks.models [cost] [speed] [passes] [--device D]

`cost` times the models that docs/results.md compares, with their published weights. `speed` times each of `rucmm`'s
seven alone at its full size, with random weights. `passes` extracts 720p video with small instances of the seven, in
one pass and in seven, which shows what decoding once saves.
"""

import argparse
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch

import framebank
from benchmarks import workloads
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


def _rows_a_second(model: Extractor) -> float:
    with torch.inference_mode():
        model.warm_up()
        pixels, rows, began = torch.cat([model.test_input()] * model.batch_size), 0, time.perf_counter()
        while time.perf_counter() - began < 3:
            rows += len(model.encode(pixels).cpu())
    return rows / (time.perf_counter() - began)


def cost(_: Path, device: str) -> None:
    print("| model | precision | rows a second | seconds per minute of video | times CLIP's |\n|---|---|---|---|---|")
    seconds = {}
    for name in COMPARED:
        model = registry.load(registry.resolve(name), torch.device(device))
        rate = _rows_a_second(model)
        seconds[name] = 60 / (model.segment.stride if model.segment else 1) / rate
        ratio = seconds[name] / seconds[COMPARED[0]]
        print(f"| {name} | {model.precision} | {rate:.3g} | {seconds[name]:.2g} | {ratio:.1f} |", flush=True)


def _filled(shapes: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Repeating one run of noise is much quicker than drawing a billion numbers."""
    noise = torch.randn(1_000_003)

    def values(name: str, like: torch.Tensor) -> torch.Tensor:
        if like.ndim < 2:
            return torch.full(like.shape, name.endswith(("weight", "running_var")), dtype=like.dtype)
        return noise.repeat(like.numel() // len(noise) + 1)[: like.numel()].view(like.shape) / like[0].numel() ** 0.5

    return {name: values(name, like) for name, like in shapes.items()}


def speed(scratch: Path, device: str) -> None:
    checkpoints.tokenizer(scratch)
    (path := scratch / "random.pth").touch()
    files = {"vocab.txt": scratch / "vocab.txt", "blip2_pretrained_flant5xxl.pth": path}
    print("| model | precision | rows a second |\n|---|---|---|")
    for name in RUCMM:
        with torch.device("meta"):
            shapes = STATES[name]()
        with mock.patch("torch.load", return_value=_filled(shapes)):
            model = registry.load(Checkpoint(registry.registered()[name], (path,), files, ""), torch.device(device))
        rate = _rows_a_second(model)
        print(f"| {name} | {model.precision} | {rate:.3g} |", flush=True)
        del model


def passes(scratch: Path, device: str) -> None:
    checkpoints.rucmm(scratch / "weights")
    videos = workloads.reels(scratch / "videos", 2, 720, [path for path in workloads.FOOTAGE if path.exists()])
    models = [str(model) for model in registry.expand([registry.ModelChoice("rucmm", scratch / "weights")])]
    for title, groups in {"one pass": [models], "seven passes": [[model] for model in models]}.items():
        reports = [framebank.extract(videos, scratch / title, model=own, fps=2, device=device) for own in groups]
        decoding = sum(report.stage_seconds[stage] for report in reports for stage in ("open", "decode"))
        working, pictures = sum(r.working_seconds for r in reports), sum(sum(r.pictures.values()) for r in reports)
        print(
            f"{title}: {working:.1f} s without start-up; {decoding:.1f} core-seconds of decoding; {pictures} pictures"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["cost", "speed", "passes"])
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    for part in options.parts:
        with tempfile.TemporaryDirectory() as folder:
            {"cost": cost, "speed": speed, "passes": passes}[part](Path(folder), options.device)
