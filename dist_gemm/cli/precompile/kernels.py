"""From a layer's calls to the kernels that they may launch on a chip."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from dist_gemm import catalogue, plan_dots, plan_shifting, quantization
from dist_gemm.backends import chips, claims, pad, quantize, strays
from dist_gemm.backends.gpu import Status
from dist_gemm.cli.precompile.calls import Layer
from dist_gemm.comm.workspace import Room, Workspace
from dist_gemm.gather import spoil
from dist_gemm.gather.calls import can_fuse
from dist_gemm.gather.transfer import Transfer
from dist_gemm.jit.source import KernelSource
from dist_gemm.plan import KernelPlan
from dist_gemm.plan_experts import CombinePlan
from dist_gemm.problem import Layout, Problem
from dist_gemm.tiles import Capacity
from dist_gemm.writers import OutputWriter, ReduceScatterWriter

ARCHITECTURES = {
    f"sm_{major}{minor}a": chip for (major, minor), chip in chips.BY_CAPABILITY.items()
}
_FULL_CHIPS = {
    # An H200 and an H100 have the same SMs, and differ in their memory's bandwidth.
    chips.HOPPER: [catalogue.H100._replace(slow_memory=ratio) for ratio in (1.0, 1.4)],
    chips.BLACKWELL: [Capacity.of_sms(148)],
}
_ONE_SM = Capacity.of_sms(1)
_SMS_TO_SPARE = Capacity.of_sms(1 << 16)  # so that each tile that can split its K does


class Target(NamedTuple):
    chip: chips.Chip
    every_tile: bool  # or only those that the planner picks for a layer's own shape

    def kernels(self, layer: Layer) -> Iterator[KernelSource]:
        """With repeats. Nothing for a layer that would take the portable backend."""
        for sized in layer.at_any_size() if self.every_tile else [layer]:
            for problem in sized.problems():
                if not self.chip.obstacle(problem):
                    yield from (strays.PROBE, claims.BLOCK)
                    yield from self._of_call(problem, "barrier" in layer.features)
        yield from self._quantizers(layer)

    def _of_call(self, problem: Problem, with_barrier: bool) -> Iterator[KernelSource]:
        writers: list[OutputWriter | None] = [None]
        if problem.scatter:
            syncs = ("signal", "barrier")[: 1 + with_barrier]
            writers = [ReduceScatterWriter(sync=sync) for sync in syncs]
        if gather := problem.gather:
            # Scales, and operands that no product can take as they arrive, are gathered alone.
            workspace = Workspace(0, (0,) * gather.world_size, Room(), Status())
            yield Transfer.of(gather).launch_alone(workspace, 1.0, 1).source
            if gather.operand == "a":
                local = replace(problem, gather=None, gather_status=spoil.may_hide_nan(problem))
                yield from self._of_call(local, with_barrier)
            if not can_fuse(problem):
                return
        for writer in writers:
            for plan in self._plans(problem, writer):
                yield from catalogue.kernels_of_plan(plan)
                if self.every_tile or pad.factors(plan):
                    yield pad.SOURCE

    def _plans(self, problem: Problem, writer: OutputWriter | None) -> Iterator[KernelPlan]:
        combines = problem.experts and not problem.is_ragged
        if self.every_tile and not combines:
            plans = self.chip.candidates(problem, writer, _SMS_TO_SPARE)
            if self.chip is chips.HOPPER:
                shifting = plan_shifting.candidates(problem, writer, _SMS_TO_SPARE)
                plans = itertools.chain(plans, shifting, plan_dots.kinds(problem, _ONE_SM))
            distinct = {(p.tiling.config, bool(p.tiling.tail), type(p.writer)): p for p in plans}
            yield from distinct.values()
            return
        # A combine's tile depends on whether its tiles fill the chip.
        capacities = [_ONE_SM, _SMS_TO_SPARE] if self.every_tile else _FULL_CHIPS[self.chip]
        for capacity, batch_invariant in itertools.product(capacities, (False, True)):
            yield (plan := self.chip.plan_kernel(problem, writer, capacity, batch_invariant))
            if isinstance(plan, CombinePlan) and plan.bias:
                yield plan.bias
        if isinstance(plan, CombinePlan) and plan.product:  # whose problem is the same in each
            yield from self._plans(plan.product.problem, None)

    def _quantizers(self, layer: Layer) -> Iterator[KernelSource]:
        """For activations. A row's length picks the kernel."""
        if layer.format.scales != torch.float32:
            return
        (m, _, k), dtype = layer.shape, layer.format.result
        sizes = [(m, k)]
        if self.every_tile:
            sizes = [(rows, 1 << bits) for rows in (1, 256) for bits in range(7, 15)]
        for rows, cols in sizes:
            x = Layout((rows, cols), (cols, 1), dtype, True)
            how = quantization.describe(x, layer.format.a_block, layer.format.operands)
            assert how
            yield quantize.launch_of(*how.matrices, how.block).source
