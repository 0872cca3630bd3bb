"""The server over a million synthetic vectors: python -m benchmarks.serve [--vectors N] [--scratch DIR]"""

import argparse
import http.client
import itertools
import json
import re
import subprocess
import sys
import tempfile
import time
import urllib.parse
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import faiss
import numpy as np
import psutil

import framebank
from benchmarks.vectors import grown_store, real_queries
from framebank.index.ann.recipe import with_kind
from framebank.index.scoring.windows import unit_length
from framebank.index.search.library import Library

_CLIENTS, _SECONDS, _TOP = 32, 60, 24

Asking = Callable[[http.client.HTTPConnection, str], bool]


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


def latency(ask: Asking, store: Path, port: int, texts: list[str]) -> None:
    """The bare call is the one that the server makes: the same lists, and as many candidates."""
    space, connection = Library(store).feature_space(None), http.client.HTTPConnection("127.0.0.1", port)
    index, seconds = space.searcher().index, []
    effort = index.manifest.efforts["text"]
    for text in texts * 2:
        times = [time.perf_counter()]
        query = unit_length(space.encode_texts([text])).numpy()
        times.append(time.perf_counter())
        projected = with_kind(query, "text") @ index.projection.for_queries
        index.parts[0].index.search(projected, effort.candidates, params=faiss.SearchParametersIVF(nprobe=effort.lists))
        times.append(time.perf_counter())
        # Idle OpenMP threads spin for a while, and would take a core from the other process.
        time.sleep(0.05)
        began = time.perf_counter()
        assert ask(connection, text)
        seconds.append([*np.diff(times), time.perf_counter() - began])
        time.sleep(0.05)
    encoder, bare, served = 1000 * np.median(seconds[len(texts) :], axis=0)
    print(
        f"text encoder {encoder:.1f} ms, FAISS {bare:.1f} ms, served {served:.1f} ms: {served / (encoder + bare):.2f}x"
    )


def load(ask: Asking, server: psutil.Popen, port: int, texts: list[str]) -> None:
    """The first client always only fills its grid, which shows how long the others' work makes a visitor wait."""
    until, memory = time.monotonic() + _SECONDS, []

    def client(number: int) -> list[bool]:
        connection, own = http.client.HTTPConnection("127.0.0.1", port), itertools.cycle(texts[number::_CLIENTS])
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
    parser.add_argument("--vectors", type=int, default=1_000_000)
    parser.add_argument("--scratch", type=Path, default=Path(tempfile.gettempdir(), "framebank-benchmarks"))
    options = parser.parse_args()
    store, texts = grown_store(options.scratch, options.vectors), real_queries()
    framebank.build_index(store)
    command = [sys.executable, "-m", "framebank", "serve", "--store", store, "--port", "0"]
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = next(int(found[1]) for line in server.stderr if (found := re.search(r"http://.*:(\d+)/", line)))
            for ask in (search, fill_grid, fill_and_mark_grid):
                print(f"{ask.__name__}:")
                latency(ask, store, port, texts[::2])
                load(ask, server, port, texts)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
