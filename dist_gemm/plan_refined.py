"""A closer choice for the products that depend most on it: plain, local ones of a few waves.

cost.py names the finalists, among more clusters than it could rank by itself. correction.py ranks
them, in each of the ways in which they can be launched.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from dist_gemm import correction, cost, plan, tiles
from dist_gemm.matrices import LINE_BYTES, Matrices
from dist_gemm.plan import KernelPlan
from dist_gemm.problem import Problem
from dist_gemm.tiles import Capacity, TileConfig, Tiling

# The networks know only what they were fitted to.
ROWS_ABOVE = 64
MOST_ELEMENTS = 3 * 132 * 128 * 256
_SMS = 132
_SLOW_MEMORY = 0.9, 1.5
_SHORTLIST = 48  # of the many shapes of clusters, so that planning stays quick
_FINALISTS = 24
_REACH = 1.25  # how much slower than the quickest cost.py may take a finalist to be
_DRIFT_RISK = 1.025


def is_plain(problem: Problem) -> bool:
    """Whether it is `x @ weight.t()` in 16 bits, with at most a bias."""
    if problem.a.dtype.itemsize != 2 or not plan.is_plain(problem):
        return False
    matrices = Matrices.of(problem)
    is_along_k = all(each.tma_strides for each in (matrices.a, matrices.b, matrices.out))
    return is_along_k and problem.out_dtype.itemsize == 2 and problem.batches == 1


def applies(problem: Problem, capacity: Capacity) -> bool:
    least, most = _SLOW_MEMORY
    is_known = bool(capacity.gpcs) and capacity.sms == _SMS and least < capacity.slow_memory < most
    is_few_waves = problem.m > ROWS_ABOVE and problem.m * problem.n <= MOST_ELEMENTS
    return is_known and is_few_waves and is_plain(problem)


def configs_for(problem: Problem) -> tuple[TileConfig, ...]:
    return tiles.CONFIGS + tiles.CLOSER_CONFIGS + _clusters_for(problem)


def ranked(problem: Problem, capacity: Capacity, batch_invariant: bool = False) -> list[KernelPlan]:
    """The finalists, from the quickest."""
    size = plan.size_of(problem)._replace(alignments=Matrices.of(problem).alignments)

    def features_of(plans: list[KernelPlan]) -> np.ndarray:
        return correction.features(size, capacity, [(p.tiling, plan.is_staged(p)) for p in plans])

    clusters = cost.likeliest(_clusters_for(problem), size, capacity, _SHORTLIST)
    configs = tiles.CONFIGS + tiles.CLOSER_CONFIGS + clusters
    candidates = plan.candidates(problem, None, capacity, configs)
    plans = [each for each in candidates if not (batch_invariant and each.tiling.splits_k)]
    table = features_of(plans)
    is_near = table[:, -1] <= _REACH * table[:, -1].min()
    times = np.where(is_near, correction.microseconds(table), np.inf)
    times *= [_DRIFT_RISK if _may_drift(size, each.tiling, capacity) else 1 for each in plans]
    timed = [(times[i], plans[i]) for i in times.argsort(kind="stable")[:_FINALISTS] if is_near[i]]
    if forms := [form for _, each in timed for form in _other_forms(each, capacity)]:
        timed += zip(correction.microseconds(features_of(forms)), forms, strict=True)
    return [each for _, each in sorted(timed, key=lambda pair: pair[0])]


def _clusters_for(problem: Problem) -> tuple[TileConfig, ...]:
    straddles = min(Matrices.of(problem).alignments) < LINE_BYTES
    return tiles.ANY_CLUSTER_CONFIGS if straddles else tiles.ALIGNED_ANY_CLUSTER_CONFIGS


def _may_drift(size: cost.Size, tiling: Tiling, capacity: Capacity) -> bool:
    """Whether some H100s take a fifth longer over it than others, which a mean does not show."""
    is_small = tiling.config.tile_m * tiling.config.tile_n < 96 * 128
    is_crowded = tiling.seated_on is not None and not tiling.tail and tiling.clusters > 104
    is_long = size.k_steps >= cost.STEPS_TO_DRIFT and min(size.alignments) == LINE_BYTES
    return is_small and is_crowded and is_long and capacity.slow_memory > 1.2


def _other_forms(chosen: KernelPlan, capacity: Capacity) -> Iterator[KernelPlan]:
    if seated := plan.with_drawn_seats(chosen, capacity):
        yield seated
    tiling = chosen.tiling
    # Two large clusters fill a GPC, and on an idle chip they are placed better.
    if tiling.config.sharers > 4 and not tiling.in_order:
        yield replace(chosen, tiling=replace(tiling, in_order=True))
