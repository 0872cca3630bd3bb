"""For tests that interfere with a running job."""

import time

import psutil

import framebank
from framebank.pipeline.store.store import Store
from tests.videos import numbers_in, write_video

BRISK = ("--model", "waiting", "--commit-seconds", 0.3, "--store", "store")


def write_collection(folder, count, seconds=6):
    """Returns the numbers that each video's rows must show."""
    for number in range(count):
        write_video(folder / f"{number:03}.mp4", 2 * seconds, rate=2, first=100 * number)
    return {f"{n:03}": list(range(100 * n + 1, 100 * n + 2 * seconds, 2)) for n in range(count)}


def stored(store):
    assert framebank.verify(store).problems == []
    units = [unit for block in Store(store).feature().blocks() for unit in block]
    assert len(units) == len({name for name, _, _ in units})
    return {name: numbers_in(rows.features) for name, _, rows in units}


def rows_on_disk(store):
    return sum(int(feature.entries["count"].sum()) for feature in Store(store, create=True).features)


def wait_until(condition, process=None, seconds=120):
    give_up_at = time.monotonic() + seconds
    while not (result := condition()):
        assert process is None or process.poll() is None, process.communicate()[1]
        assert time.monotonic() < give_up_at
        time.sleep(0.1)
    return result


def workers_of(process):
    def is_worker(child):
        try:
            return child.cmdline()[-1:] == ["framebank.jobs.runners.child"]
        except psutil.NoSuchProcess:
            return False

    return [child for child in psutil.Process(process.pid).children(recursive=True) if is_worker(child)]
