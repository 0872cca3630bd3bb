"""The retrieval heads: python -m benchmarks.heads [folds] [long] [epoch] [--captions N] [--scratch DIR]

`folds` trains and tests on the 500 captioned MSR-VTT clips, in three folds by source video. `long` trains on
half of them, and searches ten-minute videos made of the others. `epoch` times LAFF at MSR-VTT's full size, on synthetic
features.
"""

import argparse
import csv
import itertools
import json
import shutil
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch

import framebank
from benchmarks.long_videos import CAPTIONS, Piece, halves, scatter
from benchmarks.workloads import DATA
from framebank.heads.datasets.captions import Caption, read_captions
from framebank.heads.folder import Card, RequiredFeature, TextSide
from framebank.heads.retrieval.laff import Laff, LaffSettings
from framebank.heads.retrieval.pairs import CaptionSet, Pairs
from framebank.heads.retrieval.tasks import LaffTask
from framebank.heads.training.data import Arrays
from framebank.heads.training.trainer import Trainer
from framebank.index.search.library import Library
from framebank.pipeline.store.store import DERIVED, Store
from tests.stores import fill

CLIP, SIGLIP, RESNET = "clip-vit-b32", "siglip-b16", "timm:resnet50.a1_in1k"
_ARRANGEMENTS = 4
_HEADS = {
    "LAFF": ("laff", {}),
    "TeachCLIP": ("teachclip", {"model": CLIP}),
}
_ZERO_SHOT = {
    "CLIP, mean pooling": {"model": CLIP, "pool": "mean"},
    "CLIP": {"model": CLIP},
    "SigLIP": {"model": SIGLIP},
}


def split(fold: int) -> tuple[list[str], list[str]]:
    """Training and test ids. Clips that were cut from one YouTube video stay together."""
    videos = json.loads(CAPTIONS.read_bytes())["videos"]
    tested = set(sorted({video["url"] for video in videos})[fold::3])
    training, test = ([v["video_id"] for v in videos if (v["url"] in tested) == side] for side in (False, True))
    return training, test


def _three_frames(scratch: Path) -> Path:
    store = scratch / "msrvtt-3frames"
    framebank.extract(DATA / "msrvtt/videos", store, model=[CLIP, SIGLIP, RESNET], frames=3)
    return store


def folds(scratch: Path) -> None:
    store, results = _three_frames(scratch), defaultdict(list)
    with tempfile.TemporaryDirectory() as heads:
        for fold in range(3):
            training, test = split(fold)
            contenders = _ZERO_SHOT | {"CLIP + SigLIP, equal weights": {"model": [CLIP, SIGLIP]}}
            for name, (kind, options) in _HEADS.items():
                contenders[name] = {"head": Path(heads, f"{name}{fold}")}
                framebank.train(kind, store, CAPTIONS, contenders[name]["head"], ids=training, **options)
            for name, options in contenders.items():
                metrics = framebank.evaluate_retrieval(store, CAPTIONS, ids=test, **options)
                results[name].append([metrics[key] for key in ("R@1", "R@5", "R@10")])
    print("| | R@1 | R@1 of each fold | R@5 | R@10 |\n|---|---|---|---|---|")
    for name, values in results.items():
        (one, five, ten), each = np.mean(values, axis=0), ", ".join(f"{own[0]:.1f}" for own in values)
        print(f"| {name} | {one:.1f} | {each} | {five:.1f} | {ten:.1f} |")


def long(scratch: Path, captions_per_clip: int) -> None:
    """Train on one half of the clips, and search several arrangements of the other half.

    In the mixed ones, every other clip stays a short video, so a fair ranker has half its first hits in the long ones.
    """
    every_second, three_frames = scratch / "msrvtt-1fps", _three_frames(scratch)
    framebank.extract(DATA / "msrvtt/videos", every_second, model=[CLIP], fps=1)
    heads = {"LAFF on CLIP": ("laff", {"model": CLIP})} | _HEADS
    (training, test), texts, captions_of = halves(), three_frames / DERIVED / "texts", defaultdict(list)
    for caption in read_captions(CAPTIONS):
        captions_of[caption.video].append(caption)
    captions = [caption for own in captions_of.values() for caption in own[:captions_per_clip]]
    queries = [caption for caption in captions if caption.video in test]
    texts.mkdir(parents=True, exist_ok=True)

    def share_texts(store: Path) -> None:
        (store / DERIVED).mkdir(exist_ok=True)
        (store / DERIVED / "texts").symlink_to(texts.resolve())

    with tempfile.TemporaryDirectory() as folder:
        clips, annotations, contenders = Path(folder, "clips"), Path(folder, "captions.csv"), dict(_ZERO_SHOT)
        _fill_by_the_second(clips, every_second, three_frames)
        share_texts(clips)
        with annotations.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("video", "caption"), *((own.video, own.text) for own in captions)])
        for name, (kind, options) in heads.items():
            contenders[name] = {"head": Path(folder, name)}
            framebank.train(kind, clips, annotations, Path(folder, name), ids=training, **options)

        for whole in (False, True):
            pieces_by_store = {}
            for is_mixed, seed in itertools.product((False, True), range(_ARRANGEMENTS)):
                store, short = Path(folder, f"{whole}-{is_mixed}-{seed}"), test[seed % 2 :: 2] if is_mixed else []
                joined = [clip for clip in test if clip not in short]
                pieces_by_store[store] = scatter(clips, store, joined, seed, whole=whole, short=short)
                share_texts(store)
            print(f"| {'whole clips' if whole else 'pieces'} | right video | right piece | mixed: R@1 | mixed: long |")
            print("|---|---|---|---|---|")
            for name, options in contenders.items():
                found = [_found(store, pieces, queries, options) for store, pieces in pieces_by_store.items()]
                (video, piece, _), (in_mixed, _, in_long) = np.reshape(found, (2, _ARRANGEMENTS, -1)).mean(1)
                print(f"| {name} | {video:.1f} | {piece:.1f} | {in_mixed:.1f} | {in_long:.1f} |", flush=True)


def _fill_by_the_second(store: Path, every_second: Path, three_frames: Path) -> None:
    """Write CLIP's rows, and for each second the nearest of the other features' three, so that clips can be cut."""
    clip = Store(every_second).feature(CLIP)
    shutil.copytree(every_second / clip.name, store / clip.name)
    for feature in map(Store(three_frames).feature, (SIGLIP, RESNET)):
        videos = {}
        for name in clip.ids:
            rows, middles = feature[name], np.arange(len(clip[name].start)) + 0.5
            videos[name] = rows.features[rows.start.searchsorted(middles) - 1]
        fill(store, feature.spec.model, videos, weights=feature.spec.weights)


def _found(store: Path, pieces: list[Piece], queries: list[Caption], options: dict) -> list[float]:
    """Return how often the first hit is the caption's video, lies in its clip, and is a long video, in percent."""
    pieces_of = defaultdict(list)
    for piece in pieces:
        pieces_of[piece.clip].append(piece)
    hits, outcomes = Library(store).ranker(**options).search([query.text for query in queries], 1), []
    for query, [hit] in zip(queries, hits, strict=True):
        in_video = [piece for piece in pieces_of[query.video] if piece.video == hit.video]
        in_clip = any(piece.start <= hit.start < piece.end for piece in in_video)
        outcomes.append((bool(in_video), in_clip, hit.video not in pieces_of))
    return (100 * np.mean(outcomes, axis=0)).tolist()


class _RandomTexts:
    def __init__(self, dim: int) -> None:
        self._vectors = np.random.default_rng(0).standard_normal((1 << 17, dim), np.float32)

    def encode_texts(self, texts: list[str], _: Path) -> np.ndarray:
        return self._vectors[: len(texts)]


def epoch(_: Path) -> None:
    dims = {"clip": 768, "blip": 256, "blip2": 256, "beit": 1024, "wsl": 2048, "ircsn": 2048, "video-llama": 768}
    with tempfile.TemporaryDirectory() as folder:
        for name, dim in dims.items():
            # 15 s at two frames a second, or in segments.
            rows = np.random.default_rng(0).normal(size=({"ircsn": 7, "video-llama": 4}.get(name, 30), dim))
            for first in range(0, 9000, 1000):
                fill(folder, name, {f"video{n}": rows for n in range(first, first + 1000)})
        features = [Store(folder).feature(name) for name in dims]
        captions = [Caption(f"video{number // 20}", "") for number in range(180_000)]
        texts = [TextSide(model=name, weights="", reference="", dim=dim) for name, dim in list(dims.items())[:3]]
        settings, encoders = LaffSettings(), [(_RandomTexts(side.dim), side.dim) for side in texts]
        head = Laff(Card(kind="laff", settings={}, features=list(map(RequiredFeature.of, features)), texts=texts))

        began = time.perf_counter()
        pairs = Pairs(
            [CaptionSet(features, captions)], head.inputs, encoders, Arrays(Path(folder)), torch.device("cpu")
        )
        loading, trainer = (
            time.perf_counter() - began,
            Trainer(LaffTask(head, pairs, lambda _: {}), settings, Path(folder)),
        )
        batches = np.random.default_rng(0).permutation(len(pairs))[: 300 * settings.batch_size].reshape(300, -1)
        seconds = []
        for work in (lambda batch: trainer.step(batch, 1, 0), pairs.batch):
            began = time.perf_counter()
            for batch in batches:
                work(batch)
            seconds.append((time.perf_counter() - began) * len(pairs) / batches.size)
    whole, reading = seconds
    print(f"an epoch takes {whole:.0f} s, of which gathering batches {reading:.1f} s: {reading / whole:.1%}")
    print(f"with the {loading:.1f} s in which the shards are read once: {(reading + loading) / (whole + loading):.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["folds", "long", "epoch"])
    parser.add_argument("--scratch", type=Path, default=Path(tempfile.gettempdir(), "framebank-benchmarks"))
    parser.add_argument("--captions", type=int, default=20, help="how many of each clip's captions `long` uses")
    arguments = parser.parse_args()
    parts = {"folds": folds, "long": lambda scratch: long(scratch, arguments.captions), "epoch": epoch}
    for part in arguments.parts:
        parts[part](arguments.scratch)
