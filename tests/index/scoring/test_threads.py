"""Searches keep to the cores of a batch job, where the libraries would take all of the host's."""

import os
import subprocess
import sys

import pytest

import framebank
from tests.stores import fill, scenes

WORK = """
import sys, threading
import faiss, numpy as np, torch
import framebank
from framebank.index.ann import costs

costs.chosen_parameters = lambda description, kind, work, is_loaded: costs.scaled_parameters(description, kind, work)

def report(call):
    before = faiss.omp_get_max_threads()
    call()
    print(before, faiss.omp_get_max_threads(), torch.get_num_threads())

for call in (
    lambda: framebank.search(np.ones(64), "store"),
    lambda: framebank.duplicates("store"),
    lambda: framebank.build_index("store", rebuild=True),
):
    thread = threading.Thread(target=report, args=[call])
    thread.start()
    thread.join()
"""


@pytest.mark.slow
def test_every_thread_that_searches_or_indexes_keeps_to_the_jobs_cores(here):
    fill("store", "plain", scenes(40, 3))
    framebank.build_index("store")
    environment = os.environ | {"OMP_NUM_THREADS": "3", "MKL_NUM_THREADS": "3", "SLURM_CPUS_ON_NODE": "1"}
    lines = subprocess.check_output([sys.executable, "-c", WORK], env=environment, text=True).splitlines()
    assert [line.split()[1:] for line in lines] == [["1", "1"]] * 3
    assert int(lines[0].split()[0]) > 1
