"""The CPU time that the process which owns a GPU spends per row that other processes decoded.

    python -m benchmarks.feeding                    # with a stand-in for the GPU
    python -m benchmarks.feeding --device cuda:0

It is a real job with CLIP's input size, batch size and row length, and a model that costs nothing. The figure covers
all threads of the worker: tasks and events, the copy out of shared memory, batches, and writing shards. The stand-in
leaves out the CUDA calls of each batch. NVDEC takes none of the videos, but its lanes open and pass on some.
"""

import contextlib
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import av
import numpy as np
import torch

import framebank
from benchmarks.options import new_parser
from framebank.extractors.base import CLIP_MEAN, CLIP_STD, Preprocess
from framebank.jobs.runners import job
from framebank.pipeline.decode.nvdec import decoder as nvdec
from framebank.pipeline.steps.step import Computation, Step
from framebank.pipeline.store.spec import FeatureSpec, Sampling
from framebank.pipeline.worker import gpu, worker

_TARGET_MICROSECONDS = 200
_DIM, _BATCH_SIZE = 512, 128


@dataclass(frozen=True)
class FreeModel(Step):
    """A step that computes nothing, and notes the worker's CPU time and the number of rows at each batch."""

    log: Path
    has_gpu: bool
    spec: FeatureSpec

    def __setstate__(self, state: dict[str, object]) -> None:
        """Prepare the worker's process, which unpickles its steps before it looks at its device."""
        vars(self).update(state)
        # So that other processes decode every video, whatever its size.
        nvdec.MIN_PIXELS = sys.maxsize
        if not self.has_gpu:
            _use_the_cpu_as_gpu()

    def load(self, device: torch.device) -> Computation:
        def compute(pixels: torch.Tensor) -> torch.Tensor:
            with self.log.open("a") as file:
                print(time.process_time(), len(pixels), file=file)
            return pixels.flatten(1)[:, :_DIM]

        preprocess = Preprocess((224, 224), 224, "bicubic", CLIP_MEAN, CLIP_STD)
        return Computation(compute, _DIM, preprocess, batch_size=_BATCH_SIZE)


def _use_the_cpu_as_gpu() -> None:
    """Replace the calls into CUDA by ones that do nothing. Pinned memory is reused in turn, as torch does it."""
    empty, pinned = torch.empty, []

    def empty_or_reused(*arguments: object, pin_memory: bool = False, **options: object) -> torch.Tensor:
        if not pin_memory:
            return empty(*arguments, **options)
        pinned.append(pinned.pop(0) if len(pinned) == 4 else empty(*arguments, **options))
        return pinned[-1]

    torch.empty = empty_or_reused
    torch.Tensor.record_stream = lambda *_: None
    for name in ("Stream", "Event", "set_device", "default_stream"):
        setattr(torch.cuda, name, mock.Mock())
    torch.cuda.stream = contextlib.nullcontext
    torch.cuda.get_device_name = lambda _: "stand-in"
    nvdec.Nvdec.self_check = lambda _: None
    worker._usable_device = torch.device
    worker.Gpu = lambda _: gpu.Gpu(torch.device("cpu"))


def _tiny_videos(folder: Path, count: int) -> Path:
    """Write videos that are quick to decode. The worker sees only resized pictures, whatever a video's size."""
    folder.mkdir()
    with av.open(folder / "0.mp4", "w") as container:
        stream = container.add_stream("libx264", 1, width=64, height=48)
        for pixels in np.random.default_rng(0).integers(0, 256, (30, 48, 64, 3), np.uint8):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    for number in range(1, count):
        (folder / f"{number}.mp4").hardlink_to(folder / "0.mp4")
    return folder


def microseconds_per_row(videos: Path, rows_per_video: int, device: str | None) -> tuple[float, int]:
    """Return the worker's CPU time per row from the first batch of videos to the last, and the number of those rows."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        if device is None:
            stack.enter_context(mock.patch.object(job, "local_devices", lambda _: ["cuda:0"]))
        spec = FeatureSpec("free", "", Sampling("frames", rows_per_video), step="benchmark")
        step = FreeModel(Path(scratch, "log"), has_gpu=device is not None, spec=spec)
        # Shards are written more often than by default, so that a short run has its share of them.
        report = framebank.extract(
            videos, Path(scratch, "store"), steps=[step], device=device or "cuda:0", commit_seconds=5
        )
        assert not report.failed and not report.pictures["gpu"]
        # The first line is the warm-up's.
        cpu_seconds, rows = np.loadtxt(step.log)[1:].T
    return 1e6 * (cpu_seconds[-1] - cpu_seconds[0]) / rows[1:].sum(), int(rows[1:].sum())


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--device", help="a CUDA device; without it, a stand-in")
    parser.add_argument("--rows", type=int, default=3000, help="about how many, per workload")
    parser.add_argument("--rows-per-video", type=int, nargs="+", default=[30, 10], help="a workload for each")
    options = parser.parse_args()
    print(f"| rows a video | rows | µs of CPU a row (target: {_TARGET_MICROSECONDS}) |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for rows_per_video in options.rows_per_video:
            videos = _tiny_videos(Path(scratch, str(rows_per_video)), options.rows // rows_per_video)
            microseconds, rows = microseconds_per_row(videos, rows_per_video, options.device)
            print(f"| {rows_per_video} | {rows:,} | {microseconds:.0f} |", flush=True)


if __name__ == "__main__":
    # Workers cannot import a step from `__main__`.
    from benchmarks import feeding

    feeding.main()
