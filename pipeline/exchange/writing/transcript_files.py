"""Transcripts as an export: a folder with a file for each track of each video, or one Parquet table."""

import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from framebank.pipeline.exchange.description import CHECKSUM_KEY, DESCRIPTION_KEY, Description
from framebank.pipeline.exchange.writing.writers import ExportFolder
from framebank.pipeline.store.transcripts import Transcript, tracks_of
from framebank.pipeline.subtitles.writing import formatted
from framebank.results import TranscriptLine

if TYPE_CHECKING:
    import pyarrow as pa

_COLUMNS = {"video": "string", "kind": "string", "start": "float64", "end": "float64", "text": "string"}
_COLUMNS |= {"language": "string", "track": "string", "score": "float64"}
_LINES_PER_GROUP = 1 << 16


def lines_of(transcripts: Iterable[Transcript]) -> list[TranscriptLine]:
    """Return one video's records of all kinds, in order of time."""
    lines = []
    for video, kind, records in transcripts:
        for start, end, text, score, language, track in records:
            line = {"video": video, "kind": kind, "start": round(start, 3), "end": round(end, 3), "text": text}
            known = (("language", language or None), ("track", track or None), ("score", score))
            line.update(pair for pair in known if pair[1] is not None)
            lines.append(cast(TranscriptLine, line))
    return sorted(lines, key=lambda line: line["start"])


def write_folder(path: Path, videos: Iterable[list[Transcript]], description: Description) -> None:
    """Write a video's first track as `<id>.srt`, and its others as `<id>.<label>.srt`; likewise VTT and text."""
    path.mkdir(exist_ok=True)
    folder, format = ExportFolder(path), description["format"]
    for transcripts in videos:
        tracks = (track for transcript in transcripts for track in tracks_of(transcript).items())
        for number, (label, records) in enumerate(tracks):
            suffix = f".{label}.{format}" if number else f".{format}"
            folder.add_unit(transcripts[0].video, suffix, formatted(records, format).encode())
    folder.finish(description)


def write_table(path: Path, videos: Iterable[list[Transcript]], description: Description) -> None:
    """Write a Parquet file with a row for each record."""
    import pyarrow as pa
    import pyarrow.parquet

    schema = pa.schema(_COLUMNS, {DESCRIPTION_KEY: json.dumps(description)})
    lines: Iterator[TranscriptLine] = itertools.chain.from_iterable(map(lines_of, videos))
    checksum = hashlib.sha256()
    with path.open("wb") as stream, pyarrow.parquet.ParquetWriter(stream, schema) as writer:
        while group := list(itertools.islice(lines, _LINES_PER_GROUP)):
            writer.write_table(table := pa.Table.from_pylist(group, schema))
            _add(checksum, table)
        writer.add_key_value_metadata({CHECKSUM_KEY: checksum.hexdigest()})


def is_unchanged_table(path: Path) -> bool:
    """Tell whether a Parquet file has just what `write_table` wrote into it."""
    import pyarrow.parquet

    checksum = hashlib.sha256()
    with path.open("rb") as stream:
        file = pyarrow.parquet.ParquetFile(stream)
        for group in range(file.num_row_groups):
            _add(checksum, file.read_row_group(group))
        return file.metadata.metadata.get(CHECKSUM_KEY.encode()) == checksum.hexdigest().encode()


def _add(checksum: Any, table: "pa.Table") -> None:
    """Hash the cells by way of CSV, since equal tables need not have equal buffers."""
    import pyarrow as pa
    import pyarrow.csv

    pyarrow.csv.write_csv(table, text := pa.BufferOutputStream())
    checksum.update(text.getvalue())
