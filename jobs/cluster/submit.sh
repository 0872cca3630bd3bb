#!/usr/bin/env bash
# Runs an extraction on a cluster whose nodes have framebank installed, through its dashboard:
#   submit.sh http://HEAD:8265 /data/videos --store /data/store
# Paths are the cluster's. `ray job` comes with `pip install 'ray[default]'`.
set -euo pipefail

dashboard=${1:?give the address of the dashboard first}
# RAY_ADDRESS would win over --address.
exec env -u RAY_ADDRESS ray job submit --address "$dashboard" -- framebank extract "${@:2}" --ray auto
