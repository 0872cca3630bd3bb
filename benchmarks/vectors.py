"""A synthetic store with the shape of V3C2, grown from real CLIP features."""

import csv
import json
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

import framebank
from benchmarks.workloads import DATA
from framebank.pipeline.store.entries import Entry, Identity, Kind, Rows
from framebank.pipeline.store.shard_writing import write_shard
from framebank.pipeline.store.spec import FeatureSpec
from framebank.pipeline.store.store import Label, Store

_SHOTS_PER_VIDEO = 140
_VIDEOS_PER_SHARD = 500


def real_queries() -> list[str]:
    """MSR-VTT's test sentences, and TRECVID's topics."""
    with (DATA / "msrvtt/MSRVTT_JSFUSION_test.csv").open() as file:
        texts = [row["sentence"] for row in csv.DictReader(file)][::10]
    topics = (path.read_text().splitlines() for path in sorted(DATA.glob("trecvid-topics/tv2*.txt")))
    return texts + [line.split(None, 1)[1].strip() for lines in topics for line in lines if line.strip()]


def unseen_queries() -> list[str]:
    """Texts on which nothing in the index was chosen: 100 other MSR-VTT captions, and 100 sentences of Charades-STA."""
    captions = json.loads((DATA / "msrvtt/test_videodatainfo_1k.json").read_text())["sentences"]
    lines = (DATA / "moments/charades_sta/charades_sta_test.txt").read_text().splitlines()
    sources = {caption["caption"] for caption in captions} - set(real_queries()), {n.split("##")[1] for n in lines}
    return [text for texts in sources for text in random.Random(0).sample(sorted(texts), 100)]


def real_frames(scratch: Path) -> tuple[torch.Tensor, FeatureSpec]:
    """Return CLIP's embeddings of frames of MSR-VTT and Charades, of unit length, and a spec for shots like them."""
    framebank.extract(DATA / "msrvtt/videos", scratch / "msrvtt-1fps", models="clip-vit-b32", fps=1)
    seeds = Store(scratch / "msrvtt-1fps").feature("clip-vit-b32")
    real = [block.rows.features[::2] for block in seeds.blocks()]
    real += [np.load(file)[::10] for file in sorted(DATA.glob("moments/charades_sta/clip_vit_b32_1fps/*.npy"))]
    return F.normalize(torch.from_numpy(np.concatenate(real)).float()), replace(seeds.spec, shots=True)


def grown_store(scratch: Path, count: int) -> Path:
    """Return a store of this many vectors that are grown from `real_frames`. One that exists is reused."""
    path = scratch / f"grown-{count}"
    if not (path / "runs").exists():
        write_grown(path, *real_frames(scratch), count)
    return path


def write_grown(path: Path, frames: torch.Tensor, spec: FeatureSpec, count: int) -> None:
    """Each vector is a real frame, moved up to half the way to another, plus noise with the frames' covariance."""
    width = frames.shape[1]
    noise = 0.4 * torch.linalg.cholesky(frames.T.cov() + 1e-7 * torch.eye(width)).T
    folder, videos = Store(path, create=True).claim(Label(spec)).folder, count // _SHOTS_PER_VIDEO
    torch.manual_seed(0)
    times = 3.0 * np.arange(_SHOTS_PER_VIDEO + 1)
    for first in range(0, videos, _VIDEOS_PER_SHARD):
        size = min(_VIDEOS_PER_SHARD, videos - first) * _SHOTS_PER_VIDEO
        one, other = frames[torch.randint(len(frames), (2, size))]
        vectors = F.normalize(torch.lerp(one, other, torch.rand(size, 1) / 2) + torch.randn(size, width) @ noise)
        entries = []
        for number, own in enumerate(vectors.half().split(_SHOTS_PER_VIDEO), first):
            shots = np.array([f"shot{number:05}_{shot + 1}" for shot in range(len(own))], object)
            rows, identity = Rows(own.numpy(), times[:-1], times[1:], shots), Identity(f"{number:05}", number, 1)
            entries.append(Entry(Kind.ROWS, 1, identity, "synthetic", rows=rows, total_rows=len(own)))
        write_shard(folder, spec, entries, "grown")
    (path / "runs").mkdir()
