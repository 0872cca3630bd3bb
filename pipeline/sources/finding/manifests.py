"""Manifests: tables and plain lists that name videos, or clips of them."""

import math
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from framebank.pipeline.formats.headings import ID, PATH
from framebank.pipeline.formats.metadata_cells import cell_text
from framebank.pipeline.formats.table_files import LIST_SUFFIXES, format_suffix
from framebank.pipeline.formats.table_spans import SpanReader
from framebank.pipeline.formats.tables import NoHeader, TableRow, line_error, read_lines, read_table
from framebank.pipeline.remote.copies import url_in
from framebank.pipeline.sources.finding.video_names import SOUND_SUFFIXES, VIDEO_SUFFIXES
from framebank.pipeline.store.format.entries import WHOLE
from framebank.pipeline.store.id_lists import id_problem, unquoted
from framebank.spelling import option

_COLUMNS = {"path": PATH, "id": ID}
_MAX_NUMBERS = 8
"""How many numbers after a folder's name are looked for."""
_SUFFIXES = (*VIDEO_SUFFIXES, *SOUND_SUFFIXES)
_PATH_AND_LABEL = re.compile(
    rf'(?P<path>.+(?:{"|".join(map(re.escape, _SUFFIXES))})"?)(?P<gap>[\s,;|]+)(?P<label>.*)', re.IGNORECASE
)


class ManifestLine(NamedTuple):
    path: str
    given_id: str | None
    clip: tuple[float, float]
    metadata: dict[str, str]


def read_manifest(path: Path, warn: Callable[[str], None]) -> Iterator[ManifestLine]:
    """Stream a manifest's rows. `warn` is called for columns that are not used, maybe more than once."""
    files, spans = _Files(path), SpanReader(warn)
    for record in _records(path, files, warn):
        if record.is_listed and not record.text("path"):
            warn(f"{path}: passed over the videos without a path, whose rows were imported")
            continue
        name = record.required("path")
        given_id = record.text("id") or None
        if record.is_listed and (video := record.text("video")) not in ("", given_id):
            if record.text("removed_from") != "shot":
                cause = f"{given_id} is a shot of {video}, and would be stored as a second video"
                raise record.error(f"{cause}; give a list of videos, or give this one to {option('ids')}")
            given_id = video  # which `restore` gives its shots back
        if given_id and (problem := id_problem(given_id)):
            raise record.error(problem)
        clip = _clip(record, name, spans) if record.times else WHOLE
        yield ManifestLine(
            url_in(path, name) or files.path_of(name), given_id, clip, _metadata(record, spans) if record.others else {}
        )


def _metadata(record: TableRow, spans: SpanReader) -> dict[str, str]:
    """Return the cells that say neither which video nor which span of it is meant."""
    times = [] if record.is_listed else spans.used_headings
    return {
        " ".join(heading.split()): cell_text(cell) for heading, cell in record.others.items() if heading not in times
    }


def _clip(record: TableRow, name: str, spans: SpanReader) -> tuple[float, float]:
    start, end = spans.read(record)
    start = start or 0.0
    if end is None:
        return start, math.inf
    if end <= start:
        raise record.error(f"it ends at {end:g} s, which is not after its start at {start:g} s")
    # Kinetics is distributed as files that are already cut, and named after the times in the original.
    if "time_start" in record.times and os.path.splitext(name)[0].endswith(f"_{start:06.0f}_{end:06.0f}"):
        return WHOLE
    return start, end


class _Files:
    """Finds the files that one manifest names. A plain name costs no look at the disk once the base is known."""

    def __init__(self, manifest: Path) -> None:
        # `find videos > lists/all.txt` gives paths from the working folder. One base serves the whole file.
        self._bases = [str(manifest.parent), ""]

    def path_of(self, name: str) -> str:
        name = os.path.expanduser(name)
        is_settled = len(self._bases) == 1 or os.path.isabs(name)
        if is_settled and name.isascii() and "\\" not in name:
            return os.path.join(self._bases[0], name)
        return self.existing(name) or os.path.join(self._bases[0], name)

    def existing(self, name: str) -> str | None:
        """Find the file as it is written, or else as Windows or macOS may have meant it."""
        for find in (_as_written, _respelled):
            for base in self._bases:
                if found := find(base, name):
                    self._bases = self._bases if name[0] in "/\\" else [base]
                    return found
        return None


def _as_written(base: str, name: str) -> str | None:
    path = os.path.join(base, name)
    return path if os.path.lexists(path) else None


def _respelled(base: str, name: str) -> str | None:
    """Take backslashes for slashes, and try each level with its accents composed (NFC) and decomposed (NFD)."""
    name = name.replace("\\", "/")
    if name.isascii():
        return _as_written(base, name)
    path = "/" if name[0] == "/" else base
    for level in filter(None, name.split("/")):
        spellings = dict.fromkeys((level, *(unicodedata.normalize(form, level) for form in ("NFC", "NFD"))))
        if not (found := next(filter(None, (_as_written(path, spelling) for spelling in spellings)), None)):
            return None
        path = found
    return path


def _records(path: Path, files: _Files, warn: Callable[[str], None]) -> Iterator[TableRow]:
    try:
        yield from read_table(path, _COLUMNS, ["path"], with_times=True, with_others=True)
    except NoHeader:
        if format_suffix(path) in (".parquet", ".json"):
            raise
        is_text, has_paths = format_suffix(path) in LIST_SUFFIXES, False
        for number, line in enumerate(read_lines(path), start=1):
            name, label = unquoted(line), ""
            if not name.lower().endswith(_SUFFIXES):
                if not name.strip(",;|\t ") or name[0] == "#":
                    continue
                name, label = _path_and_label(path, number, name, files, warn)
            if not is_text and not (name.lower().endswith(_SUFFIXES) and not re.search(r"[,;\t|]", name)):
                raise
            has_paths = True
            yield TableRow(path, number, {"path": name}, others={"label": label} if label else {})
        if not (is_text or has_paths):  # a table without even a header is more likely a broken copy than a quiet day
            raise


def _path_and_label(path: Path, number: int, line: str, files: _Files, warn: Callable[[str], None]) -> tuple[str, str]:
    """Split a `PATH LABEL` line, as mmaction2 and SlowFast write them. Any other line is all path."""
    match = _PATH_AND_LABEL.fullmatch(line)
    if not (match or line[-1].isdigit()) or files.existing(os.path.expanduser(line)):
        return line, ""
    name, gap, label = match.group("path", "gap", "label") if match else _folder_and_label(line, files)
    label = label.strip(',;|\t "')
    numbers = [word for word in re.split(r'[\s;|"]+', label) if re.fullmatch(r"[\d.,:-]*\d[\d.,:]*(s|ms)?", word)]
    is_class_number = re.fullmatch(r"-?\d+", label)
    # After a separator, a word could as well be an id.
    if label and not is_class_number and (numbers or gap.strip(" ")):
        cause = f"{label[:60]!r} follows the path, and may be labels, times or an id"
        raise line_error(path, number, f"{cause}; use a CSV file with a header row, such as path,start,end")
    if label:
        warn(f"{path}: what follows each path is taken for a label, and kept as the column `label`")
    return unquoted(name), label


def _folder_and_label(line: str, files: _Files) -> tuple[str, str, str]:
    """Split `FOLDER LABEL` or `FOLDER FRAMES LABEL` into the path, the gap and the label, if the folder exists."""
    for count in range(1, _MAX_NUMBERS + 1):
        name, *numbers = line.rsplit(maxsplit=count)
        if len(numbers) < count or not re.fullmatch(r"-?\d+", numbers[0]):
            break
        if folder := files.existing(os.path.expanduser(unquoted(name))):
            # Two numbers could as well be a start and an end, so the first must really count the frames.
            is_counted = count == 2 and numbers[0] in map(str, _frame_counts(folder))
            return name, " ", numbers[1] if is_counted else " ".join(numbers)
    return line, "", ""


def _frame_counts(folder: str) -> Iterable[int]:
    """Count each numbered series of files in a folder, which may hold frames of optical flow beside the pictures."""
    try:
        return Counter(re.sub(r"\d+", "", name) for name in os.listdir(folder)).values()
    except OSError:
        return ()
