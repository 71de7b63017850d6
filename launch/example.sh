#!/usr/bin/env bash
# Usage: launch/example.sh [ARGUMENTS...]
# Installs what is missing, then runs a tensor-parallel MLP on 4 ranks: on a GPU each if there
# are enough, else on one GPU, else on the CPU.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
prepare_environment

ranks=4
command=("$root/launch/torchrun.sh" "$ranks" "$root/examples/tensor_parallel_mlp.py" "$@")
gpus=$("$PYTHON" -c 'import torch; print(torch.cuda.device_count())')
if ((gpus > 0 && gpus < ranks)) && command -v nvidia-cuda-mps-control >/dev/null; then
  command=("$root/launch/one_gpu.sh" "$ranks" "${command[@]}")
fi
exec "${command[@]}"
