"""Output writers: policies that decide where the matmul kernel's tiles go."""

from dist_gemm.writers.base import OutputWriter
from dist_gemm.writers.local import RegisterToGMemWriter, StandardOutputWriter
from dist_gemm.writers.reduce_scatter import ReduceScatterWriter

__all__ = ["OutputWriter", "ReduceScatterWriter", "RegisterToGMemWriter", "StandardOutputWriter"]
