"""Converting videos for the page, against playing them: python -m benchmarks.streaming"""

import time

import torch

from benchmarks.workloads import DATA
from framebank.pipeline.playback.streaming import Playback, pieces_from
from framebank.pipeline.sources.kinds import source_at

FILES = {
    "PAL MPEG-2": "pal_mpeg2.mxf",
    "720p H.264": "cockatoo_720p_444.mp4",
    "1080i H.264": "interlaced_1080i.mts",
    "1080p HDR HEVC": "hevc_hlg_edit_list.mp4",
}
_RUNS = 3


def seconds_to_convert(name: str) -> tuple[float, float]:
    """Return the least time that converting a file took, and its duration."""
    source = source_at(str(DATA / "formats" / name))
    playback, seconds = Playback.of(source), []
    for _ in range(_RUNS):
        began = time.perf_counter()
        list(pieces_from(source, playback, 0))
        seconds.append(time.perf_counter() - began)
    return min(seconds), playback.duration


def main() -> None:
    torch.set_num_threads(1)
    for kind, name in FILES.items():
        seconds, duration = seconds_to_convert(name)
        print(f"{kind}: {duration / seconds:.1f}x real time", flush=True)


if __name__ == "__main__":
    main()
