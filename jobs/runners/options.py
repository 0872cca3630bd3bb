"""Where and how a job runs, whatever it computes."""

import importlib.util
from dataclasses import dataclass

from framebank.errors import FramebankError, UsageError
from framebank.options.definition import Options
from framebank.options.extracting import Execution, Workers
from framebank.options.shared import DEFAULT_DEVICE, DeviceOption
from framebank.pipeline.store.format.entries import digest
from framebank.spelling import option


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


class RunOptions(Workers, Execution):
    """The options that a job's runner goes by. docs/extracting.md explains each."""

    device: DeviceOption = DEFAULT_DEVICE
    part: Part | None = None
    replace: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.decoder == "decord" and importlib.util.find_spec("decord") is None:
            raise FramebankError(
                f"decord is not installed; it has wheels for x86-64 Linux only. Use {option('decoder', 'pyav')}"
            )

    @classmethod
    def of(cls, options: Options, **changes: object) -> "RunOptions":
        """Take from a function's options those that a runner has too."""
        given = options.keywords(**changes)
        given["part"] = Part.parse(given.get("part"))
        return cls(
            **{parameter.name: given[parameter.name] for parameter in cls.parameters() if parameter.name in given}
        )

    @property
    def joins_cluster(self) -> bool:
        return self.ray not in (None, "local")
