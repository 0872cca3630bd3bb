"""How many threads torch, the C kernel and FAISS take. Importing this imports neither library.

Both libraries count the host's cores, of which a container or a batch job may have only a few. OpenMP keeps its count
for each thread that calls it, so a limit is set wherever work begins, and not once for the process.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

from framebank.system.resources import usable_cores

# Reading the cgroups takes as long as a small search.
_cores = functools.cache(usable_cores)


def torch_threads() -> int:
    """Limit torch to the usable cores, and return its number of threads, which the C kernel takes too."""
    import torch

    if (threads := torch.get_num_threads()) > _cores():
        torch.set_num_threads(threads := _cores())
    return threads


def limit_faiss_threads() -> None:
    """Limit the calling thread's work in FAISS to the usable cores."""
    import faiss

    if faiss.omp_get_max_threads() > _cores():
        faiss.omp_set_num_threads(_cores())


@contextmanager
def one_torch_thread() -> Iterator[None]:
    """Limit torch to one thread. Its threads spin while they wait for each other, which is slow on a busy machine."""
    import torch

    threads = torch_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
