"""`locate` against a search, and the server against the encoder plus FAISS.

python -m benchmarks.serve [--store DIR | --vectors N] [--load] [--cpu]
"""

import functools
import http.client
import itertools
import json
import re
import subprocess
import sys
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
from benchmarks.options import new_parser
from benchmarks.vectors import grown_store, real_queries, unseen_queries
from framebank.index.ann.devices import DeviceIndex
from framebank.index.scoring.vectors import unit_length
from framebank.index.search.library import Library

_TOP = 24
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
    space, calls, search = Library(store, is_long_lived=True).feature_space(None), {}, DeviceIndex.search
    for text in texts:
        with mock.patch.object(DeviceIndex, "search", autospec=True, side_effect=search) as spy:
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


def load(ask: Asking, server: psutil.Popen, port: int, texts: list[str], clients: int, seconds: float) -> None:
    """Have many clients ask at once. The first only fills its grid, which shows how long a visitor then waits."""
    until, memory = time.monotonic() + seconds, []

    def client(number: int) -> list[bool]:
        connection = http.client.HTTPConnection("127.0.0.1", port)
        # No two texts are the same, or the server would remember the answer.
        endless = (f"{text} {count}" for count, text in enumerate(itertools.cycle(texts[number::clients])))
        in_time = itertools.takewhile(lambda _: time.monotonic() < until, endless)
        return [(ask if number else fill_grid)(connection, text) for text in in_time]

    with ThreadPoolExecutor(clients) as threads:
        running = threads.map(client, range(clients))
        for _ in range(6):
            time.sleep(seconds / 6)
            memory.append(server.memory_info().rss >> 20)
        first, *others = running
    successes = list(itertools.chain(first, *others))
    print(f"{clients} clients for {seconds:g} s: {len(successes) / seconds:.0f} queries a second, ", end="")
    print(f"{successes.count(False)} errors, {seconds / len(first):.2f} s for a grid; MiB over time: {memory}")


def main() -> None:
    parser = new_parser(__doc__, keeps_stores=True)
    parser.add_argument("--store", type=Path, help="a store of CLIP's rows, in place of the synthetic one")
    parser.add_argument("--vectors", type=int, default=1_000_000)
    parser.add_argument("--load", action="store_true", help="also have many clients ask at once")
    parser.add_argument("--clients", type=int, default=32, help="of the load")
    parser.add_argument("--seconds", type=float, default=60, help="of the load")
    parser.add_argument("--cpu", action="store_true", help="count CPU time, as on a busy machine")
    options = parser.parse_args()
    store, texts = options.store or grown_store(options.scratch, options.vectors), real_queries()
    if not options.store:
        framebank.build_index(store)
    # The server remembers recent texts, so each kind of request gets different texts.
    timed, local_clock = unseen_queries(), time.process_time if options.cpu else time.perf_counter
    locating(store, timed[::5], local_clock)
    bare = bare_calls(store, timed[::5], local_clock)
    command = [sys.executable, "-m", "framebank", "serve", "--store", store, "--port", "0"]
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = next(int(found[1]) for line in server.stderr if (found := re.search(r"http://.*:(\d+)/", line)))
            # This is Linux's id for the CPU clock of another process. psutil's times have steps of 10 ms.
            clock = functools.partial(time.clock_gettime, ~server.pid << 3 | 2) if options.cpu else local_clock
            for number, ask in enumerate((search, fill_grid, fill_and_mark_grid)):
                asking = functools.partial(answered, ask, http.client.HTTPConnection("127.0.0.1", port))
                [served] = milliseconds([asking], timed[number::5], clock)
                print(f"{ask.__name__}: {served:.1f} ms, {served / bare:.2f}x the encoder plus FAISS", flush=True)
            for ask in (search, fill_grid, fill_and_mark_grid) if options.load else ():
                print(f"{ask.__name__}: ", end="")
                load(ask, server, port, texts, options.clients, options.seconds)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
