"""Turns a plan into launches of csrc/sm90/gemm.cuh."""

from dist_gemm.backends.gemm import Parts
from dist_gemm.backends.gpu import Status
from dist_gemm.comm.workspace import Workspace
from dist_gemm.jit.source import template
from dist_gemm.plan import KernelPlan, can_be_seated, can_draw_seats
from dist_gemm.plan_fp8 import Fp8Config
from dist_gemm.schedule import cluster_schedule, seated_schedule
from dist_gemm.writers.base import Step
from dist_gemm.writers.scales import block_scales


def steps(
    plan: KernelPlan, status: Status, workspace: Workspace | None, timeout: float
) -> list[Step]:
    parts = Parts.of(plan, status, workspace, timeout, loads=plan.tiling.config)
    # Seated or not, so that a product's size does not choose between two kernels.
    if can_be_seated(plan.problem, plan.writer, plan.tiling.config):
        parts.scheduler_type = "sm90::SeatedScheduler<Config>"
        parts.arguments["schedule"] = seated_schedule(plan.problem, plan.matrices, plan.tiling)
        parts.headers.append("sm90/seats.cuh")
    elif can_draw_seats(plan):
        parts.scheduler_type = "sm90::ClusterScheduler<Config>"
        parts.arguments["schedule"] = cluster_schedule(plan.problem, plan.tiling)
        parts.headers.append("sm90/cluster_seats.cuh")
    types = [parts.source_type, parts.scheduler_type, parts.writer_type]
    parts.arguments["loop"] = {}
    if isinstance(config := plan.tiling.config, Fp8Config):
        scales, parts.arguments["loop"] = block_scales(parts.site, config.scales_ahead)
        stage = f"{parts.source_type}::Stage"
        types.append(template("sm90::PromotingLoop", "Config", stage, scales))
        parts.headers.append("sm90/promoting_loop.cuh")
    return parts.steps("sm90", "using Config = Derived<Fields>;\n", *types)
