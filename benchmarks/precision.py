"""What each precision costs in accuracy, and what the default gains on SigLIP.

    python -m benchmarks.precision cosines --stores DIR      # 4,000 frames: 8 of each of 500 MSR-VTT clips
    python -m benchmarks.precision siglip

`cosines` compares each precision's stored rows with fp32's. It keeps a store per precision in DIR, and extracts only
what these lack, so remove a store after changing the code that made it. `siglip` times the model alone.
"""

import functools
from pathlib import Path

import numpy as np
import torch

import framebank
from benchmarks.options import new_parser
from benchmarks.processes import in_new_process
from benchmarks.timing import repeated_rate
from benchmarks.workloads import msrvtt_clips, msrvtt_queries
from framebank.extractors import registry
from framebank.extractors.base import Extractor
from framebank.jobs.runners.hardware import WORKER_ENVIRONMENT
from framebank.options.extracting import PRECISIONS
from framebank.pipeline.store.store import Store

_FRAMES_PER_CLIP = 8
_TEXTS_PER_BATCH = 16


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
    clips = msrvtt_clips()[:clip_count]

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


def print_speed(name: str, device: str, rounds: int, seconds: float) -> None:
    """Time a model on one thread, in fp32 and by default. The two take turns, and each figure is a median."""
    torch.set_num_threads(1)
    checkpoint = registry.resolve(name)
    fp32, default = (registry.load(checkpoint, torch.device(device), precision) for precision in ("fp32", "auto"))
    captions = list(msrvtt_queries().values())[:_TEXTS_PER_BATCH]

    def encode_frames(model: Extractor) -> int:
        pixels = torch.zeros(model.batch_size, 3, *model.preprocess.size, dtype=torch.uint8, device=device)
        return len(model.encode(pixels.random_()).cpu())

    def encode_texts(model: Extractor) -> int:
        return len(model.encode_text(captions).cpu())

    print(f"| {name}, one thread | fp32 | default ({default.precision}) | ratio |\n|---|---|---|---|")
    for title, encode in {"rows a second": encode_frames, "texts a second": encode_texts}.items():
        with torch.inference_mode():
            for model in (fp32, default):
                encode(model)  # the first call loads the lazy parts
        turns = [
            [repeated_rate(functools.partial(encode, model), seconds) for model in (fp32, default)]
            for _ in range(rounds)
        ]
        fp32_rate, default_rate, ratio = np.median([[slow, fast, fast / slow] for slow, fast in turns], axis=0)
        print(f"| {title} | {fp32_rate:.2f} | {default_rate:.2f} | {ratio:.2f} |", flush=True)


def main() -> None:
    parser = new_parser(__doc__)
    measures = parser.add_subparsers(dest="measure", required=True)
    cosines, siglip = measures.add_parser("cosines"), measures.add_parser("siglip")
    cosines.add_argument("--stores", type=Path, required=True, help="the folder that keeps the stores")
    cosines.add_argument("--model", default=registry.DEFAULT_MODEL)
    cosines.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=["auto", "int8"])
    cosines.add_argument("--clips", type=int, help="use only the first so many")
    siglip.add_argument("--model", default="siglip-b16")
    siglip.add_argument("--seconds", type=float, default=2, help="of each turn, at least")
    siglip.add_argument("--rounds", type=int, default=3)
    for measure in (cosines, siglip):
        measure.add_argument("--device", default="cpu")
    options = parser.parse_args()
    if options.measure == "cosines":
        print_cosines(options.stores, options.model, options.precisions, options.clips, options.device)
    else:
        in_new_process(WORKER_ENVIRONMENT, print_speed, options.model, options.device, options.rounds, options.seconds)


if __name__ == "__main__":
    main()
