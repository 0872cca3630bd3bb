"""The peer: what an expert would write for a CPU with today's libraries, without framebank.

Each core has one single-threaded process, which takes videos from a shared queue, decodes them with torchcodec,
resizes in uint8, and fills its batches across videos. `peer_model` is the model that it runs.
"""

import importlib.util
import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from queue import Queue
from threading import Barrier

import numpy as np
import torch

from benchmarks import peer_model
from benchmarks.processes import SPAWN, in_new_process, new_processes
from benchmarks.usual_script import Extraction, frame_each_second
from framebank.jobs.runners.hardware import WORKER_ENVIRONMENT
from framebank.system.resources import usable_cores

_INSTALL = "pip install -e '.[benchmarks]'"


def obstacle(device: str) -> str | None:
    """Return why the peer cannot run here, or None if it can."""
    if device != "cpu":
        return "it runs only on a CPU"
    if missing := [name for name in ("torchcodec", *peer_model.PACKAGES) if not importlib.util.find_spec(name)]:
        return f"it needs {', '.join(missing)}; run {_INSTALL}"
    try:
        importlib.import_module("torchcodec.decoders")
    except (ImportError, OSError, RuntimeError) as error:
        cause = str(error).splitlines()[0]
        return f"torchcodec needs FFmpeg's shared libraries and a matching torch, and does not load: {cause}"
    return None


def extract(videos: list[Path], weights: Path, scratch: Path) -> Extraction:
    """Embed one frame a second of each video. The clock starts when every process has its model ready."""
    if not (model_file := scratch / "peer.onnx").exists():
        in_new_process({}, peer_model.export, weights, model_file)
    process_count = usable_cores()
    with SPAWN.Manager() as manager, new_processes(WORKER_ENVIRONMENT, process_count) as processes:
        waiting, all_ready = manager.Queue(), manager.Barrier(process_count)
        # The largest go first, so that the processes finish together.
        for path in [*sorted(videos, key=lambda path: -path.stat().st_size), *[None] * process_count]:
            waiting.put(path)
        futures = [processes.submit(_work, model_file, waiting, all_ready) for _ in range(process_count)]
        shares = [future.result() for future in futures]
    embeddings = {video: rows for share in shares for video, rows in share.embeddings.items()}
    return Extraction(embeddings, max(share.seconds for share in shares))


def _work(model_file: Path, waiting: Queue[Path | None], all_ready: Barrier) -> Extraction:
    """Embed videos from the queue until it gives None."""
    torch.set_num_threads(1)
    try:
        encode = peer_model.load(model_file)
        read_frames = _frame_reader()
    finally:
        all_ready.wait()  # even after a failure, or the other processes would wait for ever
    began, rows = time.perf_counter(), defaultdict(list)
    frames = ((path.stem, pixels) for path in iter(waiting.get, None) for pixels in read_frames(path))
    while batch := list(itertools.islice(frames, peer_model.BATCH_SIZE)):
        videos, pixels = zip(*batch, strict=True)
        for video, row in zip(videos, encode(torch.stack(pixels)), strict=True):
            rows[video].append(row)
    return Extraction({video: np.stack(rows[video]) for video in rows}, time.perf_counter() - began)


def _frame_reader() -> Callable[[Path], Iterator[torch.Tensor]]:
    """Import the decoder, and return a function that yields the model's uint8 input for each second of a video."""
    from torchcodec.decoders import VideoDecoder
    from torchvision.transforms.v2.functional import InterpolationMode, center_crop, resize

    def read_frames(path: Path) -> Iterator[torch.Tensor]:
        # The approximate mode trusts the header, and so does not scan the file.
        decoder = VideoDecoder(path, seek_mode="approximate", num_ffmpeg_threads=1)
        for index in frame_each_second(len(decoder), decoder.metadata.average_fps).tolist():
            # Scaling inside FFmpeg would move CLIP's rows too far from those of its own transform.
            resized = resize(decoder[index], [peer_model.SIDE], InterpolationMode.BICUBIC, antialias=True)
            yield center_crop(resized, [peer_model.SIDE])

    return read_frames
