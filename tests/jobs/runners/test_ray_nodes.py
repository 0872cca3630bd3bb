"""What a worker on Ray gets of its node: the user's credentials and caches, and its share of the cores."""

import json
import os
import queue
import secrets
import subprocess
import sys
from contextlib import closing, nullcontext
from types import SimpleNamespace

import pytest

from framebank.jobs.runners import ray_runner
from framebank.pipeline.worker.messages import Setup
from tests.buckets import SECRET_KEY
from tests.jobs.fake_ray import RayError
from tests.jobs.network import NODE_SCRIPT, S3, Network
from tests.jobs.watching import write_collection

# This head uses /tmp, where Ray may find an earlier run's address and take another test's head on that port for it.
PORT = 6390
HEAD = f"10.77.0.1:{PORT}"
JOB = """
import json, os, sys, framebank
from framebank.jobs.ray_index.cluster import joined_cluster
from framebank.pipeline.store.store import Store
from tests.jobs.watching import stored

def surroundings(item, feature):
    from framebank.system.cache import cache_home
    return [os.path.expanduser("~"), str(cache_home()), os.environ.get("CUDA_VISIBLE_DEVICES")]

bucket, address = sys.argv[1:]
with joined_cluster(address) as cluster:
    framebank.extract(f"{bucket}/videos", f"{bucket}/store", model="number", ray="auto", workers=1)
    (seen,) = cluster.map(surroundings, Store(f"{bucket}/store").feature(), [0])
print(json.dumps([stored(f"{bucket}/store"), seen]))
"""


@pytest.fixture
def network():
    with closing(Network(1)) as network:
        yield network


@pytest.mark.parametrize("address", ["local", HEAD], ids=["a private Ray", "ray-node.sh"])
def test_workers_have_the_users_profile_and_home_under_a_long_tmpdir(tmp_path, network, address):
    expected, bucket = write_collection(tmp_path / "videos", 2), network.start_s3()
    network.python(f"from tests.buckets import upload; upload('{tmp_path}/videos', '{bucket}/videos')")
    home, temporary = tmp_path / "home", tmp_path / secrets.token_hex(32)
    (home / ".aws").mkdir(parents=True)
    temporary.mkdir()
    # Like single sign-on, this finds its keys under HOME, by a path that no variable can change.
    (home / "keys.json").write_text(json.dumps({"Version": 1, "AccessKeyId": "id", "SecretAccessKey": SECRET_KEY}))
    profile = f"[profile work]\nregion = us-east-1\nendpoint_url = {S3}\ncredential_process = sh -c 'cat ~/keys.json'\n"
    (home / ".aws/config").write_text(profile)
    environment = {
        name: value for name, value in (os.environ | network.env).items() if name[:4] not in ("AWS_", "XDG_")
    }
    environment |= {"HOME": str(home), "TMPDIR": str(temporary), "PYTHONUNBUFFERED": "1"}
    environment |= {"AWS_PROFILE": "work", "AWS_EC2_METADATA_DISABLED": "true"}
    environment["PATH"] = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    options = {"env": environment, "cwd": tmp_path, "text": True}

    if address == HEAD:
        head = ["--head", "--include-dashboard=false", "--node-ip-address=10.77.0.1", "--num-cpus=1"]
        command = [*network.on(0), NODE_SCRIPT, *head, f"--port={PORT}", "--object-store-memory=100000000"]
        node = subprocess.Popen(command, stdout=subprocess.PIPE, **options)
        assert any("runtime started" in line for line in node.stdout)
    done = subprocess.run([*network.on(0), sys.executable, "-c", JOB, bucket, address], capture_output=True, **options)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [expected, [str(home), str(home / ".cache"), ""]]
    assert network.sent_to() == set()


class GrowingRay:
    """A cluster that has no node until an actor asks for one. It notes what actors reserve, and their slots."""

    exceptions = SimpleNamespace(RayError=RayError, OutOfMemoryError=MemoryError, RayTaskError=RuntimeError)

    def __init__(self, resources):
        self._resources, self._nodes = resources, []
        self.reserved, self.slots = [], queue.SimpleQueue()

    def nodes(self):
        return self._nodes

    def remote(self, **_):
        return lambda code: self

    def options(self, **reserved):
        self.reserved.append(reserved)
        self._nodes = [{"NodeID": "new", "Alive": True, "Resources": self._resources}]
        actor = SimpleNamespace(node=SimpleNamespace(remote=lambda: "new"), begin=SimpleNamespace(remote=self._begin))
        return SimpleNamespace(remote=lambda: actor)

    def _begin(self, preflight, slot):
        self.slots.put(slot)
        raise RayError

    def get(self, value):
        return value

    def kill(self, actor):
        pass


@pytest.mark.parametrize(("resources", "cores"), [({"CPU": 16, "GPU": 1}, 16), ({"CPU": 30, "GPU": 4}, 7)])
def test_a_worker_that_was_asked_for_before_its_node_joined_has_its_gpus_share_of_cores(monkeypatch, resources, cores):
    ray = GrowingRay(resources)
    monkeypatch.setattr(ray_runner, "connected", lambda *_: nullcontext(ray))
    with closing(ray_runner.RayRunner(Setup("run", (), (), "pyav", 30, 60), "auto", "cuda", None, [])) as runner:
        assert runner.room() == 1
        runner.start()
        assert ray.slots.get(timeout=60)[:2] == ("cuda:0", cores)
    assert ray.reserved == [{"num_cpus": 1, "num_gpus": 1}]
