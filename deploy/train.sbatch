#!/usr/bin/env bash
# A scheduler, a worker per task and the training client, in one allocation.
#   sbatch --export=ALL,INTERFACE=ib0,DASK_CONFIG=$PWD/dask.yaml train.sbatch job.yaml
# Submit it from the environment that has daskelm, in a folder that all nodes share.
#SBATCH --job-name=daskelm
#SBATCH --ntasks=8
#SBATCH --cpus-per-task=4
#SBATCH --mem-per-cpu=1G
#SBATCH --time=02:00:00
# After pre-emption the job starts again, and resumes from the job file's checkpoint.
#SBATCH --requeue
set -euo pipefail
: "${DASK_CONFIG:?Point it at dask.yaml, without which the scheduler has no authentication}"
test -r "$DASK_CONFIG"

address=$PWD/scheduler-$SLURM_JOB_ID.json
rm -f "$address"
common=(--scheduler-file "$address" --protocol tls --interface "${INTERFACE:?Name the private network}")
# The dashboards are plain HTTP, so they stay on their own nodes.
common+=(--dashboard-address 127.0.0.1:0)
trap 'kill $(jobs -p); rm -f "$address"' EXIT

# Slurm states the memory per CPU, or per node (--mem), or not at all. Then each worker guesses.
cpus=${SLURM_CPUS_PER_TASK:-1}
per_cpu=${SLURM_MEM_PER_CPU:-$((${SLURM_MEM_PER_NODE:-0} / ${SLURM_CPUS_ON_NODE:-1}))}
memory=auto
if ((per_cpu > 0)); then memory=$((per_cpu * cpus))MiB; fi

dask scheduler "${common[@]}" --port 0 &
srun --cpus-per-task "$cpus" --kill-on-bad-exit=0 \
  dask worker "${common[@]}" --nthreads "$cpus" --memory-limit "$memory" &
daskelm train --config "${1:?Name the job file}" --scheduler-file "$address"
