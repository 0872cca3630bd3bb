"""The folders of an index: a FAISS index, some arrays and their checksums in each."""

import io
import json
import secrets
from dataclasses import dataclass

import faiss
import numpy as np
from safetensors.numpy import load, save

from framebank.index.ann import mapped_lists
from framebank.index.ann.description import reading
from framebank.pipeline.store.backends.paths import StorePath
from framebank.pipeline.store.format.entries import digest

_INDEX, _LISTS, _ARRAYS, _CHECKSUMS = "index.faiss", "lists.bin", "arrays.safetensors", "checksums.json"


@dataclass
class SubindexContents:
    """What a sub-index holds. A vector's id in FAISS is its position among the vectors of all these videos."""

    versions: np.ndarray
    """Per video, as `Feature.versions`."""
    counts: np.ndarray
    """Per video, the number of its vectors."""
    lists: np.ndarray
    """Per vector, the list that it is in."""
    scatters: np.ndarray
    """Per list, the sum over its vectors of the square of how far a typical query scores each from the centroid."""

    @classmethod
    def empty(cls, lists: int) -> "SubindexContents":
        """Return the contents of a sub-index with no videos."""
        return cls(np.zeros(0, np.int64), np.zeros(0, np.int32), np.zeros(0, np.uint16), np.zeros(lists))

    @classmethod
    def read(cls, folder: StorePath) -> "SubindexContents":
        with reading(folder):
            return cls(**read_arrays(folder))

    @classmethod
    def joined(cls, batches: "list[SubindexContents]") -> "SubindexContents":
        *columns, scatters = zip(*(vars(batch).values() for batch in batches), strict=True)
        versions, counts, lists = map(np.concatenate, columns)
        return cls(versions, counts, lists, np.sum(scatters, 0))


def write_folder(
    folder: StorePath, kind: str, index: faiss.Index, arrays: dict[str, np.ndarray], lists: memoryview | None = None
) -> str:
    """Write a FAISS index, its arrays and their checksums into a new subfolder, and return its name.

    A fast-scan index is empty, and has its `lists` as `mapped_lists` lays them out.
    """
    name = f"{kind}-{secrets.token_hex(6)}"
    files: dict[str, bytes | memoryview] = {_INDEX: faiss.serialize_index(index).data, _ARRAYS: save(arrays)}
    files |= {_LISTS: lists} if lists else {}
    files[_CHECKSUMS] = json.dumps({file: digest(data) for file, data in files.items()}).encode()
    (folder / name).publish_folder(files)
    return name


def read_index(folder: StorePath) -> tuple[faiss.Index, mapped_lists.ListsFile | None]:
    """Read the FAISS index that `write_folder` wrote, and open the file of its lists if any, or raise `Unusable`."""
    with reading(folder):
        index = faiss.deserialize_index(np.frombuffer(_checked(folder, _INDEX), np.uint8))
        checksum = _checksums(folder).get(_LISTS)
        return index, mapped_lists.ListsFile(_opened(folder / _LISTS, checksum), checksum, index) if checksum else None


def read_arrays(folder: StorePath) -> dict[str, np.ndarray]:
    """Read the arrays that `write_folder` wrote, or raise `Unusable`."""
    with reading(folder):
        return load(_checked(folder, _ARRAYS))


def _checksums(folder: StorePath) -> dict[str, int]:
    return dict(json.loads((folder / _CHECKSUMS).read_bytes()))


def _checked(folder: StorePath, name: str) -> bytes:
    """Read a file and verify its checksum."""
    data = (folder / name).read_bytes()
    if digest(data) != _checksums(folder)[name]:
        raise ValueError(f"{name} does not match its checksum")
    return data


def _opened(path: StorePath, checksum: int) -> io.FileIO:
    """Open a file and verify its checksum. A bucket's file is tried once more past the cache."""
    for _ in range(2):
        if mapped_lists.checksum_of(file := path.open_raw()) == checksum:
            return file
        file.close()
        path.drop_copy()
    raise ValueError(f"{path.name} does not match its checksum")
