"""What the penalty for matching every text gains: python -m benchmarks.penalty [msrvtt] [charades]

`msrvtt` encodes 10,000 captions on its first run, which takes SigLIP some minutes.
"""

import argparse
import json
import tempfile
from pathlib import Path

import framebank
from benchmarks.long_videos import CAPTIONS, halves
from benchmarks.workloads import DATA
from framebank.heads.retrieval.metrics import ranks_of, retrieval_metrics
from framebank.index.search.library import Library
from framebank.index.search.spaces import Embedded, Space

MODELS = ("clip-vit-b32", "siglip-b16")
CHARADES = DATA / "moments/charades_sta"


def report(name: str, spaces: list[Space], captions: list[tuple[str, str]]) -> None:
    """Rank the captioned videos with and without the penalty. An embedding that is called a picture's has none."""
    true_videos, texts = zip(*captions, strict=True)
    videos, embeddings, cells = sorted(set(true_videos)), {space: space.encode_texts(texts) for space in spaces}, []
    for kind in ("picture", "text"):
        table = sum(space.table(Embedded(embeddings[space], kind), videos, "blend") for space in spaces)
        metrics = retrieval_metrics(ranks_of(table, videos, true_videos).tolist())
        cells += [f"{metrics[measure]:.1f}" for measure in ("R@1", "R@10")]
    print(f"| {name} | {len(videos)} | {len(texts)} | {' | '.join(cells)} |", flush=True)


def msrvtt(scratch: Path) -> None:
    framebank.extract(DATA / "msrvtt/videos", store := scratch / "msrvtt-3frames", model=MODELS, frames=3)
    captions = [(caption["video_id"], caption["caption"]) for caption in json.loads(CAPTIONS.read_bytes())["sentences"]]
    library, (tuning, reported) = Library(store), map(set, halves())
    for models in (*([model] for model in MODELS), MODELS):
        for name, clips in {"tuning half": tuning, "reported half": reported, "all": tuning | reported}.items():
            own = [(clip, text) for clip, text in captions if clip in clips]
            report(f"{' + '.join(models)}, {name}", library.spaces(models, None), own)


def charades(scratch: Path) -> None:
    if not (store := scratch / "charades").exists():
        framebank.import_features(CHARADES / "clip_vit_b32_1fps", store, MODELS[0], fps=1)
    space = Library(store).feature_space(None)
    lines = (CHARADES / "charades_sta_test.txt").read_text().splitlines()
    captions = [(line.split()[0], line.split("##")[1]) for line in lines]
    report("Charades-STA", [space], [(video, text) for video, text in captions if video in space.feature])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["msrvtt", "charades"])
    parser.add_argument("--scratch", type=Path, default=Path(tempfile.gettempdir(), "framebank-benchmarks"))
    options = parser.parse_args()
    print("| | videos | queries | R@1, plain | R@10, plain | R@1 | R@10 |\n|---|---|---|---|---|---|---|")
    for part in options.parts:
        {"msrvtt": msrvtt, "charades": charades}[part](options.scratch)


if __name__ == "__main__":
    main()
