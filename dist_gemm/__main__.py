"""`python -m dist_gemm` is the `dist-gemm` command."""

import sys

from dist_gemm.cli import main

if __name__ == "__main__":
    sys.exit(main())
