"""An index on disk: a manifest that names immutable folders. Replacing the manifest is the one step of a build."""

import io
import json
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from typing import Any

import faiss
import numpy as np
import xxhash
from safetensors.numpy import load, save

from framebank.errors import FramebankError
from framebank.index.ann import mapped_lists
from framebank.pipeline.store.entries import DIGEST_MASK, digest
from framebank.pipeline.store.paths import StorePath

MANIFEST = "index.json"
_INDEX, _LISTS, _ARRAYS, _CHECKSUMS = "index.faiss", "lists.bin", "arrays.safetensors", "checksums.json"
_CHECKED_AT_ONCE = 1 << 20
_VERSION = 1
_ABANDONED_SECONDS = 24 * 3600


class Unusable(FramebankError):
    """An index is absent, damaged or of another version. Nothing is lost, since it can be built again."""


@dataclass
class Effort:
    """What a search spends for its first 100 hits, and the recall@100 that was measured with it."""

    lists: int
    candidates: int
    recall: float


@dataclass
class Manifest:
    """The content of index.json: how an index was made, and which folders hold it.

    `per_row` is true if it has a vector for each row, and false if for each window. `budget` is the memory in bytes
    that the user allowed, or 0 if they set no limit.
    """

    spec: str
    pool: str
    per_row: bool
    factory: str
    budget: int
    trained: str
    """The folder of the projection, the bank and the empty index."""
    trained_on_rows: int
    tuned_on_rows: int = 0
    parts: list[str] = field(default_factory=list)
    efforts: dict[str, Effort] = field(default_factory=dict)
    """By the kind of query: `text` or `picture`."""
    bank: str = ""
    """The version of the bank whose penalties it holds, if any."""
    over: str = "auto"
    """The level that the user asked for, which a new training keeps."""
    retired: list[str] = field(default_factory=list)
    """Folders that only the index before this one used."""
    version: int = _VERSION

    @classmethod
    def read(cls, folder: StorePath) -> "Manifest":
        """Read the manifest in an index's folder, or raise `Unusable`."""
        with _reading(folder):
            values = json.loads((folder / MANIFEST).read_bytes())
            if values["version"] != _VERSION:
                raise ValueError("it is of another version")
            values["efforts"] = {kind: Effort(**effort) for kind, effort in values["efforts"].items()}
            return cls(**values)

    def publish(self, folder: StorePath, replacing: "Manifest | None") -> None:
        """Make this the current index. Delete what the replaced one had retired, and what dead builds have left.

        The replaced index stays until the next build: on NFS, deleting a file kills a process that has it mapped.
        """
        used = {self.trained, *self.parts}
        self.retired = sorted({replacing.trained, *replacing.parts} - used) if replacing else []
        (folder / MANIFEST).publish(json.dumps(asdict(self), indent=2).encode())
        expired = replacing.retired if replacing else []
        for name in set(folder.names()) - used - set(self.retired):
            # Another build may be cleaning up too, and what stays behind does no harm.
            with suppress(OSError, FramebankError):
                if (folder / name).is_dir() and (name in expired or _is_abandoned(folder / name)):
                    (folder / name).delete_folder()

    def size_bytes(self, folder: StorePath) -> int:
        """Return the size of the parts' files together."""
        return sum(part_bytes(folder / part) for part in self.parts)


@dataclass
class Contents:
    """Which units a part holds. A vector's id in FAISS is its unit's position here."""

    origins: np.ndarray
    generations: np.ndarray
    """Per video, the version of its rows that was indexed."""
    videos: np.ndarray
    """Per unit from here on: its video's position in `origins`."""
    firsts: np.ndarray
    """The number of its first row within its video."""
    counts: np.ndarray
    """The number of its rows."""
    checks: np.ndarray
    """See `unit_checks`."""
    windows: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))
    """The number of its windows. This and `penalties` are empty in an index without a bank."""
    penalties: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))
    """Per window."""

    @classmethod
    def empty(cls) -> "Contents":
        """Return the contents of a part with no videos."""
        return cls(*(np.zeros(0, dtype) for dtype in ("i8", "i8", "i4", "i4", "i4", "u4")))

    @classmethod
    def joined(cls, parts: "list[Contents]") -> "Contents":
        """Concatenate the contents of several parts, renumbering their videos."""
        columns = {name: np.concatenate([vars(part)[name] for part in parts]) for name in vars(parts[0])}
        earlier_videos = np.cumsum([0, *(len(part.origins) for part in parts[:-1])])
        columns["videos"] += np.repeat(earlier_videos, [len(part.videos) for part in parts]).astype(np.int32)
        return cls(**columns)


def unit_checks(features: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Sum the bits of each unit's rows, to notice damage where they are read without their entry's checksum."""
    return np.add.reduceat(features.view(np.uint16).sum(1, dtype=np.uint32), bounds[:-1], dtype=np.uint32)


def write_folder(folder: StorePath, kind: str, index: faiss.Index, arrays: dict[str, np.ndarray]) -> str:
    """Write a FAISS index, its arrays and their checksums into a new subfolder, and return its name.

    A fast-scan index is left empty.
    """
    name, vectors = f"{kind}-{secrets.token_hex(6)}", index.ntotal
    files: dict[str, bytes | memoryview] = {}
    if vectors and isinstance(index, faiss.IndexIVFFastScan):
        files[_LISTS] = mapped_lists.taken_out(index)
    files |= {_INDEX: faiss.serialize_index(index).data, _ARRAYS: save(arrays)}
    files[_CHECKSUMS] = json.dumps({file: digest(data) for file, data in files.items()} | {"vectors": vectors}).encode()
    (folder / name).publish_folder(files)
    return name


def _is_abandoned(folder: StorePath) -> bool:
    """Tell whether a folder's files are too old to belong to a build that is still running."""
    written_ns = [(folder / name).modified_ns() for name in folder.names()]
    return bool(written_ns) and time.time() - max(written_ns) / 1e9 > _ABANDONED_SECONDS


def read_index(folder: StorePath, in_memory: bool = False) -> faiss.Index:
    """Read the FAISS index that `write_folder` wrote, or raise `Unusable`.

    Unless `in_memory`, a fast-scan index's lists are memory-mapped, and it can only be searched.
    """
    with _reading(folder):
        index: Any = faiss.deserialize_index(np.frombuffer(_checked(folder, _INDEX), np.uint8))
        if checksum := _checksums(folder).get(_LISTS):
            with _opened(folder / _LISTS, checksum) as file:
                (mapped_lists.read_into if in_memory else mapped_lists.map_into)(index, file)
        return index


def read_arrays(folder: StorePath) -> dict[str, np.ndarray]:
    """Read the arrays that `write_folder` wrote, or raise `Unusable`."""
    with _reading(folder):
        return load(_checked(folder, _ARRAYS))


def check_index(folder: StorePath) -> None:
    """Raise `Unusable` where `read_index` would find damage, without loading the index."""
    with _reading(folder):
        checksums = _checksums(folder)
        for name in (_INDEX, _LISTS) if _LISTS in checksums else (_INDEX,):
            _opened(folder / name, checksums[name]).close()


def vector_count(folder: StorePath) -> int:
    """Return the number of vectors in a part. Only one of the first release has to be loaded for that."""
    with _reading(folder):
        return int(_checksums(folder).get("vectors") or read_index(folder).ntotal)


def part_bytes(folder: StorePath) -> int:
    """Return the size of a part's files together."""
    return sum((folder / name).size_bytes() for name in folder.names())


def _checksums(folder: StorePath) -> dict[str, int]:
    return dict(json.loads((folder / _CHECKSUMS).read_bytes()))


def _checked(folder: StorePath, name: str) -> bytes:
    """Read a file and verify its checksum."""
    data = (folder / name).read_bytes()
    if digest(data) != _checksums(folder)[name]:
        raise ValueError(f"{name} does not match its checksum")
    return data


def _opened(path: StorePath, checksum: int) -> io.FileIO:
    """Open a file and verify its checksum, a piece at a time. A bucket's file is tried once more past the cache."""
    for _ in range(2):
        file, state = path.open_raw(), xxhash.xxh3_64()
        while piece := file.read(_CHECKED_AT_ONCE):
            state.update(piece)
        if state.intdigest() & DIGEST_MASK == checksum:
            return file
        file.close()
        path.drop_copy()
    raise ValueError(f"{path.name} does not match its checksum")


@contextmanager
def _reading(path: StorePath) -> Iterator[None]:
    """Turn any failure to read an index into `Unusable`."""
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError, RuntimeError) as error:
        raise Unusable(f"{path}: the index cannot be used ({error}); `framebank index` makes it anew") from error
