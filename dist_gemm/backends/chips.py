"""The kinds of GPU that there are kernels for."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from dist_gemm import plan, plan_dots, plan_experts, plan_sm90, plan_sm100
from dist_gemm.backends import combine, dots, sm90, sm100
from dist_gemm.backends.gpu import Status
from dist_gemm.comm.workspace import Workspace
from dist_gemm.gather import spoil
from dist_gemm.plan import KernelPlan
from dist_gemm.plan_experts import CombinePlan
from dist_gemm.problem import Problem
from dist_gemm.tiles import Capacity, TileConfig
from dist_gemm.writers.base import OutputWriter, Step


@dataclass(frozen=True)
class Chip:
    backend: str
    family: str
    obstacle: Callable[[Problem], str | None]  # these three: see plan_sm90.py
    configs_for: Callable[[Problem], tuple[TileConfig, ...]]
    plan_kernel: Callable[..., KernelPlan]
    has_run: bool  # on hardware; if not, backend="auto" waits for `dist-gemm doctor`

    def candidates(
        self,
        problem: Problem,
        writer: OutputWriter | None,
        capacity: Capacity,
        configs: tuple[TileConfig, ...] | None = None,
    ) -> Iterator[KernelPlan]:
        configs = configs or self.configs_for(problem)
        return plan_experts.candidates(problem, writer, capacity, configs)


HOPPER = Chip(
    "sm90", "Hopper", plan_sm90.obstacle, plan_sm90.configs_for, plan_sm90.plan_kernel, has_run=True
)
BLACKWELL = Chip(
    "sm100",
    "Blackwell",
    plan.obstacle,
    plan_sm100.configs_for,
    plan_sm100.plan_kernel,
    has_run=False,
)
BY_CAPABILITY = {(9, 0): HOPPER, (10, 0): BLACKWELL, (10, 3): BLACKWELL}


def steps(
    chosen: KernelPlan, status: Status, workspace: Workspace | None, timeout: float
) -> list[Step]:
    """All that one call puts on the stream, of the chip that its tiles are for."""
    if isinstance(chosen, CombinePlan):
        found = combine.steps(chosen, status, workspace, timeout)
    elif isinstance(chosen.tiling.config, plan_dots.DotsConfig):
        found = [dots.launch_of(chosen)]
    else:
        chip = sm100 if _is_blackwells(chosen) else sm90
        found = chip.steps(chosen, status, workspace, timeout)
    if chosen.problem.gather_status:
        found = [*found, spoil.launch_after(chosen.problem, chosen.matrices)]
    return found


def scratch_bytes(chosen: KernelPlan) -> int:
    """The memory that those steps need during the call."""
    return sm100.scratch_bytes(chosen) if _is_blackwells(chosen) else chosen.tiling.scratch_bytes


def _is_blackwells(chosen: KernelPlan) -> bool:
    return isinstance(chosen.tiling.config, plan_sm100.Sm100Config)
