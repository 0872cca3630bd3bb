"""Ray on two machines. Every Ray here runs inside network namespaces that the test makes."""

import json
import os
import select
import shutil
import signal
import subprocess
import sys
from contextlib import closing

import numpy as np
import psutil
import pytest
import torch

import framebank
from framebank.index.ann import building, recipe
from framebank.pipeline.store.store import Store
from tests.jobs.network import HEAD, Network
from tests.jobs.watching import BRISK, rows_on_disk, stored, wait_until, write_collection
from tests.stores import fill, scenes
from tests.videos import SHARED, write_video

SLOW = {"SECONDS_PER_ROW": "0.05"}


@pytest.fixture
def network():
    with closing(Network(2)) as network:
        yield network


def workers_in_report(store):
    report = json.loads(max((store / "runs").glob("*.json"), key=os.path.getmtime).read_text())
    assert report["runner"] == "ray"
    return report["workers"]


@pytest.mark.weights
def test_two_nodes_that_stay_up(tmp_path, command, network, subtests):
    """These jobs kill nothing, and share a cluster. A fixture would start one in each test process that needs it."""
    write_collection(tmp_path / "videos", 3)
    write_collection(tmp_path / "unseen-videos", 3)
    (tmp_path / "unseen-store").mkdir()
    env = {"SECONDS_PER_ROW": "0.5"}
    network.start_node(0, env=env)
    network.start_node(1, env=env, hidden=[tmp_path / "unseen-videos", tmp_path / "unseen-store"])

    def extract_on_ray(*arguments, status=0):
        return command("extract", *arguments, "--ray", HEAD, prefix=network.on(0), env=network.env, status=status)

    with subtests.test("they store what a local run does"):
        if not SHARED.is_dir():
            pytest.skip("../shared is not beside the checkout")
        clips = sorted(SHARED.glob("data/msrvtt/videos/*"))[:8]
        command("extract", *clips, "--store", "local", "--frames", 2)
        # The model that waits keeps one worker from finishing the job before the other is ready.
        extract_on_ray(*clips, "--store", "ray", "--frames", 2, "--model", "clip-vit-b32", "--model", "waiting")
        assert len(workers_in_report(tmp_path / "ray")) == 2
        local, on_ray = (Store(tmp_path / name).feature("clip-vit-b32") for name in ("local", "ray"))
        assert on_ray.ids == local.ids == [clip.stem for clip in clips]
        for video in local.ids:
            np.testing.assert_array_equal(on_ray[video][1:3], local[video][1:3])
            rows = (torch.from_numpy(feature[video].features).float() for feature in (local, on_ray))
            assert torch.cosine_similarity(*rows).min() >= 0.9999

    for videos, store, cause in (
        ("videos", "unseen-store", "does not see the store"),
        ("unseen-videos", "store", "not see the source"),
    ):
        with subtests.test("a node that sees other files stops the job before any work", cause=cause):
            assert cause in extract_on_ray(videos, *BRISK[:-1], store, status=1).stderr
            assert rows_on_disk(tmp_path / store) == 0


def test_a_job_survives_a_new_node_a_lost_worker_a_lost_node_and_a_lost_driver(tmp_path, command, network):
    expected, store = write_collection(tmp_path / "videos", 240), tmp_path / "store"
    write_video(tmp_path / "videos/segfaults.mp4")
    network.start_node(0, env=SLOW)

    def start():
        return command.start("extract", "videos", *BRISK, "--ray", HEAD, prefix=network.on(0), env=network.env)

    def wait_for_work_on(machine):
        (pid,) = wait_until(lambda: network.workers(machine), driver)
        wait_until(lambda: any(file.path.endswith(".mp4") for file in psutil.Process(pid).open_files()), driver)
        return pid

    def wait_for_progress():
        before = rows_on_disk(store)
        wait_until(lambda: rows_on_disk(store) > before + 12, driver)

    driver = start()
    wait_for_progress()
    network.start_node(1, env=SLOW)
    os.kill(killed := wait_for_work_on(1), signal.SIGKILL)
    wait_until(lambda: set(network.workers(1)) - {killed}, driver)
    wait_for_work_on(1)
    network.switch_off(1)
    wait_for_progress()
    driver.kill()
    log = driver.communicate()[1]
    assert "a worker died (Killed)" in log
    wait_until(lambda: not network.workers(0))
    assert 0 < len(stored(store)) < len(expected)

    network.start_node(1, env={"SECONDS_PER_ROW": "0"})
    driver = start()
    assert "segfaults.mp4: it crashes the decoder" in driver.communicate()[1]
    assert driver.returncode == 3
    assert stored(store) == expected


def test_with_no_shared_folder_a_job_in_s3_survives_a_lost_node_and_a_lost_driver(tmp_path, command, network):
    expected, bucket = write_collection(tmp_path / "videos", 90), network.start_s3()
    network.python(f"from tests.buckets import upload; upload('{tmp_path}/videos', '{bucket}/videos')")
    shutil.rmtree(tmp_path / "videos")
    network.env["XDG_CACHE_HOME"] = str(tmp_path / "cache")
    arguments = ("extract", f"{bucket}/videos", *BRISK[:-1], f"{bucket}/store", "--ray", HEAD)

    def watch(code):
        preamble = f"from tests.jobs.watching import *; import json; store = '{bucket}/store'"
        return json.loads(network.python(f"{preamble}; print(json.dumps({code}))"))

    # The first machine has no room for a worker at first, so the rows until then are the second's.
    network.start_node(0, env=SLOW, hidden=[tmp_path], cpus=0)
    network.start_node(1, env=SLOW, hidden=[tmp_path])
    driver = command.start(*arguments, prefix=network.on(0), env=network.env)
    assert watch("wait_until(lambda: rows_on_disk(store) > 12)")
    network.switch_off(1)
    rows_before = watch("rows_on_disk(store)")
    network.start_node(1, env=SLOW, hidden=[tmp_path])
    assert watch(f"wait_until(lambda: rows_on_disk(store) > {rows_before + 12})")
    driver.kill()
    assert "a worker died" in driver.communicate()[1]
    wait_until(lambda: not network.workers(1))
    assert 0 < len(watch("stored(store)")) < len(expected)

    network.start_node(0, env={"SECONDS_PER_ROW": "0"}, hidden=[tmp_path], is_head=False)
    assert "already stored" in command(*arguments, prefix=network.on(0), env=network.env).stderr
    assert watch("stored(store)") == expected
    assert network.sent_to() == {"10.77.0.1", "10.77.0.2"}


def test_a_job_finishes_by_itself_after_losing_a_node_and_contacts_only_its_cluster(tmp_path, command, network):
    expected, store = write_collection(tmp_path / "videos", 40), tmp_path / "store"
    for machine in (0, 1):
        network.start_node(machine, env=SLOW)
    traced = network.on(0, traced=True)
    driver = command.start("extract", "videos", *BRISK, "--ray", HEAD, prefix=traced, env=network.env)
    wait_until(lambda: rows_on_disk(store) > 60, driver)
    network.switch_off(1)
    assert "a worker died" in driver.communicate()[1]
    assert driver.returncode == 0
    assert stored(store) == expected
    assert network.sent_to() == {"10.77.0.1", "10.77.0.2"}
    assert {"10.77.0.1"} <= network.contacted() <= {"10.77.0.1", "10.77.0.2", "127.0.0.1", "::1"}


def test_a_private_ray_starts_twice_in_one_process_stays_on_loopback_and_leaves_nothing_running(tmp_path, network):
    expected = write_collection(tmp_path / "videos", 4)
    fill(tmp_path / "words", "words", scenes(300, 4))
    code = """
import framebank, framebank.index.ann.building as building
building.SUBINDEX_ROWS = 300
framebank.extract("videos", "store", model="waiting", ray="local")
print(framebank.build_index("words", ray="local")["parts"])
"""
    traced = network.on(0, traced=True)
    done = subprocess.run([*traced, sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.split() == ["3"], done.stderr
    assert stored(tmp_path / "store") == expected
    assert workers_in_report(tmp_path / "store")
    indexed, exact = (framebank.search("a cat", tmp_path / "words", exact=exact) for exact in (False, True))
    assert [hit.id for hit in indexed] == [hit.id for hit in exact]
    assert {"127.0.0.1"} <= network.contacted() <= {"127.0.0.1", "::1"}
    assert network.processes(0) == []


@pytest.mark.weights
def test_a_local_run_with_cached_weights_contacts_nothing(tmp_path, command, network):
    framebank.extract(write_video(tmp_path / "v.mp4"), tmp_path / "cached")
    command("extract", "v.mp4", "--store", "store", prefix=network.on(0, traced=True))
    command("search", "a grid", "--store", "store", prefix=network.on(0, traced=True))
    assert network.contacted() == set()


def test_an_address_where_no_ray_is_fails_at_once(tmp_path, command, network):
    write_collection(tmp_path / "videos", 1)
    assert (
        "no Ray answers" in command("extract", "videos", *BRISK, "--ray", HEAD, prefix=network.on(0), status=1).stderr
    )


SERVER = """
import json, sys, framebank
from fastapi.testclient import TestClient
from framebank.jobs.ray_index import shares
with TestClient(framebank.create_app({store!r}, ray={head!r}), base_url="http://localhost") as client:
    for patience_seconds in sys.stdin:
        shares.PATIENCE_SECONDS = float(patience_seconds)
        answer = client.get("/api/search", params=dict(q="a cat", top=50))
        if answer.is_success:
            cards = client.get("/api/results", params=dict(q="a cat", top=50)).json()["hits"]
            assert [card["video"] for card in cards] == [hit["video"] for hit in answer.json()]
            assert client.get("/api/moments", params=dict(q="a cat", video=cards[0]["video"])).json()[0]["moments"]
        print(json.dumps([answer.status_code, answer.json()]), flush=True)
"""
# Ray otherwise takes 15 seconds to declare a node dead.
WATCHFUL = {"RAY_health_check_initial_delay_ms": "0", "RAY_health_check_period_ms": "200"}


def test_an_index_too_large_for_either_node_is_served_whole_or_not_at_all(tmp_path, network, monkeypatch):
    store = tmp_path / "store"
    monkeypatch.setattr(building, "SUBINDEX_ROWS", 500)
    monkeypatch.setattr(recipe, "FLAT_UP_TO", 2000)
    monkeypatch.setattr(building, "PROBES", 120)
    fill(store, "words", scenes(1200, 4))
    memory_bytes = int(0.7 * framebank.build_index(store)["bytes"])
    fill(store, "words", scenes(100, 4, prefix="new", seed=1))
    hits = framebank.search("a cat", store, top=50)
    expected = [200, [pytest.approx(hit.to_json(), abs=1e-6) for hit in hits]]
    for machine in (0, 1):
        network.start_node(machine, env=WATCHFUL, memory_bytes=memory_bytes)
    server = network.start_python(SERVER.format(store=str(store), head=HEAD))

    def ask(patience_seconds):
        print(patience_seconds, file=server.stdin, flush=True)

    def answer():
        """This also shows that Ray's notice of a dead node stays off standard output."""
        return json.loads(server.stdout.readline())

    def holders(machine):
        return [p["pid"] for p in network.processes(machine) if "SubindexHolder" in "".join(p["cmdline"] or [])]

    ask(0)
    assert answer() == expected
    assert len(holders(0)) == len(holders(1)) == 1

    network.switch_off(1)
    ask(0)
    status, refusal = answer()
    assert status == 503
    assert "the node 10.77.0.2 was lost, and the cluster has no room" in refusal["detail"]
    network.start_node(1, memory_bytes=memory_bytes)
    ask(0)
    assert answer() == expected

    # A stopped actor keeps the query open until its node is gone.
    os.kill(holders(1)[0], signal.SIGSTOP)
    ask(120)
    assert not select.select([server.stdout], [], [], 1)[0]
    network.switch_off(1)
    network.start_node(1, memory_bytes=memory_bytes)
    assert answer() == expected

    assert server.communicate()[0] == ""
    assert server.returncode == 0
    wait_until(lambda: not holders(0) + holders(1))
    assert network.sent_to() == {"10.77.0.1", "10.77.0.2"}
