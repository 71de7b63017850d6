"""When a product goes to csrc/dots.cuh, which needs no copy of weights that TMA cannot follow."""

from dataclasses import dataclass, replace

from dist_gemm.matrices import Matrices, factors_of
from dist_gemm.plan import KernelPlan
from dist_gemm.problem import Problem
from dist_gemm.tiles import Capacity, TileConfig, Tiling
from dist_gemm.writers.local import RegisterToGMemWriter


@dataclass(frozen=True)
class DotsConfig(TileConfig):
    """A tile is `tile_n` rows of one column."""

    def __str__(self) -> str:
        return "{}x{} dot products".format(*self.tile)


CONFIGS = tuple(DotsConfig(1, rows, swap_ab=True) for rows in (1, 2, 4, 8))


def plan_kernel(problem: Problem, capacity: Capacity) -> KernelPlan | None:
    """For a call without a writer. Its sums are in another order than the tensor cores'."""
    is_dense = not (problem.is_collective or problem.experts or problem.ragged_k)
    is_plain = is_dense and problem.a.dtype.itemsize == 2 and not problem.lambdas
    config = next((each for each in CONFIGS if problem.m <= each.tile_n), None)
    if not (is_plain and config and problem.batches == 1 and problem.k):
        return None
    matrices, (a, b) = Matrices.of(problem), factors_of(problem)
    if not matrices.b.copied or any(each.copied or each.strides[2] != 1 for each in (a, b)):
        return None
    tiling = Tiling(config, 1, min(problem.n, capacity.sms), 1, overlap=not capacity.under_mps)
    return KernelPlan(problem, replace(matrices, a=a, b=b), RegisterToGMemWriter(), tiling)
