"""Opening a feature of many shards and removing its videos, against the first release.

python -m benchmarks.upkeep [--shards N]
"""

import shutil
import tempfile
from pathlib import Path

from benchmarks.options import new_parser
from tests import released

_VIDEOS_PER_SHARD = 100
# The first release runs this, so the imports are of its modules.
_WRITE = """
import os, sys
import numpy as np
from framebank.pipeline.store.entries import Entry, Identity, Kind, Rows, digest
from framebank.pipeline.store.shard import write_shard
from framebank.pipeline.store.spec import FeatureSpec, Sampling
from framebank.pipeline.store.store import Label, Store

os.fsync = lambda _: None
store, shards, videos = sys.argv[1], *map(int, sys.argv[2:])
spec = FeatureSpec("zeros", "", Sampling("fps", 1.0))
folder = Store(store, create=True).claim(Label(spec)).folder
rows = Rows(np.zeros((1, 64), np.float16), np.zeros(1), np.ones(1))
for shard in range(shards):
    identities = (Identity(f"v{n}", digest(f"v{n}"), 1) for n in range(shard * videos, (shard + 1) * videos))
    entries = [Entry(Kind.ROWS, 1, one, f"/videos/{one.id}.mp4", rows=rows, total_rows=1) for one in identities]
    write_shard(folder, spec, entries, "benchmark")
"""
_TIMED = """
import sys, time
from framebank import remove
from framebank.pipeline.store.store import Store

store, videos = sys.argv[1], int(sys.argv[2])
ids, began = [f"v{{n}}" for n in range(videos)], time.perf_counter()
assert {} == videos
print(time.perf_counter() - began)
"""
_OPEN, _REMOVE = _TIMED.format("len(Store(store).feature())"), _TIMED.format("remove(store, ids)")


def _output(code_folder: Path, script: str, *arguments: object) -> str:
    ran = released.python(code_folder, "-P", "-c", script, *arguments)
    assert ran.returncode == 0, ran.stderr
    return ran.stdout


def _report(what: str, before_seconds: float, seconds: float) -> None:
    print(f"| {what} | {before_seconds:.2f} | {seconds:.2f} | {before_seconds / seconds:.1f} |", flush=True)


def _opening_and_removing(scratch: Path, shards: int) -> None:
    (release := scratch / "release").mkdir()
    released.unpack(released.FORMAT_1, release)
    old, new, now, videos = scratch / "old", scratch / "new", Path(__file__).parents[1], shards * _VIDEOS_PER_SHARD
    _output(release, _WRITE, old, shards, _VIDEOS_PER_SHARD)
    shutil.copytree(old, new)

    def least_seconds(code_folder: Path, script: str, store: Path, runs: int = 1) -> float:
        return min(float(_output(code_folder, script, store, videos)) for _ in range(runs))

    before = least_seconds(release, _OPEN, old, runs=2)
    _report(f"open {shards:,} shards, the first time", before, least_seconds(now, _OPEN, new))
    _report("and again", before, least_seconds(now, _OPEN, new, runs=2))
    _report(f"remove {videos:,} videos", least_seconds(release, _REMOVE, old), least_seconds(now, _REMOVE, new))


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--shards", type=int, default=2000)
    shards = parser.parse_args().shards
    print(f"| | {released.FORMAT_1}, s | now, s | times as fast |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        _opening_and_removing(Path(scratch), shards)


if __name__ == "__main__":
    main()
