"""Clips as outputs: marked, so that the next run can tell them from a user's videos."""

from collections.abc import Sequence
from pathlib import Path

from framebank.index.moments.cutting import clip_paths, write_clips
from framebank.index.moments.moment_files import CLIP, CLIP_MARK
from framebank.index.scoring.exact import Hit
from framebank.pipeline.sources.stored import source_of
from framebank.pipeline.store.outputs import check_output, published_output
from framebank.pipeline.store.paths import StrPath
from framebank.pipeline.store.store import Store


def write_clip_files(store: Store, hits: Sequence[Hit], best: StrPath | None, folder: StrPath | None) -> None:
    """Write the best hit to `best` and every hit into `folder`, or nothing if a name is taken or a video is gone."""
    hits_by_path = dict(zip(clip_paths(hits, Path(folder)), hits, strict=True)) if folder else {}
    hits_by_path |= {Path(best): hits[0]} if best else {}
    for path in hits_by_path:
        check_output(path, CLIP, store=store)
    for video in {hit.video for hit in hits_by_path.values()}:
        source_of(store, video)
    for path, hit in hits_by_path.items():
        with published_output(path) as temporary:
            unmarked = temporary.with_suffix(".mp4")
            write_clips(store, {unmarked: hit})
            with unmarked.rename(temporary).open("ab") as file:
                file.write(CLIP_MARK)
