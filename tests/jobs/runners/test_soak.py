"""A cluster's job through the faults of a long run, in real time and with the default patience. It mostly sleeps."""

import json
import os
import shutil
import signal
import time
from contextlib import closing

import pytest

from tests.buckets import aws_environment, write_keys
from tests.jobs.network import HEAD, S3, Network
from tests.jobs.watching import wait_until, write_collection

OUTAGE_SECONDS = 180
SLOW = {"SECONDS_PER_ROW": "0.1"}
WATCHER = """
import json, os, sys
os.environ.update({environment})
from tests.jobs.watching import *
store = {store!r}
for line in sys.stdin:
    print(json.dumps(eval(line)), flush=True)
"""


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_job_outlasts_an_outage_new_keys_a_lost_worker_and_a_lost_node(tmp_path, command):
    expected = write_collection(tmp_path / "videos", 100)
    valid_key, credentials, log = tmp_path / "valid-key", tmp_path / "credentials", tmp_path / "log"
    valid_key.write_text("first")
    write_keys(credentials, "first")
    with closing(Network(2)) as network:
        bucket = network.start_s3()
        network.python(f"from tests.buckets import upload; upload('{tmp_path}/videos', '{bucket}/videos')")
        shutil.rmtree(tmp_path / "videos")
        # The watcher asks the S3 server itself, and the job has to go through the gate.
        watcher = network.start_python(WATCHER.format(environment=aws_environment(S3), store=f"{bucket}/store"))
        network.env |= {
            "AWS_ENDPOINT_URL": network.start_gate(valid_key),
            "AWS_SHARED_CREDENTIALS_FILE": str(credentials),
            "XDG_CACHE_HOME": str(tmp_path / "cache"),
        }
        del network.env["AWS_ACCESS_KEY_ID"], network.env["AWS_SECRET_ACCESS_KEY"]
        for machine in (0, 1):
            network.start_node(machine, env=SLOW)
        arguments = "--store", f"{bucket}/store", "--model", "waiting", "--commit-seconds", 2, "--ray", HEAD
        logged = [*network.on(0), "sh", "-c", f'exec "$@" 2>{log}', "-"]
        driver = command.start("extract", f"{bucket}/videos", *arguments, prefix=logged, env=network.env)

        def watch(expression):
            print(expression, file=watcher.stdin, flush=True)
            return json.loads(watcher.stdout.readline())

        def wait_for(condition):
            def is_met():
                assert driver.poll() is None, log.read_text()
                time.sleep(1)
                return condition()

            return wait_until(is_met, seconds=240)

        def wait_for_progress():
            before = watch("rows_on_disk(store)")
            wait_for(lambda: watch("rows_on_disk(store)") > before)

        def waits_and_ends():
            return log.read_text().count("The job waits"), log.read_text().count("the job goes on")

        wait_for_progress()
        (worker,) = wait_for(lambda: network.workers(1))

        network.connect_gate(False)
        back_at, rows = time.monotonic() + OUTAGE_SECONDS, watch("time.sleep(1) or rows_on_disk(store)")
        os.kill(worker, signal.SIGKILL)
        time.sleep(back_at - time.monotonic())
        assert (waits_and_ends(), watch("rows_on_disk(store)")) == ((1, 0), rows), log.read_text()
        network.connect_gate()
        wait_for(lambda: waits_and_ends() == (1, 1))
        wait_for(lambda: set(network.workers(1)) - {worker})
        wait_for_progress()

        valid_key.write_text("second")
        wait_for(lambda: "ExpiredToken" in log.read_text())
        write_keys(credentials, "second")
        wait_for(lambda: waits_and_ends() == (2, 2))
        wait_for_progress()

        network.switch_off(1)
        driver.communicate()
        assert driver.returncode == 0, log.read_text()
        assert (waits_and_ends(), log.read_text().count("a worker died")) == ((2, 2), 2), log.read_text()
        assert watch("stored(store)") == expected
        watcher.communicate()
        assert network.sent_to() <= {"10.77.0.1", "10.77.0.2", "10.77.0.9"}
