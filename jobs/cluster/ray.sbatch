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
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@90
set -euo pipefail

RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token
node_script=${RAY_NODE_SCRIPT:-$SLURM_SUBMIT_DIR/jobs/cluster/ray-node.sh}
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
first_address() { awk 'NR == 1 { print $1 }'; }
# A host often knows its own name as a loopback address. This runs on the head, so another node looks the head up.
head_address=$(srun --nodes=1 --ntasks=1 --nodelist="${nodes[-1]}" getent ahostsv4 "${nodes[0]}" | first_address)
# Ray would otherwise claim the whole machine. Jobs that share a node need different ports.
port=$((20000 + SLURM_JOB_ID % 10000))
head=$head_address:$port
share=(--num-cpus="$SLURM_CPUS_PER_TASK" --num-gpus="${SLURM_GPUS_ON_NODE:-0}" --min-worker-port=0 --max-worker-port=0)
memory_bytes=$(python -c 'from framebank.system.resources import usable_memory; print(usable_memory())')
share+=(--memory="$memory_bytes" --object-store-memory=$((512 << 20)))

start_node() {
  srun --nodes=1 --ntasks=1 --nodelist="$1" --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    "$node_script" --node-ip-address="$2" "${share[@]}" "${@:3}" &
}
start_node "${nodes[0]}" "$head_address" --head --port="$port" --include-dashboard=false
for _ in {1..120}; do
  (exec 3<>"/dev/tcp/$head_address/$port") 2>/dev/null && break
  sleep 1
done
for node in "${nodes[@]:1}"; do
  start_node "$node" "$(getent ahostsv4 "$node" | first_address)" --address="$head"
done

# The traps come before the driver, `$!`, so that it never runs without them.
# Near the time limit: commit what is finished, and queue the job again. It resumes where it stopped.
trap 'kill -TERM $!; wait $! || true; scontrol requeue "$SLURM_JOB_ID"' USR1
trap 'kill -TERM $!; wait $!' TERM
framebank extract "$@" --ray "$head" &
wait $!
