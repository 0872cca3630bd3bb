"""Where and how a job runs, whatever it computes."""

import importlib.util
from dataclasses import dataclass

from framebank.arguments import check_choice
from framebank.errors import FramebankError, UsageError
from framebank.pipeline.store.format.entries import digest
from framebank.spelling import option
from framebank.system.devices import check_device_name


@dataclass(frozen=True)
class Part:
    """One of `count` disjoint shares of the videos, numbered from 0."""

    number: int
    count: int

    @classmethod
    def parse(cls, text: str | None) -> "Part | None":
        if text is None:
            return None
        number, _, count = text.partition("/")
        if not (number.isdecimal() and count.isdecimal() and 0 <= int(number) <= int(count) > 0):
            raise UsageError(f"{option('part')} takes I/N, with I from 1 to N or from 0 to N-1, not {text!r}")
        return cls(int(number) % int(count), int(count))

    def holds(self, video: str) -> bool:
        """Shares go by id, so that files that compete for one id are settled by one job."""
        return digest(video) % self.count == self.number


@dataclass(frozen=True)
class RunOptions:
    """docs/extracting.md explains each option."""

    device: str = "auto"
    decoder: str = "pyav"
    ray: str | None = None
    workers: int | None = None
    part: Part | None = None
    redo: bool = False
    commit_seconds: float = 30
    stall_seconds: float = 60
    progress: bool = False
    limit: int | None = None
    restore: bool = False

    def __post_init__(self) -> None:
        check_device_name(self.device)
        check_choice("decoder", self.decoder, ("pyav", "decord"))
        if self.decoder == "decord" and importlib.util.find_spec("decord") is None:
            raise FramebankError(
                f"decord is not installed; it has wheels for x86-64 Linux only. Use {option('decoder', 'pyav')}"
            )
        if self.workers is not None and self.workers < 1:
            raise UsageError(f"{option('workers')} must be at least 1, not {self.workers}")
        if self.limit is not None and self.limit < 1:
            raise UsageError(f"{option('limit')} must be at least 1, not {self.limit}")
        if not min(self.commit_seconds, self.stall_seconds) > 0:
            raise UsageError(f"{option('commit_seconds')} and {option('stall_seconds')} must be above 0")

    @property
    def joins_cluster(self) -> bool:
        return self.ray not in (None, "local")
