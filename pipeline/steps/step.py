"""A step: something that is computed from a video. Importing this does not import torch.

A step says only what it computes. Planning, resuming, decoding, batching, faults, progress and the runners are the
same for all steps.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from framebank.extractors.base import Preprocess, Segment
from framebank.pipeline.store.spec import FeatureSpec
from framebank.pipeline.store.store import Label

if TYPE_CHECKING:
    import numpy as np
    import torch


@dataclass(frozen=True)
class Computation:
    """A step once it is loaded in a worker: a function from a batch of frames to a row of numbers for each."""

    compute: Callable[[torch.Tensor], torch.Tensor]
    """From uint8 (batch, 3, height, width), or (batch, frames, 3, height, width) with a `segment`, to (batch, dim).

    Several threads may call it at once. Its rows are stored in fp16.
    """
    dim: int
    preprocess: Preprocess
    """How each frame is resized first."""
    segment: Segment | None = None
    batch_size: int = 16
    precision: str = "fp32"
    """For the job's report."""
    notices: Sequence[str] = ()
    """Warnings that the job shows once, however many workers load the step."""


@dataclass(frozen=True)
class Scan:
    """A loaded step that looks at a thumbnail of every frame. It runs beside the decoder, and not in batches."""

    compute: Callable[[np.ndarray, np.ndarray, np.ndarray, np.ndarray], np.ndarray]
    """From consecutive thumbnails, their times, and some rows' starts and ends, to those rows in fp16."""
    context_seconds: float
    """How far the thumbnails reach beyond the rows, on both sides."""


class Step(ABC):
    """The recipe for one folder of rows in a store.

    It is pickled and sent to each worker, so its class must be importable there, and `load` does all heavy work.
    """

    spec: FeatureSpec
    """Names the folder, and says how the video is sampled. Steps whose rows differ must have different specs."""

    @abstractmethod
    def load(self, device: torch.device) -> Computation | Scan:
        """Load whatever the step needs. A worker calls this once, before its first video."""

    def label(self) -> Label:
        return Label(self.spec)

    def computation_key(self) -> Hashable:
        """Return a value that is equal for steps that can share one loaded computation, and its batches."""
        return self.spec

    def memory_bytes(self) -> int:
        """Estimate from above what `load` takes, which limits the number of workers on a machine."""
        return 0

    def needs_cpu(self) -> bool:
        return False

    def on_this_node(self) -> Step:
        """Return the step with this machine's paths to its files, or raise FramebankError if they are not here."""
        return self


class PerShot(Step):
    """Another step, with each shot sampled like a video."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self.spec = replace(step.spec, shots=True)

    def load(self, device: torch.device) -> Computation | Scan:
        return self._step.load(device)

    def label(self) -> Label:
        return replace(self._step.label(), spec=self.spec)

    def computation_key(self) -> Hashable:
        return self._step.computation_key()

    def memory_bytes(self) -> int:
        return self._step.memory_bytes()

    def needs_cpu(self) -> bool:
        return self._step.needs_cpu()

    def on_this_node(self) -> Step:
        return PerShot(self._step.on_this_node())
