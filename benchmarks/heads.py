"""The retrieval heads: python -m benchmarks.heads [folds] [long] [epoch] [--captions N] [--scratch DIR]

`folds` trains and tests on the 500 captioned MSR-VTT clips, in three folds by source video. `long` trains on
half of them, and searches ten-minute videos made of the others. `epoch` times LAFF at MSR-VTT's full size, on synthetic
features.
"""

import argparse
import csv
import functools
import itertools
import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

import framebank
from benchmarks.long_videos import Excerpt, scatter
from benchmarks.options import new_parser
from benchmarks.timing import seconds_of
from benchmarks.workloads import CAPTIONS, clips_store, data, halves, split_by_source, three_frames_store
from framebank.heads.datasets.captions import Caption, read_captions
from framebank.heads.folder import Card, RequiredFeature, TextSide
from framebank.heads.retrieval.laff import Laff, LaffSettings
from framebank.heads.retrieval.pairs import CaptionSet, Pairs
from framebank.heads.retrieval.tasks import LaffTask
from framebank.heads.training.data import Arrays
from framebank.heads.training.trainer import Trainer
from framebank.index.search.library import Library
from framebank.pipeline.store.store import DERIVED, Label, Store
from tests.stores import fill

CLIP, SIGLIP, RESNET = "clip-vit-b32", "siglip-b16", "timm:resnet50.a1_in1k"
_HEADS = {
    "LAFF": ("laff", {}),
    "TeachCLIP": ("teachclip", {"model": CLIP}),
}
_CAPTIONS_PER_VIDEO = 20


def _zero_shot(siglip: str) -> dict[str, dict]:
    """Return the options of each contender that needs no training."""
    return {"CLIP, mean pooling": {"model": CLIP, "pool": "mean"}, "CLIP": {"model": CLIP}, "SigLIP": {"model": siglip}}


def _three_frames(options: argparse.Namespace) -> Path:
    return three_frames_store(options.scratch, [CLIP, options.siglip, options.resnet])


def folds(options: argparse.Namespace) -> None:
    store, captions, results = _three_frames(options), data(CAPTIONS), defaultdict(list)
    with tempfile.TemporaryDirectory() as heads:
        for fold in range(3):
            training, test = split_by_source(fold, 3)
            contenders = _zero_shot(options.siglip)
            contenders["CLIP + SigLIP, equal weights"] = {"model": [CLIP, options.siglip]}
            for name, (kind, choice) in _HEADS.items():
                contenders[name] = {"head": (head := Path(heads, f"{name}{fold}"))}
                framebank.train(kind, store, captions, head, ids=training, epochs=options.epochs, **choice)
            for name, choice in contenders.items():
                metrics = framebank.evaluate_retrieval(store, captions, ids=test, **choice)
                results[name].append([metrics[key] for key in ("R@1", "R@5", "R@10")])
    print("| | R@1 | R@1 of each fold | R@5 | R@10 |\n|---|---|---|---|---|")
    for name, values in results.items():
        (one, five, ten), each = np.mean(values, axis=0), ", ".join(f"{recalls[0]:.1f}" for recalls in values)
        print(f"| {name} | {one:.1f} | {each} | {five:.1f} | {ten:.1f} |")


def long(options: argparse.Namespace) -> None:
    """Train on one half of the clips, and search several arrangements of the other half.

    In the mixed ones, every other clip stays a short video, so a fair ranker has half its first hits in the long ones.
    """
    three_frames, every_second = _three_frames(options), clips_store(options.scratch)
    heads = {"LAFF on CLIP": ("laff", {"model": CLIP})} | _HEADS
    (training, test), texts, captions_of = halves(), three_frames / DERIVED / "texts", defaultdict(list)
    for caption in read_captions(data(CAPTIONS)):
        captions_of[caption.video].append(caption)
    captions = [caption for of_clip in captions_of.values() for caption in of_clip[: options.captions]]
    queries = [caption for caption in captions if caption.video in test]
    texts.mkdir(parents=True, exist_ok=True)

    def share_texts(store: Path) -> None:
        (store / DERIVED).mkdir(exist_ok=True)
        (store / DERIVED / "texts").symlink_to(texts.resolve())

    with tempfile.TemporaryDirectory() as folder:
        clips, annotations, contenders = Path(folder, "clips"), Path(folder, "captions.csv"), _zero_shot(options.siglip)
        _fill_by_the_second(clips, every_second, three_frames, [options.siglip, options.resnet])
        share_texts(clips)
        with annotations.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("video", "caption"), *((each.video, each.text) for each in captions)])
        for name, (kind, choice) in heads.items():
            contenders[name] = {"head": Path(folder, name)}
            framebank.train(kind, clips, annotations, Path(folder, name), ids=training, epochs=options.epochs, **choice)

        for whole in (False, True):
            excerpts_by_store = {}
            for is_mixed, seed in itertools.product((False, True), range(options.arrangements)):
                store, short = Path(folder, f"{whole}-{is_mixed}-{seed}"), test[seed % 2 :: 2] if is_mixed else []
                joined = [clip for clip in test if clip not in short]
                excerpts_by_store[store] = scatter(clips, store, joined, seed, whole=whole, short=short)
                share_texts(store)
            print(
                f"| {'whole clips' if whole else 'excerpts'} | right video | right excerpt | mixed: R@1 | mixed: long |"
            )
            print("|---|---|---|---|---|")
            for name, choice in contenders.items():
                found = [_found(store, excerpts, queries, choice) for store, excerpts in excerpts_by_store.items()]
                (video, excerpt, _), (in_mixed, _, in_long) = np.reshape(found, (2, options.arrangements, -1)).mean(1)
                print(f"| {name} | {video:.1f} | {excerpt:.1f} | {in_mixed:.1f} | {in_long:.1f} |", flush=True)


def _fill_by_the_second(store: Path, every_second: Path, three_frames: Path, other_models: list[str]) -> None:
    """Write CLIP's rows, and for each second the nearest of the other features' three, so that clips can be cut."""
    clip = Store(every_second).feature(CLIP)
    shutil.copytree(every_second / clip.name, store / clip.name)
    for feature in map(Store(three_frames).feature, other_models):
        videos = {}
        for name in clip.ids:
            rows, middles = feature[name], np.arange(len(clip[name].start)) + 0.5
            videos[name] = rows.features[rows.start.searchsorted(middles) - 1]
        fill(store, feature.spec.model, videos, weights=feature.spec.weights)
        # The label's hints say where weights are that were given by path.
        filled = Store(store)
        filled.claim(Label(filled.feature(feature.spec.model).spec, Store(three_frames).labels[feature.name].hints))


def _found(store: Path, excerpts: list[Excerpt], queries: list[Caption], choice: dict) -> list[float]:
    """Return how often the first hit is the caption's video, lies in its clip, and is a long video, in percent."""
    excerpts_of = defaultdict(list)
    for excerpt in excerpts:
        excerpts_of[excerpt.clip].append(excerpt)
    hits, outcomes = Library(store).ranker(**choice).search([query.text for query in queries], 1), []
    for query, [hit] in zip(queries, hits, strict=True):
        in_video = [excerpt for excerpt in excerpts_of[query.video] if excerpt.video == hit.video]
        in_clip = any(excerpt.start <= hit.start < excerpt.end for excerpt in in_video)
        outcomes.append((bool(in_video), in_clip, hit.video not in excerpts_of))
    return (100 * np.mean(outcomes, axis=0)).tolist()


class _RandomTexts:
    def __init__(self, dim: int, count: int) -> None:
        self._vectors = np.random.default_rng(0).standard_normal((min(count, 1 << 17), dim), np.float32)

    def encode_texts(self, texts: list[str], _: Path) -> np.ndarray:
        return self._vectors[: len(texts)]


def epoch(options: argparse.Namespace) -> None:
    dims = {"clip": 768, "blip": 256, "blip2": 256, "beit": 1024, "wsl": 2048, "ircsn": 2048, "video-llama": 768}
    with tempfile.TemporaryDirectory() as folder:
        for name, dim in dims.items():
            # 15 s at two frames a second, or in segments.
            rows = np.random.default_rng(0).normal(size=({"ircsn": 7, "video-llama": 4}.get(name, 30), dim))
            for first in range(0, options.videos, 1000):
                fill(folder, name, {f"video{n}": rows for n in range(first, min(first + 1000, options.videos))})
        features = [Store(folder).feature(name) for name in dims]
        captions = [Caption(f"video{n}", "") for n in range(options.videos) for _ in range(_CAPTIONS_PER_VIDEO)]
        texts = [TextSide(model=name, weights="", reference="", dim=dim) for name, dim in list(dims.items())[:3]]
        settings, encoders = LaffSettings(), [(_RandomTexts(side.dim, len(captions)), side.dim) for side in texts]
        head = Laff(Card(kind="laff", settings={}, features=list(map(RequiredFeature.of, features)), texts=texts))

        began = time.perf_counter()
        pairs = Pairs(
            [CaptionSet(features, captions)], head.inputs, encoders, Arrays(Path(folder)), torch.device("cpu")
        )
        loading = time.perf_counter() - began
        trainer = Trainer(LaffTask(head, pairs, lambda _: {}), settings, Path(folder))
        order = np.random.default_rng(0).permutation(len(pairs))
        batches = order[: options.steps * settings.batch_size].reshape(options.steps, -1)

        def epoch_seconds(work: Callable[[np.ndarray], object]) -> float:
            return sum(seconds_of(functools.partial(work, batch)) for batch in batches) * len(pairs) / batches.size

        whole, reading = epoch_seconds(lambda batch: trainer.step(batch, 1, 0)), epoch_seconds(pairs.batch)
    print(f"an epoch takes {whole:.0f} s, of which gathering batches {reading:.1f} s: {reading / whole:.1%}")
    print(f"with the {loading:.1f} s in which the shards are read once: {(reading + loading) / (whole + loading):.1%}")


def main() -> None:
    measures = {"folds": folds, "long": long, "epoch": epoch}
    parser = new_parser(__doc__, measures, keeps_stores=True)
    parser.add_argument("--siglip", default=SIGLIP, metavar="MODEL", help="a model with a text side, in its place")
    parser.add_argument("--resnet", default=RESNET, metavar="MODEL", help="any model, in its place")
    parser.add_argument("--epochs", type=int, help="of each training, if not the head's default")
    parser.add_argument("--captions", type=int, default=20, help="how many of each clip's captions `long` uses")
    parser.add_argument("--arrangements", type=int, default=4, help="of the long videos")
    parser.add_argument("--videos", type=int, default=9000, help="for `epoch`")
    parser.add_argument("--steps", type=int, default=300, help="how many `epoch` times")
    options = parser.parse_args()
    for name in options.measures:
        measures[name](options)


if __name__ == "__main__":
    main()
