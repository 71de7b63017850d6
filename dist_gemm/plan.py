"""Problem -> Plan: the backend, the writer and the tiles. Pure functions."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import torch

from dist_gemm import cost, seats
from dist_gemm.matrices import Matrices, ceil_div, round_up
from dist_gemm.problem import Problem
from dist_gemm.tiles import CONFIGS, MAX_SHARED_BYTES, TILE_K, Capacity, Tail, TileConfig, Tiling
from dist_gemm.writers.base import OutputWriter
from dist_gemm.writers.local import RegisterToGMemWriter, StandardOutputWriter

_LARGEST_EXTENT = 1 << 27  # keeps every index that a kernel forms within 31 bits
_ELEMENTWISE_PENALTY = 1.05  # a swapped tile reads its residual one element at a time
_SHARING_CELLS = 2.0  # microseconds for the last tile's second fence
_LONG_EPILOGUE = 4.0 / (128 * 256)  # and for each element, while the tensor cores wait
FEW_ROWS = 128
_MOST_PARTS = 8
_WAVES_IN_STEP = 3
_STEPS_OF_A_CLAIM = 4  # a block with no more would only wait for its seat
_STEPS_TO_GAIN_FROM_ORDER = 8
_TALLEST_SEATED_BAND = 12
_UNEVEN_GPCS = 1.15
_L2_FOR_A_BAND = 160 << 10  # for each SM
_L2_FOR_ACTIVATIONS = 24 << 20
_WIDEST_WITH_LAMBDAS = 128  # a wider tile has no registers for both lambdas and a tail's parts
_STORE_STEPS = 6  # storing a part of the tail takes about as long as this many steps


@dataclass(frozen=True)
class KernelPlan:
    problem: Problem
    matrices: Matrices
    writer: OutputWriter
    tiling: Tiling


@dataclass(frozen=True)
class Plan:
    """What a call does, and why."""

    backend: str
    reason: str
    kernel: KernelPlan | None = None
    workspace_bytes: int = 0  # that the group holds now

    def __str__(self) -> str:
        lines = {"backend": self.backend, "reason": self.reason}
        if self.kernel:
            copies = [k for k, v in vars(self.kernel.matrices).items() if v and v.copied]
            lines["writer"] = repr(self.kernel.writer)
            lines["tiles"] = str(self.kernel.tiling)
            lines["copies"] = ", ".join(copies) or "none"
        return "\n".join(f"{name + ':':9}{text}" for name, text in lines.items())


def obstacle(problem: Problem) -> str | None:
    """Why the kernels cannot take this problem on any GPU."""
    if problem.a.dtype == torch.float32:
        return "the kernels take bf16 and fp16 operands, and these are fp32"
    if (
        max(problem.batches * problem.m, problem.n, problem.k, *problem.a.shape[:1])
        > _LARGEST_EXTENT
    ):
        return f"the kernels take at most {_LARGEST_EXTENT} rows, columns and values of K"
    return None


def plan_kernel(
    problem: Problem,
    writer: OutputWriter | None,
    capacity: Capacity,
    batch_invariant: bool = False,
    configs: tuple[TileConfig, ...] = CONFIGS,
) -> KernelPlan:
    """The quickest of `candidates`. The product must not be empty."""
    plans = candidates(problem, writer, capacity, configs)
    allowed = (plan for plan in plans if not (batch_invariant and plan.tiling.splits_k))
    return quickest(allowed, capacity)


def quickest(plans: Iterable[KernelPlan], capacity: Capacity) -> KernelPlan:
    ranked = sorted(plans, key=lambda plan: microseconds(plan, capacity))
    # An all-reduce and its reduce-scatter differ in which tiles may share cells, and must split K
    # alike.
    common = next((plan for plan in ranked if not _shares_cells(plan)), ranked[0])
    return common if common.tiling.splits_k else next(p for p in ranked if not p.tiling.splits_k)


def microseconds(plan: KernelPlan, capacity: Capacity) -> float:
    problem, tiling = plan.problem, plan.tiling
    if problem.scatter or problem.walks_columns:
        # Ranked by the same walk, an all-reduce splits K as its reduce-scatter does.
        tiling = replace(tiling, band=_band(problem, tiling.config, tiling.clusters, False))
    size, config = size_of(problem)._replace(alignments=plan.matrices.alignments), tiling.config
    time = cost.microseconds(size, tiling, capacity, is_staged(plan), problem.is_collective)
    time += _SHARING_CELLS * _shares_cells(plan)
    if _has_long_epilogue(problem):
        waves = ceil_div(size.tiles(config.cluster_tile), tiling.clusters)
        hidden = config.can_defer and not (problem.scatter or tiling.splits_k)
        time += _LONG_EPILOGUE * config.tile_m * config.tile_n * (1 if hidden else waves)
    reads_residual = problem.residual is not None and problem.scatter is None
    return time * _ELEMENTWISE_PENALTY if reads_residual and config.swap_ab else time


def is_staged(plan: KernelPlan) -> bool:
    return not isinstance(plan.writer, RegisterToGMemWriter)


def _has_long_epilogue(problem: Problem) -> bool:
    """Whether the warps that multiply also read a residual or run lambdas."""
    if problem.scatter:
        return bool(problem.lambdas and problem.lambdas.partial_epilogue)
    return problem.residual is not None or problem.lambdas is not None


def _shares_cells(plan: KernelPlan) -> bool:
    return plan.writer._shares_cells(plan.problem, plan.tiling.config)


def candidates(
    problem: Problem,
    writer: OutputWriter | None,
    capacity: Capacity,
    configs: tuple[TileConfig, ...] = CONFIGS,
) -> Iterator[KernelPlan]:
    """Every way to run the problem. With no writer, each has the local one that suits it."""
    size, matrices = size_of(problem), Matrices.of(problem)
    if writer is not None and problem.has_result:
        matrices = writer._adapt(matrices)
    size = size._replace(alignments=matrices.alignments)
    may_unstage = writer is None and _may_unstage(problem, matrices)
    for config in configs:
        chosen = writer or _local_writer(problem, matrices, config)
        fits = _has_registers(problem, config) and _loads(config, matrices)
        if fits and chosen._accepts(problem, matrices, config):
            may_sit = capacity.gpcs and can_be_seated(problem, chosen, config)
            for tiling in _tilings(problem, size, config, capacity):
                if may_sit:
                    tiling = _seated(problem, size, tiling, capacity)
                yield KernelPlan(problem, matrices, chosen, tiling)
                if may_unstage and chosen is _STANDARD and cost.ends_sooner_unstaged(size, tiling):
                    yield KernelPlan(problem, matrices, _FROM_REGISTERS, tiling)


def can_be_seated(problem: Problem, writer: OutputWriter, config: TileConfig) -> bool:
    """Whether its kernels have the scheduler of csrc/sm90/seats.cuh, on Hopper."""
    has_its_own = problem.is_collective or problem.experts or problem.ragged_k
    return config.can_be_seated and writer._built_in and not has_its_own


def can_draw_seats(plan: KernelPlan) -> bool:
    """The same, for that of csrc/sm90/cluster_seats.cuh."""
    config = plan.tiling.config
    suits = config.is_plain and config.sharers > 1 and not plan.tiling.tail
    return suits and plan.writer._built_in and is_plain(plan.problem)


def with_drawn_seats(plan: KernelPlan, capacity: Capacity) -> KernelPlan | None:
    """Nothing where its clusters cannot be seated, or would gain nothing."""
    if not (capacity.gpcs and can_draw_seats(plan)):
        return None
    size = plan.tiling.cluster_size
    if sum(seats.places_of(capacity, size)) != capacity.clusters[size - 1]:
        return None
    tiling = _seated(plan.problem, size_of(plan.problem), plan.tiling, capacity)
    return replace(plan, tiling=tiling) if tiling.seated_on else None


def is_plain(problem: Problem) -> bool:
    """Whether it is a local product with no experts, residual or lambdas."""
    has_its_own = problem.is_collective or problem.experts or problem.ragged_k
    return not (has_its_own or _has_long_epilogue(problem))


def size_of(problem: Problem) -> cost.Size:
    """K counts 16 bits: a step takes as many bytes, and as long, whatever the operands' dtype."""
    k = ceil_div(problem.a.shape[-1] * problem.a.dtype.itemsize, 2)
    return cost.Size(problem.batches, problem.m, problem.n, k)


_STANDARD, _FROM_REGISTERS = StandardOutputWriter(), RegisterToGMemWriter()


def _local_writer(problem: Problem, matrices: Matrices, config: TileConfig) -> OutputWriter:
    """Staging pays for itself once a thread has more than a few values to store."""
    staged = config.tile_n > 32 and _STANDARD._accepts(problem, matrices, config)
    return _STANDARD if staged else _FROM_REGISTERS


def _may_unstage(problem: Problem, matrices: Matrices) -> bool:
    """Whether a local product's threads would have only whole runs of 16-bit values to store."""
    in_runs = all(each.in_runs for each in (matrices.out, matrices.bias) if each)
    return is_plain(problem) and in_runs and matrices.out.dtype.itemsize == 2


def _has_registers(problem: Problem, config: TileConfig) -> bool:
    if _has_long_epilogue(problem):
        return not (config.is_oversized or (config.swap_ab and config.tile_n > 192))
    return not (config.is_oversized and (problem.is_collective or problem.ragged_k))


def _loads(config: TileConfig, matrices: Matrices) -> bool:
    """An operand that is not contiguous along K is loaded in panels of 64."""
    n_operand = matrices.a if config.swap_ab else matrices.b
    return config.tile_n % 64 == 0 or n_operand.tma_strides is not None


def _tilings(
    problem: Problem, size: cost.Size, config: TileConfig, capacity: Capacity
) -> Iterator[Tiling]:
    tiles = size.tiles(config.cluster_tile)
    is_local = not (problem.is_collective or capacity.under_mps)
    for split in range(1, config.max_split + 1):
        cluster_size = config.sharers * split
        resident = capacity.clusters[cluster_size - 1]
        every_block_has_steps = (split - 1) * ceil_div(size.k_steps, split) < size.k_steps
        if resident and every_block_has_steps:
            clusters = min(tiles, resident)
            band = _band(problem, config, clusters, problem.walks_columns)
            if is_local and split == 1 and tiles <= _WAVES_IN_STEP * clusters:
                band = _band_of_few_waves(size, config, band, tiles == clusters)
            is_shared = capacity.under_mps and problem.is_collective
            meets = capacity.meets or (is_shared and cluster_size > 1)
            whole = Tiling(
                config,
                split,
                clusters,
                band,
                _evictions(problem, size, config, clusters, band),
                overlap=meets or _may_start_early(problem, capacity),
                meets=meets,
                holds_gpc=capacity.holds_gpc,
            )
            whole = replace(whole, in_order=is_local and _gains_from_order(whole, size, capacity))
            yield whole
            if _may_split_tail(problem, config, tiles < resident, capacity):
                yield from _with_tails(whole, tiles, resident, size.k_steps)


def _evictions(
    problem: Problem, size: cost.Size, config: TileConfig, clusters: int, band: int
) -> tuple[int, int]:
    """Weights that only pass through L2 should not push the activations out."""
    rows = band * config.cluster_tile[0]
    one_wave = size.tiles(config.cluster_tile) <= clusters
    can_stay = size.m < size.n or (one_wave and 2 * size.m * size.k <= _L2_FOR_ACTIVATIONS)
    read_once = (one_wave or rows >= size.m) and can_stay
    # Claimed tiles start in order, so those that share weights read them at nearly one time.
    in_step = problem.scatter is not None and not problem.walks_columns and rows < size.m
    band_fits = 2 * rows * size.k <= _L2_FOR_A_BAND * clusters * config.sharers
    weights = int(read_once or (in_step and band_fits))
    return (weights, 0) if config.swap_ab else (0, weights)


def reseated(plan: KernelPlan, chip: Capacity) -> KernelPlan:
    """A seated plan, for a chip whose strays are known. Its tiles and its bits stay the same."""
    if plan.tiling.tail:  # another band would put other tiles into it
        return replace(plan, tiling=replace(plan.tiling, seated_on=chip))
    return replace(plan, tiling=_seated(plan.problem, size_of(plan.problem), plan.tiling, chip))


def _seated(problem: Problem, size: cost.Size, tiling: Tiling, capacity: Capacity) -> Tiling:
    """With equal waves, and the band in which a GPC's tiles have the most in common."""
    (rows, cols), tiles = tiling.config.cluster_tile, size.tiles(tiling.config.cluster_tile)
    sharers = tiling.config.sharers
    places = capacity.clusters[sharers - 1]
    down, across = ceil_div(size.m, rows), ceil_div(size.n, cols)
    count = tiling.clusters if tiling.tail else ceil_div(tiles, ceil_div(tiles, places))
    if min(down, across) == 1 or count <= len(capacity.gpcs):
        return tiling  # any neighbours are as good, or there are none
    if tiles <= places and size.k_steps <= _STEPS_OF_A_CLAIM:
        return tiling
    shares = seats.shares_of(capacity, count, sharers)
    # Each half of L2 copies what its GPCs read, so they should share out the larger factor.
    weight = math.sqrt(size.n / size.m)

    def lines(band: int) -> float:
        spans = seats.spans(down, across, band, shares)
        return sum(tall * rows + wide * cols * weight for tall, wide in spans)

    # A low last band would run out of step with the others, and read the weights again.
    even = {ceil_div(down, ceil_div(down, most)) for most in range(2, _TALLEST_SEATED_BAND + 1)}
    bands = sorted(sorted(even | {1} if sharers > 1 else even), key=lines)
    band = bands[0]
    if tiles <= _WAVES_IN_STEP * count and not tiling.tail and 0 < down % band < band - 1:
        # A GPC whose tiles lie in the lower last band may set the pace of a whole wave.
        fullest = {b: seats.fullest_lines(down, across, b, shares, (rows, cols)) for b in bands}
        band = next(b for b in bands if fullest[b] <= _UNEVEN_GPCS * min(fullest.values()))
    evictions = _evictions(problem, size, tiling.config, count, band)
    # The smallest tiles of a crowded wave stay in step over a long K only if they start together.
    is_crowded = tiles == count >= 0.7 * capacity.sms and min(down, across) > 2
    is_long = size.k_steps >= cost.STEPS_TO_DRIFT and size.k % TILE_K == 0
    in_order = is_crowded and is_long and sharers == 1 and tiling.config.has_two_loaders
    seated = Tiling(tiling.config, 1, count, band, evictions, tail=tiling.tail, seated_on=capacity)
    return replace(seated, in_order=in_order)


def _may_start_early(problem: Problem, capacity: Capacity) -> bool:
    """Under MPS, blocks that start early take SMs from other ranks. Only a call so short that its
    start matters more is better off, and only if it claims tiles."""
    return not capacity.under_mps or (problem.is_collective and problem.m <= FEW_ROWS)


def _gains_from_order(tiling: Tiling, size: cost.Size, capacity: Capacity) -> bool:
    """A grid of just over half of what fits does: an early start would crowd it onto the rest."""
    sharers = tiling.config.sharers
    fitting = sharers * capacity.clusters[sharers - 1]
    is_just_over = fitting / 2 < tiling.blocks <= 0.7 * capacity.sms
    is_long = size.k_steps > _STEPS_TO_GAIN_FROM_ORDER
    return tiling.config.shared_bytes == MAX_SHARED_BYTES and is_just_over and is_long


def _may_split_tail(
    problem: Problem, config: TileConfig, is_all_tiles: bool, capacity: Capacity
) -> bool:
    has_registers = not problem.lambdas or config.tile_n <= _WIDEST_WITH_LAMBDAS
    # In a sum over ranks, a row's bits must not depend on its owner. Under MPS, other ranks make
    # use of what a partial wave leaves.
    may_be_some = problem.scatter is None and not capacity.under_mps
    suits = config.splits_tail and has_registers and problem.gather is None
    return suits and (is_all_tiles or may_be_some)


def _with_tails(whole: Tiling, tiles: int, resident: int, k_steps: int) -> Iterator[Tiling]:
    rest = tiles % resident
    for parts in range(2, min(_MOST_PARTS, ceil_div(resident, rest or resident)) + 1):
        long_parts = rest * (parts - 1)
        turns = ceil_div(rest, resident - long_parts)  # of each spare cluster
        # All end together if a long part takes as long as `turns` short ones and their stores.
        steps = ceil_div(turns * k_steps + (turns - 1) * _STORE_STEPS, 1 + turns * (parts - 1))
        if (parts - 1) * steps < k_steps:
            clusters = resident if tiles > resident else long_parts + ceil_div(rest, turns)
            yield replace(whole, clusters=clusters, tail=Tail(rest, parts, steps))


def _band(problem: Problem, config: TileConfig, clusters: int, by_column: bool) -> int:
    """Makes the tiles in work at one time a square, with as many lines for each owner."""
    height, width = config.cluster_tile
    extent = problem.m
    if by_column:
        height, width, extent = width, height, problem.n
    lines = ceil_div(extent, height)
    bands = max(1, round(lines / math.sqrt(clusters * width / height)))
    owners = problem.scatter.world_size if problem.scatter else 1
    return min(lines, round_up(ceil_div(lines, bands), owners))


def _band_of_few_waves(size: cost.Size, config: TileConfig, square: int, one_wave: bool) -> int:
    """L2 holds what the tiles have in common, so neighbours in the order should share the larger of
    what no multicast brings them."""
    rows, cols = config.tile
    if config.cluster_tile != config.tile:
        return 1 if one_wave and config.cluster_tile[1] == cols else square
    lines = ceil_div(size.m, rows)
    if one_wave:
        return lines if lines <= 6 else 2 if rows >= cols and size.m > size.n else 4
    return min(lines, 2) if size.m > size.n else square
