"""Queries for the benchmarks, and large synthetic stores that are grown from real CLIP features."""

import json
import random
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.workloads import CHARADES_ROWS, charades_captions, clips_store, data, msrvtt_queries
from framebank.pipeline.store.format.entries import Entry, Identity, Kind, Rows
from framebank.pipeline.store.format.shard_writing import write_shard
from framebank.pipeline.store.spec import FeatureSpec
from framebank.pipeline.store.store import Label, Store

_SHOTS_PER_VIDEO = 140
_SHOT_SECONDS = 3.0
_HOUR = 3600
_ROWS_PER_SHARD = 70_000
# Noise, as a share of the spread of the real frames: of a shot or a whole scene, and of each row within a scene.
_SCENE_NOISE, _ROW_NOISE = 0.4, 0.1


def real_queries() -> list[str]:
    """MSR-VTT's test sentences, and TRECVID's topics."""
    texts = list(msrvtt_queries(all_1000=True).values())[::10]
    topics = (path.read_text().splitlines() for path in sorted(data("trecvid-topics").glob("tv2*.txt")))
    return texts + [line.split(None, 1)[1].strip() for lines in topics for line in lines if line.strip()]


def unseen_queries() -> list[str]:
    """Texts on which nothing in the index was chosen: 100 other MSR-VTT captions, and 100 sentences of Charades-STA."""
    captions = json.loads(data("msrvtt/test_videodatainfo_1k.json").read_text())["sentences"]
    msrvtt = {caption["caption"] for caption in captions} - set(real_queries())
    charades = {text for _, text in charades_captions()}
    count = min(100, len(msrvtt), len(charades))
    return [text for texts in (msrvtt, charades) for text in random.Random(0).sample(sorted(texts), count)]


class Seeds(NamedTuple):
    """CLIP's embeddings of real videos, of unit length, and a spec for shots like them."""

    clips: list[torch.Tensor]
    """Each video's rows, at one a second."""
    frames: torch.Tensor
    """Rows from all of the videos, far enough apart to differ."""
    spec: FeatureSpec


def real_seeds(scratch: Path, msrvtt: Path | None = None) -> Seeds:
    """Read the rows of Charades and of MSR-VTT. MSR-VTT is extracted, unless the store `msrvtt` has it at 1 fps."""
    feature = Store(msrvtt or clips_store(scratch)).feature("clip-vit-b32")
    edited = [rows for block in feature.blocks() for rows in np.split(block.rows.features, block.bounds[1:-1])]
    indoors = [np.load(file) for file in sorted(data(CHARADES_ROWS).glob("*.npy"))]
    frames = np.concatenate([np.concatenate(edited)[::2], *(rows[::10] for rows in indoors)])
    clips = [F.normalize(torch.from_numpy(rows.astype(np.float32))) for rows in edited + indoors]
    return Seeds(clips, F.normalize(torch.from_numpy(frames).float()), replace(feature.spec, shots=True))


def grown_store(scratch: Path, count: int, long_share: float = 0.0, msrvtt: Path | None = None) -> Path:
    """Return a store of about `count` rows that `write_grown` grew from `real_seeds`. One that exists is reused."""
    path = scratch / (f"grown-{count}" + (f"-{long_share:g}-long" if long_share else ""))
    if not (path / "runs").exists():
        write_grown(path, real_seeds(scratch, msrvtt), count, long_share)
    return path


def write_grown(path: Path, seeds: Seeds, count: int, long_share: float = 0.0) -> None:
    """Write a feature with shots: `long_share` of its rows in videos of one hour-long shot, the rest a shot each.

    A shot of one row is a real frame, moved up to half the way to another, plus noise with the frames' covariance.
    An hour is a run of scenes at 1 fps. Each is a real clip, all of whose rows are moved in that way together.
    """
    frames, width = seeds.frames, seeds.frames.shape[1]
    noise_shape = torch.linalg.cholesky(frames.T.cov() + 1e-7 * torch.eye(width)).T
    torch.manual_seed(0)

    def moved(rows: torch.Tensor, moves: int) -> torch.Tensor:
        towards, noise = frames[torch.randint(len(frames), (moves,))], torch.randn(moves, width) @ noise_shape
        return torch.lerp(rows, towards, torch.rand(moves, 1) / 2) + _SCENE_NOISE * noise

    def short_shots(number: int) -> Rows:
        vectors = moved(frames[torch.randint(len(frames), (_SHOTS_PER_VIDEO,))], _SHOTS_PER_VIDEO)
        return _rows(vectors, _SHOT_SECONDS, [f"shot{number:05}_{shot + 1}" for shot in range(len(vectors))])

    def long_shot(number: int) -> Rows:
        scenes: list[torch.Tensor] = []
        while sum(map(len, scenes)) < _HOUR:
            scenes.append(moved(seeds.clips[int(torch.randint(len(seeds.clips), ()))], 1))
        vectors = torch.cat(scenes)[:_HOUR] + _ROW_NOISE * torch.randn(_HOUR, width) @ noise_shape
        return _rows(vectors, 1.0, [f"shot{number:05}_1"] * _HOUR)

    hours = round(count * long_share / _HOUR)
    videos = hours + (count - hours * _HOUR) // _SHOTS_PER_VIDEO
    is_long = (torch.randperm(videos) < hours).tolist()
    folder = Store(path, create=True).claim(Label(seeds.spec)).folder
    for entries in _in_shards((long_shot if long else short_shots)(number) for number, long in enumerate(is_long)):
        write_shard(folder, seeds.spec, entries, "grown")
    (path / "runs").mkdir()


def _rows(vectors: torch.Tensor, row_seconds: float, shots: list[str]) -> Rows:
    times = row_seconds * np.arange(len(vectors) + 1)
    return Rows(F.normalize(vectors).half().numpy(), times[:-1], times[1:], np.array(shots, object))


def _in_shards(videos: Iterator[Rows]) -> Iterator[list[Entry]]:
    """Number the videos, and yield their entries a shard at a time."""
    entries, row_count = [], 0
    for number, rows in enumerate(videos):
        identity = Identity(f"{number:05}", number, 1)
        entries.append(Entry(Kind.ROWS, 1, identity, "synthetic", rows=rows, total_rows=len(rows.start)))
        if (row_count := row_count + len(rows.start)) >= _ROWS_PER_SHARD:
            yield entries
            entries, row_count = [], 0
    if entries:
        yield entries
