#!/usr/bin/env bash
# Runs every GPU test and the GPU benchmark, in under eight minutes and with no network. A missing GPU is a failure.
# It installs nothing: it uses $PYTHON, or else .venv, or else python3, which needs framebank's `dev` extra
# and faiss-gpu (scripts/faiss-gpu.sh).
# Arguments go to the benchmark; a GPU much slower than an A100 may need `--videos 60` to finish in time.
set -euo pipefail
cd "$(dirname "$0")/.."

python=${PYTHON:-$([ -x .venv/bin/python ] && echo .venv/bin/python || echo python3)}
export HF_HUB_OFFLINE=1 FRAMEBANK_NEEDS_GPU=1
failed=()

# Every part runs even if one before it failed, since time on a GPU is scarce.
part() {
  local name=$1 seconds=$2 began=$SECONDS
  echo "== $name"
  timeout --verbose --kill-after=5 "$seconds" "$python" "${@:3}" </dev/null || failed+=("$name")
  echo "== $name took $((SECONDS - began)) s"
}

timeout 30 "$python" -c '
import sys
from framebank.errors import FramebankError
from framebank.system.devices import local_devices
try:
    local_devices("cuda")
except FramebankError as error:
    sys.exit(f"error: {error}")'

part tests 220 -m pytest -m gpu --ignore tests/index/ann/test_devices.py --numprocesses auto --maxprocesses 4 --durations 5
# These measure the GPU's free memory, so they run alone. Without faiss-gpu they would only skip.
part faiss-gpu 20 -c 'import faiss, sys; faiss.get_num_gpus() or sys.exit("error: run scripts/faiss-gpu.sh first")'
part index 70 -m pytest -m gpu tests/index/ann/test_devices.py --durations 2
# The benchmark gets whatever time the tests have left.
part benchmark $((470 - SECONDS)) -m benchmarks.extract --device cuda --random-weights "$@"

if [ ${#failed[@]} -gt 0 ]; then
  echo "failed: ${failed[*]}" >&2
  exit 1
fi
