"""What each precision costs in accuracy, and what the default gains on SigLIP.

    python -m benchmarks.precision cosines --stores DIR      # 4,000 frames: 8 of each of 500 MSR-VTT clips
    python -m benchmarks.precision siglip

`cosines` compares each precision's stored rows with fp32's. It keeps a store per precision in DIR, and extracts only
what these lack, so remove a store after changing the code that made it. `siglip` times the model alone.
"""

import argparse
import csv
import functools
from pathlib import Path

import numpy as np
import torch

import framebank
from benchmarks.limits import repeated_rate
from benchmarks.processes import in_new_process
from benchmarks.workloads import DATA
from framebank.extractors import registry
from framebank.extractors.base import Extractor
from framebank.jobs.extracting.extract import PRECISIONS
from framebank.jobs.runners.hardware import WORKER_ENVIRONMENT
from framebank.pipeline.store.store import Store

_FRAMES_PER_CLIP = 8
_TEXTS_PER_BATCH = 16
_SECONDS_PER_TURN = 2


def stored_embeddings(store: Path) -> dict[str, np.ndarray]:
    """Return each video's rows from a store that has one feature."""
    feature = Store(store).feature()
    return {video: np.array(feature[video].features) for video in feature.ids}


def row_cosines(embeddings: dict[str, np.ndarray], reference: dict[str, np.ndarray]) -> np.ndarray:
    """Return the cosine of each row of `reference` to the same video's same row in `embeddings`."""
    rows, expected = (
        torch.from_numpy(np.concatenate([side[video] for video in reference])).double()
        for side in (embeddings, reference)
    )
    return torch.cosine_similarity(rows, expected).numpy()


def print_cosines(stores: Path, model: str, precisions: list[str], clip_count: int | None, device: str) -> None:
    """Extract the clips in fp32 and in each precision, and print how close the rows are."""
    clips = sorted((DATA / "msrvtt/videos").iterdir())[:clip_count]

    def embeddings_in(precision: str) -> dict[str, np.ndarray]:
        store = stores / f"{Path(model.partition('=')[0]).name}-{precision}"
        options = {"frames": _FRAMES_PER_CLIP, "precision": precision, "device": device}
        framebank.extract(clips, store, model=model, progress=True, **options)
        stored = stored_embeddings(store)
        return {clip.stem: stored[clip.stem] for clip in clips}

    reference = embeddings_in("fp32")
    print("| model | precision | frames | mean cosine to fp32 | lowest |\n|---|---|---|---|---|")
    for precision in precisions:
        cosines = row_cosines(embeddings_in(precision), reference)
        print(f"| {model} | {precision} | {len(cosines):,} | {cosines.mean():.7f} | {cosines.min():.7f} |", flush=True)


def print_siglip_speed(device: str, rounds: int) -> None:
    """Time SigLIP on one thread, in fp32 and by default. The two take turns, and each figure is a median."""
    torch.set_num_threads(1)
    checkpoint = registry.resolve("siglip-b16")
    fp32, default = (registry.load(checkpoint, torch.device(device), precision) for precision in ("fp32", "auto"))
    with (DATA / "msrvtt/MSRVTT_JSFUSION_test_500.csv").open(newline="") as file:
        captions = [row["sentence"] for row in csv.DictReader(file)][:_TEXTS_PER_BATCH]

    def encode_frames(model: Extractor) -> int:
        pixels = torch.zeros(model.batch_size, 3, *model.preprocess.size, dtype=torch.uint8, device=device)
        return len(model.encode(pixels.random_()).cpu())

    def encode_texts(model: Extractor) -> int:
        return len(model.encode_text(captions).cpu())

    print(f"| SigLIP, one thread | fp32 | default ({default.precision}) | ratio |\n|---|---|---|---|")
    for title, encode in {"rows a second": encode_frames, "texts a second": encode_texts}.items():
        with torch.inference_mode():
            for model in (fp32, default):
                encode(model)  # the first call loads the lazy parts
        turns = [
            [repeated_rate(functools.partial(encode, model), _SECONDS_PER_TURN) for model in (fp32, default)]
            for _ in range(rounds)
        ]
        fp32_rate, default_rate, ratio = np.median([[slow, fast, fast / slow] for slow, fast in turns], axis=0)
        print(f"| {title} | {fp32_rate:.2f} | {default_rate:.2f} | {ratio:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parts = parser.add_subparsers(dest="part", required=True)
    cosines, siglip = parts.add_parser("cosines"), parts.add_parser("siglip")
    cosines.add_argument("--stores", type=Path, required=True, help="the folder that keeps the stores")
    cosines.add_argument("--model", default=registry.DEFAULT_MODEL)
    cosines.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=["auto", "int8"])
    cosines.add_argument("--clips", type=int, help="use only the first so many")
    siglip.add_argument("--rounds", type=int, default=3)
    for part in (cosines, siglip):
        part.add_argument("--device", default="cpu")
    options = parser.parse_args()
    if options.part == "cosines":
        print_cosines(options.stores, options.model, options.precisions, options.clips, options.device)
    else:
        in_new_process(WORKER_ENVIRONMENT, print_siglip_speed, options.device, options.rounds)


if __name__ == "__main__":
    main()
