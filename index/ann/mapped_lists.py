"""A fast-scan index's inverted lists as a file that can be memory-mapped.

FAISS's own `IO_FLAG_MMAP` and `IO_FLAG_MMAP_IFC` pass over these lists, and copy them into memory. But its search reads
any kind of list, so they are laid out as its `OnDiskInvertedLists` expects. Each list has its packed codes and then its
ids, both filled up to whole blocks, which keeps the codes aligned for SIMD. The lists' sizes end the file.
"""

import io
import os
import weakref
from typing import Any

import faiss
import numpy as np
import xxhash

from framebank.pipeline.sequences import bounds_of
from framebank.pipeline.store.format.entries import DIGEST_MASK
from framebank.system.cache import stamp_of

_ID_BYTES = 8
_CHECKED_AT_ONCE = 1 << 20


class ListsLayout:
    """Where the lists of a fast-scan index lie in its file, given their sizes."""

    def __init__(self, index: faiss.IndexIVFFastScan, sizes: np.ndarray) -> None:
        self.sizes, self.block, self.code_bytes = sizes.astype("<i8"), index.bbs, index.M2 // 2
        self.capacities = sizes + -sizes % self.block
        self.offsets = bounds_of(self.capacities * (self.code_bytes + _ID_BYTES))
        """The byte at which each list begins, and that at which the last one ends."""

    def split(self, data: np.ndarray, number: int) -> tuple[np.ndarray, np.ndarray]:
        """Return views of a list's blocks of codes and of its ids, given the list's bytes."""
        end = self.capacities[number] * self.code_bytes
        return data[:end].reshape(-1, self.block * self.code_bytes), data[end:].view("<i8")


class ListsFile:
    """The open file of a fast-scan index's lists. The index itself is stored empty."""

    def __init__(self, file: io.FileIO, checksum: int, index: faiss.IndexIVFFastScan) -> None:
        self._file, self._checksum, self._stamp = file, checksum, stamp_of(file.fileno())
        weakref.finalize(self, file.close)
        file.seek(-8 * index.nlist, os.SEEK_END)
        self.layout = ListsLayout(index, np.frombuffer(file.readall(), "<i8"))

    def has_changed(self) -> bool:
        """Tell whether the file's content has changed. Touching a page that it has lost would kill the process."""
        # The stamp also changes when the file is deleted, or when another process opens it in a bucket's cache.
        if (stamp := stamp_of(self._file.fileno())) != self._stamp and checksum_of(self._file) == self._checksum:
            self._stamp = stamp
        return stamp != self._stamp

    def read(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        """Return a list's blocks of codes, and its ids."""
        first, stop = self.layout.offsets[number : number + 2].tolist()
        return self.layout.split(np.frombuffer(os.pread(self._file.fileno(), stop - first, first), np.uint8), number)

    def map_into(self, index: faiss.IndexIVFFastScan) -> None:
        """Give the empty index these lists, for searching only. The file may then be deleted."""
        layout = self.layout
        # By its descriptor, so that what is mapped is the file that was checked.
        lists: Any = faiss.OnDiskInvertedLists(index.nlist, layout.code_bytes, f"/dev/fd/{self._file.fileno()}")
        lists.lists.clear()
        place = faiss.OnDiskOneList()
        for values in np.c_[layout.sizes, layout.capacities, layout.offsets[:-1]].tolist():
            place.size, place.capacity, place.offset = values
            lists.lists.push_back(place)
        lists.totsize, lists.read_only, lists.prefetch_nthread = self._stamp.size, True, 0
        lists.do_mmap()
        index.replace_invlists(lists, True)
        lists.this.disown()
        index.ntotal = int(layout.sizes.sum())


def laid_out(
    index: faiss.IndexIVFFastScan, earlier: ListsFile | None, lists: np.ndarray, codes: np.ndarray
) -> memoryview:
    """Return the bytes of a file with the vectors of an `earlier` one, and then these codes in these lists.

    FAISS's own `add` would choose the lists again, by all dimensions, and takes twenty times as long to encode.
    """
    before = earlier.layout.sizes if earlier else np.zeros(index.nlist, int)
    added = np.bincount(lists, minlength=index.nlist)
    layout, first_id = ListsLayout(index, before + added), before.sum()
    data = np.zeros(layout.offsets[-1] + layout.sizes.nbytes, np.uint8)
    data[-layout.sizes.nbytes :] = layout.sizes.view(np.uint8)
    packer: Any = faiss.downcast_InvertedLists(index.invlists).packer
    for number, new in enumerate(np.split(np.argsort(lists, kind="stable"), np.cumsum(added[:-1]))):
        blocks, ids = layout.split(data[layout.offsets[number] : layout.offsets[number + 1]], number)
        full, rest = divmod(int(before[number]), layout.block)
        unpacked = np.zeros((len(blocks) - full, layout.block, layout.code_bytes), np.uint8)
        if earlier and before[number]:
            old_blocks, old_ids = earlier.read(number)
            blocks[:full], ids[: len(old_ids)] = old_blocks[:full], old_ids
            if rest:
                packer.unpack_all(faiss.swig_ptr(old_blocks[full]), faiss.swig_ptr(unpacked[0]))
        unpacked.reshape(-1, layout.code_bytes)[rest : rest + len(new)] = codes[new]
        ids[before[number] : layout.sizes[number]] = first_id + new
        for source, block in zip(unpacked, blocks[full:], strict=True):
            packer.pack_all(faiss.swig_ptr(source), faiss.swig_ptr(block))
    return data.data


def checksum_of(file: io.FileIO) -> int:
    """Return the `digest` of a file, reading a block at a time."""
    state = xxhash.xxh3_64()
    file.seek(0)
    while block := file.read(_CHECKED_AT_ONCE):
        state.update(block)
    return state.intdigest() & DIGEST_MASK
