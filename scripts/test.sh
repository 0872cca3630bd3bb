#!/usr/bin/env bash
# Installs framebank and its test tools into .venv, and runs the quick tests.
# Arguments go to pytest: `-m slow` runs the others instead, and `-m ""` all.
set -euo pipefail
cd "$(dirname "$0")/.."

# The pip that comes with Python takes twice as long to choose the versions.
[ -d .venv ] || "${PYTHON:-python3}" -m venv --upgrade-deps .venv
.venv/bin/pip install --quiet --editable '.[dev]'
# Many tests wait for other processes, so three share two cores. More threads would only get in each other's way.
export OMP_NUM_THREADS=1 OMP_WAIT_POLICY=PASSIVE OPENBLAS_NUM_THREADS=1
exec .venv/bin/pytest --numprocesses 3 --dist worksteal -m "not slow" "$@"
