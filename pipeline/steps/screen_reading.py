"""The step that reads the text on screen. Each line is a record, in each row that it is shown in."""

from __future__ import annotations

import functools
import threading
from dataclasses import dataclass
from typing import TYPE_CHECKING

from framebank.errors import FramebankError
from framebank.extractors.ocr.files import MODEL, model_files
from framebank.extractors.weights.digests import sha256_of
from framebank.pipeline.steps.step import InLane, Step
from framebank.pipeline.store.format.entries import digest
from framebank.pipeline.store.spec import FeatureSpec, Sampling
from framebank.pipeline.store.store import Label
from framebank.spelling import option

if TYPE_CHECKING:
    import torch

    from framebank.extractors.ocr.reader import Reader

ROW_SECONDS = 4
# It is part of the weights' digest. A recipe that gives other records needs a new one.
_RECIPE_VERSION = 1
_MEMORY_BYTES = 600 << 20
_LOADING = threading.Lock()


@dataclass(frozen=True)
class LoadedScreenReading(InLane):
    """The step in a worker. It holds no model, since each process that has lanes loads its own."""

    device: str

    def reader(self) -> Reader:
        """Return this process's reader. It is on the CPU in a lane's process, which sees no GPU."""
        import torch

        with _LOADING:
            return _reader_on(self.device if self.device.startswith("cuda") and torch.cuda.is_available() else "cpu")


@functools.cache
def _reader_on(device: str) -> Reader:
    import torch

    from framebank.extractors.ocr.reader import Reader

    return Reader(torch.device(device))


@dataclass(frozen=True)
class ScreenReading(Step):
    spec: FeatureSpec

    @classmethod
    def of(cls) -> ScreenReading:
        weights = digest(repr([_RECIPE_VERSION, *map(sha256_of, model_files())]))
        sampling = Sampling("fps", 1 / ROW_SECONDS)
        return cls(FeatureSpec(MODEL, f"{weights:016x}", sampling, step="screen", row_type="records"))

    @classmethod
    def following(cls, label: Label) -> ScreenReading:
        """Return the step that continues a stored folder."""
        if (step := cls.of()).spec != label.spec:
            raise FramebankError(
                f"{label.spec.name} was read with other weights or by another release; "
                f"give {option('text', 'screen')} to read the videos anew"
            )
        return step

    def load(self, device: torch.device) -> LoadedScreenReading:
        loaded = LoadedScreenReading(str(device))
        loaded.reader()
        return loaded

    def memory_bytes(self) -> int:
        return _MEMORY_BYTES

    def on_this_node(self) -> ScreenReading:
        if self.of() != self:
            raise FramebankError(f"this machine has other weights of {MODEL}; install one release of rapidocr on all")
        return self
