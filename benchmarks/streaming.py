"""Converting videos for the page, against playing them: python -m benchmarks.streaming"""

import torch

from benchmarks.options import new_parser
from benchmarks.timing import seconds_of
from benchmarks.workloads import data
from framebank.pipeline.playback.streaming import Playback, segments_from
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
    source = source_at(str(data("formats") / name))
    playback = Playback.of(source)
    return min(seconds_of(lambda: list(segments_from(source, playback, 0))) for _ in range(_RUNS)), playback.duration


def main() -> None:
    new_parser(__doc__).parse_args()
    torch.set_num_threads(1)
    for kind, name in FILES.items():
        seconds, duration = seconds_to_convert(name)
        print(f"{kind}: {duration / seconds:.1f}x real time", flush=True)


if __name__ == "__main__":
    main()
