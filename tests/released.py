"""The code of earlier releases, for tests that make a store with it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

FORMAT_1 = "b4c92b2"
FORMAT_2 = "0045523"


def unpack(commit, folder):
    archive = subprocess.run(["git", "archive", commit], cwd=Path(__file__).parents[1], capture_output=True)
    if archive.returncode:
        pytest.skip(f"the checkout lacks the commit {commit}")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def python(release, *arguments):
    """Runs Python with that release's framebank, and with its tests' stand-in models."""
    path = os.pathsep.join([str(release), str(release / "tests/plugin")])
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
