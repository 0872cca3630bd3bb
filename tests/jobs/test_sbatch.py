"""The two batch scripts, run by bash among stand-ins for SLURM's commands."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.jobs.watching import wait_until

FOLDER = Path(__file__).parents[2] / "jobs/cluster"
COMMANDS = {
    "scontrol": 'if [ "$1" = show ]; then printf "one\\ntwo\\n"; else echo "scontrol $*" >>log; fi',
    "srun": 'while [[ $1 = --* ]]; do [[ $1 = --nodelist=* ]] && export HOST=${1#*=}; shift; done; exec "$@"',
    # As on Debian, each host knows itself as 127.0.1.1. The other addresses are loopback only for the test's sake.
    "getent": 'case $2 in "$HOST") echo 127.0.1.1 $2;; one) echo 127.0.0.1 one;; two) echo 127.0.0.2 two;; esac',
    "node": 'echo "$HOST $*" >>log',
    "framebank": """trap 'echo committed >>log; exit 143' TERM; echo "framebank $*" >>log
        for _ in {1..600}; do [ -e status ] && exit "$(cat status)"; sleep 0.05; done""",
}


@pytest.fixture
def head_port():
    with socket.socket() as head:
        for port in range(20000, 30000):
            with suppress(OSError):
                head.bind(("127.0.0.1", port))
                break
        head.listen()
        yield port


@pytest.fixture
def start(tmp_path, head_port):
    """Gives a function that starts a script on the first of two nodes, and waits until it runs framebank."""
    for name, code in COMMANDS.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{code}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {"JOB_ID": head_port, "JOB_NODELIST": "one,two", "CPUS_PER_TASK": 4}
    slurm |= {"ARRAY_JOB_ID": head_port, "ARRAY_TASK_ID": 32, "ARRAY_TASK_COUNT": 32}
    environment = os.environ | {f"SLURM_{name}": str(value) for name, value in slurm.items()}
    path = f"{tmp_path}:{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment |= {"PATH": path, "HOST": "one", "RAY_NODE_SCRIPT": "node"}

    def start(script):
        (tmp_path / "log").touch()
        job = subprocess.Popen(["bash", FOLDER / script, "videos"], cwd=tmp_path, env=environment)
        wait_until(lambda: "framebank extract videos" in (tmp_path / "log").read_text())
        return job

    return start


@pytest.mark.parametrize(("script", "task"), [("ray.sbatch", ""), ("array.sbatch", "_32")])
def test_near_the_time_limit_a_job_commits_and_queues_itself_again(start, tmp_path, head_port, script, task):
    options = [line.split()[1] for line in (FOLDER / script).read_text().splitlines() if line.startswith("#SBATCH")]
    assert {"--requeue", "--open-mode=append", "--signal=B:USR1@90"} <= set(options)
    job = start(script)
    job.send_signal(signal.SIGUSR1)
    job.wait()
    log = [line for line in (tmp_path / "log").read_text().splitlines() if "--node-ip-address" not in line]
    assert log[1:] == ["committed", f"scontrol requeue {head_port}{task}"]


@pytest.mark.parametrize("script", ["ray.sbatch", "array.sbatch"])
def test_a_cancelled_job_commits_and_is_not_queued_again(start, tmp_path, script):
    job = start(script)
    job.terminate()
    job.wait()
    log = (tmp_path / "log").read_text()
    assert "committed" in log
    assert "requeue" not in log


def test_a_share_ends_with_framebanks_status(start, tmp_path):
    (tmp_path / "status").write_text("3")
    assert start("array.sbatch").wait() == 3
    assert (tmp_path / "log").read_text() == "framebank extract videos --part 32/32\n"


def test_each_node_has_the_address_that_the_others_know_it_by(start, tmp_path, head_port):
    (tmp_path / "status").write_text("0")
    assert start("ray.sbatch").wait() == 0
    wait_until(lambda: len((tmp_path / "log").read_text().splitlines()) == 3)
    driver, head, other = sorted(line.split() for line in (tmp_path / "log").read_text().splitlines())
    assert driver[-2:] == ["--ray", f"127.0.0.1:{head_port}"]
    assert {"one", "--node-ip-address=127.0.0.1", "--head", f"--port={head_port}"} <= set(head)
    assert {"two", "--node-ip-address=127.0.0.2", f"--address=127.0.0.1:{head_port}"} <= set(other)
