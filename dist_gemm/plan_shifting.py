"""When a product takes csrc/sm90/shifting.cuh, which needs no copy of large, unaligned weights."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from dist_gemm import plan
from dist_gemm.matrices import Matrices, Matrix, factors_of
from dist_gemm.plan import KernelPlan
from dist_gemm.problem import Problem
from dist_gemm.tiles import Capacity, TileConfig
from dist_gemm.writers.base import OutputWriter


@dataclass(frozen=True)
class ShiftingConfig(TileConfig):
    shifts = True

    def __str__(self) -> str:
        return f"{super().__str__()} and shifted"


CONFIGS = tuple(
    ShiftingConfig(128, rows, swap_ab=True, splits_tail=True) for rows in (32, 64, 128, 192)
)
# Each row of tiles shifts the weights again, and a copy of small ones stays in L2.
_LEAST_MEGABYTES, _ROWS_FOR_A_MEGABYTE, _MOST_ROWS = 14, 8, 384
_LEAST_COLUMNS = 768  # whose tiles, with K shared out, keep enough SMs busy


def plan_kernel(
    problem: Problem, writer: OutputWriter | None, capacity: Capacity
) -> KernelPlan | None:
    """By sizes alone, so that an all-reduce chooses as its reduce-scatter does."""
    megabytes = 2e-6 * problem.n * problem.k
    has_few_rows = problem.m <= min(_MOST_ROWS, _ROWS_FOR_A_MEGABYTE * megabytes)
    pays = has_few_rows and megabytes >= _LEAST_MEGABYTES and problem.n >= _LEAST_COLUMNS
    if not (pays and Matrices.of(problem).b.copied):
        return None
    plans = list(candidates(problem, writer, capacity))
    return plan.quickest(plans, capacity) if plans else None


def candidates(
    problem: Problem, writer: OutputWriter | None, capacity: Capacity
) -> Iterator[KernelPlan]:
    """Whether or not they pay."""
    _, weights = factors_of(problem)
    for each in plan.candidates(problem, writer, capacity, _configs_for(problem, weights)):
        yield replace(each, matrices=replace(each.matrices, b=weights))


def _configs_for(problem: Problem, weights: Matrix) -> tuple[TileConfig, ...]:
    """None if anything but their pitch keeps TMA from following the weights' rows."""
    is_dense = not (problem.experts or problem.ragged_k or problem.gather)
    if not (is_dense and problem.a.dtype.itemsize == 2 and problem.batches == 1):
        return ()
    _, pitch, step = weights.strides
    has_rows = weights.aligned and step == 1 and 0 < problem.k <= pitch < 1 << 36
    if weights.copied or not has_rows:
        return ()
    # The widest tile leaves no registers for the warps that serve peers, or for lambdas.
    return CONFIGS[:-1] if problem.is_collective or problem.lambdas else CONFIGS
