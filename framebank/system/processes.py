"""Starting another Python that imports what this one does, and saying how it ended."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from typing import Any


def start_python(
    module: str, *arguments: object, environment: Mapping[str, str] | None = None, **options: Any
) -> subprocess.Popen[bytes]:
    """Run a module as a program, with these variables added to the environment. `options` go to `Popen`.

    multiprocessing would run the caller's script again in the child, and CUDA forbids a fork.
    """
    path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    command = [sys.executable, "-P", "-m", module, *map(str, arguments)]
    return subprocess.Popen(command, env={**os.environ, **(environment or {}), "PYTHONPATH": path}, **options)


def cause_of_exit(status: int) -> str:
    """Describe a process's return code, such as `Segmentation fault` or `exit status 1`."""
    return (signal.strsignal(-status) or "a signal") if status < 0 else f"exit status {status}"
