"""The peer: what an expert would write for a CPU with today's libraries, without framebank.

Each core has one single-threaded process, which takes videos from a shared queue, decodes them with torchcodec,
resizes in uint8, and fills its batches across videos. Its model runs on the engine that wins `trials`.
"""

import functools
import importlib.util
import itertools
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from queue import Queue
from threading import Barrier
from typing import NamedTuple

import numpy as np
import torch

from benchmarks import engines, towers, trials
from benchmarks.processes import SPAWN, new_processes
from benchmarks.usual_script import Extraction, frame_each_second
from framebank.jobs.runners.hardware import WORKER_ENVIRONMENT
from framebank.system.resources import usable_cores

_INSTALL = "pip install -e '.[benchmarks]'"


def obstacle(device: str) -> str | None:
    """Return why the peer cannot run here, or None if it can."""
    if device != "cpu":
        return "it runs only on a CPU"
    if not importlib.util.find_spec("torchcodec"):
        return f"it needs torchcodec; run {_INSTALL}"
    try:
        importlib.import_module("torchcodec.decoders")
    except (ImportError, OSError, RuntimeError) as error:
        cause = str(error).splitlines()[0]
        return f"torchcodec needs FFmpeg's shared libraries and a matching torch, and does not load: {cause}"
    return None


class Peer(NamedTuple):
    """CLIP ViT-B/32, and the engine that runs it."""

    model: engines.PeerModel
    engine: engines.Engine


def choose(
    names: list[str], batch_sizes: tuple[int, ...], videos: list[Path], weights: Path, scratch: Path, seconds: float
) -> Peer:
    """Try the named engines on pictures from the videos, for `seconds` each, and print how they did."""
    torch.set_num_threads(1)
    pixels = trials.sample_pixels(videos, towers.CLIP_PREPROCESS, max(batch_sizes), 1)
    build = functools.partial(towers.clip_b32, weights)
    model = engines.PeerModel(build, tuple(pixels.shape[1:]), scratch / "peer.onnx")
    built_once, candidates = model._replace(build=functools.cache(build)), engines.candidates(names, batch_sizes)
    best, _, others = trials.run_trials(built_once, candidates, pixels, trials.own_rows(built_once, pixels), seconds)
    print("The peer's trials, of the model alone on one thread:", f"{best} (chosen)", *others, sep="\n- ", end="\n\n")
    sys.stdout.flush()
    return Peer(model, best.engine)


def extract(videos: list[Path], peer: Peer) -> Extraction:
    """Embed one frame a second of each video. The clock starts when every process has its model ready."""
    process_count = usable_cores()
    with SPAWN.Manager() as manager, new_processes(WORKER_ENVIRONMENT, process_count) as processes:
        waiting, all_ready = manager.Queue(), manager.Barrier(process_count)
        # The largest go first, so that the processes finish together.
        for path in [*sorted(videos, key=lambda path: -path.stat().st_size), *[None] * process_count]:
            waiting.put(path)
        futures = [processes.submit(_work, peer, waiting, all_ready) for _ in range(process_count)]
        shares = [future.result() for future in futures]
    embeddings = {video: rows for share in shares for video, rows in share.embeddings.items()}
    return Extraction(embeddings, max(share.seconds for share in shares))


def _work(peer: Peer, waiting: Queue[Path | None], all_ready: Barrier) -> Extraction:
    """Embed videos from the queue until it gives None."""
    torch.set_num_threads(1)
    any_size = peer.engine._replace(batch_size=None)
    try:
        encode_full, encode_rest = (engine.load(peer.model) for engine in (peer.engine, any_size))
        read_frames = _frame_reader()
    finally:
        all_ready.wait()  # even after a failure, or the other processes would wait for ever
    began, rows = time.perf_counter(), defaultdict(list)
    frames = ((path.stem, pixels) for path in iter(waiting.get, None) for pixels in read_frames(path))
    while batch := list(itertools.islice(frames, peer.engine.batch_size)):
        encode = encode_full if len(batch) == peer.engine.batch_size else encode_rest
        videos, pixels = zip(*batch, strict=True)
        for video, row in zip(videos, encode(torch.stack(pixels)), strict=True):
            rows[video].append(row)
    return Extraction({video: np.stack(rows[video]) for video in rows}, time.perf_counter() - began)


def _frame_reader() -> Callable[[Path], Iterator[torch.Tensor]]:
    """Import the decoder, and return a function that yields the model's uint8 input for each second of a video."""
    from torchcodec.decoders import VideoDecoder
    from torchvision.transforms.v2.functional import InterpolationMode, center_crop, resize

    side = towers.CLIP_PREPROCESS.resize

    def read_frames(path: Path) -> Iterator[torch.Tensor]:
        # The approximate mode trusts the header, and so does not scan the file.
        decoder = VideoDecoder(path, seek_mode="approximate", num_ffmpeg_threads=1)
        for index in frame_each_second(len(decoder), decoder.metadata.average_fps).tolist():
            # Scaling inside FFmpeg would move CLIP's rows too far from those of its own transform.
            resized = resize(decoder[index], [side], InterpolationMode.BICUBIC, antialias=True)
            yield center_crop(resized, [side])

    return read_frames
