"""A step: something that is computed from a video. Importing this does not import torch.

A step says only what it needs and what it computes. Planning, resuming, decoding, batching, faults, progress and
the runners are the same for all steps.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from framebank.errors import UsageError
from framebank.extractors.base import Preprocess, Segment
from framebank.pipeline.store.format.entries import Record
from framebank.pipeline.store.spec import FeatureSpec
from framebank.pipeline.store.store import Label

if TYPE_CHECKING:
    import torch


_LOWEST_SAMPLE_RATE = 1000

Row = np.ndarray | Sequence[Record]
"""What a step makes of one planned span: a vector, or any number of records. Its spec's `row_type` says which."""


@dataclass(frozen=True)
class Sound:
    """Asks for each row's sound, as float32 mono samples from -1 to 1, cut or padded with silence to `seconds`."""

    seconds: float
    sample_rate: int = 16_000

    def __post_init__(self) -> None:
        if not (self.seconds > 0 and self.sample_rate >= _LOWEST_SAMPLE_RATE):
            raise UsageError(f"{self}: takes seconds above 0, and then a sample rate from {_LOWEST_SAMPLE_RATE:,} up")

    @property
    def input_length(self) -> int:
        return round(self.seconds * self.sample_rate)


@dataclass(frozen=True)
class Computation:
    """A step once it is loaded in a worker: a function from a batch of frames or sound to a row for each input."""

    compute: Callable[[torch.Tensor], torch.Tensor | Sequence[Sequence[Record]]]
    """Takes uint8 (batch, 3, height, width), or (batch, frames, 3, height, width) with a `segment`, or sound as
    (batch, samples). Returns (batch, dim), which is stored in fp16, or a list of records for each input.

    Several threads may call it at once.
    """
    dim: int
    """The length of a vector, or 0 for records."""
    preprocess: Preprocess | Sound
    """What the step asks for: frames that are resized in this way, or sound."""
    segment: Segment | None = None
    batch_size: int = 16
    precision: str = "fp32"
    """For the job's report."""
    notices: Sequence[str] = ()
    """Warnings that the job shows once, however many workers load the step."""

    def blank_input(self) -> torch.Tensor:
        """Return one input of black or silence."""
        import torch

        if isinstance(wanted := self.preprocess, Sound):
            return torch.zeros(wanted.input_length, dtype=torch.float32)
        shape = (*([self.segment.frames] if self.segment else []), 3, *wanted.size)
        return torch.zeros(shape, dtype=torch.uint8)


@dataclass(frozen=True)
class Scan:
    """A loaded step that asks for a thumbnail of every frame. It runs beside the decoder, and not in batches."""

    compute: Callable[[np.ndarray, np.ndarray, np.ndarray, np.ndarray], Iterable[Row]]
    """From consecutive thumbnails, their times, and some rows' starts and ends, to those rows. Vectors are fp16."""
    context_seconds: float
    """How far the thumbnails reach beyond the rows, on both sides."""


class InLane:
    """A loaded step whose feed makes its rows beside the decoder, with no batches. It is pickled with that feed."""


class Step(ABC):
    """The recipe for one folder of rows in a store.

    It is pickled and sent to each worker, so its class must be importable there, and `load` does all heavy work.
    """

    spec: FeatureSpec
    """Names the folder, and says how the video is sampled. Steps whose rows differ must have different specs."""

    @abstractmethod
    def load(self, device: torch.device) -> Computation | Scan | InLane:
        """Load whatever the step needs. A worker calls this once, before its first video."""

    def label(self) -> Label:
        return Label(self.spec)

    def computation_key(self) -> Hashable:
        """Return a value that is equal for steps that can share one loaded computation, and its batches."""
        return self.spec

    def memory_bytes(self) -> int:
        """Estimate from above what `load` takes, which limits the number of workers on a machine."""
        return 0

    def lane_bytes(self, on_gpu: bool) -> int:
        """Estimate what each lane after the first adds to that: a thread on a CPU, and a process beside a GPU."""
        return 0

    def needs_cpu(self) -> bool:
        return False

    def needs_picture(self) -> bool:
        """If not, the step takes sound files too, and its rows cover all of a file's time."""
        return True

    def on_this_node(self) -> Step:
        """Return the step with this machine's paths to its files, or raise FramebankError if they are not here."""
        return self


class PerShot(Step):
    """Another step, with each shot sampled like a video."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self.spec = replace(step.spec, shots=True)

    def load(self, device: torch.device) -> Computation | Scan | InLane:
        return self._step.load(device)

    def label(self) -> Label:
        return replace(self._step.label(), spec=self.spec)

    def computation_key(self) -> Hashable:
        return self._step.computation_key()

    def memory_bytes(self) -> int:
        return self._step.memory_bytes()

    def lane_bytes(self, on_gpu: bool) -> int:
        return self._step.lane_bytes(on_gpu)

    def needs_cpu(self) -> bool:
        return self._step.needs_cpu()

    def on_this_node(self) -> Step:
        return PerShot(self._step.on_this_node())
