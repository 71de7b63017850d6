"""The pieces of work of one launch: the host half of csrc/scheduler.cuh."""

import ctypes
import itertools
import math
from collections.abc import Iterable

from dist_gemm import seats
from dist_gemm.backends.gpu import Status
from dist_gemm.comm.workspace import TILE_TICKETS_OFFSET, Workspace
from dist_gemm.jit.arguments import Pointer, Struct, Wide, divisor
from dist_gemm.matrices import LINE_BYTES, Matrices, ceil_div
from dist_gemm.order import Order
from dist_gemm.plan import FEW_ROWS, size_of
from dist_gemm.problem import Problem
from dist_gemm.tiles import Tail, Tiling
from dist_gemm.writers.epilogue import offsets_params


def schedule(problem: Problem, tiling: Tiling, workspace: Workspace | None) -> Struct:
    size = size_of(problem)
    tail = tiling.tail or Tail(0, 1, ceil_div(size.k_steps, tiling.split))
    whole_tiles = size.tiles(tiling.config.cluster_tile) - tail.tiles
    return {
        "order": Order.of(problem, tiling).struct,
        "count": whole_tiles + tail.tiles * tail.parts,
        "k_steps": size.k_steps,
        "k_steps_per_part": tail.steps,
        "warm_steps": _warm_steps(problem, tiling),
        "cluster_m": tiling.config.cluster_m,
        "tail": {
            "first": whole_tiles,
            "first_short": whole_tiles + tail.tiles * (tail.parts - 1),
            "parts": tail.parts,
            "tiles": divisor(max(1, tail.tiles)),
            "memory": Pointer("scratch"),
        },
        "tickets": Wide(workspace.bases[workspace.rank] + TILE_TICKETS_OFFSET if workspace else 0),
    }


def _warm_steps(problem: Problem, tiling: Tiling) -> int:
    """They hold up the first loads, so many pay only where memory sets the pace. After a
    collective, it has idled for longer."""
    if problem.experts:
        return 0
    if not problem.is_collective and Matrices.of(problem).b.alignment < LINE_BYTES:
        # Such rows take twice the requests, which puts seated blocks out of step.
        return 0 if tiling.seated_on or problem.m > FEW_ROWS else 2
    if problem.m > FEW_ROWS:
        return 2 if tiling.seated_on else 0
    return 8 if problem.is_collective and tiling.config.tile[0] <= 64 else 4


def seated_schedule(problem: Problem, matrices: Matrices, tiling: Tiling) -> Struct:
    """`SeatedSchedule` of csrc/sm90/seats.cuh."""
    chip, table = tiling.seated_on, bytes(seats.MOST_SMS)
    if chip:
        table = seats.seat_of_each_sm(chip, tiling.clusters)
    return {
        **schedule(problem, tiling, None),
        "claims": Pointer("claims"),
        "seats": tiling.clusters,
        # Loads of rows that straddle L2's lines go faster with fewer of them in flight.
        "spare_stages": int(bool(chip) and min(matrices.alignments) < LINE_BYTES),
        "seat_of_sm": memoryview(table).cast("I").tolist(),
    }


def cluster_schedule(problem: Problem, tiling: Tiling) -> Struct:
    """`ClusterSchedule` of csrc/sm90/cluster_seats.cuh."""
    chip, size = tiling.seated_on, tiling.cluster_size
    places: tuple[int, ...] = ()
    shares, table = places, bytes(seats.MOST_SMS)
    if chip:
        places, shares = seats.places_of(chip, size), seats.shares_of(chip, tiling.clusters, size)
        table = seats.gpc_of_each_sm(chip)
        assert sum(places) * size == tiling.blocks
        assert not tiling.in_order  # consumers would let the next grid draw too soon
    return {
        **schedule(problem, tiling, None),
        "claims": Pointer("claims"),
        "places": _per_gpc(places),
        "shares": _per_gpc(shares),
        "firsts": _per_gpc(itertools.accumulate(shares[:-1], initial=0)),
        "seats": tiling.clusters,
        "gpc_of_sm": memoryview(table).cast("I").tolist(),
    }


def _per_gpc(counts: Iterable[int]) -> Wide:
    return Wide(int.from_bytes(bytes(counts), "little"))


def grouped_schedule(
    problem: Problem, tiling: Tiling, workspace: Workspace | None, status: Status
) -> Struct:
    """`GroupedSchedule` of csrc/experts/scheduler.cuh."""
    experts, scatter = problem.experts, problem.scatter
    assert experts
    ways = scatter.world_size if scatter and not problem.scatters_columns else 1
    rows, cols = tiling.config.cluster_tile
    return {
        "dense": schedule(problem, tiling, workspace),
        "offsets": offsets_params(experts.offsets.strides[0], experts.count, problem.m),
        "status": Wide(ctypes.addressof(status)),
        "across": divisor(ceil_div(problem.n, cols)),
        "ways": divisor(ways),
        "band": math.ceil(math.sqrt(tiling.clusters / ways * cols / rows)),
    }
