#!/usr/bin/env bash
# Runs one Ray node, which reaches only the hosts that it is given. The arguments are those of `ray start`:
#   ray-node.sh --head --node-ip-address=IP --port=6379 --include-dashboard=false --num-cpus=16 --num-gpus=1
#   ray-node.sh --address=HEAD:6379 --node-ip-address=IP --num-cpus=16 --num-gpus=1
set -euo pipefail
: "${RAY_AUTH_TOKEN:?set it to one secret on every node and for the driver}"

# Ray probes cloud metadata addresses unless HOME holds a cluster config, so it gets a HOME of its own.
# framebank goes back to the user's, for its credentials. Python needs the other two before that.
export FRAMEBANK_USER_HOME=$HOME
export XDG_CACHE_HOME=${XDG_CACHE_HOME:-$HOME/.cache}
export PYTHONUSERBASE=${PYTHONUSERBASE:-$HOME/.local}
# Ray's sockets lie some 70 bytes below its temporary folder, and a socket's path has at most 107.
temporary=${TMPDIR:-/tmp}
[ ${#temporary} -le 30 ] || export RAY_TMPDIR=${RAY_TMPDIR:-/tmp}
home=$(mktemp -d)
trap 'rm -rf "$home"' EXIT
echo '{}' >"$home/ray_bootstrap_config.yaml"

HOME=$home RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/ \
  ray start --block "$@"
