"""The project as a new user gets it."""

import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def fresh_clone(folder):
    """Copy the files that git tracks, as they are now. So there is no hls.js, and there are no compiled kernels."""
    listing = subprocess.run(["git", "ls-files", "-z"], cwd=ROOT, capture_output=True, text=True)
    if listing.returncode:
        pytest.skip("this is no git checkout")
    for name in filter(None, listing.stdout.split("\0")):
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    return folder


def needs_namespaces():
    if not shutil.which("unshare") or subprocess.run(["unshare", "--net", "--mount", "true"]).returncode:
        pytest.skip("namespaces need root on Linux")
