#!/usr/bin/env bash
# Runs the quick tests with the lowest version of each dependency that pyproject.toml allows.
# They are installed into $VENV, or else .venv-lowest. Arguments go to pytest, as with scripts/test.sh.
set -euo pipefail
cd "$(dirname "$0")/.."

venv=${VENV:-.venv-lowest}
[ -d "$venv" ] || "${PYTHON:-python3}" -m venv "$venv"
"$venv/bin/pip" install --quiet uv
# Without --upgrade, uv would keep an installed version that is above a floor which has since been lowered.
"$venv/bin/uv" pip install --quiet --python "$venv" --resolution lowest-direct --upgrade --editable '.[dev]'
# Where another package needs more than a floor, uv goes above it without a word, and the floor would stay untested.
"$venv/bin/python" - <<'PYTHON'
import sys
from importlib.metadata import requires, version
from packaging.requirements import Requirement
from packaging.version import Version

for need in map(Requirement, requires("framebank")):
    if not need.marker or need.marker.evaluate({"extra": "buckets"}):
        if Version(version(need.name)) not in [Version(bound.version) for bound in need.specifier]:
            sys.exit(f"error: the lowest {need.name} that installs is {version(need.name)}; make that its floor")
PYTHON
export OMP_NUM_THREADS=1 OMP_WAIT_POLICY=PASSIVE OPENBLAS_NUM_THREADS=1
exec "$venv/bin/pytest" --numprocesses 3 --dist worksteal -m "not slow" "$@"
