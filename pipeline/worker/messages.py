"""What the driver and a worker tell each other, besides tasks. Rows are never among it."""

import math
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from framebank.errors import FramebankError
from framebank.pipeline.planning.task import Task
from framebank.pipeline.remote.outages import outage_seconds
from framebank.pipeline.steps.step import Step
from framebank.pipeline.store.backends.paths import StorePath
from framebank.spelling import Spelling, current_spelling


@dataclass(frozen=True)
class Setup:
    """What all workers of a job have in common."""

    run: str
    steps: tuple[Step, ...]
    folders: tuple[StorePath, ...]
    """Per step, where its shards go."""
    decoder: str
    commit_seconds: float
    stall_seconds: float
    spelling: Spelling = field(default_factory=current_spelling)
    """The driver's, for the options that a worker's messages name."""
    outage_seconds: float = field(default_factory=outage_seconds)
    """The driver's limit on waiting for the store or the sources."""
    finds_shots_first: bool = False
    """Whether the first step only finds shots for the others, so that its rows are not counted."""

    @property
    def store(self) -> StorePath:
        return self.folders[0].parent


class Slot(NamedTuple):
    """One worker's share of a machine."""

    device: str
    cores: int
    spare_bytes: float = math.inf
    """The memory that it may use beside its models, which limits the processes that decode for a GPU."""


def tasks_ahead(lanes: int) -> int:
    """Return how many remote videos a worker holds beyond those in its lanes, to download them in time."""
    return min(8 * lanes, 32)


class Order(Enum):
    BEGIN = "the answer to `Seated`: load the steps"
    BEGIN_WITHOUT_NVDEC = "likewise, and leave NVDEC alone"
    FLUSH = "nothing more is coming for now: finish the batches and commit"
    STOP = "commit what is finished, and end"


@dataclass
class Seated:
    """A worker's process names its GPU, and waits to be told to begin. On a retired GPU it only keeps the slot."""

    gpu: str


@dataclass
class CheckingNvdec:
    """NVDEC's self-check begins. It ends with `Ready`."""


@dataclass
class Ready:
    """The worker has loaded its steps, and takes tasks."""

    lanes: int
    description: dict[str, str | int]
    warnings: list[str] = field(default_factory=list)


@dataclass
class Started:
    task_number: int


@dataclass
class Decoded:
    """The task's rows are made or in a batch, and not yet on disk."""

    task_number: int
    video_seconds: float


@dataclass
class Split:
    """The worker hands a long video back as pieces, for several lanes to share."""

    task_number: int
    pieces: list[Task]


@dataclass
class Found:
    """What a piece of a long video has found, for the task that follows its pieces. It comes before `Committed`."""

    task_number: int
    edges: list[float]
    """Those of `Task.after_finding`."""


@dataclass
class Committed:
    task_numbers: list[int]
    rows: int


@dataclass
class Failed:
    task_number: int
    error: str
    stuck: bool = False
    """The decoder still holds a lane, so the worker has to be replaced."""
    may_pass: bool = False
    """The error may come from an outage, which the worker rules out before it tells the driver."""


@dataclass
class Waiting:
    """The worker begins to wait for a place that has this fault or, with None, has ended that wait."""

    place: str
    fault: str | None


@dataclass
class Heartbeat:
    """A sign of life, with totals since the worker started."""

    stage_seconds: dict[str, float] = field(default_factory=dict)
    pictures: dict[str, int] = field(default_factory=dict)
    cpu_fallbacks: dict[str, int] = field(default_factory=dict)


@dataclass
class Fatal:
    """Something that no video is to blame for ends the job or, if it is a `GpuFault`, this worker."""

    error: FramebankError


@dataclass
class Died:
    """A worker's last event, which its runner sends for it."""

    cause: str
    blameless: bool = False
    """Its machine went away, which says nothing about its videos."""


Event = (
    Seated
    | CheckingNvdec
    | Ready
    | Started
    | Decoded
    | Split
    | Found
    | Committed
    | Failed
    | Waiting
    | Heartbeat
    | Fatal
    | Died
)
