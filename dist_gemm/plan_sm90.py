"""Which of Hopper's tile configurations a problem chooses among."""

from dist_gemm import (
    cost,
    plan,
    plan_dots,
    plan_experts,
    plan_fp8,
    plan_refined,
    plan_shifting,
    tiles,
)
from dist_gemm.matrices import LINE_BYTES, Matrices
from dist_gemm.plan import KernelPlan
from dist_gemm.problem import Problem
from dist_gemm.scales import FP8_DTYPES
from dist_gemm.tiles import Capacity, TileConfig
from dist_gemm.writers.base import OutputWriter

# Multicast gained these nothing on an H200.
GROUPED = (
    TileConfig(128, 256),
    TileConfig(128, 128),
    TileConfig(128, 160, swap_ab=True),
    TileConfig(64, 256),
    TileConfig(128, 16, swap_ab=True),
)
_SHORTLIST = 32  # of the many shapes of clusters, so that planning stays quick
_MOST_WEIGHTS_FOR_DOTS = 50e6  # beyond these, shifting is quicker even for one row


def obstacle(problem: Problem) -> str | None:
    if problem.scales and problem.scales.kind in ("mxfp8", "nvfp4"):
        return f"Hopper has no instructions for {problem.scales.kind.upper()}"
    return plan.obstacle(problem)


def configs_for(problem: Problem) -> tuple[TileConfig, ...]:
    """All that it may get, at any size."""
    if plan_refined.is_plain(problem):
        return plan_refined.configs_for(problem)
    return _own_configs(problem) + _clusters_for(problem)


def _own_configs(problem: Problem) -> tuple[TileConfig, ...]:
    if problem.a.dtype in FP8_DTYPES:
        return plan_fp8.fitting(problem, plan_fp8.GROUPED if problem.experts else plan_fp8.CONFIGS)
    return GROUPED if problem.experts else tiles.CONFIGS


def _clusters_for(problem: Problem) -> tuple[TileConfig, ...]:
    has_its_own = problem.is_collective or problem.ragged_k or problem.experts
    if has_its_own or problem.a.dtype in FP8_DTYPES:
        return ()
    return tiles.STRADDLING_CONFIGS if min(Matrices.of(problem).alignments) < LINE_BYTES else ()


def plan_kernel(
    problem: Problem, writer: OutputWriter | None, capacity: Capacity, batch_invariant: bool = False
) -> KernelPlan:
    """The product must not be empty."""
    if problem.is_ragged:
        plans = plan_experts.candidates(problem, writer, capacity, configs_for(problem))
        return min(plans, key=lambda each: plan_experts.microseconds(each, capacity.sms))
    if problem.experts:
        return plan_experts.plan_combine(
            problem, writer, capacity, lambda ragged: plan_kernel(ragged, None, capacity)
        )
    if not batch_invariant and (uncopied := _without_a_copy(problem, writer, capacity)):
        return uncopied
    if writer is None and plan_refined.applies(problem, capacity):
        return plan_refined.ranked(problem, capacity, batch_invariant)[0]
    clusters = cost.likeliest(_clusters_for(problem), plan.size_of(problem), capacity, _SHORTLIST)
    configs = _own_configs(problem) + clusters
    return plan.plan_kernel(problem, writer, capacity, batch_invariant, configs)


def _without_a_copy(
    problem: Problem, writer: OutputWriter | None, capacity: Capacity
) -> KernelPlan | None:
    """For a few rows times weights that TMA cannot follow."""
    dots = None if writer else plan_dots.plan_kernel(problem, capacity)
    if dots and problem.m <= 2 and problem.n * problem.k <= _MOST_WEIGHTS_FOR_DOTS:
        return dots
    return plan_shifting.plan_kernel(problem, writer, capacity) or dots
