"""The kernels of made-up calls, found without a GPU."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from dist_gemm import outer, plan, plan_dots, plan_shifting
from dist_gemm.backends import chips, pad
from dist_gemm.backends.gpu import KernelLaunch, Status
from dist_gemm.comm.workspace import Room, Workspace
from dist_gemm.custom import Lambda, customise
from dist_gemm.gather.describe import describe_call
from dist_gemm.gather.transfer import Transfer
from dist_gemm.jit.source import KernelSource
from dist_gemm.problem import Operands, Options, Problem
from dist_gemm.tiles import CONFIGS, EVERY_CONFIG, Capacity, TileConfig
from dist_gemm.validate import describe
from dist_gemm.writers import (
    OutputWriter,
    ReduceScatterWriter,
    RegisterToGMemWriter,
    StandardOutputWriter,
)

H100 = Capacity((132, 66, 39, 30, 22, 17, 15, 15), gpcs=(8, 16, 16, 16, 16, 16, 18, 18))


def kernels_of(
    problem: Problem, writer: OutputWriter | None, configs: Iterable[TileConfig] = CONFIGS
) -> list[KernelSource]:
    """Every kernel that could serve `problem`, whatever tiles the planner picks."""
    plans = plan.candidates(problem, writer, H100, tuple(configs))
    return list(dict.fromkeys(source for each in plans for source in kernels_of_plan(each)))


def kernels_of_plan(chosen: plan.KernelPlan) -> list[KernelSource]:
    status, workspace = Status(), None
    if ranks := chosen.problem.scatter or chosen.problem.gather:
        workspace = Workspace(ranks.rank, (0,) * ranks.world_size, Room(), status)
    steps = chips.steps(chosen, status, workspace, 1.0)
    return [step.source for step in steps if isinstance(step, KernelLaunch)]


def representative_kernels() -> list[KernelSource]:
    """Each configuration in a local product, those that could spill in a sum over ranks, and each
    option on the extreme tiles."""
    return list(dict.fromkeys(itertools.chain.from_iterable(_representatives())))


def _representatives() -> Iterator[list[KernelSource]]:
    signal, barrier = ReduceScatterWriter(), ReduceScatterWriter(sync="barrier")
    extremes = CONFIGS[0], CONFIGS[-1]
    yield kernels_of(_problem(), None, EVERY_CONFIG)
    yield kernels_of(_problem(ranks=2), signal, _short_of_registers())
    yield kernels_of(_problem(ranks=4, adds=True), barrier, extremes)
    yield kernels_of(_problem(ranks=2), barrier, [TileConfig(128, 176)])  # which shares cells
    for writer in StandardOutputWriter(), RegisterToGMemWriter():
        yield kernels_of(_problem(adds=True), writer, extremes)
        yield kernels_of(_problem(adds=True, out=torch.float32, odd=True), writer, extremes)
    yield kernels_of(_problem(), RegisterToGMemWriter(), [TileConfig(128, 144)])
    yield kernels_of(_problem(adds=True), None, CONFIGS[1:2])  # the widest with a tail
    for ranks in 3, 4, 8:
        yield kernels_of(_problem(ranks=ranks), signal, extremes)
    for ranks, out, odd in itertools.product((2, 8), (torch.bfloat16, torch.float32), (0, 1)):
        yield kernels_of(_problem(ranks, adds=True, out=out, odd=bool(odd)), signal, extremes[:1])
    yield from _with_lambdas(extremes)
    yield from _other_collectives(extremes)
    yield from _of_unaligned_weights()


def _of_unaligned_weights() -> Iterator[list[KernelSource]]:
    yield [pad.SOURCE]
    for config, dtype in zip(plan_dots.CONFIGS, (torch.bfloat16, torch.float16) * 2, strict=True):
        a, weight = (torch.empty(rows, 68, dtype=dtype) for rows in (config.tile_n, 64))
        problem = describe(Operands(a, weight.t(), bias=weight[:, 0]), Options())
        yield kernels_of_plan(chips.HOPPER.plan_kernel(problem, None, H100))
    a, weight = (torch.empty(rows, 900, dtype=torch.bfloat16) for rows in (64, 128))
    for ranks, writer in (1, None), (2, ReduceScatterWriter()):
        problem = describe(Operands(a, weight.t(), bias=weight[:, 0]), Options(None, 0), 0, ranks)
        plans = plan_shifting.candidates(problem, writer, H100)
        yield [source for each in plans if each.tiling.tail for source in kernels_of_plan(each)]


def _short_of_registers() -> list[TileConfig]:
    """The large tiles, and the widest of each kind of small one."""
    by_width = sorted(CONFIGS, key=lambda config: config.tile_n)
    widest = {replace(config, tile_n=0): config for config in by_width}.values()
    return [c for c in CONFIGS if c.tile_m * c.tile_n >= 128 * 128 or c in widest]


def _other_collectives(extremes: tuple[TileConfig, ...]) -> Iterator[list[KernelSource]]:
    shard, weight = (torch.empty(rows, 512, dtype=torch.bfloat16) for rows in (128, 2048))
    gather = Options(gather=("a", 0, None))
    yield kernels_of(describe_call(Operands(shard, weight.t()), gather, 0, 8), None, extremes)
    total = torch.empty(512, 512)
    operands = Operands(weight[:256].t(), shard, residual=total, out=total)
    problem = describe_call(operands, Options(gather=("b", 0, None)), 0, 2)
    yield kernels_of(problem, None, extremes[:1])
    assert problem.gather
    workspace = Workspace(0, (0, 0), Room(), Status())
    yield [Transfer.of(problem.gather).launch_alone(workspace, 1.0, H100.sms).source]
    yield kernels_of(outer.describe(weight, weight, 4), None, extremes[:1])
    for ranks in 2, 8:  # one for each route
        problem = describe(Operands(shard, weight.t()), Options(None, -1, to_all=True), 0, ranks)
        yield kernels_of(problem, ReduceScatterWriter(), extremes[:1])


def _with_lambdas(extremes: tuple[TileConfig, ...]) -> Iterator[list[KernelSource]]:
    table, target = torch.empty(16, 64, dtype=torch.bfloat16), torch.empty(64, 16)

    def silu(value: Tensor, row: Tensor, col: Tensor) -> Tensor:
        return torch.nn.functional.silu(value)

    def gated(value: Tensor, row: Tensor, col: Tensor) -> Tensor:
        return silu(value, row, col) * table[row, col]

    def lengthy(value: Tensor, row: Tensor, col: Tensor) -> Tensor:
        return value.sin() / value.sqrt() + (row - col) // 3

    def store(value: Tensor, row: Tensor, col: Tensor) -> None:
        target[col, row] = value

    staged = StandardOutputWriter(register_based_epilogue=False)
    yield kernels_of(_problem(adds=True, lambdas=(None, silu, None)), None, extremes)
    yield kernels_of(_problem(lambdas=(None, gated, None)), None, extremes[:1])
    yield kernels_of(_problem(lambdas=(None, lengthy, None)), None, extremes[:1])
    yield kernels_of(_problem(lambdas=(None, gated, None)), staged, extremes[:1])
    yield kernels_of(_problem(lambdas=(None, None, store)), None, extremes[:1])
    for sync, lambdas in ("signal", (silu, silu, None)), ("barrier", (None, gated, store)):
        problem = _problem(2, adds=True, lambdas=lambdas)
        yield kernels_of(problem, ReduceScatterWriter(sync=sync), extremes[:1])


def _problem(
    ranks: int = 1,
    adds: bool = False,
    out: torch.dtype = torch.bfloat16,
    odd: bool = False,
    lambdas: tuple[Lambda, Lambda, Lambda] = (None, None, None),
) -> Problem:
    """With `odd`: fp16, neither factor contiguous along K, and a transposed result."""
    m, n, k = 16, 64, 512
    dtype = torch.float16 if odd else torch.bfloat16
    a, b = torch.empty(m, k, dtype=dtype), torch.empty(n, k, dtype=dtype).t()
    rows = -(-m // ranks)
    result = torch.empty(rows, n, dtype=out)
    if odd:
        a, b, result = a.t().contiguous().t(), b.contiguous(), result.t().contiguous().t()
    bias, residual = (torch.empty(n, dtype=out), result) if adds else (None, None)
    operands = Operands(a, b, 1.0, bias, residual, None if lambdas[2] else result)
    operands, options, _ = customise(operands, Options(), None, lambdas)
    return describe(operands, Options(*options), 0, ranks)
