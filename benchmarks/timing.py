"""Timing a call, once or repeatedly."""

import time
from collections.abc import Callable


def seconds_of(work: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    """Return how long one call of `work` takes."""
    began = clock()
    work()
    return clock() - began


def repeated_rate(work: Callable[[], int], seconds: float, clock: Callable[[], float] = time.perf_counter) -> float:
    """Repeat `work`, which returns how many items it did, for at least `seconds`, and return the items a second."""
    import torch

    with torch.inference_mode():
        began = clock()
        item_count = work()
        while clock() - began < seconds:
            item_count += work()
    return item_count / (clock() - began)
