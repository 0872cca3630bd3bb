"""Starting or joining Ray so that it reaches only the hosts that it was given.

Left alone, Ray probes cloud metadata addresses (unless it finds a cluster config in HOME), posts usage
reports, and listens on the machine's public address. jobs/cluster/ray-node.sh does the same for clusters.
"""

import importlib
import logging
import os
import secrets
import signal
import site
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from framebank.errors import FramebankError, UsageError
from framebank.spelling import option
from framebank.system import USER_HOME
from framebank.system.cache import cache_home

_NO_USAGE_REPORTS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/"}
# One per process, since Ray keeps the first that it reads.
_TOKEN = secrets.token_hex(32)
# Only paths and timelines pass through it; Ray would otherwise set aside 30% of memory.
_OBJECT_STORE_BYTES = 512 << 20
# Ray's sockets lie some 70 bytes below it, and a socket's path has at most 107.
_LONGEST_TEMPORARY_FOLDER = 30


@contextmanager
def connected(address: str, cpus: int | None = None) -> Iterator[Any]:
    """Yield the `ray` module, connected to `address`, or to a private Ray with `cpus` if that is `local`."""
    is_local = address == "local"
    with ExitStack() as stack:
        environment, options = dict(_NO_USAGE_REPORTS), {}
        if is_local:
            environment |= _private_home(stack.enter_context(tempfile.TemporaryDirectory(prefix="framebank-")))
            options = {"include_dashboard": False, "num_cpus": cpus, "object_store_memory": _OBJECT_STORE_BYTES}
        elif address != "auto":
            _check_reachable(address)
        with _environment_with(environment):
            import ray

            if not ray.is_initialized():
                stack.enter_context(_listening(on_loopback_only=is_local))
                stack.enter_context(_notices_on_stderr())
                stack.callback(ray.shutdown)
                _init(ray, address, options)
            elif is_local:
                raise UsageError("this process is already connected to Ray; pass ray='auto' to use it")
        yield ray


@contextmanager
def _environment_with(variables: dict[str, str]) -> Iterator[None]:
    """Set environment variables, and afterwards undo every change to the environment, Ray's included."""
    original = dict(os.environ)
    try:
        os.environ.update(variables)
        yield
    finally:
        for name in os.environ.keys() - original.keys():
            del os.environ[name]
        os.environ.update(original)


@contextmanager
def _listening(on_loopback_only: bool) -> Iterator[None]:
    """Set the switch that keeps Ray on loopback, and restore it afterwards.

    Ray reads it from the environment once, on import, which may have been before now. The switch is private to
    Ray. Without it a cluster can still be joined, but a private Ray is refused, since it might listen publicly.
    """
    try:
        constants: Any = importlib.import_module("ray._private.ray_constants")
        was_enabled = constants.ENABLE_RAY_CLUSTER
    except (ImportError, AttributeError) as error:
        if on_loopback_only:
            raise FramebankError(
                f"{option('ray', 'local')}: this release of Ray lacks the switch that keeps it off the network. "
                f"Run without {option('ray')}, or install ray==2.61.*"
            ) from error
        constants = None
    if constants is None:
        yield
        return
    constants.ENABLE_RAY_CLUSTER = not on_loopback_only
    try:
        yield
    finally:
        constants.ENABLE_RAY_CLUSTER = was_enabled


@contextmanager
def _notices_on_stderr() -> Iterator[None]:
    """Keep Ray's notices, such as that of a dead node, out of a command's results.

    A thread of Ray's prints them to standard output whatever `log_to_driver` says, and no public option moves them.
    """
    worker: Any = sys.modules.get("ray._private.worker")
    if not (print_notice := getattr(worker, "print_to_stdstream", None)):
        yield
        return
    worker.print_to_stdstream = lambda notice, **options: print_notice(notice | {"is_err": True}, **options)
    try:
        yield
    finally:
        worker.print_to_stdstream = print_notice


def _private_home(home: str) -> dict[str, str]:
    """Make `home` a private Ray's HOME, and return its environment. Workers go back to the user's HOME."""
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": home,
        USER_HOME: str(Path.home()),
        # A library that is imported before framebank may look for its cache at once.
        "XDG_CACHE_HOME": str(cache_home()),
        "RAY_TMPDIR": os.environ.get("RAY_TMPDIR") or _short_temporary_folder(),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": _TOKEN,
        "PYTHONUSERBASE": site.getuserbase(),
        "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }


def _short_temporary_folder() -> str:
    folder = tempfile.gettempdir()
    return folder if len(os.fsencode(folder)) <= _LONGEST_TEMPORARY_FOLDER else "/tmp"


def _init(ray: Any, address: str, options: dict[str, Any]) -> None:
    """Call `ray.init`, keeping this process's SIGTERM handler and turning a failure into a one-line error."""
    on_terminate = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR, **options)
    except Exception as error:  # Ray has no one class for these
        if address == "auto" and isinstance(error, ConnectionError):  # Ray's advice names an option of its own
            raise FramebankError(
                f"{option('ray', 'auto')}: no running Ray was found on this machine. "
                "Run the command on a node of the cluster, "
                f"or pass {option('ray', 'local')} to start one"
            ) from error
        raise FramebankError(f"{option('ray', address)}: {str(error).strip().splitlines()[0]}") from error
    finally:
        # Ray's own handler would end the driver before its workers have committed.
        if on_terminate is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_terminate)


def _check_reachable(address: str) -> None:
    """Raise at once if the address is malformed or nothing answers there. Ray would retry for minutes."""
    host, _, port = address.rpartition(":")
    if "://" in address or not host or not port.isdecimal() or int(port) > 65535:
        raise UsageError(
            f"{option('ray')} takes local, auto or the head's HOST:PORT, not {address!r}. Run the command on a node of "
            "the cluster, or through `ray job submit`"
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except OSError as error:
        raise FramebankError(f"{option('ray', address)}: no Ray answers there ({error.strerror or error})") from error
