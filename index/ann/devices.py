"""Searching one FAISS index, on a GPU if faiss-gpu is installed and the index suits it."""

import itertools
import logging
import math
import threading
from typing import Any, NamedTuple

import faiss
import numpy as np

from framebank.system import nvidia
from framebank.system.threads import limit_faiss_threads

log = logging.getLogger("framebank")

# FAISS's limit on a GPU, for results and for lists visited.
GPU_LIMIT = 2048
MAX_GPU_OVERHEAD = 1.5
"""An index that would take more than this many times its bytes stays on the CPU."""
SCRATCH_BYTES = 256 << 20
# The scratch, and as much again for cuBLAS and FAISS's kernels.
_BYTES_TO_START = 4 * SCRATCH_BYTES
# faiss-gpu's wheel has code from this compute capability on.
_LEAST_CAPABILITY = 70
# On a GPU, a list's codes are padded to whole blocks of vectors, and its codes and ids are an allocation each.
_GPU_BLOCK, _GPU_ALLOCATION = 32, 512
_ID_BYTES = 8
# Two of the fast scan's implementations. The first gives each query one thread, and takes its lists in the given order.
_A_THREAD_EACH, _THREADS_SHARE_LISTS = 11, 15
# Up to this many queries then share one pass over a list. It is what FAISS's other ways of scanning take.
_QUERIES_SHARE_A_LIST = 11
# One thread scans fewer bytes sooner than several have started and merged their results.
_BYTES_FOR_THREADS = 16 << 20
# FAISS's GPU resources must not be used by two threads at once.
_gpu_lock = threading.Lock()
gpu_resources: dict[int, Any] = {}
"""FAISS's resources by the number of their GPU, or None for a GPU that is tried no more."""

Neighbours = tuple[np.ndarray, np.ndarray]
"""Scores and ids, as queries x results, best first. Missing results have the id -1."""


class Visit(NamedTuple):
    """Queries, the lists that each one visits, and its scores for their centroids."""

    queries: np.ndarray
    lists: np.ndarray
    scores: np.ndarray

    def take(self, queries: slice, lists: slice) -> "Visit":
        return Visit(self.queries[queries], self.lists[queries, lists], self.scores[queries, lists])


def gpu_count() -> int:
    """Count the GPUs that FAISS can use, from the first up to one that it cannot. CUDA lists the fastest first.

    FAISS aborts the process on a driver that does not start, and on a GPU that it has no code for, so it is asked last.
    """
    if not hasattr(faiss, "StandardGpuResources"):
        return 0
    capabilities = nvidia.survey().capabilities
    count = next(number for number in itertools.count() if capabilities.get(f"cuda:{number}", 0) < _LEAST_CAPABILITY)
    return count and min(count, int(faiss.get_num_gpus()))


def check_room(number: int) -> None:
    """Raise MemoryError if a GPU is too full for FAISS to start on it, where FAISS might abort the process."""
    if (free_bytes := nvidia.free_bytes(f"cuda:{number}")) < _BYTES_TO_START:
        raise MemoryError(f"only {free_bytes >> 20} MiB of the memory of cuda:{number} are free")


def to_gpu(index: faiss.Index, number: int) -> faiss.Index | None:
    """Copy an index to the GPU with this number, or return None if a copy to it has failed before.

    Resources that could not get their scratch memory crash the process when they are used again.
    """
    is_first_use = number not in gpu_resources
    resources, gpu_resources[number] = gpu_resources.get(number), None
    if is_first_use:
        check_room(number)
        resources = faiss.StandardGpuResources()
        # By default FAISS sets aside up to 1.5 GiB. Twice the scratch leaves room for the results and for merging them.
        resources.setTempMemory(2 * SCRATCH_BYTES)
    if resources is None:
        return None
    copy = faiss.index_cpu_to_gpu(resources, number, index)
    gpu_resources[number] = resources
    return copy


def cpu_and_gpu_bytes(index: faiss.Index) -> tuple[int, int]:
    """Return what an IVF index with scalar codes takes in memory, and what FAISS allocates for it on a GPU."""
    sizes = np.array([index.invlists.list_size(number) for number in range(index.nlist)])
    allocations = np.r_[np.ceil(sizes / _GPU_BLOCK) * _GPU_BLOCK * index.code_size, sizes * _ID_BYTES]
    centroid_bytes = index.nlist * index.d * 4
    on_gpu = int(np.ceil(allocations / _GPU_ALLOCATION).sum()) * _GPU_ALLOCATION
    return index.ntotal * (index.code_size + _ID_BYTES) + centroid_bytes, on_gpu + centroid_bytes


def warn_of_gpu(error: Exception, consequence: str) -> None:
    """Say that FAISS failed on a GPU, which is mostly for lack of memory, and what happens instead."""
    log.warning("FAISS failed on the GPU, so %s on the CPU: %s", consequence, " ".join(str(error).split())[-200:])


class DeviceIndex:
    """An index on the CPU, and a copy of it on one GPU if that works. The GPUs take turns by `number`."""

    def __init__(self, index: faiss.Index, number: int = 0) -> None:
        self.index, self.on_gpu = index, None
        self._list_bytes = index.ntotal * index.code_size / index.nlist
        if isinstance(index, faiss.IndexIVFFastScan):
            index.qbs2 = _QUERIES_SHARE_A_LIST
        if not (gpus := gpu_count()) or not isinstance(index, faiss.IndexIVFScalarQuantizer):
            return
        cpu_bytes, gpu_bytes = cpu_and_gpu_bytes(index)
        # Only a sub-index with few vectors in each list is that wasteful, and a CPU searches it quickly.
        if gpu_bytes <= MAX_GPU_OVERHEAD * cpu_bytes:
            try:
                with _gpu_lock:
                    self.on_gpu = to_gpu(index, number % gpus)
            except (RuntimeError, MemoryError) as error:
                warn_of_gpu(error, "its share of the index stays")

    def takes_threads(self, queries: int, lists: int) -> bool:
        """Tell whether a search of so many lists for each query is worth several threads."""
        return queries > 1 or lists * self._list_bytes > _BYTES_FOR_THREADS

    def search(self, visit: Visit, count: int, selector: faiss.IDSelector | None = None) -> Neighbours:
        """Return each query's best `count` vectors in its lists. Only the CPU can apply a selector."""
        limit_faiss_threads()
        if self.on_gpu is not None and selector is None:
            try:
                with _gpu_lock:
                    if self.on_gpu is not None and (found := _search_gpu(self.on_gpu, visit, count)):
                        return found
            except (RuntimeError, MemoryError) as error:
                self.on_gpu = None
                warn_of_gpu(error, "a part of the index is now searched")
        if isinstance(self.index, faiss.IndexIVFFastScan):
            self.index.implem = _THREADS_SHARE_LISTS if self.takes_threads(*visit.lists.shape) else _A_THREAD_EACH
        return _search(self.index, visit, count, selector)


def _search_gpu(index: faiss.Index, visit: Visit, count: int) -> Neighbours | None:
    """Search within a GPU's limits and scratch memory, or return None if the limits may have cut off a result.

    For more lists or results than one search takes, the lists are dealt into several searches.
    """
    lists, each = visit.lists.shape[1], min(count, GPU_LIMIT)
    # Twice the places, since the results do not fall evenly.
    hands = max(math.ceil(lists / GPU_LIMIT), 1 if count == each else math.ceil(2 * count / each))
    if hands > lists:
        return None
    # For each query and list, FAISS keeps a score and an id for each result, and the centroid.
    batch = max(1, SCRATCH_BYTES // (math.ceil(lists / hands) * (12 * each + 4 * index.d)))
    batches = [slice(first, first + batch) for first in range(0, len(visit.queries), batch)]
    found = [
        [_search(index, visit.take(queries, slice(n, None, hands)), each) for n in range(hands)] for queries in batches
    ]
    scores, ids = np.block([[s for s, _ in row] for row in found]), np.block([[i for _, i in row] for row in found])
    best = np.argsort(-scores, axis=1, kind="stable")[:, :count]
    best_scores, lasts = np.take_along_axis(scores, best, 1), slice(each - 1, None, each)
    # A search whose last result made the cut may hold more that would.
    if each < count and ((ids[:, lasts] >= 0) & (scores[:, lasts] >= best_scores[:, -1:])).any():
        return None
    return best_scores, np.take_along_axis(ids, best, 1)


def _search(index: faiss.Index, visit: Visit, count: int, selector: faiss.IDSelector | None = None) -> Neighbours:
    queries, lists, list_scores = map(np.ascontiguousarray, visit, ("f4", "i8", "f4"))
    scores, ids = np.empty((len(queries), count), "f4"), np.empty((len(queries), count), "i8")
    pointers = map(faiss.swig_ptr, (lists, list_scores, scores, ids))
    # The wrapper of this call, `search_preassigned`, takes no parameters.
    parameters = faiss.SearchParametersIVF(nprobe=lists.shape[1], sel=selector)
    index.search_preassigned_c(len(queries), faiss.swig_ptr(queries), count, *pointers, False, parameters)
    return scores, ids
