"""The videos, texts and weights that the benchmarks run on."""

import csv
import itertools
import json
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from PIL import Image

import framebank

DATA_VARIABLE = "FRAMEBANK_BENCHMARK_DATA"
CAPTIONS = "msrvtt/test_videodatainfo_500.json"
"""Twenty captions for each of the MSR-VTT clips."""
CHARADES_ROWS = "moments/charades_sta/clip_vit_b32_1fps"
CHARADES_MOMENTS = "moments/charades_sta/charades_sta_test.txt"
FOOTAGE = ("formats/cockatoo_720p_444.mp4", "demo/cartoon_rabbit.mp4", "demo/flower.mp4", "demo/cars.mp4")
REEL_SECONDS = 30
_REEL_FPS = 30


class Encoder(NamedTuple):
    codec: str
    options: dict[str, str]


H264 = Encoder("libx264", {})
# x265's default preset would take minutes. This one too has B-frames in a pyramid, and a keyframe every 250 frames.
HEVC = Encoder("libx265", {"preset": "ultrafast", "x265-params": "log-level=none"})


def data(name: str) -> Path:
    """Return the path of a file or folder of the real data."""
    return Path(os.environ.get(DATA_VARIABLE) or Path(__file__).parents[2] / "shared/data", name)


def present_footage() -> list[Path]:
    """Return the files of `FOOTAGE` that this machine has."""
    return [path for path in map(data, FOOTAGE) if path.exists()]


def msrvtt_clips() -> list[Path]:
    return sorted(data("msrvtt/videos").iterdir())


def msrvtt_annotations() -> dict[str, list[dict]]:
    """Return the clips' `videos`, each with the URL that it was cut from, and their `sentences`."""
    return json.loads(data(CAPTIONS).read_bytes())


def msrvtt_queries(*, all_1000: bool = False) -> dict[str, str]:
    """Return each clip's one sentence in the 1k-A split, for the 500 clips at hand or for all."""
    with data(f"msrvtt/MSRVTT_JSFUSION_test{'' if all_1000 else '_500'}.csv").open(newline="") as file:
        return {row["video_id"]: row["sentence"] for row in csv.DictReader(file)}


def split_by_source(fold: int, fold_count: int) -> tuple[list[str], list[str]]:
    """Return the clips outside a fold, and those in it. Clips that were cut from one YouTube video stay together."""
    videos = msrvtt_annotations()["videos"]
    urls = set(sorted({video["url"] for video in videos})[fold::fold_count])
    outside, inside = ([v["video_id"] for v in videos if (v["url"] in urls) == side] for side in (False, True))
    return outside, inside


def halves() -> tuple[list[str], list[str]]:
    """Return the clips to choose settings on, and those to report."""
    return split_by_source(1, 2)


def charades_captions() -> list[tuple[str, str]]:
    """Return the video and the sentence of each moment in Charades-STA's test set."""
    return [(line.split()[0], line.split("##")[1]) for line in data(CHARADES_MOMENTS).read_text().splitlines()]


def clips_store(scratch: Path) -> Path:
    """Return a store of the MSR-VTT clips with CLIP's rows at 1 fps. Only what it lacks is extracted."""
    framebank.extract(data("msrvtt/videos"), store := scratch / "msrvtt-1fps", model="clip-vit-b32", fps=1)
    return store


def three_frames_store(scratch: Path, models: Sequence[str]) -> Path:
    """Return a store of the MSR-VTT clips with three rows of each model. Only what it lacks is extracted."""
    framebank.extract(data("msrvtt/videos"), store := scratch / "msrvtt-3frames", model=models, frames=3)
    return store


def register_stand_ins() -> None:
    """Make the tests' stand-in models known: `number` costs next to nothing, and `waiting` only sleeps."""
    sys.path.append(str(Path(__file__).parents[1] / "tests/plugin"))


def small_clips(folder: Path, count: int) -> Path:
    """Fill a folder with the first `count` MSR-VTT clips, and return it."""
    folder.mkdir(parents=True, exist_ok=True)
    for path in msrvtt_clips()[:count]:
        shutil.copyfile(path, folder / path.name)
    return folder


def reels(folder: Path, count: int, height: int, footage: list[Path], seconds: float, encoder: Encoder = H264) -> Path:
    """Fill a folder with `count` copies of one video, and return it.

    The video shows `footage`, or a generated pan if there is none, at 30 frames a second.
    """
    folder.mkdir(parents=True, exist_ok=True)
    reel, width = folder.with_suffix(".mp4"), height * 16 // 9
    if not reel.exists():
        with av.open(reel, "w") as container:
            stream = container.add_stream(encoder.codec, _REEL_FPS, encoder.options)
            codec = stream.codec_context
            codec.width, codec.height, codec.pix_fmt, codec.thread_type = width, height, "yuv420p", "FRAME"
            for pixels in itertools.islice(_frames(footage, width, height), round(seconds * _REEL_FPS)):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "yuv420p")))
            container.mux(stream.encode())
    for number in range(count):
        if not (copy := folder / f"{number:05}.mp4").exists():
            copy.hardlink_to(reel)
    return folder


def images(count: int, width: int, height: int, footage: list[Path]) -> Iterator[Image.Image]:
    """Yield every tenth frame of what `reels` shows, `count` in all."""
    for pixels in itertools.islice(_frames(footage, width, height), 0, 10 * count, 10):
        yield av.VideoFrame.from_ndarray(pixels, "yuv420p").to_image()


def _frames(footage: list[Path], width: int, height: int) -> Iterator[np.ndarray]:
    """Yield YUV frames without end: the footage in a loop, or a pan over noise if there is none."""
    for path in itertools.cycle(footage):
        with av.open(path) as container:
            yield from (frame.reformat(width, height, "yuv420p").to_ndarray() for frame in container.decode(video=0))
    noise = np.random.default_rng(0).integers(0, 256, (height // 6, width // 6, 3), np.uint8)
    still = av.VideoFrame.from_ndarray(noise, "rgb24").reformat(width, height, "yuv420p").to_ndarray()
    yield from (np.roll(still, 2 * number, 1) for number in itertools.count())


def random_clip_weights(folder: Path) -> Path:
    """Return a checkpoint of CLIP ViT-B/32 with random weights, which is made in `folder` unless it is there."""
    import open_clip
    from safetensors.torch import save_file

    path = folder / "open_clip_model.safetensors"
    if not path.exists():
        save_file(open_clip.create_model("ViT-B-32-quickgelu").state_dict(), path)
    return path
