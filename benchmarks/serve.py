"""`locate` against a search, and the server against the encoder plus FAISS.

python -m benchmarks.serve [--store DIR | --vectors N] [--load] [--cpu]
"""

import argparse
import functools
import http.client
import itertools
import json
import re
import subprocess
import sys
import tempfile
import time
import urllib.parse
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import faiss
import numpy as np
import psutil

import framebank
from benchmarks.vectors import grown_store, real_queries, unseen_queries
from framebank.index.ann.devices import PlacedIndex
from framebank.index.scoring.vectors import unit_length
from framebank.index.search.library import Library

_CLIENTS, _SECONDS, _TOP = 32, 60, 24
_WARMING_TEXTS = 4

Asking = Callable[[http.client.HTTPConnection, str], bool]
Clock = Callable[[], float]


def get(connection: http.client.HTTPConnection, route: str, **parameters: object) -> Any:
    """Return the API's answer, or None if it is an error."""
    connection.request("GET", f"/api/{route}?{urllib.parse.urlencode(parameters, doseq=True)}")
    response = connection.getresponse()
    body = response.read()
    return json.loads(body) if response.status == 200 else None


def search(connection: http.client.HTTPConnection, text: str) -> bool:
    """Ask as a program does, and tell whether that succeeded."""
    return bool(get(connection, "search", q=text, top=_TOP))


def fill_grid(connection: http.client.HTTPConnection, text: str) -> bool:
    """Ask as the page does before it shows its cards."""
    return bool(get(connection, "results", q=text, top=_TOP))


def fill_and_mark_grid(connection: http.client.HTTPConnection, text: str) -> bool:
    """Ask as the page does for its cards and then for their matching moments."""
    results = get(connection, "results", q=text, top=_TOP)
    return bool(results and get(connection, "moments", q=text, video=sorted({hit["video"] for hit in results["hits"]})))


def answered(ask: Asking, connection: http.client.HTTPConnection, text: str) -> None:
    assert ask(connection, text)


def milliseconds(calls: Sequence[Callable[[str], object]], texts: list[str], clock: Clock) -> np.ndarray:
    """Return the median time of each call. They take turns, after a few texts that are not timed."""
    seconds = np.zeros((len(texts), len(calls)))
    for (row, text), (column, call) in itertools.product(enumerate(texts), enumerate(calls)):
        began = clock()
        call(text)
        seconds[row, column] = clock() - began
    return 1000 * np.median(seconds[_WARMING_TEXTS:], axis=0)


def locating(store: Path, texts: list[str], clock: Clock) -> None:
    with framebank.open(store) as handle:
        searched, located = milliseconds([handle.search, handle.locate], texts, clock)
    print(f"search {searched:.1f} ms, locate {located:.1f} ms: {located / searched:.2f}x", flush=True)


def bare_calls(store: Path, texts: list[str], clock: Clock) -> float:
    """Return the milliseconds of the text encoder and of the FAISS call that a search for the page's hits makes.

    Where a search does without an index, that is a call of flat FAISS over the rows.
    """
    space, calls, search = Library(store, is_long_lived=True).feature_space(None), {}, PlacedIndex.search
    for text in texts:
        with mock.patch.object(PlacedIndex, "search", autospec=True, side_effect=search) as spy:
            space.best(space.encode([text]), _TOP, "blend", None, exact=False)
        calls[text] = [functools.partial(search, *call.args) for call in spy.call_args_list]
    if not (is_indexed := all(calls.values())):
        flat = faiss.IndexFlatIP(space.dim)
        for block in space.feature.blocks():
            flat.add(unit_length(block.rows.features.reshape(-1, space.dim)))
        calls = {text: [functools.partial(flat.search, space.encode([text]).vectors, _TOP)] for text in texts}
    [encoder] = milliseconds([lambda text: space.encode([text])], texts, clock)
    [bare] = milliseconds([lambda text: [call() for call in calls[text]]], texts, clock)
    print(f"text encoder {encoder:.1f} ms, {'indexed' if is_indexed else 'flat'} FAISS {bare:.1f} ms", flush=True)
    return encoder + bare


def load(ask: Asking, server: psutil.Popen, port: int, texts: list[str]) -> None:
    """The first client always only fills its grid, which shows how long the others' work makes a visitor wait."""
    until, memory = time.monotonic() + _SECONDS, []

    def client(number: int) -> list[bool]:
        connection, own = http.client.HTTPConnection("127.0.0.1", port), itertools.cycle(texts[number::_CLIENTS])
        # No two are the same, or the server would remember them.
        own = (f"{text} {count}" for count, text in enumerate(own))
        in_time = itertools.takewhile(lambda _: time.monotonic() < until, own)
        return [(ask if number else fill_grid)(connection, text) for text in in_time]

    with ThreadPoolExecutor(_CLIENTS) as threads:
        running = threads.map(client, range(_CLIENTS))
        for _ in range(6):
            time.sleep(_SECONDS / 6)
            memory.append(server.memory_info().rss >> 20)
        first, *others = running
    successes = list(itertools.chain(first, *others))
    print(f"{_CLIENTS} clients for {_SECONDS} s: {len(successes) / _SECONDS:.0f} queries a second, ", end="")
    print(f"{successes.count(False)} errors, {_SECONDS / len(first):.2f} s for a grid; MiB every 10 s: {memory}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", type=Path, help="a store of CLIP's rows, in place of the synthetic one")
    parser.add_argument("--vectors", type=int, default=1_000_000)
    parser.add_argument("--scratch", type=Path, default=Path(tempfile.gettempdir(), "framebank-benchmarks"))
    parser.add_argument("--load", action="store_true", help=f"also have {_CLIENTS} clients ask for {_SECONDS} s")
    parser.add_argument("--cpu", action="store_true", help="count CPU time, as on a busy machine")
    options = parser.parse_args()
    store, texts = options.store or grown_store(options.scratch, options.vectors), real_queries()
    if not options.store:
        framebank.build_index(store)
    # The server remembers recent texts, so each kind of request has texts of its own.
    timed, own_clock = unseen_queries(), time.process_time if options.cpu else time.perf_counter
    locating(store, timed[::5], own_clock)
    bare = bare_calls(store, timed[::5], own_clock)
    command = [sys.executable, "-m", "framebank", "serve", "--store", store, "--port", "0"]
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = next(int(found[1]) for line in server.stderr if (found := re.search(r"http://.*:(\d+)/", line)))
            # Linux names the CPU clock of another process so; psutil's times have steps of 10 ms.
            clock = functools.partial(time.clock_gettime, ~server.pid << 3 | 2) if options.cpu else own_clock
            for number, ask in enumerate((search, fill_grid, fill_and_mark_grid)):
                asking = functools.partial(answered, ask, http.client.HTTPConnection("127.0.0.1", port))
                [served] = milliseconds([asking], timed[number::5], clock)
                print(f"{ask.__name__}: {served:.1f} ms, {served / bare:.2f}x the encoder plus FAISS", flush=True)
            for ask in (search, fill_grid, fill_and_mark_grid) if options.load else ():
                print(f"{ask.__name__}: ", end="")
                load(ask, server, port, texts)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
