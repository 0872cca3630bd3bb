#!/usr/bin/env bash
# Installs framebank into .venv, extracts FOLDER (or four drawn clips) with CLIP, and searches it.
#   scripts/demo.sh [FOLDER] [--query TEXT]...
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)

[ -d "$root/.venv" ] || "${PYTHON:-python3}" -m venv --upgrade-deps "$root/.venv"
"$root/.venv/bin/pip" install --quiet --editable "$root"
exec "$root/.venv/bin/framebank" demo "$@"
