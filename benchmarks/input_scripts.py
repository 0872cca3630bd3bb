"""Plain scripts that read each kind of input without framebank, one for each library that an expert would try.

Each core has one single-threaded process, which takes its share of the files, and resizes in uint8.
"""

import io
import itertools
import tarfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Barrier
from typing import NamedTuple

import av
import numpy as np
import torch
from PIL import Image, ImageOps
from torchvision.transforms.v2.functional import InterpolationMode, center_crop, pil_to_tensor, resize

from benchmarks.processes import SPAWN, new_processes
from benchmarks.usual_script import frame_each_second
from framebank.jobs.runners.hardware import WORKER_ENVIRONMENT
from framebank.system.resources import usable_cores

SIDE = 224
FOLDER_FPS = 25
_BATCH_SIZE = 16

Pictures = Iterator[torch.Tensor]
Reader = Callable[[Path], Pictures]
ImageDecoder = Callable[[bytes], torch.Tensor]


def by_pillow(data: bytes) -> torch.Tensor:
    image = Image.open(io.BytesIO(data))
    ImageOps.exif_transpose(image, in_place=True)
    return pil_to_tensor(image if image.mode == "RGB" else image.convert("RGB"))


def by_torchcodec(data: bytes) -> torch.Tensor:
    """Decode with the decoders that were torchvision's."""
    from torchcodec.decoders import decode_image

    return decode_image(data, mode="RGB")


def still(path: Path, decode: ImageDecoder) -> Pictures:
    yield decode(path.read_bytes())


def frame_folder(folder: Path, decode: ImageDecoder) -> Pictures:
    frames = sorted(folder.iterdir())
    return (decode(frames[index].read_bytes()) for index in frame_each_second(len(frames), FOLDER_FPS))


def tar_shard(path: Path, decode: ImageDecoder) -> Pictures:
    with tarfile.open(path) as shard:
        for member in shard:
            data = shard.extractfile(member).read()
            if member.name.endswith(".jpg"):
                yield decode(data)


def video_by_torchcodec(path: Path) -> Pictures:
    from torchcodec.decoders import VideoDecoder

    decoder = VideoDecoder(path, seek_mode="approximate", num_ffmpeg_threads=1)
    return (decoder[index] for index in frame_each_second(len(decoder), decoder.metadata.average_fps).tolist())


def video_by_pyav(path: Path) -> Pictures:
    with av.open(path) as container:
        stream = container.streams.video[0]
        stream.codec_context.thread_count = 1
        wanted = frame_each_second(stream.frames, float(stream.average_rate))
        for index, frame in enumerate(itertools.islice(container.decode(stream), wanted[-1] + 1)):
            if index in wanted:
                yield torch.from_numpy(frame.to_ndarray(format="rgb24", threads=1)).permute(2, 0, 1)


def free_model(pixels: torch.Tensor) -> torch.Tensor:
    """Stand in for a model with CLIP's input, at no cost: a row is a few of the pixels."""
    return pixels[:, :, ::28, ::28].flatten(1)


class Timing(NamedTuple):
    rows: int
    seconds: float


Timer = Callable[[Reader, list[Path]], Timing]


@contextmanager
def timer() -> Iterator[Timer]:
    """Start the processes, and give a function that has them make the rows of some paths.

    Its clock starts when every process has read one picture, and so loaded its library.
    """
    count = usable_cores()
    with SPAWN.Manager() as manager, new_processes(WORKER_ENVIRONMENT, count) as processes:
        all_ready = manager.Barrier(count)

        def timed(read: Reader, paths: list[Path]) -> Timing:
            shares = [processes.submit(_work, read, paths[0], paths[first::count], all_ready) for first in range(count)]
            rows, seconds = zip(*(share.result() for share in shares), strict=True)
            return Timing(sum(rows), max(seconds))

        yield timed


def _work(read: Reader, warm_up: Path, paths: list[Path], all_ready: Barrier) -> Timing:
    torch.set_num_threads(1)
    try:
        next(read(warm_up))
    finally:
        all_ready.wait()  # even after a failure, or the other processes would wait for ever
    began, rows = time.perf_counter(), list[np.ndarray]()
    pictures = itertools.chain.from_iterable(map(read, paths))
    inputs = (center_crop(resize(pixels, [SIDE], InterpolationMode.BICUBIC), [SIDE]) for pixels in pictures)
    while batch := list(itertools.islice(inputs, _BATCH_SIZE)):
        rows.extend(free_model(torch.stack(batch)).half().numpy())
    return Timing(len(rows), time.perf_counter() - began)
