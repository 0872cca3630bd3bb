"""The Dockerfile's steps, run without Docker, as their users and on the files that .dockerignore lets in.

This machine stands in for the base image. It lies under an overlay in a private mount namespace, so it is left as it
was. docs/results.md says what this does not cover.
"""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from contextlib import closing
from pathlib import Path

import pytest
from docker.utils import exclude_paths
from dockerfile_parse import DockerfileParser

from tests.checkout import fresh_clone, needs_namespaces
from tests.videos import write_colours

DOCKERFILE = "jobs/cluster/Dockerfile"
# How this machine reaches its registries and the hub.
PASSED_ON = re.compile(r"^(PIP_|NPM_CONFIG_|HF_HUB_(?!CACHE)|HF_ENDPOINT)|_PROXY$|CERT|CA_BUNDLE", re.IGNORECASE)
MOUNTS = """
mount -t tmpfs tmpfs "$0" && cd "$0" && mkdir changes work root
mount -t overlay overlay -o lowerdir=/,upperdir=changes,workdir=work root
mount --rbind /dev root/dev && mount -t proc proc root/proc
echo mounted && read -r _
"""
# Like python:slim, it has a Python with pip, and no npm, no framebank and no user 1000. It has the tests' packages too.
BASE_IMAGE = """
for path in "$python" "$packages" "$wheels"; do
  while [ "$path" != / ]; do chmod o+rx "$path" && path=$(dirname "$path"); done
done
"$python" -m venv --without-pip /opt/python
echo "$packages" >"$(echo /opt/python/lib/*/site-packages)/tests.pth"
printf '#!/bin/sh\\nexec python3 -m pip "$@"\\n' >/opt/python/bin/pip && chmod +x /opt/python/bin/pip
rm -rf "$packages"/framebank* "$packages"/faiss_*.dist-info
while npm=$(command -v npm); do rm "$npm" && hash -r; done
sed -i '/^[^:]*:[^:]*:1000:/d' /etc/passwd
echo 'APT::Get::Upgrade "false";' >/etc/apt/apt.conf.d/no-upgrades
"""


class Container:
    def __init__(self, folder):
        self.user, self.folder = "0", "/"
        self.variables = {name: value for name, value in os.environ.items() if PASSED_ON.search(name)}
        self.variables |= {"PATH": "/opt/python/bin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "PIP_COMPILE": "0"}
        folder.mkdir()
        self._root = folder / "root"
        command = ["unshare", "--mount", "--propagation=private", "sh", "-ec", MOUNTS, folder]
        self._holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        assert self._holder.stdout.readline() == "mounted\n"
        self._inside = ["nsenter", f"--target={self._holder.pid}", "--mount"]

    def run(self, script, *, prefix=(), **variables):
        """Run a script as the present user. As in Docker, HOME is the user's unless a variable says otherwise."""
        users = Path(f"/proc/{self._holder.pid}/root{self._root}/etc/passwd").read_text().splitlines()
        _, _, uid, gid, _, home, _ = next(user for line in users if self.user in (user := line.split(":"))[:3:2])
        settings = [f"{name}={value}" for name, value in ({"HOME": home} | self.variables | variables).items()]
        as_user = ["chroot", f"--userspec={uid}:{gid}", self._root, "env", "-i", "-C", self.folder, *settings]
        done = subprocess.run([*prefix, *self._inside, *as_user, "sh", "-c", script], capture_output=True, text=True)
        assert done.returncode == 0, f"{script}\n{done.stdout[-2000:]}\n{done.stderr[-4000:]}"
        return done.stdout

    def copy(self, source, target):
        subprocess.run([*self._inside, "cp", "-dRT", source, f"{self._root}{Path(self.folder, target)}"], check=True)

    def close(self):
        self._holder.communicate("\n")


def build_context(clone):
    """Delete what .dockerignore keeps out, by the rules of Docker's own library."""
    lines = (line.strip() for line in (clone / ".dockerignore").read_text().splitlines())
    let_in = exclude_paths(str(clone), [line for line in lines if line and not line.startswith("#")], DOCKERFILE)
    for path in [path for path in clone.rglob("*") if path.is_symlink() or path.is_file()]:
        if str(path.relative_to(clone)) not in let_in:
            path.unlink()
    return clone


def build(container, context):
    dockerfile, arguments = DockerfileParser(str(context / DOCKERFILE)), {}
    for step, state in zip(dockerfile.structure, dockerfile.context_structure, strict=True):
        arguments |= state.line_args
        container.variables |= state.line_envs
        match step["instruction"], step["value"]:
            case "RUN", script:
                container.run(script, **arguments)
            case "COPY", paths:
                source, target = paths.split()
                container.copy(context / source, target)
            case "USER", user:
                container.user = user
            case "WORKDIR", folder:
                container.folder = folder
            case other, _:
                assert other in ("COMMENT", "FROM", "ARG", "ENV", "CMD")


def write_empty_faiss_gpu(folder):
    """The real one brings most of a gigabyte of CUDA 12. The files of the tests' FAISS serve for its own."""
    with zipfile.ZipFile(folder / "faiss_gpu-999-py3-none-any.whl", "w") as wheel:
        wheel.writestr("faiss_gpu-999.dist-info/METADATA", "Metadata-Version: 2.1\nName: faiss-gpu\nVersion: 999\n")
        wheel.writestr("faiss_gpu-999.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("faiss_gpu-999.dist-info/RECORD", "")


@pytest.fixture
def container(tmp_path):
    needs_namespaces()
    if not shutil.which("apt-get"):
        pytest.skip("the base image is Debian, and this machine has no apt")
    write_empty_faiss_gpu(tmp_path)
    with closing(Container(tmp_path / "container")) as container:
        python, packages = Path(sys.executable).resolve(), Path(pytest.__file__).parents[1]
        container.run(f"set -e; {BASE_IMAGE}", python=python, packages=packages, wheels=tmp_path)
        container.variables["PIP_FIND_LINKS"] = str(tmp_path)
        yield container


@pytest.mark.weights
def test_the_image_builds_and_its_user_has_the_kernels_the_player_the_weights_and_gkes_driver(container, tmp_path):
    context = build_context(fresh_clone(tmp_path / "clone"))
    kernels = re.findall(r'kernel\("([\w.]+)"', (context / "setup.py").read_text())
    build(container, context)

    def run_offline(script):
        return container.run(script, prefix=["unshare", "--net"])

    assert run_offline('id -u; cat "$HOME/ray_bootstrap_config.yaml"').split() == ["1000", "{}"]
    assert "faiss-cpu==9999+gpu" in run_offline("pip list --format=freeze").replace("_", "-")
    package = run_offline(f"python -c 'import {', '.join(kernels)}; print(*framebank.__path__)'").strip()
    assert package.startswith("/opt/python/")
    assert run_offline(f"head -1 {package}/jobs/server/static/hls.js").startswith("/*! hls.js")
    container.copy(write_colours(tmp_path / "red.mp4", "red"), "red.mp4")
    run_offline("framebank extract red.mp4 --store store")
    assert '"rows": 1' in run_offline("framebank info --store store --json")

    # GKE mounts the driver here, and leaves the library path alone. This one finds no GPU.
    container.user, folder = "0", "/usr/local/nvidia/lib64"
    driver = "int cuInit(unsigned flags) { return 100; }"
    container.run(f"mkdir -p {folder} && echo '{driver}' | gcc -shared -x c -o {folder}/libcuda.so.1 -")
    survey = "python -c 'from framebank.system import nvidia; print(nvidia.survey().summary)'"
    assert run_offline(survey) == "the driver finds no GPU\n"
