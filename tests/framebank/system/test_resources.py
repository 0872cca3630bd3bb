"""Limits are read from cgroup trees laid out as the kernel's, and GPUs from a stand-in for NVIDIA's driver."""

import os
from types import SimpleNamespace

import psutil
import pytest

from framebank.errors import FramebankError
from framebank.system import resources
from framebank.system.devices import local_devices
from framebank.system.resources import usable_cores, usable_memory
from tests.jobs.nvidia_driver import install_driver

GIB = 1 << 30
NO_LIMIT_V1 = 9223372036854771712


@pytest.fixture
def limits(tmp_path, monkeypatch):
    """Return a function that lays out cgroups on a machine of 64 cores and 500 GiB, and gives what may be used."""
    monkeypatch.setattr(resources, "PROCESS_FOLDER", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=500 * GIB))
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)

    def limits(membership="", mounts=(), files=None):
        lines = ["22 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw"]
        lines += [f"30 22 0:26 {root} {tmp_path / folder} rw shared:4 - {kind}" for root, folder, kind in mounts]
        for name, content in {"cgroup": membership, "mountinfo": "\n".join(lines), **(files or {})}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n" if content else "")
        return usable_cores(), usable_memory() / GIB

    return limits


def test_slurms_limit_on_the_job_holds_for_a_task_below_it_in_version_2(limits):
    job = "system.slice/slurmstepd.scope/job_7"
    files = {
        f"fs/{job}/memory.max": 32 * GIB,
        f"fs/{job}/memory.stat": f"anon {3 * GIB}\nfile {20 * GIB}\nshmem {GIB}",
        f"fs/{job}/step_0/cpu.max": "250000 100000",
        f"fs/{job}/step_0/user/task_0/memory.max": "max",
        f"fs/{job}/step_0/user/task_0/cpu.max": "max 100000",
        "fs/system.slice/slurmstepd.scope/job_8/memory.max": GIB,
    }
    assert limits(f"0::/{job}/step_0/user/task_0", [("/", "fs", "cgroup2 cgroup2 rw")], files) == (3, 28)


def test_and_in_version_1(limits):
    membership = "5:memory:/slurm/uid_1/job_7/step_0\n3:cpu,cpuacct:/users/a:b\n2:cpuset:/other\n0::/"
    mounts = [
        ("/", "memory", "cgroup cgroup rw,memory"),
        ("/", "cpu,cpuacct", "cgroup cgroup rw,cpu,cpuacct"),
        ("/", "unified", "cgroup2 cgroup2 rw"),
    ]
    files = {
        "memory/memory.limit_in_bytes": NO_LIMIT_V1,
        "memory/slurm/uid_1/job_7/memory.limit_in_bytes": 16 * GIB,
        "memory/slurm/uid_1/job_7/memory.stat": f"rss 0\nshmem 0\ntotal_cache {9 * GIB}\ntotal_rss {2 * GIB}",
        "memory/slurm/uid_1/job_7/step_0/memory.limit_in_bytes": NO_LIMIT_V1,
        "cpu,cpuacct/users/cpu.cfs_quota_us": 400000,
        "cpu,cpuacct/users/cpu.cfs_period_us": 100000,
        "cpu,cpuacct/users/a:b/cpu.cfs_quota_us": -1,
        "cpu,cpuacct/users/a:b/cpu.cfs_period_us": 100000,
    }
    assert limits(membership, mounts, files) == (4, 14)


@pytest.mark.parametrize(
    ("membership", "mount", "file_name"),
    [
        ("0::/", ("/", "fs", "cgroup2 cgroup rw"), "memory.max"),
        ("0::/", ("/", "fs", "cgroup2 cgroup rw"), "memory.high"),
        ("4:memory:/docker/abc", ("/docker/abc", "fs", "cgroup cgroup rw,memory"), "memory.limit_in_bytes"),
    ],
)
def test_a_container_sees_its_group_as_the_root(limits, membership, mount, file_name):
    assert limits(membership, [mount], {f"fs/{file_name}": 8 * GIB}) == (64, 8)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, (64, 500)),
        ({"MEM_PER_NODE": "32768", "CPUS_ON_NODE": "16"}, (16, 32)),
        ({"MEM_PER_CPU": "2048", "CPUS_ON_NODE": "4"}, (4, 8)),
        ({"MEM_PER_NODE": "0"}, (64, 500)),
    ],
)
def test_a_slurm_that_enforces_nothing_is_still_obeyed(limits, monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert limits() == expected


def test_a_driver_of_the_same_major_version_will_do(monkeypatch, caplog):
    install_driver(monkeypatch, version=12020, torch_cuda="12.6", capabilities=[80, 89])
    assert local_devices("auto") == local_devices("cuda") == ["cuda:0", "cuda:1"]
    assert local_devices("cuda:1") == ["cuda:1"]
    with pytest.raises(FramebankError, match="can use 2 CUDA devices"):
        local_devices("cuda:2")
    assert not caplog.messages


@pytest.mark.parametrize(
    ("machine", "words"),
    [
        ({"version": 12040}, r"too old: the driver has CUDA 12\.4.*CUDA 13\.0.*driver to 580.*whl/cu126"),
        ({"version": 11080}, r"too old.*Update the driver to 580 or later\.$"),
        ({"torch_cuda": None}, r"built without CUDA.*pip install"),
        ({"capabilities": [70]}, r"capability 7\.0.*needs 7\.5.*whl/cu126"),
        ({"version": 12080, "capabilities": [120]}, r"too old.*Update the driver to 580 or later\.$"),
        (
            {"version": 12080, "capabilities": [120], "torch_cuda": "12.6"},
            r"capability 12\.0.*needs 5\.0 to 9\.0\. Update the driver to 580 or later, and run `[^`]*torchvision`",
        ),
        ({"version": 12080, "capabilities": [100], "torch_cuda": None}, r"driver to 580.*, and run `[^`]*torchvision`"),
        ({"capabilities": [100], "torch_cuda": "12.6"}, r"needs 5\.0 to 9\.0\. Run `[^`]*torchvision`"),
        ({"status": 803}, r"error 803.*Reboot"),
    ],
)
def test_an_unusable_gpu_is_passed_over_or_refused_with_its_cure(monkeypatch, caplog, machine, words):
    install_driver(monkeypatch, **machine)
    assert local_devices("auto") == local_devices("auto") == ["cpu"]
    with pytest.raises(FramebankError, match=words) as refusal:
        local_devices("cuda")
    assert caplog.messages == [f"running on the CPU only: {str(refusal.value).partition('here: ')[2]}"]


def test_ptx_serves_gpus_that_came_after_torch(monkeypatch):
    install_driver(monkeypatch, capabilities=[121, 130])
    assert local_devices("auto") == ["cuda:0", "cuda:1"]


def test_an_old_gpu_does_not_hide_a_new_one(monkeypatch):
    install_driver(monkeypatch, capabilities=[61, 89])
    assert local_devices("auto") == ["cuda:1"]


def test_a_driver_without_a_gpu_is_no_fault(monkeypatch, caplog):
    install_driver(monkeypatch, status=100)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert (local_devices("auto"), caplog.messages) == (["cpu"], [])
    with pytest.raises(FramebankError, match="CUDA_VISIBLE_DEVICES=''"):
        local_devices("cuda")


def test_a_macs_gpu_is_refused_elsewhere(monkeypatch):
    monkeypatch.setattr("sys.platform", "linux")
    with pytest.raises(FramebankError, match="that is the GPU of a Mac"):
        local_devices("mps")
