"""Each way in, against the fastest plain script for it, with a model that costs nothing.

    python -m benchmarks.inputs                     # every way, at two sizes
    python -m benchmarks.inputs photos hevc --scales 1

The pictures get CLIP's resize and crop, at one row a second. No contender is timed while it starts up. A script keeps
its rows in memory, while framebank also checks and fingerprints each file, and writes a store.
The inputs are made on the first run, and kept in `--scratch`.
"""

import functools
import importlib.util
import io
import itertools
import math
import shutil
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image

import framebank
from benchmarks import input_scripts as scripts
from benchmarks import workloads
from benchmarks.options import new_parser
from framebank.extractors.base import CLIP_MEAN, CLIP_STD, Preprocess
from framebank.pipeline.steps.step import Computation, Step
from framebank.pipeline.store.spec import FeatureSpec, Sampling

_PHOTO_SIZE, _SMALL_SIZE = (4032, 3024), (640, 360)
_PHOTO_NOISE_LEVELS = 4
_TURNED_CLOCKWISE = 6
_FOLDER_SECONDS = 10
_SHARDS = 8


class SomePixels(Step):
    """A step with CLIP's input, which computes nothing."""

    spec = FeatureSpec("pixels", "", Sampling("fps", 1), step="benchmark")

    def load(self, device: torch.device) -> Computation:
        preprocess = Preprocess((scripts.SIDE,) * 2, scripts.SIDE, "bicubic", CLIP_MEAN, CLIP_STD)
        return Computation(scripts.free_model, 3 * 8 * 8, preprocess)


def _encoded(image: Image.Image, kind: str, **options: object) -> bytes:
    image.save(data := io.BytesIO(), kind, **options)
    return data.getvalue()


@functools.cache
def _small_images(kind: str, count: int = 50) -> list[bytes]:
    return [_encoded(image, kind) for image in workloads.images(count, *_SMALL_SIZE, workloads.present_footage())]


def _fill(folder: Path, count: int, suffix: str, files: list[bytes]) -> None:
    """Write each of the files once, and link to them until there are `count`."""
    folder.mkdir(parents=True)
    paths = [folder / f"{number:06}{suffix}" for number in range(count)]
    for number, path in enumerate(paths):
        if number < len(files):
            path.write_bytes(files[number])
        else:
            path.hardlink_to(paths[number % len(files)])


def _photos(folder: Path, count: int) -> None:
    """Write JPEGs as a phone does: with a sensor's noise, and half of them stored on their side."""
    (image,) = workloads.images(1, *_PHOTO_SIZE, workloads.present_footage())
    noise = np.random.default_rng(0).integers(_PHOTO_NOISE_LEVELS * 2, size=(*_PHOTO_SIZE[::-1], 1), dtype=np.uint8)
    image, exif = Image.fromarray(np.minimum(image, 255 - noise) + noise), Image.Exif()
    exif[ExifTags.Base.Orientation] = _TURNED_CLOCKWISE
    _fill(folder, count, ".jpg", [_encoded(image, "JPEG", quality=92, **tags) for tags in ({}, {"exif": exif})])


def _jpegs(folder: Path, count: int) -> None:
    _fill(folder, count, ".jpg", _small_images("JPEG"))


def _pngs(folder: Path, count: int) -> None:
    _fill(folder, count, ".png", _small_images("PNG", 10))


def _frame_folders(folder: Path, count: int) -> None:
    _fill(first := folder / "0", _FOLDER_SECONDS * scripts.FOLDER_FPS, ".jpg", _small_images("JPEG"))
    for number in range(1, count):
        (folder / str(number)).mkdir()
        for frame in first.iterdir():
            (folder / str(number) / frame.name).hardlink_to(frame)


def _tar_shards(folder: Path, count: int) -> None:
    """Write WebDataset's shards: each sample is a JPEG and its caption."""
    folder.mkdir(parents=True)
    samples = enumerate(itertools.cycle(_small_images("JPEG")))
    for number in range(min(count, _SHARDS)):
        with tarfile.open(folder / f"{number:03}.tar", "w", format=tarfile.USTAR_FORMAT) as shard:
            for key, jpeg in itertools.islice(samples, math.ceil(count / _SHARDS)):
                for suffix, data in {"jpg": jpeg, "txt": b"picture number %d" % key}.items():
                    header = tarfile.TarInfo(f"{key:07}.{suffix}")
                    header.size = len(data)
                    shard.addfile(header, io.BytesIO(data))


def _reels(height: int, seconds: float, encoder: workloads.Encoder, folder: Path, count: int) -> None:
    # The sizes of one way share a reel, which lies beside their folders.
    workloads.reels(folder, count, height, workloads.present_footage(), seconds, encoder)


def _msrvtt(folder: Path, count: int) -> None:
    _fill(folder, count, ".mp4", [path.read_bytes() for path in workloads.msrvtt_clips()[:count]])


_VIDEO_READERS = {"PyAV": scripts.video_by_pyav, "torchcodec": scripts.video_by_torchcodec}


def _image_readers(read: Callable[..., scripts.Pictures]) -> dict[str, scripts.Reader]:
    decoders = {"Pillow": scripts.by_pillow, "torchcodec": scripts.by_torchcodec}
    return {name: functools.partial(read, decode=decode) for name, decode in decoders.items()}


@dataclass(frozen=True)
class Way:
    """A kind of input."""

    title: str
    write: Callable[[Path, int], None]
    count: int
    """How many there are at scale 1."""
    readers: dict[str, scripts.Reader]
    options: dict[str, object] = field(default_factory=dict)
    """What `extract` needs to take it."""


def _ways(video_seconds: float) -> dict[str, Way]:
    stills, images = _image_readers(scripts.still), {"images": True}
    folders = _image_readers(scripts.frame_folder), {"frame_folders": scripts.FOLDER_FPS}
    clips, h264, hevc = (
        functools.partial(_reels, *reel)
        for reel in (
            (360, min(2, video_seconds), workloads.H264),
            (720, video_seconds, workloads.H264),
            (1080, video_seconds, workloads.HEVC),
        )
    )
    return {
        "photos": Way("12 MP JPEGs", _photos, 6, stills, images),
        "jpegs": Way("360p JPEGs", _jpegs, 400, stills, images),
        "pngs": Way("360p PNGs", _pngs, 120, stills, images),
        "folders": Way("folders of 250 JPEGs", _frame_folders, 24, *folders),
        "tars": Way("360p JPEGs in tar shards", _tar_shards, 400, _image_readers(scripts.tar_shard), images),
        "clips": Way("2 s of 360p H.264", clips, 400, _VIDEO_READERS),
        "msrvtt": Way("MSR-VTT's clips", _msrvtt, 24, _VIDEO_READERS),
        "h264": Way("720p H.264", h264, 2, _VIDEO_READERS),
        "hevc": Way("1080p HEVC", hevc, 2, _VIDEO_READERS),
    }


def _inputs(way: Way, scratch: Path, count: int) -> Path:
    """Return a folder of `count` inputs, which is made unless it is there."""
    if not (folder := scratch / f"inputs.{count}").exists():
        shutil.rmtree(unfinished := scratch / "inputs.unfinished", ignore_errors=True)
        way.write(unfinished, count)
        unfinished.rename(folder)
    return folder


def _lines(way: Way, scratch: Path, scales: list[float], timed: scripts.Timer) -> Iterator[str]:
    """Yield the table's line for each size. A script that lost at one size does not run at the next."""
    readers = {
        name: read for name, read in way.readers.items() if name != "torchcodec" or importlib.util.find_spec(name)
    }
    for scale in scales:
        folder = _inputs(way, scratch, count := math.ceil(way.count * scale))
        timings = {name: timed(read, sorted(folder.iterdir())) for name, read in readers.items()}
        best = min(timings, key=lambda name: timings[name].seconds)
        readers, (rows, seconds) = {best: readers[best]}, timings[best]
        with tempfile.TemporaryDirectory() as store:
            report = framebank.extract(folder, store, steps=[SomePixels()], device="cpu", **way.options)
        assert report.rows == rows, f"framebank made {report.rows} rows, and the script {rows}"
        rates = f"{rows / seconds:.1f} | {rows / report.working_seconds:.1f} | {seconds / report.working_seconds:.2f}"
        yield f"| {way.title} | {count:,} | {best} | {rates} |"


def main() -> None:
    parser = new_parser(__doc__, _ways(0), keeps_stores=True)
    parser.add_argument("--scales", type=float, nargs="+", default=[0.25, 5], help="multiples of each way's count")
    parser.add_argument("--video-seconds", type=float, default=10, help="at 720p and 1080p")
    options = parser.parse_args()
    print("| input | how many | fastest script | its rows/s | framebank's | x script |\n|---|---|---|---|---|---|")
    with scripts.timer() as timed:
        for name in options.measures:
            scratch = options.scratch / f"inputs-{options.video_seconds:g}s" / name
            for line in _lines(_ways(options.video_seconds)[name], scratch, options.scales, timed):
                print(line, flush=True)


if __name__ == "__main__":
    # Workers cannot import a step from `__main__`.
    from benchmarks import inputs

    inputs.main()
