#!/usr/bin/env bash
# Usage: launch/test.sh [PYTEST ARGUMENTS...]
# Installs what is missing, then runs the tests: on the GPU if there is one, else on the CPU.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
prepare_environment test
cd "$root"
options=(-q)
# Jobs on one GPU would wait for each other's SMs, so only CPU runs are spread over processes.
if (($(count_gpus) == 0)) && "$PYTHON" -c 'import xdist' 2>/dev/null; then
  export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1} # each process has a core, and torch's threads spin
  options+=(--numprocesses auto --maxprocesses 4 --dist loadfile)
fi
exec "$PYTHON" -m pytest "${options[@]}" "$@"
