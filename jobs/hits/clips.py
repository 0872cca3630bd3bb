"""Cutting hits out of their videos. A clip is marked, so that the next run can tell it from a user's videos."""

from collections.abc import Sequence
from pathlib import Path

from framebank.arguments import StrPath
from framebank.index.scoring.hits import Hit
from framebank.jobs.hits.moment_files import CLIP, CLIP_MARK
from framebank.pipeline.outputs import check_output, published_output
from framebank.pipeline.playback.clips import write_clip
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


def write_clip_files(store: Store, hits: Sequence[Hit], best: StrPath | None, folder: StrPath | None) -> None:
    """Write the best hit to `best` and every hit into `folder`, or nothing if a name is taken or a video is gone."""
    hits = [hit.with_whole_sentences() for hit in hits]
    hits_by_path = dict(zip(clip_paths(hits, Path(folder)), hits, strict=True)) if folder else {}
    hits_by_path |= {Path(best): hits[0]} if best else {}
    for path in hits_by_path:
        check_output(path, CLIP, store=store)
    sources = {video: source_of(store, video) for video in {hit.video for hit in hits_by_path.values()}}
    for path, hit in hits_by_path.items():
        with published_output(path) as temporary:
            write_clip(sources[hit.video], hit.start, hit.end, temporary)
            with temporary.open("ab") as file:
                file.write(CLIP_MARK)
