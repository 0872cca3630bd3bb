#!/usr/bin/env bash
# Runs the GPU tests and the GPU benchmark, in under eight minutes and with no network. A missing GPU is a failure.
# It installs nothing, and framebank need not be installed: it uses $PYTHON, or else .venv, or else python3.
# The first job needs only the packages that CONTRIBUTING.md lists. What needs another that is absent is skipped by name.
# Arguments go to the benchmark; a GPU much slower than an A100 may need `--videos 60` to finish in time.
set -euo pipefail
cd "$(dirname "$0")/.."

python=${PYTHON:-$([ -x .venv/bin/python ] && echo .venv/bin/python || echo python3)}
export HF_HUB_OFFLINE=1 FRAMEBANK_NEEDS_GPU=1 PYTHONUNBUFFERED=1
all_seconds=470 failed=() skipped=()

# Every part runs even if one before it failed, since time on a GPU is scarce.
part() {
  local name=$1 began=$SECONDS left=$((all_seconds > SECONDS ? all_seconds - SECONDS : 1))
  echo "== $name"
  timeout --verbose --kill-after=5 $(($2 < left ? $2 : left)) "$python" "${@:3}" </dev/null || failed+=("$name")
  echo "== $name took $((SECONDS - began)) s"
}
holds() { "$python" -c "$1" 2>/dev/null; }

# This is the first import of torch, which takes long from a cold disk.
part "the GPU" 120 -c '
import sys
from importlib.util import find_spec
needed = "torch transformers timm h5py pyarrow typer pytest av psutil xxhash".split()
if absent := [name for name in needed if not find_spec(name)]:
    sys.exit("error: the first job needs " + ", ".join(absent))
from framebank.errors import FramebankError
from framebank.system import devices, nvidia
try:
    devices.local_devices("cuda")
except FramebankError as error:
    sys.exit(f"error: {error}")
print(*nvidia.survey().names.values(), nvidia.survey().summary, sep="; ")
print(nvidia.video_library_problem() or "The library for NVDEC is there.")'
[ ${#failed[@]} = 0 ] || exit 1
holds 'from framebank.system import nvidia; assert not nvidia.video_library_problem()' ||
  skipped+=("NVDEC, without libnvcuvid.so.1")

first_job=tests/pipeline/decode/test_nvdec.py::test_a_job_through_nvdec_and_fp16_stores_the_cpus_rows
part "the first job" 120 -m pytest "$first_job"

# These measure the GPU's free memory, so they run alone.
index_tests=tests/index/ann/test_devices.py
mapfile -t other_tests < <(grep -rl --include='test_*.py' 'mark\.gpu' tests | grep -vx "$index_tests" | sort)
if holds 'import xdist'; then other_tests+=(--numprocesses auto --maxprocesses 4); fi
FRAMEBANK_SKIP_ABSENT=1 part "the tests" 220 -m pytest -m gpu --deselect "$first_job" --durations 5 "${other_tests[@]}"

if holds 'from faiss import StandardGpuResources'; then
  part "the index" 70 -m pytest -m gpu "$index_tests" --durations 2
else
  skipped+=("the index, without faiss-gpu")
fi
if holds 'from importlib.util import find_spec; assert find_spec("open_clip")'; then
  part "the benchmark" "$all_seconds" -m benchmarks.extract --device cuda --random-weights "$@"
else
  skipped+=("the benchmark, without open_clip")
fi

[ ${#skipped[@]} = 0 ] || printf 'skipped: %s\n' "${skipped[@]}"
if [ ${#failed[@]} -gt 0 ]; then
  printf 'failed: %s\n' "${failed[@]}" >&2
  exit 1
fi
