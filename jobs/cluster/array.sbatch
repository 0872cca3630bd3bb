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
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@90
set -euo pipefail

# The traps come before the driver, `$!`, so that it never runs without them.
# Near the time limit: commit what is finished, and queue this share again. It resumes where it stopped.
# Not by SLURM_JOB_ID, which for one of the tasks is that of the whole array.
task=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
trap 'kill -TERM $!; wait $! || true; scontrol requeue "$task"' USR1
trap 'kill -TERM $!; wait $!' TERM
framebank extract "$@" --part "$SLURM_ARRAY_TASK_ID/${PARTS:-$SLURM_ARRAY_TASK_COUNT}" &
wait $!
