"""A warm search of a store in a bucket against a local one, with 50 ms added to each request.

    python -m benchmarks.bucket_store [--videos 20000] [--shards 4] [--repeats 7] [--model clip-vit-b32]

The bucket is moto's, behind a proxy that delays and counts requests. The searches take turns, and each one's median is
shown. The ratio leaves out the time of one listing, which is measured by itself.
"""

import logging
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from moto.server import ThreadedMotoServer

import framebank
from benchmarks.buckets import LATENCY_SECONDS, use_endpoint
from benchmarks.options import new_parser
from benchmarks.timing import seconds_of
from framebank.pipeline.remote import objects
from tests.buckets import Proxy, make_bucket, upload
from tests.stores import fill

LIMIT = 1.2
_ROWS_PER_VIDEO = 15
_WAYS = ("exact", "indexed")


def make_store(store: Path, model: str, videos: int, shards: int) -> None:
    dim = next(card["dim"] for card in framebank.models() if card["name"] == model)
    random = np.random.default_rng(0)
    for shard in range(shards):
        rows = random.standard_normal((videos // shards, _ROWS_PER_VIDEO, dim), np.float32)
        fill(store, model, {f"{shard}-{number}": values for number, values in enumerate(rows)})


def in_process(store: str) -> object:
    return framebank.search("a dog runs", store)


def as_command(store: str) -> object:
    command = [sys.executable, "-m", "framebank", "search", "a dog runs", "--store", store]
    return subprocess.run(command, check=True, capture_output=True).stdout


def compare(name: str, search: Callable[[str], object], local: str, remote: str, proxy: Proxy, repeats: int) -> None:
    if search(remote) != search(local):
        raise SystemExit("the two stores give different hits")
    calls = (lambda: search(local), lambda: list(objects.listing(remote)), lambda: search(remote))
    seconds: list[list[float]] = [[], [], []]
    for _ in range(repeats):
        for call, times in zip(calls, seconds, strict=True):
            proxy.reset()
            times.append(seconds_of(call))
    on_disk, listing, in_bucket = map(statistics.median, seconds)
    ratio = (in_bucket - listing) / on_disk
    verdict = "  MISSED" if ratio > LIMIT else ""
    print(f"{on_disk:7.3f}  {in_bucket:8.3f}  {listing:9.3f}  {ratio:5.2f}  {len(proxy.requests):8}  {name}{verdict}")


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--videos", type=int, default=20_000)
    parser.add_argument("--shards", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--model", default="clip-vit-b32")
    parser.add_argument("--commands", nargs="*", choices=_WAYS, default=_WAYS, help="which also run as commands")
    options = parser.parse_args()
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    with tempfile.TemporaryDirectory() as scratch, Proxy(endpoint) as proxy:
        use_endpoint(proxy.url)
        local, remote = f"{scratch}/store", f"{make_bucket(endpoint)}/store"
        framebank.pull(options.model)
        make_store(Path(local), options.model, options.videos, options.shards)
        # The weights stay where they are, and only the store's cache is new.
        cache_home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        os.environ.setdefault("HF_HOME", f"{cache_home}/huggingface")
        os.environ["XDG_CACHE_HOME"] = scratch
        print(f"local s  bucket s  listing s  ratio  requests  search (the limit is {LIMIT})")
        for way in _WAYS:
            if way == "indexed":
                framebank.build_index(local, over="videos")
            proxy.latency = 0
            upload(*((local, remote) if way == "exact" else (f"{local}/derived", f"{remote}/derived")))
            proxy.latency = LATENCY_SECONDS
            compare(f"{way}, in Python", in_process, local, remote, proxy, options.repeats)
            if way in options.commands:
                compare(f"{way}, as a command", as_command, local, remote, proxy, (options.repeats + 1) // 2)
    server.stop()


if __name__ == "__main__":
    main()
