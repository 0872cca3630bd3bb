"""A lane takes one video at a time from its source to the inputs of batches, decoding it once for all steps.

A lane knows nothing of models or of the store, and only yields what it has made. So the worker can treat all kinds
alike: a thread that decodes on the CPU, one that decodes with NVDEC, and a process.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from framebank.pipeline.planning.task import Task
from framebank.pipeline.steps.step import Row
from framebank.pipeline.worker.collector import RowBuffer
from framebank.pipeline.worker.messages import Decoded, Failed, Found, Split


class Planned(NamedTuple):
    """The rows that the task will make, for each of its steps."""

    buffers: list[RowBuffer]


class ToCompute(NamedTuple):
    """One input for a step's batch, and the rows that are made from it. `values` hold only until the lane goes on."""

    step_number: int
    row_numbers: list[int]
    values: torch.Tensor
    inputs_of_row: int = 1
    """A row of records can be made from several inputs, and then holds the records of them all."""


class Computed(NamedTuple):
    """A row that was finished in the lane, and needs no batch."""

    step_number: int
    row_number: int
    row: Row


Output = Planned | ToCompute | Computed | Split | Found | Decoded | Failed
"""A task gives `Planned`, its `ToCompute` or `Computed` and `Decoded`, or else `Split`. `Failed` can end it early.

One that first finds shots then gives `Planned` again, with all its rows, or `Found` if it is a piece.
"""


@dataclass
class Totals:
    """What a lane has done since it started."""

    stage_seconds: dict[str, float] = field(
        default_factory=lambda: dict.fromkeys(("open", "decode", "resize", "model"), 0.0)
    )
    pictures: dict[str, int] = field(default_factory=lambda: {"cpu": 0, "gpu": 0})

    def add(self, other: "Totals") -> None:
        for stage, seconds in other.stage_seconds.items():
            self.stage_seconds[stage] += seconds
        for place, count in other.pictures.items():
            self.pictures[place] += count


class Lane(ABC):
    """Does tasks one after another. One thread of the worker calls `start` and `run`, and others call the rest."""

    uses_nvdec = False
    """Whether it may raise `UnsuitedToDevice`, and so leave a task to a lane that decodes on the CPU."""

    def __init__(self) -> None:
        self.totals = Totals()
        self.reading_task: int | None = None
        """The number of the task whose file this lane is waiting on."""
        self.progress_ticks = 0
        """It grows for as long as the lane is not stuck."""

    def start(self) -> None:  # noqa: B027
        """Get ready for the first task."""

    @abstractmethod
    def run(self, task: Task, is_wanted: Callable[[], bool]) -> Generator[Output, None, None]:
        """Yield what the task gives, for as long as `is_wanted()`. A file's faults come as `Failed`."""

    def abandon(self, task_number: int, error: str) -> bool:
        """Have a stuck task fail with this error. Return False if the lane cannot be freed, as a thread cannot."""
        return False

    def close(self) -> None:  # noqa: B027
        """Free for good whatever would outlive the worker."""
