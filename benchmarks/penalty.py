"""What the penalty for matching every text gains: python -m benchmarks.penalty [msrvtt] [charades]

`msrvtt` encodes 10,000 captions on its first run, which takes SigLIP some minutes.
"""

import argparse

import framebank
from benchmarks.options import new_parser
from benchmarks.workloads import CHARADES_ROWS, charades_captions, data, halves, msrvtt_annotations, three_frames_store
from framebank.heads.retrieval.metrics import ranks_of, retrieval_metrics
from framebank.index.search.library import Library
from framebank.index.search.spaces import Embedded, Space

CLIP = "clip-vit-b32"


def report(name: str, spaces: list[Space], captions: list[tuple[str, str]]) -> None:
    """Rank the captioned videos with and without the penalty. A query of the kind `picture` gets no penalty."""
    true_videos, texts = zip(*captions, strict=True)
    videos, embeddings, cells = sorted(set(true_videos)), {space: space.encode_texts(texts) for space in spaces}, []
    for kind in ("picture", "text"):
        table = sum(space.table(Embedded(embeddings[space], kind), videos, "blend") for space in spaces)
        metrics = retrieval_metrics(ranks_of(table, videos, true_videos).tolist())
        cells += [f"{metrics[measure]:.1f}" for measure in ("R@1", "R@10")]
    print(f"| {name} | {len(videos)} | {len(texts)} | {' | '.join(cells)} |", flush=True)


def msrvtt(options: argparse.Namespace) -> None:
    store = three_frames_store(options.scratch, options.models)
    captions = [(caption["video_id"], caption["caption"]) for caption in msrvtt_annotations()["sentences"]]
    library, (tuning, reported) = Library(store), map(set, halves())
    for models in (*([model] for model in options.models), options.models):
        for name, clips in {"tuning half": tuning, "reported half": reported, "all": tuning | reported}.items():
            chosen = [(clip, text) for clip, text in captions if clip in clips]
            report(f"{' + '.join(models)}, {name}", library.spaces(models, None), chosen)


def charades(options: argparse.Namespace) -> None:
    if not (store := options.scratch / "charades").exists():
        framebank.import_features(data(CHARADES_ROWS), store, CLIP, fps=1)
    space = Library(store).feature_space(None)
    report("Charades-STA", [space], [(video, text) for video, text in charades_captions() if video in space.feature])


def main() -> None:
    measures = {"msrvtt": msrvtt, "charades": charades}
    parser = new_parser(__doc__, measures, keeps_stores=True)
    parser.add_argument("--models", nargs="+", default=[CLIP, "siglip-b16"], help="for `msrvtt`, alone and fused")
    options = parser.parse_args()
    print("| | videos | queries | R@1, plain | R@10, plain | R@1 | R@10 |\n|---|---|---|---|---|---|---|")
    for name in options.measures:
        measures[name](options)


if __name__ == "__main__":
    main()
