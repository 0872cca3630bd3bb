"""The code of earlier releases, for tests that make a store with it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

FORMAT_1 = "b4c92b2"
FORMAT_2 = "0045523"
# The simulations run on a release too. They name these modules by today's paths.
MOVED = {
    "pipeline.shots.tables": "pipeline.sources.shots",
    "pipeline.store.format.entries": "pipeline.store.entries",
    "pipeline.store.upkeep.compaction": "pipeline.store.compaction",
}


def unpack(commit, folder):
    archive = subprocess.run(["git", "archive", commit], cwd=Path(__file__).parents[1], capture_output=True)
    if archive.returncode:
        pytest.skip(f"the checkout lacks the commit {commit}")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    for today, then in MOVED.items():
        forwarder = folder.joinpath(*today.split(".")).with_suffix(".py")
        forwarder.parent.mkdir(exist_ok=True)
        forwarder.write_text(f"import sys, framebank.{then} as module; sys.modules[__name__] = module")
    return folder


def python(release, *arguments):
    """Runs Python with that release's framebank, and with its tests' stand-in models."""
    path = os.pathsep.join([str(release), str(release / "tests/plugin")])
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
