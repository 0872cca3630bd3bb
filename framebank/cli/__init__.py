"""The command line. Each command is a thin call of a function of the package."""

import atexit
import gc
import io
import logging
import os
import signal
import sys

from framebank.cli import evaluating, exchange, extracting, listing, searching, server, stores, training
from framebank.cli.commands import app
from framebank.errors import FramebankError, UsageError
from framebank.spelling import FLAGS, set_spelling

# Importing a group's module registers its commands.
__all__ = [
    "app",
    "evaluating",
    "exchange",
    "extracting",
    "listing",
    "main",
    "searching",
    "server",
    "stores",
    "training",
]


def main() -> None:
    """Run the command line, turning errors into a message and an exit status."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    handler = logging.StreamHandler()
    # On a terminal a message takes the place of the progress line, which is then drawn again.
    handler.setFormatter(logging.Formatter(("\r\x1b[K" if sys.stderr.isatty() else "") + "%(message)s"))
    log = logging.getLogger("framebank")
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    set_spelling(FLAGS)
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    # A scheduler's notice ends a job as Ctrl-C does: finished work is committed first.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Collecting garbage among torch's objects, as it is imported and at exit, takes a fifth of a single query's time.
    atexit.register(gc.freeze)
    if sys.argv[1:2] in (["search"], ["locate"], ["embed"]):
        gc.set_threshold(200_000)
    try:
        app(prog_name="framebank")
    except FramebankError as error:
        log.error("error: %s", error)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except OSError as error:
        log.error("error: %s%s", f"{error.filename}: " if error.filename else "", error.strerror or error)
        sys.exit(1)
