"""What a command costs from start to exit, as a multiple of `python -c "import torch"`, and its peak memory.

    python -m benchmarks.startup [--repeats 3] [--model clip-vit-b32 --model siglip-b16] [--wrong-calls]

A search is the first after `extract`. Commands take turns, and each one's median is shown. The files are in the page
cache.
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.options import new_parser

QUERY_LIMIT, WRONG_CALL_LIMIT = 1.5, 0.4
_BASELINE = "import torch"

# Each command that takes a store and a model, with its other required arguments.
_COMMANDS = (
    "search x",
    "locate x",
    "index",
    "rerank run.txt --topics topics.txt --out new.txt",
    "fuse --out fusion.json",
    "train laff --annotations captions.json --out head",
    "eval retrieval --annotations captions.json",
    "eval moments --annotations moments.json",
    "export --out rows",
    "caption --out captions.jsonl",
    "remove x",
    "compact",
)
WRONG_CALLS = (
    *(f"{command} --store nope" for command in ("serve", "info", "verify", "caption --out captions.jsonl")),
    *(f"{command} --store nope --model x" for command in _COMMANDS if not command.startswith("caption")),
    *(f"{command} --store store --model nope" for command in (*_COMMANDS, "extract .")),
    "search x --store store --nope",
    "search x --store store --pool nope",
    "search x --store store --top 0",
    "search --store store",
    "embed nope.jpg --store store --out vectors.npy",
    "export --store store --format moment-detr --out nope",
    "train nope --store store --annotations captions.json --out head",
    "import nope --store store --model x",
    "eval trec --qrels nope --run nope",
    "models pull nope",
    "run nope.yaml",
    "demo nope",
)
"""Calls to make in a folder that has a `store`, and nothing named `nope`."""


def measured(arguments: list[str], folder: Path, should_fail: bool) -> tuple[float, float]:
    """Run Python with these arguments, and return its seconds and its peak resident memory in MiB."""
    began = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, *arguments], cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if bool(process.returncode) != should_fail:
        raise SystemExit(f"{' '.join(arguments)} exited with {process.returncode}")
    return time.perf_counter() - began, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def make_store(folder: Path, models: list[str]) -> None:
    """Extract four drawn clips with each model, in another process, since a child inherits our peak memory."""
    code = """if True:
        import pathlib, sys, framebank
        from framebank.jobs import demo
        for number, paint in enumerate(demo.SCENES.values()):
            demo._write_clip(pathlib.Path(f"{number}.mp4"), paint)
        framebank.extract(sorted(pathlib.Path().glob("*.mp4")), "extracted", model=sys.argv[1:], frames=1)
    """
    subprocess.run([sys.executable, "-c", code, *models], cwd=folder, check=True)


def print_start_ups(models: list[str], repeats: int, wrong_calls: Sequence[str]) -> None:
    calls = {f"search dog --store store --model {model}": QUERY_LIMIT for model in models}
    calls |= dict.fromkeys(wrong_calls, WRONG_CALL_LIMIT)
    runs: dict[str, list[tuple[float, float]]] = {call: [] for call in (_BASELINE, *calls)}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        make_store(folder, models)
        for repeat in range(1 + repeats):
            # Each search is its feature's first, and finds nothing that an earlier one derived.
            shutil.rmtree(folder / "store", ignore_errors=True)
            shutil.copytree(folder / "extracted", folder / "store")
            for call, results in runs.items():
                is_wrong = call in WRONG_CALLS
                if repeat or not is_wrong:  # the first round only warms the caches
                    arguments = ["-c", call] if call == _BASELINE else ["-m", "framebank", *call.split()]
                    results.append(measured(arguments, folder, is_wrong))
    seconds = {call: statistics.median(run[0] for run in results[-repeats:]) for call, results in runs.items()}
    print("seconds  ratio  limit  peak MiB  command")
    for call, results in runs.items():
        ratio, limit = seconds[call] / seconds[_BASELINE], calls.get(call, 1)
        verdict = "  MISSED" if ratio > limit else ""
        print(
            f"{seconds[call]:7.2f}  {ratio:5.2f}  {limit:5.1f}  {max(run[1] for run in results):8.0f}  {call}{verdict}"
        )


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--model", action="append")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--wrong-calls", action="store_true", help="Also time calls that are refused.")
    options = parser.parse_args()
    models = options.model or ["clip-vit-b32", "siglip-b16"]
    print_start_ups(models, options.repeats, WRONG_CALLS if options.wrong_calls else ())


if __name__ == "__main__":
    main()
