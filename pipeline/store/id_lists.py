"""Ids: which are allowed, and reading a list of them."""

import itertools
import logging
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import cast

import numpy as np

from framebank.arguments import Ids, StrPath
from framebank.errors import FramebankError, UsageError
from framebank.pipeline.formats.headings import ID, SHOT, VIDEO
from framebank.pipeline.formats.tables import NoHeader, header_line_of, read_lines, read_table
from framebank.pipeline.limits import MAX_ID_BYTES
from framebank.pipeline.store.decisions.removals import Removals
from framebank.pipeline.store.format.entries import digest
from framebank.pipeline.store.store import Store

log = logging.getLogger("framebank")

Collection = Store | StrPath | Callable[[], Iterable[str]] | None
"""What the ids refer to: a store, or a function that lists the ids that exist."""

# In a table of captions, `id` numbers the rows and `video_id` is meant.
_COLUMNS = {"id": ("shotid", "videoid", *ID, "ids", *VIDEO, *SHOT), "shot": SHOT}
_CONTROL = re.compile(r"[\x00-\x1f\ud800-\udfff]")
_STANDARD_INPUT = ("-", "/dev/stdin")


def read_ids(
    ids: Ids | None, *collections: Collection, may_be_empty: bool = False, keeps_shots: bool = False
) -> set[str] | None:
    """Return all the ids that are given, and that the given files list. A pipe can be read only once.

    `may_be_empty` is for the commands of a daily job, to which an empty list means that there is nothing to do.
    A table's row with a shot that is not stored stands for its video, unless `keeps_shots`.
    """
    if ids is None:
        return None
    if isinstance(ids, str) and _is_one_id(ids, collections):
        return {ids}
    given: Iterable[StrPath] = dict.fromkeys([Path(ids)] if isinstance(ids, str | os.PathLike) else ids)
    found = {item for item in given if isinstance(item, str)}
    for path in (Path(item) for item in given if not isinstance(item, str)):
        with rereadable(path) as file:
            if not ((listed := _listed_in(file, path, collections, keeps_shots)) or may_be_empty):
                raise FramebankError(f"{file}: names no ids")
            found |= listed
    return found


def _is_one_id(text: str, collections: Sequence[Collection]) -> bool:
    """Tell whether a string is an id or a file's name. Raises if it is both, or neither."""
    is_file = text in _STANDARD_INPUT or (os.path.exists(text) and not os.path.isdir(text))
    is_id = any(_has_any(collection, {text}) for collection in collections)
    if is_file and is_id:
        raise UsageError(
            f"{text}: is both a file and an id; give Path({text!r}) for the file, or [{text!r}] for the id"
        )
    if not (is_file or is_id):
        raise FramebankError(f"{text}: there is no such file of ids, and no such id")
    return is_id


@contextmanager
def rereadable(path: Path) -> Iterator[Path]:
    """Yield a file, or a copy of a pipe's content, since a table is read more than once. Errors name `path`."""
    is_standard_input = str(path) in _STANDARD_INPUT
    if not (is_standard_input or path.is_fifo()):
        yield path
        return
    with tempfile.NamedTemporaryFile(prefix="framebank-", suffix=path.suffix) as copy:
        with nullcontext(sys.stdin.buffer) if is_standard_input else path.open("rb") as pipe:
            shutil.copyfileobj(pipe, copy)
        copy.flush()
        try:
            yield Path(copy.name)
        except FramebankError as error:
            error.args = (str(error).replace(copy.name, "standard input" if is_standard_input else str(path)),)
            raise


def _listed_in(path: Path, name: Path, collections: Sequence[Collection], keeps_shots: bool) -> set[str]:
    """Read a list of ids, or a table with a column of them. `name` is what the user calls the file.

    A video can be called `video`. If a line that looks like the heading, or a line above it, is an id in one of
    `collections`, the file has no heading and every line is an id.
    """
    try:
        top_lines = list(itertools.islice(_lines(path), header_line_of(path, _COLUMNS, ["id"])))
        is_table = not any(_has_any(collection, set(top_lines) - {""}) for collection in collections)
    except NoHeader:
        is_table = False
    if is_table:
        rows = {(row.required("id"), row.text("shot")) for row in read_table(path, _COLUMNS, ["id"])}
        shots = {shot for _, shot in rows if shot}
        shots = shots if keeps_shots else _stored_shots(shots, collections)
        found = {shot if shot in shots else video for video, shot in rows}
        if titles := [line for line in top_lines[:-1] if line]:
            log.warning("%s: took %s for a title above the heading %r", name, str(titles)[1:-1], top_lines[-1])
    else:
        found = set(_lines(path)) - {""}
    return found


def _stored_shots(names: set[str], collections: Sequence[Collection]) -> set[str]:
    """Return those names that are stored shots. Sources have none, so a job on them takes each row's video."""
    if not names or any(map(callable, collections)):
        return set()
    with suppress(FramebankError):  # the command itself reports a store that is missing or damaged
        stores = [store if isinstance(store, Store) else Store(cast(StrPath, store)) for store in collections if store]
        return {name for store in stores for f in store.features if f.spec.shots for name in f.videos_of(names)}
    return set()


def _lines(path: Path) -> Iterator[str]:
    """Yield the text of each line. A spreadsheet saves an empty row as separators alone."""
    return (unquoted(line) if line.strip(",;| \t\r\n") else "" for line in read_lines(path))


def _has_any(collection: Collection, names: set[str]) -> bool:
    if collection is None or not names:
        return False
    if callable(collection):
        return not names.isdisjoint(collection())
    # The command itself reports a store that is missing or damaged.
    with suppress(FramebankError):
        store = collection if isinstance(collection, Store) else Store(collection)
        for feature in store.content_features:
            # The entries also name the videos that failed or were removed.
            if feature.videos_of(names) or np.isin(feature.entries["id_digest"], list(map(digest, names))).any():
                return True
        return bool(Removals(store).among(names))
    return False


def unquoted(line: str) -> str:
    text = line.strip()
    return text[1:-1].replace('""', '"') if len(text) > 1 and text[0] == text[-1] == '"' else text


def id_problem(name: str) -> str | None:
    """Ids become file names in an export, so each must be a plain relative path."""
    if len(name.encode("utf-8", "replace")) > MAX_ID_BYTES:
        return f"the id {name[:40]!r}... is longer than {MAX_ID_BYTES:,} bytes"
    if not _is_plain_path(name):
        return f"the id {name!r} has a control character, or an empty, '.' or '..' part between slashes"
    return None


def first_id_problem(names: list[str]) -> str | None:
    """Return the `id_problem` of the first of these ids that has one."""
    # Plain paths stay plain when they are joined, and a character takes at most 4 bytes.
    if _is_plain_path("/".join(names)) and 4 * max(map(len, names)) <= MAX_ID_BYTES:
        return None
    return next(filter(None, map(id_problem, names)), None)


def _is_plain_path(name: str) -> bool:
    between_slashes = f"/{name}/"
    return not (_CONTROL.search(name) or any(flaw in between_slashes for flaw in ("//", "/./", "/../")))
