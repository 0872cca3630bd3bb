"""A data set as the loaders of Moment-DETR and lighthouse read it. docs/guides/sharing.md has the layout."""

import json
import logging
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from framebank.arguments import Ids, StrPath, Where
from framebank.errors import FramebankError, UsageError
from framebank.heads.datasets.moments import Moment, cleaned, read_moments, stored
from framebank.pipeline.exchange.description import DESCRIPTION, description_text, file_checksum
from framebank.pipeline.exchange.writing.exporting import described_feature, write_export
from framebank.pipeline.formats.tables import read_lines
from framebank.pipeline.queries.encoders import has_text_side, text_side_of
from framebank.pipeline.store.feature import Feature, some_of
from framebank.pipeline.store.format.entries import Rows
from framebank.pipeline.store.selection import selected_ids
from framebank.pipeline.store.store import Store
from framebank.spelling import option

log = logging.getLogger("framebank")

MOMENT_DETR = "moment-detr"
CLIP_SECONDS = 2
"""The clips of QVHighlights, and the default of both loaders."""
# lighthouse looks for these two names.
_VIDEOS, _TEXTS = "clip", "clip_text"
_SALIENCY_KEYS = ("relevant_clip_ids", "saliency_scores")
# QVHighlights has three ratings a clip, from 0 to 4.
_TOP_RATINGS = [4, 4, 4]


class _Query(NamedTuple):
    """A moment whose `key` is its qid, with the saliency labels that its file has."""

    moment: Moment
    saliency: dict[str, Any]


def write_data_set(
    store: StrPath,
    out: StrPath,
    annotations: Sequence[Path],
    model: str | None,
    clip_seconds: int,
    ids: Ids | None,
    where: Where,
) -> int:
    """Write the annotated videos' rows, the queries' token features and the annotations. Returns how many videos."""
    if clip_seconds < 1:
        raise UsageError(f"{option('clip_length')} must be at least 1 second, not {clip_seconds}")
    if len({path.stem.lower() for path in annotations}) < len(annotations):
        raise UsageError(
            f"each of the {option('annotations')} is written under its own name, so their names must differ"
        )
    opened = Store(store)
    feature = opened.searched(model, has_text_side)
    if feature.spec.sampling.kind in ("mean", "max"):
        raise UsageError(f"{feature.name}: its rows are pooled, so they cannot be cut into clips")
    queries_by_file = _read_queries(annotations, feature, selected_ids(opened, ids, where, [feature]), clip_seconds)
    moments = [query.moment for queries in queries_by_file.values() for query in queries]
    videos = {moment.video for moment in moments}
    description = described_feature(feature, MOMENT_DETR, None)

    def write_at(folder: Path) -> None:
        text_features = _token_features(feature, model, [moment.text for moment in moments])
        clip_counts = _write_videos(folder / _VIDEOS, feature, videos, clip_seconds)
        for moment, (tokens, pooled) in zip(moments, text_features, strict=True):
            _save(folder / _TEXTS / f"qid{moment.key}.npz", last_hidden_state=tokens, pooler_output=pooled)
        for path, queries in queries_by_file.items():
            with (folder / f"{path.stem}.jsonl").open("w") as file:
                for query in queries:
                    print(json.dumps(_line(query, clip_counts[query.moment.video], clip_seconds)), file=file)
        options = {"clip_length": clip_seconds, "max_v_l": max(clip_counts.values())}
        options |= {"v_feat_dim": feature.dim, "t_feat_dim": tokens.shape[1]}
        log.info("the loaders need %s", ", ".join(f"{name} {value}" for name, value in options.items()))
        files = {file.relative_to(folder).as_posix(): file for file in sorted(folder.rglob("*")) if file.is_file()}
        checksums = {name: file_checksum(file) for name, file in files.items()}
        (folder / DESCRIPTION).write_text(description_text(description | {"options": options, "files": checksums}))

    write_export(out, description, write_at)
    return len(videos)


def _read_queries(
    paths: Sequence[Path], feature: Feature, wanted: set[str] | None, clip_seconds: int
) -> dict[Path, list[_Query]]:
    """Read each file's queries about stored videos. They keep their ids only if those can all name files."""
    moments_by_file = {path: read_moments(path) for path in paths}
    keys = [str(moment.key) for moments in moments_by_file.values() for moment in moments]
    are_usable = len(set(map(str.lower, keys))) == len(keys) and all(re.fullmatch(r"[\w-]{1,60}", key) for key in keys)
    qids = iter(keys if are_usable else map(str, range(len(keys))))
    queries_by_file = {}
    for path, moments in moments_by_file.items():
        labels = _saliency_by_key(path)
        if labels and clip_seconds != CLIP_SECONDS:
            raise UsageError(
                f"{path}: its saliency scores are for clips of {CLIP_SECONDS} s; leave out {option('clip_length')}"
            )
        renamed = [moment._replace(key=next(qids)) for moment in moments]
        saliency = {new.key: labels.get(old.key, {}) for old, new in zip(moments, renamed, strict=True)}
        kept, missing = stored(renamed, feature, wanted)
        if not kept:
            raise FramebankError(f"{feature.folder}: has no video of {path}")
        if missing:
            log.warning("%s: %s lacks %s. Their queries are left out", path, feature.name, some_of(missing))
        queries_by_file[path] = [_Query(moment, saliency[moment.key]) for moment in cleaned(path, kept)[0]]
    return queries_by_file


def _saliency_by_key(path: Path) -> dict[str, dict[str, Any]]:
    """Return the saliency labels of a file in the layout of QVHighlights, and nothing for any other."""
    lines = read_lines(path) if path.suffix.lower() == ".jsonl" else ()
    rows = (json.loads(line) for line in lines if line.strip())
    return {
        str(row["qid"]): {key: row[key] for key in _SALIENCY_KEYS}
        for row in rows
        if row.keys() >= {"qid", *_SALIENCY_KEYS}
    }


def _token_features(feature: Feature, named: str | None, texts: Sequence[str]) -> Iterator[tuple[np.ndarray, ...]]:
    """Load the model now, and return an iterator of each text's token states and embedding."""
    from framebank.extractors.backbones.clip import Clip
    from framebank.extractors.backbones.clip_tokens import ClipTokens

    model = text_side_of(feature, named).loaded
    if type(model) is not Clip:
        raise UsageError(f"{feature.name}: token features need one of OpenAI's CLIP models, such as clip-vit-b32")
    tower = ClipTokens(model)
    log.info("%s: encoding the tokens of %s queries", feature.spec.model, f"{len(texts):,}")
    return ((tokens, tokens[-1] @ tower.projection) for tokens in tower.states(texts))


def _write_videos(folder: Path, feature: Feature, videos: set[str], clip_seconds: int) -> dict[str, int]:
    """Write each video's clips, and return how many it has."""
    clip_counts, row_count = {}, 0
    for numbers in feature.in_disk_order(np.array([feature.number_of(video) for video in videos])):
        for video, rows in filter(None, feature.read(numbers)):
            if not rows.has_times:
                raise FramebankError(
                    f"{feature.name}: the times of {video} are unknown; import it with {option('fps')}"
                )
            clips = _clips(rows, clip_seconds)
            _save(folder / f"{video}.npz", features=clips.features, start=clips.start, end=clips.end)
            clip_counts[video] = len(clips.start)
            row_count += len(rows.start)
    if removed := videos - clip_counts.keys():
        raise FramebankError(f"{feature.folder}: lost {some_of(removed)} during the export; run it again")
    if sum(clip_counts.values()) > row_count + len(videos):
        log.warning("%s has fewer rows than there are clips of %d s, so rows are repeated", feature.name, clip_seconds)
    return clip_counts


def _clips(rows: Rows, clip_seconds: int) -> Rows:
    """Cut a video into clips from 0 s on, and give each clip the row whose middle is nearest to the clip's."""
    start = clip_seconds * np.arange(max(1, math.ceil(rows.end[-1] / clip_seconds - 1e-6)), dtype=float)
    end = np.minimum(start + clip_seconds, rows.end[-1])
    middles = (rows.start + rows.end) / 2
    nearest = np.searchsorted((middles[:-1] + middles[1:]) / 2, (start + end) / 2, "right")
    return Rows(rows.features[nearest].astype(np.float32), start, end, None)


def _line(query: _Query, clip_count: int, clip_seconds: int) -> Mapping[str, Any]:
    """Return a query in the layout of QVHighlights. Without ratings, every clip of its moments gets the highest."""
    moment = query.moment
    clips: set[int] = set()
    for start, end in moment.spans:
        first, last = (
            min(clip, clip_count - 1) for clip in (int(start // clip_seconds), math.ceil(end / clip_seconds) - 1)
        )
        clips.update(range(first, last + 1))
    return {
        "qid": int(moment.key) if re.fullmatch(r"0|[1-9][0-9]*", moment.key) else moment.key,
        "query": moment.text,
        "duration": moment.duration,
        "vid": moment.video,
        "relevant_windows": moment.spans,
        "relevant_clip_ids": sorted(clips),
        "saliency_scores": [_TOP_RATINGS] * len(clips),
    } | query.saliency


def _save(path: Path, **arrays: Any) -> None:
    """Write a new .npz file. Two ids that the file system takes for one must not overwrite each other."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        np.savez(file, **arrays)
