"""Training data goes to disk where a job's memory is limited, however much the host has free."""

from pathlib import Path

import numpy as np
import pytest

import framebank
from framebank.heads.training.data import Arrays
from tests.heads.world import captioned, with_moments

ONE_MEBIBYTE = {
    "--mem": {"SLURM_MEM_PER_NODE": "1"},
    "--mem-per-cpu": {"SLURM_MEM_PER_CPU": "1", "SLURM_CPUS_ON_NODE": "1"},
}


@pytest.fixture
def allocated(monkeypatch):
    """The arrays that trainings have made."""
    arrays, zeros = [], Arrays.zeros

    def recorded_zeros(*arguments):
        arrays.append(zeros(*arguments))
        return arrays[-1]

    monkeypatch.setattr(Arrays, "zeros", recorded_zeros)
    return arrays


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "limit"), [("laff", "--mem"), ("mgqp", "--mem-per-cpu")])
def test_under_a_slurm_limit_the_data_spills_to_disk_and_gives_the_same_head(here, monkeypatch, allocated, kind, limit):
    if kind == "laff":
        captioned("store", here / "train.csv", count=250)
    else:
        with_moments("store", here / "train.csv", count=30)
    for name in ("SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU"):
        monkeypatch.delenv(name, raising=False)
    framebank.train(kind, "store", "train.csv", "unlimited", epochs=1, device="cpu")
    assert not any(isinstance(array, np.memmap) for array in allocated)

    allocated.clear()
    for name, value in ONE_MEBIBYTE[limit].items():
        monkeypatch.setenv(name, value)
    framebank.train(kind, "store", "train.csv", "limited", epochs=1, device="cpu")
    bytes_in_memory = sum(array.nbytes for array in allocated if not isinstance(array, np.memmap))
    assert 0 < bytes_in_memory <= (1 << 20) / 4 < sum(array.nbytes for array in allocated)
    assert Path("limited/head.safetensors").read_bytes() == Path("unlimited/head.safetensors").read_bytes()
