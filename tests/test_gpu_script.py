"""scripts/gpu.sh on a bare host: a fresh clone, no network, no install of framebank, and few packages."""

import os
import re
import subprocess
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.checkout import fresh_clone, needs_namespaces

pytestmark = pytest.mark.slow

# As CONTRIBUTING.md lists them.
FOR_THE_FIRST_JOB = ["torch", "transformers", "timm", "h5py", "pyarrow", "typer", "pytest"]
FOR_THE_FIRST_JOB += ["av", "psutil", "xxhash"]
FOR_THE_TESTS = ["open-clip-torch", "pydantic", "textblob", "matplotlib", "tensorboard"]
STAND_IN_DRIVER = """
from framebank.system import nvidia
nvidia.survey = lambda: nvidia.Gpus({"cuda:0": "Fake GPU"}, "the GPU is a fake")
nvidia.video_library_problem = lambda: None
"""


class BareHost:
    def __init__(self, folder):
        needs_namespaces()
        self.clone = fresh_clone(folder / "clone")
        venv.create(folder / "venv", symlinks=True)
        self.python = folder / "venv/bin/python"
        self.site = Path(sysconfig.get_path("purelib", "venv", {"base": folder / "venv"}))
        self._environment = {"PATH": os.defpath, "HOME": str(folder), "PYTHON": str(self.python)}
        self._environment |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "TMPDIR": str(folder)}
        self._installed = set()
        self.install(FOR_THE_FIRST_JOB)

    def install(self, names):
        """Link these packages of the tests' environment into the host's, with those that they require."""
        for name in set(names) - self._installed:
            self._installed.add(name)
            package = metadata.distribution(name)
            for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
                if not (self.site / top).exists():
                    (self.site / top).symlink_to(package.locate_file(top))
            needs = map(Requirement, package.requires or [])
            self.install(need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""}))

    def run(self, *command, status=0, **variables):
        options = {"cwd": self.clone, "env": self._environment | variables, "capture_output": True, "text": True}
        done = subprocess.run(["unshare", "--net", *command], **options)
        assert done.returncode == status, done.stdout + done.stderr
        return done


@pytest.fixture
def host(tmp_path):
    return BareHost(tmp_path)


def test_without_a_gpu_it_gets_as_far_as_asking_for_one(host):
    done = host.run("scripts/gpu.sh", status=1)
    assert done.stderr.startswith("error: device='cuda': torch can use no CUDA devices here")
    assert "the first job" not in done.stdout


def test_what_the_first_job_lacks_is_named_before_a_gpu_is_asked_for(host):
    for name in ("av", "psutil"):
        (host.site / name).unlink()
    assert host.run("scripts/gpu.sh", status=1).stderr == "error: the first job needs av, psutil\n"


def test_with_the_fewest_packages_it_passes_on_stand_ins_and_names_what_it_skips(host):
    (host.site / "sitecustomize.py").write_text(STAND_IN_DRIVER)
    # The others need more than the stand-ins can do, or run on them in any case.
    options = "-p tests.stand_in_gpu -k 'through_nvdec or self_check'"
    out = host.run("scripts/gpu.sh", PYTEST_ADDOPTS=options, PYTHONPATH=str(host.clone)).stdout
    assert re.findall(r"^== (.*) took", out, re.M) == ["the GPU", "the first job", "the tests"]
    assert len(re.findall(r"^=+ 1 passed", out, re.M)) == 2
    assert re.search(r"SKIPPED .*test_on_gpu.py: open_clip is not installed", out)
    assert out.endswith("skipped: the index, without faiss-gpu\nskipped: the benchmark, without open_clip\n")


def test_with_the_packages_for_the_tests_each_is_collected_and_the_benchmark_starts(host):
    host.install(FOR_THE_TESTS)
    files = [path for path in host.clone.glob("tests/**/test_*.py") if re.search(r"mark\.gpu", path.read_text())]
    code = """if True:
        import pkgutil, sys, pytest, benchmarks.extract, framebank.heads
        # What the tests' training and backbones import only when they run.
        import ftfy, matplotlib.figure, textblob.en, torch.utils.tensorboard
        from framebank.extractors import registry
        status = pytest.main(sys.argv[1:])
        for name in sys.modules["tests.jobs.test_on_gpu"].BACKBONES:
            pkgutil.resolve_name(registry.registered()[name].loader)
        for module in pkgutil.walk_packages(framebank.heads.__path__, "framebank.heads."):
            __import__(module.name)
        sys.exit(status)
    """
    out = host.run(host.python, "-c", code, "--collect-only", "-qm", "gpu", *files, FRAMEBANK_SKIP_ABSENT="1").stdout
    assert re.findall(r"SKIPPED .* (\S+\.py).*: (.*)", out) == [
        ("tests/extractors/test_ocr.py", "cv2 is not installed"),
        ("tests/index/ann/test_devices.py", "faiss is not installed"),
    ]
    assert len(set(re.findall(r"^(\S+)::", out, re.M))) == len(files) - 2
