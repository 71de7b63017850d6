#!/usr/bin/env bash
# Usage: launch/one_gpu.sh RANKS COMMAND...
# Runs COMMAND under a private MPS daemon, so that RANKS processes use one GPU at the same
# time, each on its share of the SMs. No setting of the GPU changes.
#   launch/one_gpu.sh 4 launch/torchrun.sh 4 examples/tensor_parallel_mlp.py
set -euo pipefail
if [[ $# -lt 2 || ! $1 =~ ^[1-9][0-9]?$ ]]; then
  echo "usage: $0 RANKS COMMAND..." >&2
  exit 2
fi
ranks=$1
shift
if ! command -v nvidia-cuda-mps-control >/dev/null; then
  echo "$0: nvidia-cuda-mps-control is missing; it comes with the driver's compute utilities" >&2
  exit 1
fi

if (($(nvidia-smi --list-gpus | grep -c ^GPU) > 1)); then
  # By UUID, because the daemon renumbers the GPUs that it sees.
  visible=${CUDA_VISIBLE_DEVICES:-0}
  CUDA_VISIBLE_DEVICES=$(nvidia-smi --id="${visible%%,*}" --query-gpu=uuid --format=csv,noheader)
  export CUDA_VISIBLE_DEVICES
fi

private=$(mktemp -d /tmp/mps.XXXXXX) # a socket's path must be short
export CUDA_MPS_PIPE_DIRECTORY=$private/pipe CUDA_MPS_LOG_DIRECTORY=$private/log
mkdir "$CUDA_MPS_PIPE_DIRECTORY" "$CUDA_MPS_LOG_DIRECTORY"
stop_daemon() {
  echo quit | timeout 20 nvidia-cuda-mps-control || true
  rm -rf "$private"
}
trap stop_daemon EXIT
nvidia-cuda-mps-control -d
CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=$((100 / ranks)) "$@"
