#!/usr/bin/env bash
# Usage: sbatch [OPTIONS] launch/slurm.sh SCRIPT [ARGUMENTS...]
# Runs one rank per GPU under srun. Options given to sbatch override those below.
#SBATCH --job-name=dist_gemm
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --time=00:30:00
set -euo pipefail
if [[ $# -lt 1 ]]; then
  echo "usage: sbatch [OPTIONS] launch/slurm.sh SCRIPT [ARGUMENTS...]" >&2
  exit 2
fi
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
# A rank must see its peers' GPUs to write into them, so none is bound to a task.
exec srun --kill-on-bad-exit=1 --gpu-bind=none "${PYTHON:-python3}" "$@"
