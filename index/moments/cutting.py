"""Cutting hits out of their videos."""

from collections.abc import Sequence
from pathlib import Path

from framebank.index.scoring.exact import Hit
from framebank.pipeline.decode.clips import check_clip_path, write_clip
from framebank.pipeline.sources.stored import source_of
from framebank.pipeline.store.spec import folder_safe
from framebank.pipeline.store.store import Store

# A character takes up to 4 bytes, and a file's name at most 255.
_ID_CHARACTERS = 50


def clip_paths(hits: Sequence[Hit], folder: Path) -> list[Path]:
    """Name a file in the folder for each hit, by its rank, its video and its seconds."""
    digits = max(2, len(str(len(hits))))
    names = (clip_name(hit.video, hit.start, hit.end) for hit in hits)
    return [folder / f"{rank:0{digits}}_{name}" for rank, name in enumerate(names, start=1)]


def clip_name(video: str, start: float, end: float) -> str:
    return f"{folder_safe(video[-_ID_CHARACTERS:])}_{start:.1f}-{end:.1f}.mp4"


def write_clips(store: Store, hits_by_path: dict[Path, Hit]) -> None:
    """Write each hit as an MP4. If a name is taken or a video's file is gone, none is written."""
    for path in hits_by_path:
        check_clip_path(path)
    sources = {video: source_of(store, video) for video in {hit.video for hit in hits_by_path.values()}}
    for path, hit in hits_by_path.items():
        write_clip(sources[hit.video], hit.start, hit.end, path)
