#!/usr/bin/env bash
# An array job, with no Ray: each task takes one share of the videos.
#   sbatch jobs/cluster/array.sbatch /data/videos --store /data/store --model clip-vit-b32
# To run only some shares again, keep their number: PARTS=32 sbatch --array=3,17 ...
#SBATCH --job-name=framebank
#SBATCH --array=1-32
#SBATCH --cpus-per-task=16
#SBATCH --gpus=1
#SBATCH --mem=32G
#SBATCH --time=12:00:00
#SBATCH --requeue
#SBATCH --signal=B:TERM@90
set -euo pipefail

exec framebank extract "$@" --part "$SLURM_ARRAY_TASK_ID/${PARTS:-$SLURM_ARRAY_TASK_COUNT}"
