"""Choosing an index's type, and training it.

Texts lie far from the frames. So vectors and queries are first mapped into a space in which both have the same
covariance, which is where codes of a given length cause the least error in a typical query's scores.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import faiss
import numpy as np
import torch
from faiss.contrib.ivf_tools import add_preassigned

from framebank.errors import FramebankError
from framebank.index.ann import devices
from framebank.index.scoring.vectors import unit_length
from framebank.spelling import option
from framebank.system.threads import limit_faiss_threads

FLAT_UP_TO = 20_000
"""So few vectors go into a single list, in fp16."""
_MIN_CODE_BYTES = 16
_MAX_CODE_BYTES = 256
# A vector's id and list, at most one video's record, and about what fills its list's last block up.
OVERHEAD_BYTES = 8 + 2 + 12 + 10
# Real queries are unlike any sample, so beside the sample's weight of 1, this much is shared among all directions.
_UNFORESEEN = 0.25
# Lists are formed by the main directions alone, which is faster and also makes a query need fewer of them.
_DIM_OF_LISTS = 96
_TYPICAL_QUERIES = 32
_RESIDUALS_TO_TRAIN_ON = 4096
_ENCODED_AT_ONCE = 256


@dataclass(frozen=True)
class IndexRecipe:
    """The type of a FAISS index: its width, its number of inverted lists, and how it codes a vector."""

    dim: int
    """After the projection."""
    lists: int
    codec: str

    @property
    def factory(self) -> str:
        """The description that `faiss.index_factory` takes."""
        return f"IVF{self.lists},{self.codec}"

    @property
    def sample_size(self) -> int:
        """The number of vectors to train on."""
        return max(FLAT_UP_TO, 20 * self.lists)


def fits(vector_count: int, dim: int, budget_bytes: int) -> bool:
    """Tell whether this many vectors fit the budget with codes of the usual length."""
    return vector_count * (_usual_code_bytes(dim) + OVERHEAD_BYTES) <= budget_bytes


def choose(vectors: int, dim: int, budget_bytes: int) -> IndexRecipe:
    """Choose the type of index for this many vectors, or raise if even the shortest codes exceed the budget."""
    affordable_code_bytes = budget_bytes // max(vectors, 1) - OVERHEAD_BYTES
    if affordable_code_bytes >= 2 * dim and (vectors <= FLAT_UP_TO or dim < 2 * _MIN_CODE_BYTES):
        return IndexRecipe(dim, 1, "SQfp16")
    if affordable_code_bytes < _MIN_CODE_BYTES:
        least_bytes = vectors * (_MIN_CODE_BYTES + OVERHEAD_BYTES)
        raise FramebankError(
            f"{vectors:,} vectors need at least {math.ceil(least_bytes / 2**20):,} MiB; raise {option('memory')}"
        )
    # A byte codes two dimensions, and codes are a multiple of eight bytes long.
    kept_dim = min(dim, 2 * (min(affordable_code_bytes, _usual_code_bytes(dim)) // 8 * 8))
    # The power of two nearest to 6 x the square root of the count, but with at least 48 vectors a list.
    lists = 1 << max(0, min(round(math.log2(vectors) / 2 + 2.6), int(math.log2(vectors / 48))))
    # Both are four bits a dimension. The fast scan is for CPUs only, and needs enough points to train on.
    return IndexRecipe(kept_dim, lists, "SQ4" if devices.gpu_count() or vectors < 1000 else f"PQ{kept_dim}x4fs")


def _usual_code_bytes(dim: int) -> int:
    return min(max(3 * dim // 8, min(dim // 2, 64), _MIN_CODE_BYTES), _MAX_CODE_BYTES)


@dataclass(frozen=True)
class Projection:
    """`(query @ for_queries) . ((vector - centre) @ for_vectors)` ranks as `query . vector` does."""

    centre: np.ndarray
    for_vectors: np.ndarray
    for_queries: np.ndarray
    for_lists: np.ndarray
    """Takes a projected vector to its main directions."""
    typical_queries: np.ndarray
    """Projected, at unit length."""

    @classmethod
    def fitted(cls, sample: np.ndarray, queries: np.ndarray, dim: int) -> "Projection":
        """Fit a projection to `dim` dimensions. The samples are of the vectors and of the queries."""
        centre, width = sample.mean(0), sample.shape[1]
        weights, directions = np.linalg.eigh(queries.T @ queries / len(queries) + _UNFORESEEN / width * np.eye(width))
        stretch = directions * np.sqrt(weights)
        centred = sample - centre
        variances, kept = np.linalg.eigh(stretch.T @ (centred.T @ centred) @ stretch)
        # The floor is for samples that span fewer directions than are kept.
        variances, kept = np.maximum(variances[-dim:] / (variances.mean() or 1), 1e-3), kept[:, -dim:]
        # A random turn gives each dimension, and so each code, the same share of the variance.
        rotation, balance = np.linalg.qr(np.random.default_rng(0).normal(size=(dim, dim)))[0], variances**0.25
        for_vectors = (stretch @ kept / balance) @ rotation
        for_queries = ((stretch / weights) @ kept * balance) @ rotation
        typical = unit_length(queries[:_TYPICAL_QUERIES] @ for_queries)
        arrays = centre, for_vectors, for_queries, rotation[-_DIM_OF_LISTS:].T, typical
        return cls(*(np.ascontiguousarray(values, np.float32) for values in arrays))

    def vectors(self, vectors: np.ndarray) -> np.ndarray:
        """Project stored vectors."""
        return (vectors - self.centre) @ self.for_vectors


class Sorted(NamedTuple):
    """Projected vectors, the list that each belongs in, and how each differs from that list's centroid."""

    vectors: np.ndarray
    lists: np.ndarray
    residuals: np.ndarray


class Sorter:
    """Assigns projected vectors to lists by distance, although a query visits the lists by inner product."""

    def __init__(self, index: faiss.Index, for_lists: np.ndarray) -> None:
        self._centroids, self._for_lists = index.quantizer.reconstruct_n(0, index.nlist), for_lists
        self._in_main_directions = self._centroids @ for_lists

    def __call__(self, vectors: np.ndarray) -> Sorted:
        lists = nearest(vectors @ self._for_lists, self._in_main_directions)
        return Sorted(vectors, lists, vectors - self._centroids[lists])


def nearest(points: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    """Return the number of each point's nearest centroid."""
    limit_faiss_threads()
    return faiss.knn(points, centroids, 1)[1][:, 0]


def trained(recipe: IndexRecipe, sample: np.ndarray, for_lists: np.ndarray) -> faiss.Index:
    """Train an empty index on a sample that is already projected, and in random order."""
    limit_faiss_threads()
    index: Any = faiss.index_factory(recipe.dim, recipe.factory, faiss.METRIC_INNER_PRODUCT)
    points = sample @ for_lists
    means = _centroids(points, recipe.lists, devices.gpu_count())
    lists, sums = nearest(points, means), torch.from_numpy(means @ for_lists.T)
    # A centroid is the mean of its vectors in all directions. The k-means centre counts as one, in case there are none.
    centroids = sums.index_add_(0, torch.from_numpy(lists), torch.from_numpy(sample)).numpy()
    index.quantizer.add(centroids / (1 + np.bincount(lists, minlength=recipe.lists)[:, None]))
    residuals = Sorter(index, for_lists)(sample[:_RESIDUALS_TO_TRAIN_ON] if hasattr(index, "pq") else sample).residuals
    if hasattr(index, "pq"):
        index.pq.cp.niter = 10
    index.by_residual = True
    index.train_encoder(len(residuals), faiss.swig_ptr(residuals), None)
    index.is_trained = True
    if hasattr(index, "pq"):
        faiss.copy_array_to_vector(np.sort(_levels(index)).ravel(), index.pq.centroids)
    return index


def _centroids(sample: np.ndarray, count: int, gpus: int) -> np.ndarray:
    """Cluster a sample on these many GPUs, or else on the CPU."""
    try:
        for number in range(gpus):
            devices.check_room(number)
        means = faiss.Kmeans(sample.shape[1], count, niter=4, seed=0, min_points_per_centroid=1, gpu=gpus)
        means.train(sample)
    except (RuntimeError, MemoryError) as error:
        if not gpus:
            raise
        devices.warn_of_gpu(error, "the index is trained")
        return _centroids(sample, count, 0)
    return means.centroids


def _levels(index: faiss.IndexIVFPQFastScan) -> np.ndarray:
    """Return the 16 values that each dimension's code can stand for. Training leaves them in ascending order."""
    return faiss.vector_to_array(index.pq.centroids).reshape(index.d, -1)


def codes_of(index: faiss.IndexIVFPQFastScan, residuals: np.ndarray) -> np.ndarray:
    """Encode residuals as `index.pq` does. With one dimension a code, that is counting the thresholds below each."""
    levels = _levels(index).T
    thresholds, numbers = np.ascontiguousarray(levels[1:] + levels[:-1]) / 2, np.zeros(residuals.shape, np.uint8)
    for first in range(0, len(residuals), _ENCODED_AT_ONCE):
        batch = slice(first, first + _ENCODED_AT_ONCE)
        for threshold in thresholds:
            numbers[batch] += (residuals[batch] > threshold).view(np.uint8)
    numbers = np.pad(numbers, ((0, 0), (0, index.d % 2)))
    return numbers[:, ::2] | numbers[:, 1::2] << 4


def add(index: faiss.IndexIVFScalarQuantizer, batch: Sorted) -> None:
    """Add vectors to an index with scalar codes. Their ids count on from those that it has."""
    add_preassigned(index, batch.vectors, batch.lists)
