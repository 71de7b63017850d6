"""When a product goes to csrc/dots.cuh, which needs no copy of weights that TMA cannot follow."""

from collections.abc import Iterator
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
_SHORT_K = 4096


def plan_kernel(problem: Problem, capacity: Capacity) -> KernelPlan | None:
    """For a call without a writer. Its sums are in another order than the tensor cores'."""
    # A warp has all of K to itself, so a long one needs many columns to fill the chip.
    if not (0 < problem.k <= max(_SHORT_K, 4 * problem.n) and Matrices.of(problem).b.copied):
        return None
    plans = kinds(problem, capacity)
    return next((each for each in plans if problem.m <= each.tiling.config.tile_n), None)


def kinds(problem: Problem, capacity: Capacity) -> Iterator[KernelPlan]:
    """A plan for each kernel that a problem like this one could take, whatever its sizes."""
    is_dense = not (problem.is_collective or problem.experts or problem.ragged_k)
    is_plain = is_dense and problem.a.dtype.itemsize == 2 and not problem.lambdas
    a, b = factors_of(problem)
    along_k = all(not each.copied and each.strides[2] == 1 for each in (a, b))
    if is_plain and along_k and problem.batches == 1:
        matrices, blocks = replace(Matrices.of(problem), a=a, b=b), min(problem.n, capacity.sms)
        for config in CONFIGS:
            tiling = Tiling(config, 1, blocks, 1, overlap=not capacity.under_mps)
            yield KernelPlan(problem, matrices, RegisterToGMemWriter(), tiling)
