#!/usr/bin/env bash
# Usage: launch/test.sh [PYTEST ARGUMENTS...]
# Installs what is missing, then runs the tests: on the GPU if there is one, else on the CPU.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
prepare_environment test
cd "$root"
exec "$PYTHON" -m pytest -q "$@"
