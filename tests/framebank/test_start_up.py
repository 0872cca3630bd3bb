"""What a command imports, which is what its start costs. benchmarks/startup.py has the times."""

import json
import subprocess
import sys

import numpy as np
import pytest

import framebank
from benchmarks.startup import WRONG_CALLS
from tests.videos import write_colours

# It runs the calls in turn, and prints for each its exit status and the packages that are imported by then.
RUN_CALLS = """
import json, sys
from framebank.cli import main
results = {}
for call in sys.argv[1:]:
    sys.argv[1:] = call.split()
    try:
        main()
    except SystemExit as stop:
        results[call] = stop.code, sorted({name.partition(".")[0] for name in sys.modules})
print(json.dumps(results))
"""


def run_calls(calls):
    done = subprocess.run([sys.executable, "-c", RUN_CALLS, *calls], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout.splitlines()[-1])
    assert list(results) == list(calls)
    return results


def import_rows(folder, model, dim):
    (folder / model).mkdir()
    np.save(folder / model / "v.npy", np.ones((2, dim), np.float32))
    framebank.import_features(folder / model, "store", model, fps=1)


@pytest.mark.slow
def test_a_wrong_call_imports_nothing_heavy(here):
    import_rows(here, "mine", 3)
    for call, (status, packages) in run_calls(WRONG_CALLS).items():
        assert status in (1, 2), call
        assert not {"torch", "faiss", "ray", "fastapi", "matplotlib"} & set(packages), call


@pytest.mark.weights
def test_a_text_query_imports_no_model_library(here):
    for model, dim in (("clip-vit-b32", 512), ("siglip-b16", 768)):
        framebank.pull(model)
        import_rows(here, model, dim)
    unwanted = {"open_clip", "transformers", "timm", "torchvision", "faiss", "ray", "av", "PIL", "httpx"}
    calls = [f"search dog --store store --model {model}" for model in ("clip-vit-b32", "siglip-b16")]
    for status, packages in run_calls(calls).values():
        assert not status
        assert not unwanted & set(packages)


@pytest.mark.slow
def test_extract_says_once_that_it_loads_a_model(here, capsys):
    # With a real worker: one in this process is ready before the first progress line, so there is no wait to explain.
    write_colours(here / "v.mp4", "red")
    for expected in (1, 0):  # the second run has nothing to do, and loads nothing
        framebank.extract("v.mp4", "store", model="colour", progress=True)
        assert capsys.readouterr().err.count("loading the model for colour@1fps") == expected
