"""What each precision costs in accuracy.

    python -m benchmarks.precision cosines --stores DIR      # 4,000 frames: 8 of each of 500 MSR-VTT clips

This compares each precision's stored rows with fp32's. It keeps a store per precision in DIR, and extracts only what
these lack, so remove a store after changing the code that made it.
"""

from pathlib import Path

import numpy as np

import framebank
from benchmarks.options import new_parser
from benchmarks.trials import cosines
from benchmarks.workloads import msrvtt_clips
from framebank.extractors import registry
from framebank.options.extracting import PRECISIONS
from framebank.pipeline.store.store import Store

_FRAMES_PER_CLIP = 8


def stored_embeddings(store: Path) -> dict[str, np.ndarray]:
    """Return each video's rows from a store that has one feature."""
    feature = Store(store).feature()
    return {video: np.array(feature[video].features) for video in feature.ids}


def row_cosines(embeddings: dict[str, np.ndarray], reference: dict[str, np.ndarray]) -> np.ndarray:
    """Return the cosine of each row of `reference` to the same video's same row in `embeddings`."""
    return cosines(*(np.concatenate([side[video] for video in reference]) for side in (embeddings, reference)))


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
        found = row_cosines(embeddings_in(precision), reference)
        print(f"| {model} | {precision} | {len(found):,} | {found.mean():.7f} | {found.min():.7f} |", flush=True)


def main() -> None:
    parser = new_parser(__doc__, ["cosines"])
    parser.add_argument("--stores", type=Path, required=True, help="the folder that keeps the stores")
    parser.add_argument("--model", default=registry.DEFAULT_MODEL)
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=["auto", "int8"])
    parser.add_argument("--clips", type=int, help="use only the first so many")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    print_cosines(options.stores, options.model, options.precisions, options.clips, options.device)


if __name__ == "__main__":
    main()
