"""`dist-gemm bench`: see docs/benchmark.md."""
