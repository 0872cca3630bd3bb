import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from framebank.extractors.linear import int16
from tests.videos import write_colours

ROOT = Path(__file__).parents[2]


def build_wheel(folder, *left_out, **environment):
    """Build a wheel from a source distribution, and unpack it into `site`. Return the names in it."""
    ignored = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__", "demo-*", "*.so", *left_out)
    source = shutil.copytree(ROOT, folder / "source", symlinks=True, ignore=ignored)
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, source]
    subprocess.run(command, check=True, capture_output=True, env=os.environ | environment)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder / "site")
        return wheel.namelist()


@pytest.mark.slow
def test_a_wheel_builds_without_a_compiler_and_with_an_npm_that_fails(tmp_path):
    (tmp_path / "npm").symlink_to(shutil.which("false"))
    names = build_wheel(tmp_path, "hls.js", CC=str(tmp_path / "absent"), PATH=f"{tmp_path}:{os.environ['PATH']}")
    assert "framebank/extractors/linear/int16.py" in names
    assert not [name for name in names if name.endswith((".so", "hls.js"))]


@pytest.mark.slow
def test_a_built_wheel_has_one_import_name_and_runs_outside_the_checkout(tmp_path):
    names = build_wheel(tmp_path)
    assert ("framebank/extractors/linear/_kernel.abi3.so" in names) == (int16.kernel is not None)
    assert {name.split("/")[0].split("-")[0] for name in names} == {"framebank"}
    assert {f"framebank/jobs/server/static/{name}" for name in ("page.js", "hls.js")} <= set(names)
    for folder in ("extractors", "pipeline", "heads", "index", "jobs"):
        assert {f"framebank/{path.relative_to(ROOT)}" for path in (ROOT / folder).rglob("*.py")} <= set(names)

    write_colours(tmp_path / "v.mp4", "red")
    code = (
        "import framebank as f; f.extract('v.mp4', 's', model='colour'); print(f.__file__, f.search('red', 's')[0].id)"
    )
    environment = os.environ | {"PYTHONPATH": f"{tmp_path / 'site'}:{ROOT / 'tests/plugin'}"}
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.stdout.split() == [str(tmp_path / "site/framebank/__init__.py"), "v"], done.stderr


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="shellcheck is not installed")
def test_the_shell_scripts_pass_shellcheck():
    scripts = [*ROOT.glob("scripts/*"), ROOT / ".ci/run", *ROOT.glob("jobs/cluster/*.s*")]
    done = subprocess.run(["shellcheck", *scripts], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.weights
def test_the_demo_finds_each_of_its_clips(command):
    tables = command("demo").stdout.split("$ ")[1:]
    assert [table.splitlines()[2].split()[-1] for table in tables] == ["clip1", "clip2", "clip3", "clip4"]
