#!/usr/bin/env bash
# Usage: launch/torchrun.sh RANKS SCRIPT [ARGUMENTS...]
# Runs RANKS copies of a Python script on this machine under torchrun.
set -euo pipefail
if [[ $# -lt 2 || ! $1 =~ ^[1-9][0-9]*$ ]]; then
  echo "usage: $0 RANKS SCRIPT [ARGUMENTS...]" >&2
  exit 2
fi
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
exec "${PYTHON:-python3}" -m torch.distributed.run \
  --standalone --local-addr 127.0.0.1 --nproc-per-node "$1" "${@:2}"
