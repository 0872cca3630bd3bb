"""The one rule for what a user asks a command to write.

A command replaces only a file of the kind that it writes, and never one of its inputs. It declares the kind with a
test of a file's content, calls `check_output` before any work, and writes with `write_output` or `published_output`:

    def _is_shot_table(path: Path) -> bool:
        return begins_with(path, b"video,shot,start,end\\r\\n")

    SHOT_TABLE = OutputKind("a table of shots", _is_shot_table, suffixes=(".csv",))

    check_output(out, SHOT_TABLE, inputs=[*manifests, ids])
    ...
    write_output(out, data)

A kind's test is strict: it passes what the command writes, and as little else as it can. It may be a closure, such as
one that asks a store whether each line is an id. An output appears whole or not at all, so whatever a killed command
leaves behind passes the test, and the same command goes on.
"""

import fnmatch
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from framebank.arguments import StrPath
from framebank.errors import FramebankError, UsageError
from framebank.pipeline.store.backends.bucket import BucketPath
from framebank.pipeline.store.backends.paths import scheme_of
from framebank.pipeline.store.format.entries import digest
from framebank.pipeline.store.store import DERIVED, Store
from framebank.system.atomic import published

# A feature's folder is known by its label or, if that is lost, by its shards.
_SIGNS_OF_A_STORE = ("[!.]*@*/feature.json", "[!.]*@*/????????T??????Z-*.h5")


@dataclass(frozen=True)
class OutputKind:
    """A kind of file or folder that a command writes."""

    name: str
    """With its article, for messages."""
    recognises: Callable[[Path], bool]
    """Tells by the content whether a path that is not empty is of this kind. Any exception counts as no."""
    suffixes: tuple[str, ...] = ()
    """In lower case. If there are any, the output's name must end in one."""
    is_folder: bool = False


def check_output(out: StrPath, kind: OutputKind, *, inputs: Iterable[object] = (), store: Store | None = None) -> None:
    """Raise unless `out` can be written, and is absent, empty, or of this kind and none of the inputs.

    `inputs` are the call's arguments that can name a file, as they were given: a path, None, or `ids` in any form.
    The videos and stills of `store` are inputs too, so a command that writes videos or pictures must give it.
    """
    path = Path(out)
    if scheme := scheme_of(out):
        raise UsageError(
            f"this output must be a local path, not a {scheme}:// URL; only export and transcript write to a bucket"
        )
    if kind.suffixes and path.suffix.lower() not in kind.suffixes:
        raise UsageError(f"{out}: the name of {kind.name} must end in {' or '.join(kind.suffixes)}")
    _check_place(path)
    if not path.exists():
        return
    if path.is_dir() != kind.is_folder:
        found, wanted = ("file", "folder") if kind.is_folder else ("folder", "file")
        raise UsageError(f"{out}: is a {found}, and {kind.name} is a {wanted}; choose another name")
    for file in _files_among(inputs):
        if _is_or_holds(path, file):
            raise UsageError(f"{out}: {'holds' if kind.is_folder else 'is'} the input {file}; choose another name")
    if store and (video := _video_stored_from(path, store)):
        raise FramebankError(f"{out}: exists, and is the file of the stored video {video!r}; choose another name")
    if not _is_replaceable(path, kind):
        state = "is not empty" if kind.is_folder else "exists"
        raise FramebankError(
            f"{out}: {state}, and is not {kind.name} that framebank wrote; move it away, or choose another name"
        )


def check_distinct(*outs: StrPath | None) -> None:
    """Refuse one path for two outputs of a call."""
    paths = [os.path.realpath(out) for out in outs if out]
    if repeated := [path for path in paths if paths.count(path) > 1]:
        raise UsageError(f"{repeated[0]}: is named for two outputs")


@contextmanager
def published_output(out: StrPath) -> Iterator[Path]:
    """Yield a temporary name to write a checked output under. If `out` is a link, the file it leads to is replaced."""
    path = Path(os.path.realpath(out) if os.path.islink(out) else out)
    with published(path) as temporary:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary


def write_output(out: StrPath, data: bytes | memoryview) -> None:
    """Write a checked output whole, and make its folder if needed."""
    with published_output(out) as temporary:
        temporary.write_bytes(data)


def begins_with(path: Path, start: bytes) -> bool:
    """Tell whether a file's first bytes are these."""
    with path.open("rb") as file:
        return file.read(len(start)) == start


def is_empty(path: Path) -> bool:
    """Tell whether a file or folder holds nothing, as `mktemp` leaves it. Any output may take its place."""
    return not (any(path.iterdir()) if path.is_dir() else path.stat().st_size)


def check_bucket_output(out: BucketPath) -> None:
    """Refuse a place in a bucket that lies in a folder that a store manages."""
    folder = out
    while (store := folder.parent) != folder:
        if "@" in folder.name or folder.name == DERIVED:
            for feature in fnmatch.filter(store.names(), "[!.]*@*"):
                files = [f"{feature}/{name}" for name in (store / feature).names()]
                if any(fnmatch.filter(files, sign) for sign in _SIGNS_OF_A_STORE):
                    raise FramebankError(f"{out}: the store {store} manages {folder.name}; write somewhere else")
        folder = store


def _check_place(path: Path) -> None:
    """Refuse a device or a pipe, a path in a folder that a store manages, and one that cannot be written."""
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise FramebankError(f"{path}: is neither a file nor a folder; choose another name")
    # A feature's folder may be a link to another disk, and the path may lead through a link into a store.
    real = Path(os.path.realpath(path))
    for spelling in (Path(os.path.abspath(path)), real):
        for folder in (spelling, *spelling.parents):
            is_managed_name = "@" in folder.name or folder.name == DERIVED
            if is_managed_name and any(any(folder.parent.glob(sign)) for sign in _SIGNS_OF_A_STORE):
                raise FramebankError(f"{path}: the store {folder.parent} manages {folder.name}; write somewhere else")
    folder = real if real.is_dir() else next(parent for parent in real.parents if parent.exists())
    if not folder.is_dir():
        raise FramebankError(f"{path}: cannot be written: {folder} is not a folder")
    if not all(os.access(place, os.W_OK) for place in (folder, real) if place.exists()):
        raise FramebankError(f"{path}: cannot be written: read-only")


def _files_among(inputs: Iterable[object]) -> Iterator[Path]:
    """Yield the paths among a call's arguments. A string in a list is an id, and `-` is standard input."""
    for given in inputs:
        if isinstance(given, str | os.PathLike):
            yield Path("/dev/stdin" if os.fspath(given) == "-" else given)
        elif isinstance(given, Collection):
            yield from _files_among(item for item in given if isinstance(item, os.PathLike))


def _is_or_holds(path: Path, file: Path) -> bool:
    """Tell whether `file` is `path` or lies below it, whatever links and spellings lead to the two."""
    with suppress(OSError, ValueError):  # an absent input is the command's to report
        return any(path.samefile(place) for place in (file, *Path(os.path.realpath(file)).parents))
    return False


def _video_stored_from(path: Path, store: Store) -> str | None:
    """Return the id of a stored video whose file is `path`, if there is one."""
    size, name_digest = path.stat().st_size, digest(os.path.abspath(path))
    for feature in store.extracted_features:
        # The size finds a file that was stored under another spelling, and the name one that has changed since.
        places = feature.entries[feature.catalogue.locations]
        for number in np.flatnonzero((places["size"] == size) | (places["source_digest"] == name_digest)).tolist():
            if (entry := feature.location(number)) and _is_or_holds(path, Path(entry.source)):
                return entry.identity.id
    return None


def _is_replaceable(path: Path, kind: OutputKind) -> bool:
    try:
        return is_empty(path) or kind.recognises(path)
    except Exception:  # a file of another kind fails in any layer of this kind's reader
        return False
