"""The two limits of framebank's speed: its decoding alone and its model alone, in rows a second."""

import math
import queue
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

from benchmarks.timing import repeated_rate
from framebank.extractors import registry
from framebank.pipeline.decode.container import Video
from framebank.pipeline.decode.pictures.device_picture import Decoder
from framebank.pipeline.decode.timeline import read_timeline
from framebank.pipeline.worker.worker import choose_decoders
from framebank.system.resources import usable_cores


def decode_alone(videos: list[Path], device: str) -> float:
    """Decode one frame a second to RGB, on the lanes that a worker has, and return the frames a second."""
    torch.set_num_threads(1)
    decoders = choose_decoders("pyav", torch.zeros(1, device=device).device, usable_cores()).per_lane
    waiting = queue.SimpleQueue[Path | None]()
    for path in [*videos, *[None] * len(decoders)]:
        waiting.put(path)

    def decode_waiting_videos(decoder: Decoder) -> int:
        frame_count = 0
        for path in iter(waiting.get, None):
            with Video(str(path)) as video:
                timeline = read_timeline(video)
                wanted = np.unique(timeline.frames_at(np.arange(math.ceil(timeline.duration - 1e-3)) + 0.5))
                frame_count += sum(1 for _ in decoder(video, timeline, wanted))
        return frame_count

    began = time.perf_counter()
    with ThreadPoolExecutor(len(decoders)) as lanes:
        return sum(lanes.map(decode_waiting_videos, decoders)) / (time.perf_counter() - began)


def model_alone(model_name: str, device: str, precision: str, seconds: float | None) -> float:
    """Encode one batch of noise again and again, on every core or on the GPU, and return the rows a second."""
    torch.set_num_threads(1)
    model = registry.load(registry.resolve(model_name), torch.device(device), precision)
    pixels = torch.randint(256, (model.batch_size, 3, *model.preprocess.size), dtype=torch.uint8, device=device)

    def encode() -> int:
        return len(model.encode(pixels).cpu())

    thread_count, default_seconds = (usable_cores(), 4) if device == "cpu" else (1, 2)
    seconds = default_seconds if seconds is None else seconds
    repeated_rate(encode, min(seconds, 0.5))  # to warm up
    with ThreadPoolExecutor(thread_count) as threads:
        # Each thread times itself, so that waiting for another thread's last batch does not count.
        return sum(threads.map(repeated_rate, [encode] * thread_count, [seconds] * thread_count))


def combined(decode_rate: float, model_rate: float, device: str) -> float:
    """Return the rate with no other costs. The two stages share a CPU's cores, and overlap where there is a GPU."""
    return 1 / (1 / decode_rate + 1 / model_rate) if device == "cpu" else min(decode_rate, model_rate)
