"""Captions, as data sets distribute them and as people save them."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from framebank.errors import FramebankError
from framebank.pipeline.filters.conditions import cell_of, require_column
from framebank.pipeline.formats.metadata_cells import values_in
from framebank.pipeline.formats.tables import (
    NoHeader,
    TableRow,
    line_error,
    object_record,
    read_json,
    read_lines,
    read_table,
)
from framebank.pipeline.store.decisions.metadata import Metadata
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.store import Store

_COLUMNS = {
    "video": ("shotid", "videoid", "video", "clipid", "vid", "id", "filename", "file"),
    "text": ("sentence", "caption", "text", "query", "description", "encap", "captions"),
    "language": ("language",),
    "msvd_start": ("start",),
    "msvd_end": ("end",),
}


class Caption(NamedTuple):
    """A sentence that describes a video or a shot."""

    video: str
    text: str


def read_captions(path: Path, only: set[str] | None = None) -> list[Caption]:
    """Read MSR-VTT, MSVD, TGIF, VATEX, LAFF's caption files, or a table with a video id and a caption."""
    captions = [caption for record in _records(path) for caption in _captions(record)]
    if only is not None:
        captions = [caption for caption in captions if caption.video in only]
    if not captions:
        raise FramebankError(f"{path}: holds no captions" + (" for the given ids" if only else ""))
    return captions


def stored_captions(store: Store, column: str, features: Sequence[Feature], only: set[str] | None) -> list[Caption]:
    """Return the captions in a column of the store's metadata, for the videos that all of `features` have."""
    metadata = Metadata(store)
    require_column(column, metadata.column_names(), store.path)
    captions = [
        Caption(video, _single_spaced(text))
        for video, columns in sorted(metadata)
        if (only is None or video in only) and all(video in feature for feature in features)
        for text in values_in(cell_of(columns, column))
        if text
    ]
    if not captions:
        raise FramebankError(f"{store.path}: none of the videos has a caption in the column {column!r}")
    return captions


def _records(path: Path) -> Iterator[TableRow]:
    """Yield a file's entries, whether it is JSON, a table, or lines without a header."""
    if path.suffix.lower() == ".json":
        content = read_json(path)
        items = content.get("sentences") if isinstance(content, dict) else content
        if not isinstance(items, list):
            raise FramebankError(f"{path}: is neither a list of captions nor MSR-VTT's layout, with 'sentences'")
        yield from (object_record(path, number, item, _COLUMNS) for number, item in enumerate(items, start=1))
        return
    try:
        yield from read_table(path, _COLUMNS, ["video", "text"])
    except NoHeader:
        if path.suffix.lower() not in (".txt", ".tsv"):
            raise
        yield from _headerless_records(path)


def _headerless_records(path: Path) -> Iterator[TableRow]:
    """Read lines of `ID TEXT`. ID may be a caption id such as `video7#enc#3`, or the URL of one of TGIF's GIFs."""
    for number, line in enumerate(read_lines(path), start=1):
        if line.strip() and not line.startswith("#"):
            name, *text = line.strip().split("\t" if "\t" in line.strip() else None, 1)
            if not text:
                raise line_error(path, number, "it is not a video id followed by a caption")
            if "://" in name:
                name = name.rpartition("/")[2].removesuffix(".gif")
            yield TableRow(path, number, {"video": name.partition("#")[0], "text": text[0]})


def _captions(record: TableRow) -> Iterator[Caption]:
    """Yield an entry's captions. Of MSVD's table, which names clips by start and end, only English is taken."""
    if "language" in record.values and "msvd_start" in record.values:
        if record.text("language").lower() == "english" and record.text("text"):
            clip = "_".join(record.required(column) for column in ("video", "msvd_start", "msvd_end"))
            yield Caption(clip, _single_spaced(record.text("text")))
        return
    texts = record.values.get("text")
    if isinstance(texts, str):
        texts = values_in(texts.strip())
    for text in texts if isinstance(texts, list) else [texts]:
        caption = TableRow(record.path, record.line, {"caption": text}).required("caption")
        yield Caption(record.required("video"), _single_spaced(caption))


def _single_spaced(text: str) -> str:
    return re.sub(r"\s+", " ", text)
