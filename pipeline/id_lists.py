"""Ids: which are allowed, and reading a list of them."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from framebank.extractors.errors import FramebankError
from framebank.pipeline.limits import MAX_ID_BYTES
from framebank.pipeline.tables import NoHeader, read_lines, read_table

Ids = str | os.PathLike[str] | Iterable[str]
"""A file of ids, or the ids themselves."""

_COLUMNS = {"id": ("shotid", "videoid", "id", "ids", "video", "shot")}


def read_ids(ids: Ids | None) -> set[str] | None:
    if ids is None:
        return None
    if not isinstance(ids, str | os.PathLike):
        return set(ids)
    path = Path(ids)
    try:
        found = {record.required("id") for record in read_table(path, _COLUMNS, ["id"])}
    except NoHeader:
        if path.suffix.lower() == ".parquet":
            raise
        found = {unquoted(line) for line in read_lines(path)} - {""}
    if not found:
        raise FramebankError(f"{path}: names no ids")
    return found


def unquoted(line: str) -> str:
    text = line.strip()
    return text[1:-1].replace('""', '"') if len(text) > 1 and text[0] == text[-1] == '"' else text


def id_problem(name: str) -> str | None:
    """Ids become file names in an export, so each must be a plain relative path."""
    if len(name.encode("utf-8", "replace")) > MAX_ID_BYTES:
        return f"the id {name[:40]!r}... is longer than {MAX_ID_BYTES:,} bytes"
    if re.search(r"[\x00-\x1f\ud800-\udfff]", name) or any(part in ("", ".", "..") for part in name.split("/")):
        return f"the id {name!r} has a control character, or an empty, '.' or '..' part between slashes"
    return None
