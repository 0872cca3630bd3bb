"""The index on GPUs. Without one, CPU indexes that keep a GPU's limits stand in."""

import faiss
import numpy as np
import pytest
import torch

import framebank
from framebank.index.ann import devices, recipe
from framebank.index.ann.devices import DeviceIndex, Visit
from framebank.index.search.library import Library
from framebank.system import nvidia
from tests.indexes import use_the_index
from tests.jobs.nvidia_driver import install_driver
from tests.stores import fill, scenes

pytestmark = pytest.mark.usefixtures("here")
needs_faiss_gpu = pytest.mark.skipif(not hasattr(faiss, "StandardGpuResources"), reason="faiss-gpu is not installed")

OUT_OF_MEMORY = RuntimeError("Error: 'err == cudaSuccess' failed: StandardGpuResources: alloc fail (out of memory [2])")
ABORT = AssertionError("FAISS would end the process here")


class GpuLikeIndex:
    """Wraps a CPU index, counts searches, and refuses those that a GPU index would refuse or run out of memory on."""

    def __init__(self, index):
        self._index, self.d, self.searches = index, index.d, 0

    def search_preassigned_c(self, queries, vectors, count, *arguments):
        parameters = arguments[-1]
        assert max(count, parameters.nprobe) <= devices.GPU_LIMIT
        assert queries * parameters.nprobe * (12 * count + 4 * self.d) <= devices.SCRATCH_BYTES
        assert parameters.sel is None
        self.searches += 1
        self._index.search_preassigned_c(queries, vectors, count, *arguments)


@pytest.fixture
def gpus(monkeypatch):
    """Pretend that there are three GPUs, and return the number of the one that each index was copied to."""
    numbers, kmeans = [], faiss.Kmeans
    monkeypatch.setattr(devices, "gpu_count", lambda: 3)
    monkeypatch.setattr(nvidia, "free_bytes", lambda device: 16 << 30)
    monkeypatch.setattr(devices, "to_gpu", lambda index, number: numbers.append(number) or GpuLikeIndex(index))
    monkeypatch.setattr(faiss, "Kmeans", lambda *arguments, gpu, **options: kmeans(*arguments, **options))
    return numbers


def random_index(count, dim, lists):
    vectors = np.random.default_rng(0).standard_normal((count, dim), np.float32)
    return index_of(vectors, lists), vectors


def index_of(vectors, lists):
    every_direction = np.eye(vectors.shape[1], dtype=np.float32)
    index = recipe.trained(recipe.IndexRecipe(vectors.shape[1], lists, "SQ4"), vectors[:40_000], every_direction)
    recipe.add(index, recipe.Sorter(index, every_direction)(vectors))
    return index


def visiting(index, queries, lists):
    scores, numbers = index.quantizer.search(queries, lists)
    return Visit(queries, numbers, scores)


def plain_scores(index, queries, count, lists):
    return index.search(queries, count, params=faiss.SearchParametersIVF(nprobe=lists))[0]


def raising(error):
    def call(*_, **__):
        raise error

    return call


@pytest.mark.parametrize(
    ("limit", "count", "lists", "searches"),
    [(2048, 100, 16, 1), (256, 1000, 64, 8), (16, 10, 64, 4), (8, 1000, 64, 0)],
    ids=["within the limit", "more results", "more lists", "too many results"],
)
def test_a_gpu_gives_what_the_cpu_does(gpus, monkeypatch, limit, count, lists, searches):
    index, vectors = random_index(8000, 64, 64)
    monkeypatch.setattr(devices, "GPU_LIMIT", limit)
    placed = DeviceIndex(index)
    scores, _ = placed.search(visiting(index, vectors[:3], lists), count)
    np.testing.assert_allclose(scores, plain_scores(index, vectors[:3], count, lists), atol=1e-4)
    assert placed.on_gpu.searches == searches


def test_results_that_one_search_cuts_off_are_found_on_the_cpu(gpus, monkeypatch):
    index, vectors = random_index(8000, 64, 4)
    monkeypatch.setattr(devices, "GPU_LIMIT", 50)
    visit = visiting(index, vectors[:1], 4)
    visit.scores[0, 0] += 1000  # so all the best are in one list
    assert (DeviceIndex(index).search(visit, 100)[0] > 500).all()


def test_many_queries_go_in_batches(gpus, monkeypatch):
    index, vectors = random_index(8000, 64, 64)
    monkeypatch.setattr(devices, "SCRATCH_BYTES", 30 * 16 * (12 * 100 + 4 * 64))
    placed = DeviceIndex(index)
    scores, _ = placed.search(visiting(index, vectors[:100], 16), 100)
    np.testing.assert_allclose(scores, plain_scores(index, vectors[:100], 100, 16), atol=1e-4)
    assert placed.on_gpu.searches == 4


def test_each_subindex_is_copied_once_unless_padding_would_swell_it(gpus):
    full, sparse = random_index(8000, 64, 64)[0], random_index(300, 64, 64)[0]
    subindexes = [DeviceIndex(index, number) for number, index in enumerate([full, full, full, full, sparse])]
    assert gpus == [0, 1, 2, 0]
    assert subindexes[-1].on_gpu is None


def test_the_bytes_on_a_gpu_count_its_padding():
    index = index_of(np.eye(33, 384, dtype=np.float32), 1)
    assert devices.cpu_and_gpu_bytes(index) == (33 * 200 + 1536, 64 * 192 + 512 + 1536)


@pytest.mark.parametrize("failing", ["copy", "search"])
def test_a_gpu_that_runs_out_of_memory_leaves_the_search_to_the_cpu(gpus, monkeypatch, caplog, failing):
    index, vectors = random_index(8000, 64, 64)
    owner, name = (devices, "to_gpu") if failing == "copy" else (GpuLikeIndex, "search_preassigned_c")
    monkeypatch.setattr(owner, name, raising(OUT_OF_MEMORY))
    placed = DeviceIndex(index)
    for _ in range(2):
        scores, _ = placed.search(visiting(index, vectors[:3], 16), 100)
        np.testing.assert_allclose(scores, plain_scores(index, vectors[:3], 100, 16), atol=1e-4)
    (notice,) = caplog.messages
    assert "on the CPU" in notice
    assert "out of memory" in notice


@pytest.mark.parametrize(("free_bytes", "error"), [(16 << 30, OUT_OF_MEMORY), (100 << 20, ABORT)])
def test_a_gpu_that_runs_out_of_memory_leaves_the_training_to_the_cpu(monkeypatch, caplog, free_bytes, error):
    expected = random_index(1000, 16, 8)[0]
    monkeypatch.setattr(devices, "gpu_count", lambda: 2)
    monkeypatch.setattr(nvidia, "free_bytes", lambda device: free_bytes)
    monkeypatch.setattr(faiss, "index_cpu_to_all_gpus", raising(error))
    index = random_index(1000, 16, 8)[0]
    np.testing.assert_array_equal(index.quantizer.reconstruct_n(0, 8), expected.quantizer.reconstruct_n(0, 8))
    assert "trained on the CPU" in caplog.text


class Resources:
    """FAISS's, which stay marked as ready when they could not get their scratch memory."""

    has_failed = False

    def setTempMemory(self, size):
        pass


@pytest.fixture
def faiss_gpu(monkeypatch):
    monkeypatch.setattr(faiss, "StandardGpuResources", Resources, raising=False)
    monkeypatch.setattr(devices, "gpu_resources", {})


@pytest.mark.parametrize("free_bytes", [16 << 30, 100 << 20], ids=["filled meanwhile", "full from the start"])
def test_a_gpu_that_faiss_cannot_start_on_is_tried_no_more(faiss_gpu, monkeypatch, caplog, free_bytes):
    def copy(resources, number, index):
        if resources.has_failed or nvidia.free_bytes(f"cuda:{number}") < 200 << 20:
            raise ABORT
        if number == 0:
            resources.has_failed = True
            raise OUT_OF_MEMORY
        return GpuLikeIndex(index)

    index = random_index(8000, 64, 64)[0]
    monkeypatch.setattr(devices, "gpu_count", lambda: 2)
    monkeypatch.setattr(nvidia, "free_bytes", {"cuda:0": free_bytes, "cuda:1": 16 << 30}.get)
    monkeypatch.setattr(faiss, "index_cpu_to_gpu", copy, raising=False)
    assert [DeviceIndex(index, number).on_gpu is not None for number in range(4)] == [False, True, False, True]
    assert len(caplog.messages) == 1


@pytest.mark.parametrize(
    ("machine", "count"),
    [
        ({"status": 802}, 0),
        ({"status": 803}, 0),
        ({"status": 804}, 0),
        ({"capabilities": [61], "torch_cuda": "12.6"}, 0),
        ({"capabilities": [86, 70, 61], "torch_cuda": "12.6"}, 2),
        ({"capabilities": [90, 90, 90]}, 3),
    ],
)
def test_faiss_is_kept_from_a_driver_or_a_gpu_that_it_would_abort_on(faiss_gpu, monkeypatch, machine, count):
    install_driver(monkeypatch, **machine)
    monkeypatch.setattr(faiss, "get_num_gpus", raising(ABORT) if "status" in machine else lambda: 3)
    assert devices.gpu_count() == count


def assert_finds_the_exact_hits(top, ids=None):
    texts = [f"a man {number} running" for number in range(6)]
    found, exact = (Library("store").ranker(exact=exact).search(texts, top, ids) for exact in (False, True))
    shared = [len({hit.id for hit in one} & {hit.id for hit in other}) for one, other in zip(found, exact, strict=True)]
    assert np.mean(shared) >= 0.98 * top


@pytest.mark.gpu
@needs_faiss_gpu
def test_an_index_from_the_gpus_gives_the_top_5000_there_and_on_a_cpu(monkeypatch, caplog):
    use_the_index(monkeypatch)
    fill("store", "words", videos := scenes(20_000, 12), rows_per_shot=1)
    monkeypatch.setattr(devices, "MAX_GPU_OVERHEAD", 10)  # these codes are short
    assert "SQ4" in framebank.build_index("store")["type"]
    assert Library("store").feature_space(None).searcher().index.subindexes[0].faiss_index.on_gpu is not None
    assert_finds_the_exact_hits(5000)
    assert_finds_the_exact_hits(100, list(videos)[::2])
    assert "FAISS failed" not in caplog.text
    monkeypatch.setattr(devices, "gpu_count", lambda: 0)
    assert_finds_the_exact_hits(5000)


@pytest.mark.gpu
@needs_faiss_gpu
def test_a_subindex_takes_little_more_than_its_bytes_and_a_thousand_queries_take_none(caplog):
    """Other processes must leave the GPU alone, so scripts/gpu.sh runs this by itself."""
    index, vectors = random_index(500_000, 384, 4096)
    visit = visiting(index, vectors[:1000], 2048)
    # The first use loads FAISS's kernels and sets its scratch memory aside.
    first = DeviceIndex(index)
    first.search(visit.take(slice(1), slice(None)), 2048)
    free_bytes = torch.cuda.mem_get_info(0)[0]
    placed = DeviceIndex(index)
    scores, _ = placed.search(visit, 2048)
    assert placed.on_gpu is not None
    assert not caplog.messages
    assert free_bytes - torch.cuda.mem_get_info(0)[0] <= 1.5 * devices.cpu_and_gpu_bytes(index)[0]
    np.testing.assert_allclose(scores[-3:], plain_scores(index, vectors[997:1000], 2048, 2048), atol=1e-2)
