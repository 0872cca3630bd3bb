"""Dividing a machine among workers."""

from collections.abc import Sequence

from framebank.pipeline.steps.step import Step
from framebank.pipeline.worker.messages import Slot
from framebank.system.resources import usable_cores, usable_memory

# Python, torch and a decoder, before any weights.
_PROCESS_BYTES = 800 << 20
# glibc otherwise returns each activation to the system, and faults it back in for the next layer.
WORKER_ENVIRONMENT = {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
    "MALLOC_TOP_PAD_": str(64 << 20),
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


def worker_bytes(steps: Sequence[Step]) -> int:
    """Estimate from above the memory of one worker that has loaded these steps."""
    return _PROCESS_BYTES + sum({step.computation_key(): step.memory_bytes() for step in steps}.values())


def lane_bytes(steps: Sequence[Step], on_gpu: bool = False) -> int:
    """Estimate what the steps take in each lane after a worker's first."""
    return sum({step.computation_key(): step.lane_bytes(on_gpu) for step in steps}.values())


def slots(
    device: str, cores: int, memory_bytes: float, bytes_per_worker: int, workers: int | None, bytes_per_lane: int = 0
) -> list[Slot]:
    """Divide a machine among workers.

    A CPU gets one per core if memory allows, and otherwise fewer, whose lanes share the weights. If even one worker's
    lanes do not fit, some cores stay idle.
    """
    count = workers or 1
    if device == "cpu":
        shared_bytes = max(bytes_per_worker - bytes_per_lane, 1)
        if bytes_per_lane:
            cores = int(min(cores, max(count, (memory_bytes - count * shared_bytes) / bytes_per_lane)))
        count = workers or max(1, int(min(cores, (memory_bytes - cores * bytes_per_lane) / shared_bytes)))
    return [Slot(device, max(1, (cores + number) // count)) for number in range(count)]


def with_spare_memory(slot: Slot, steps: Sequence[Step]) -> Slot:
    """On the worker's own machine, give a GPU's slot the memory that goes with its cores, less that of its models."""
    if not slot.device.startswith("cuda"):
        return slot
    spare_bytes = usable_memory() * min(1, slot.cores / usable_cores()) - worker_bytes(steps)
    if per_lane := lane_bytes(steps, on_gpu=True):
        # One core is for the process that owns the GPU.
        slot = slot._replace(cores=min(slot.cores, 1 + max(1, int(spare_bytes / (_PROCESS_BYTES + per_lane)))))
    return slot._replace(spare_bytes=spare_bytes)
