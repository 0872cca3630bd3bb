"""What a job learns about its GPUs: which fail again and again, and on which NVDEC cannot be used."""

import logging
from dataclasses import dataclass

from framebank.errors import FramebankError

log = logging.getLogger("framebank")

# A file can cause a fault too, so a GPU is retired only after several. The last one gets more chances.
_FAULTS_TO_RETIRE, _FAULTS_TO_RETIRE_THE_LAST = 4, 8
# No file can have caused a fault before the first one was opened.
_WEIGHT_AT_START = 3
# Storing this many videos in a row clears a GPU's record.
_CLEARING_VIDEOS = 100


@dataclass(eq=False)
class GpuRecord:
    """One GPU, through all the workers that have had it."""

    name: str
    faults: int = 0
    faults_since_stored: int = 0
    stored_since_fault: int = 0
    has_stored: bool = False
    has_nvdec: bool = True
    is_retired: bool = False

    def note_stored(self) -> None:
        self.has_stored, self.faults_since_stored = True, 0
        self.stored_since_fault += 1
        if self.stored_since_fault >= _CLEARING_VIDEOS:
            self.faults = 0

    def excuse(self) -> None:
        """Forget what a video that is now blamed has counted: a fault beside other videos, and its first alone."""
        self.faults = max(0, self.faults - 2)


class GpuRoster:
    """The GPUs that are in the job, by name."""

    def __init__(self) -> None:
        self._records: dict[str, GpuRecord] = {}

    def record_of(self, name: str) -> GpuRecord:
        return self._records.setdefault(name, GpuRecord(name))

    def note_fault(self, gpu: GpuRecord, cause: str, at_start: bool) -> None:
        """Count a fault, and retire the GPU if it has had too many. Raise FramebankError if it was the last."""
        weight = _WEIGHT_AT_START if at_start else 1
        gpu.faults += weight
        gpu.faults_since_stored += weight
        gpu.stored_since_fault = 0
        if any(other is not gpu and not other.is_retired for other in self._records.values()):
            if gpu.faults >= _FAULTS_TO_RETIRE and not gpu.is_retired:
                gpu.is_retired = True
                log.warning("%s keeps failing (%s); the job goes on without it", gpu.name, cause)
        elif gpu.faults_since_stored >= _FAULTS_TO_RETIRE_THE_LAST:
            raise keeps_failing(gpu, cause)

    def note_gone(self, gpu: GpuRecord) -> None:
        """Forget a GPU whose machine has left. If the others were all retired, they get another chance."""
        self._records.pop(gpu.name, None)
        if all(other.is_retired for other in self._records.values()):
            for other in self._records.values():
                other.is_retired = False


def keeps_failing(gpu: GpuRecord, cause: str) -> FramebankError:
    return FramebankError(f"{gpu.name} keeps failing ({cause}), and the job has no other GPU that works")
