"""Searching one FAISS index, on the GPUs if faiss-gpu is installed and the index's type runs there."""

from concurrent.futures import ThreadPoolExecutor

import faiss
import numpy as np

# FAISS's limit on a GPU, for results and for lists visited.
GPU_LIMIT = 2048
# Together they give 32,768 results, which is the top 5,000 with candidates to spare.
_SLICES = 16
# The fast scan otherwise gives each query one thread.
_THREADS_SHARE_LISTS = 15


def gpu_count() -> int:
    return int(faiss.get_num_gpus())


def to_gpu(index: faiss.Index, number: int) -> faiss.Index:
    if number not in _resources:
        _resources[number] = faiss.StandardGpuResources()
    return faiss.index_cpu_to_gpu(_resources[number], number, index)


_resources: dict[int, object] = {}


class Placed:
    """On GPUs the vectors are dealt out into slices, each of which gives at most `GPU_LIMIT` results."""

    def __init__(self, index: faiss.Index) -> None:
        self.index = index
        if isinstance(index, faiss.IndexIVFFastScan):
            index.implem = _THREADS_SHARE_LISTS
        self._slices: list[list[faiss.Index]] = []
        if (gpus := gpu_count()) and isinstance(index, faiss.IndexIVFScalarQuantizer):
            count = -(-_SLICES // gpus) * gpus
            self._slices = [[] for _ in range(gpus)]
            empty = faiss.clone_index(index)
            empty.reset()
            for number in range(count):
                own = faiss.clone_index(empty)
                index.copy_subset_to(own, faiss.InvertedLists.SUBSET_TYPE_ID_MOD, count, number)
                self._slices[number % gpus].append(to_gpu(own, number % gpus))

    def search(self, queries: np.ndarray, count: int, lists: int) -> tuple[np.ndarray, np.ndarray]:
        """Scores and ids, best first. An id of -1 fills up."""
        if not self._slices or lists > GPU_LIMIT:
            return _search(self.index, queries, count, lists)
        each = min(count, GPU_LIMIT)
        with ThreadPoolExecutor(len(self._slices)) as threads:
            found = threads.map(lambda own: [_search(index, queries, each, lists) for index in own], self._slices)
            results = [result for own in found for result in own]
        scores, ids = merged(results, count)
        # A slice whose last result made the cut may hold more that would.
        if each < count and any(((own[:, -1] >= 0) & (last[:, -1] >= scores[:, -1])).any() for last, own in results):
            return _search(self.index, queries, count, lists)
        return scores, ids


def _search(index: faiss.Index, queries: np.ndarray, count: int, lists: int) -> tuple[np.ndarray, np.ndarray]:
    return index.search(queries, count, params=faiss.SearchParametersIVF(nprobe=lists))


def merged(results: list[tuple[np.ndarray, np.ndarray]], count: int) -> tuple[np.ndarray, np.ndarray]:
    if len(results) == 1:
        return results[0]
    scores, ids = (np.concatenate(side, axis=1) for side in zip(*results, strict=True))
    best = np.argsort(-scores, axis=1, kind="stable")[:, :count]
    return np.take_along_axis(scores, best, 1), np.take_along_axis(ids, best, 1)
