import gc
import os
import queue
import re
import signal
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from framebank.jobs.runners import job
from framebank.pipeline.worker.messages import Died, Order
from tests import released
from tests.buckets import aws, moto, proxy, quick_retries, s3, web  # noqa: F401

ROOT = Path(__file__).parents[1]
os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(ROOT / "tests/plugin"), os.environ.get("PYTHONPATH", "")])
# A shell starts a background job with Ctrl-C ignored, which the commands under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

# A host that runs only scripts/gpu.sh may lack it.
if find_spec("hypothesis"):
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "ci", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    settings.load_profile("ci")


# A test that has one of these is slow without saying so.
SLOW_FIXTURES = {"browser", "network", "first_release", "second_release"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("weights") or SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker("slow")
    # The soak test waits for minutes, which other tests can use only if it starts first.
    items.sort(key=lambda item: item.path.name != "test_soak.py")


def pytest_collection_finish():
    # Later collections of garbage need not visit the libraries' objects again.
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            # scripts/gpu.sh sets this.
            (pytest.fail if os.environ.get("FRAMEBANK_NEEDS_GPU") == "1" else pytest.skip)("there is no GPU")


# With FRAMEBANK_NO_SKIPS=1 any other skip is a failure, so that a missing tool cannot pass for a green run.
EXCUSES = (
    "no GPU",
    "faiss-gpu",
    "FRAMEBANK_TEST_LAVIS",
    "not an x86",
    "needs an x86",
    "forbidden to root",
    "ffmpeg cannot write this",
)


def fail_if_skipped(report):
    is_unexcused = report.skipped and not any(excuse in str(report.longrepr) for excuse in EXCUSES)
    if is_unexcused and os.environ.get("FRAMEBANK_NO_SKIPS") == "1":
        report.outcome, report.longrepr = "failed", f"FRAMEBANK_NO_SKIPS is set, and it was skipped: {report.longrepr}"
    return report


def skip_if_absent(report):
    """With FRAMEBANK_SKIP_ABSENT=1, which scripts/gpu.sh sets, what fails for lack of a package is skipped."""
    if report.failed and os.environ.get("FRAMEBANK_SKIP_ABSENT") == "1":
        for package in re.findall(r"No module named '(\w+)'", str(report.longrepr))[-1:]:
            if not find_spec(package):
                report.outcome, report.longrepr = "skipped", (report.nodeid, None, f"{package} is not installed")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return fail_if_skipped(skip_if_absent((yield)))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return fail_if_skipped(skip_if_absent((yield)))


class InProcessRunner:
    """The real worker on threads, which spares a test the seconds that a process takes to import torch."""

    name = "in-process"

    def __init__(self, setup, slots):
        self.events = queue.SimpleQueue()
        self._setup, self._slot = setup, slots[0]._replace(cores=2)
        self._worker = None

    def room(self):
        return self._worker is None

    def start(self):
        from framebank.pipeline.worker.worker import Worker

        self._worker = Worker(self._setup, self._slot, lambda event: self.events.put((self, event)))
        return self

    def send(self, message):
        self._worker.receive(message)
        if message is Order.STOP:
            self._worker.stopped.wait()
            self.events.put((self, Died("it was told to stop")))

    def kill(self):
        pass

    close = kill


@pytest.fixture
def in_process(monkeypatch):
    monkeypatch.setattr(job, "LocalRunner", InProcessRunner)


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


class Command:
    """The command line, in a process of its own."""

    def __init__(self, folder):
        self._folder = folder

    def start(self, *arguments, prefix=(), env=None, **options):
        return subprocess.Popen(
            [*prefix, sys.executable, "-m", "framebank", *map(str, arguments)],
            cwd=self._folder,
            env=os.environ | (env or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            **options,
        )

    def __call__(self, *arguments, status=0, **options):
        process = self.start(*arguments, **options)
        out, err = process.communicate()
        assert process.returncode == status, err
        assert "Traceback" not in err
        return subprocess.CompletedProcess(arguments, status, out, err)


@pytest.fixture
def command(tmp_path):
    return Command(tmp_path)


@pytest.fixture(scope="session")
def first_release(tmp_path_factory):
    return released.unpack(released.FORMAT_1, tmp_path_factory.mktemp("first-release"))


@pytest.fixture(scope="session")
def second_release(tmp_path_factory):
    return released.unpack(released.FORMAT_2, tmp_path_factory.mktemp("second-release"))
