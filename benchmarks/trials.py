"""Choosing the peer's engine: the fastest one whose rows are close enough to the model's own."""

import itertools
import math
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
import torch

from benchmarks.engines import Encoder, Engine, PeerModel
from framebank.extractors.base import Preprocess
from framebank.extractors.resize import resize

MIN_MEAN_COSINE = 0.9995


class Trial(NamedTuple):
    """How an engine did on the sample."""

    engine: Engine
    rows_per_second: float
    mean_cosine: float

    def __str__(self) -> str:
        return f"{self.engine}: {self.rows_per_second:.3g} rows/s, mean cosine {self.mean_cosine:.5f}"


def sample_pixels(videos: Iterable[Path], preprocess: Preprocess, count: int, per_video: int) -> torch.Tensor:
    """Return `count` pictures as a model takes them: every third of each video's first, and again if they are few."""

    def pictures() -> Iterator[torch.Tensor]:
        for path in videos:
            with av.open(path) as container:
                for frame in itertools.islice(container.decode(video=0), 0, 3 * per_video, 3):
                    yield resize(torch.from_numpy(frame.to_ndarray(format="rgb24")).permute(2, 0, 1), preprocess)

    return torch.stack(list(itertools.islice(itertools.cycle(pictures()), count)))


def cosines(rows: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return the cosine of each row to the same row of `expected`."""
    return torch.cosine_similarity(torch.from_numpy(rows).double(), torch.from_numpy(expected).double()).numpy()


def own_rows(model: PeerModel, pixels: torch.Tensor) -> np.ndarray:
    """Return the rows of the module as its library runs it, in fp32."""
    with torch.no_grad():
        return model.build()(pixels).numpy()


def run_trials(
    model: PeerModel, engines: list[Engine], pixels: torch.Tensor, expected: np.ndarray, seconds: float
) -> tuple[Trial, Encoder, list[Trial]]:
    """Time each engine on the pixels. Return the best one's trial and its encoder, and the others' trials.

    The pixels must make whole batches for each engine. One that fails is reported, and is left out.
    """
    if any(engine.reads_onnx for engine in engines):
        model.export()
    trials, best = [], None
    for engine in engines:
        try:
            encode = engine.load(model)
            rate, rows = _fastest_rate(encode, pixels.split(engine.batch_size), seconds)
        except Exception as error:  # each engine has its own classes
            print(f"The peer cannot run on {engine}: {str(error)[:300]}", file=sys.stderr)
            continue
        trials.append(trial := Trial(engine, rate, cosines(rows, expected).mean()))
        if trial.mean_cosine >= MIN_MEAN_COSINE and (best is None or rate > best[0].rows_per_second):
            best = trial, encode
        del encode  # A large model fits in memory only a few times.
    if best is None:
        raise RuntimeError(f"no engine gives the model's own rows: {'; '.join(map(str, trials))}")
    return *best, [trial for trial in trials if trial is not best[0]]


def _fastest_rate(encode: Encoder, batches: tuple[torch.Tensor, ...], seconds: float) -> tuple[float, np.ndarray]:
    """Encode the batches, and again until `seconds` have passed. Return the fastest one's rows a second, and the rows.

    Other work on the machine can only slow a batch, so the fastest is the fairest to compare.
    """
    rows, times = [], []
    for batch in itertools.cycle(batches):
        began = time.process_time()
        rows.append(encode(batch))
        times.append(time.process_time() - began)
        if len(rows) >= len(batches) and math.fsum(times) >= seconds:
            break
    return len(batches[0]) / min(times), np.concatenate(rows[: len(batches)])
