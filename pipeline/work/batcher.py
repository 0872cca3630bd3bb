"""Filling one model's batches from any number of videos and threads."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np
import torch

from framebank.extractors.base import Extractor
from framebank.extractors.errors import DoesNotFit, FramebankError


class ModelError(FramebankError):
    """No video is to blame, so the job ends."""


class Item(NamedTuple):
    pixels: torch.Tensor
    deliver: Callable[[np.ndarray], None]


class Batcher:
    """The thread that fills a batch runs it. So no thread waits for another on a CPU, and nothing queues up.

    `turn` is held while a batch is on a GPU.
    """

    def __init__(self, extractor: Extractor, turn: AbstractContextManager[object]) -> None:
        self.extractor = extractor
        self.batch_size = extractor.batch_size
        self._items: list[Item] = []
        self._lock = threading.Lock()
        self._turn = nullcontext() if extractor.device.type == "cpu" else turn
        # Decoding uses the default stream and waits on it, so the model keeps off it.
        self._stream = torch.cuda.Stream(extractor.device) if extractor.device.type == "cuda" else None

    def add(self, item: Item) -> None:
        with self._lock:
            self._items.append(item)
            if len(self._items) < self.batch_size:
                return
            items, self._items = self._items, []
        self._run(items)

    def flush(self) -> None:
        with self._lock:
            items, self._items = self._items, []
        self._run(items)

    def _run(self, items: list[Item]) -> None:
        items.sort(key=lambda item: item.pixels.is_cpu)
        name = self.extractor.checkpoint.card.name
        while items:
            batch = items[: self.batch_size]
            try:
                with self._turn, torch.inference_mode():
                    rows = self._encode([item.pixels for item in batch])
            except torch.OutOfMemoryError as error:
                if len(batch) == 1:
                    raise DoesNotFit(f"{name} does not fit in the memory of {self.extractor.device}") from error
                self.batch_size = min(self.batch_size, len(batch) // 2)
                continue
            except Exception as error:
                raise ModelError(f"{name} failed: {type(error).__name__}: {error}") from error
            if rows.shape != (len(batch), self.extractor.dim):
                raise ModelError(f"{name} gave rows of shape {rows.shape} for {len(batch)} inputs")
            for item, row in zip(batch, rows, strict=True):
                item.deliver(row)
            del items[: len(batch)]

    def _encode(self, pixels: list[torch.Tensor]) -> np.ndarray:
        device = self.extractor.device
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.default_stream(device))
        with torch.cuda.stream(self._stream) if self._stream is not None else nullcontext():
            groups = ([p for p in pixels if not p.is_cpu], [p for p in pixels if p.is_cpu])
            stacks = [torch.stack(group).to(device) for group in groups if group]
            rows = self.extractor.encode(stacks[0] if len(stacks) == 1 else torch.cat(stacks))
            return rows.to(torch.float16).cpu().numpy()
