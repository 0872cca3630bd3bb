#!/usr/bin/env bash
# A Ray cluster inside one allocation. From the checkout, with framebank's environment active:
#   sbatch jobs/cluster/ray.sbatch /data/videos --store /data/store --model clip-vit-b32
#SBATCH --job-name=framebank
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --gpus-per-node=1
#SBATCH --mem=64G
#SBATCH --time=12:00:00
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --signal=B:USR1@90
set -euo pipefail

RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token
node_script=${RAY_NODE_SCRIPT:-$SLURM_SUBMIT_DIR/jobs/cluster/ray-node.sh}
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
address_of() { getent ahostsv4 "$1" | awk 'NR == 1 { print $1 }'; }
# Ray would otherwise claim the whole machine. Jobs that share a node need different ports.
port=$((20000 + SLURM_JOB_ID % 10000))
head=$(address_of "${nodes[0]}"):$port
share=(--num-cpus="$SLURM_CPUS_PER_TASK" --num-gpus="${SLURM_GPUS_ON_NODE:-0}" --min-worker-port=0 --max-worker-port=0)
memory_bytes=$(python -c 'from framebank.system.resources import usable_memory; print(usable_memory())')
share+=(--memory="$memory_bytes" --object-store-memory=$((512 << 20)))

start_node() {
  srun --nodes=1 --ntasks=1 --nodelist="$1" --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    "$node_script" --node-ip-address="$(address_of "$1")" "${share[@]}" "${@:2}" &
}
start_node "${nodes[0]}" --head --port="$port" --include-dashboard=false
for _ in {1..120}; do
  (exec 3<>"/dev/tcp/${head%:*}/$port") 2>/dev/null && break
  sleep 1
done
for node in "${nodes[@]:1}"; do start_node "$node" --address="$head"; done

framebank extract "$@" --ray "$head" &
driver=$!
# Near the time limit: commit what is finished, and queue the job again. It resumes where it stopped.
trap 'kill -TERM "$driver"; wait "$driver" || true; scontrol requeue "$SLURM_JOB_ID"' USR1
trap 'kill -TERM "$driver"; wait "$driver"' TERM
wait "$driver"
