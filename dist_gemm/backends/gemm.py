"""What a plan's kernel is made of on any chip: its source, scheduler, writer and arguments."""

import ctypes
import functools
from dataclasses import dataclass, replace

from dist_gemm.backends import shifting
from dist_gemm.backends.gpu import Geometry, KernelLaunch, Status
from dist_gemm.backends.ragged_k import ragged_k_params
from dist_gemm.comm.workspace import Workspace
from dist_gemm.gather.source import WithGather, gathered_source
from dist_gemm.jit.arguments import Number, Pointer, Struct, TensorMap, Value, Wide, pack
from dist_gemm.jit.source import cpp, instantiate, template
from dist_gemm.matrices import Matrices, Matrix, ceil_div, round_up
from dist_gemm.plan import KernelPlan
from dist_gemm.schedule import grouped_schedule, schedule
from dist_gemm.tiles import TILE_K, TileConfig, Tiling
from dist_gemm.writers.base import OutputWriter, Site, Step
from dist_gemm.writers.lambdas import with_lambdas
from dist_gemm.writers.scales import with_scales

_NO_EDGE = 1 << 30


@dataclass
class Parts:
    """The C++ types may name `Config`, which a chip derives from `Fields`."""

    site: Site
    writer: OutputWriter
    arguments: dict[str, Value]
    fields: str
    source_type: str
    scheduler_type: str
    writer_type: str
    headers: list[str]

    @staticmethod
    def of(
        plan: KernelPlan,
        status: Status,
        workspace: Workspace | None,
        timeout: float,
        loads: TileConfig,
    ) -> "Parts":
        """`loads` is the configuration as the source sees it."""
        site = Site(plan.problem, plan.matrices, plan.tiling, timeout, workspace)
        tiling, config = plan.tiling, plan.tiling.config
        problem = plan.problem
        writer = with_scales(with_lambdas(plan.writer, site), site)
        m_name, n_name = ("b", "a") if config.swap_ab else ("a", "b")
        m, n = getattr(plan.matrices, m_name), getattr(plan.matrices, n_name)
        source_of = functools.partial(_source_params, tiling, loads)
        source_type, source = "TmaSource<Config>", source_of(plan.matrices)
        if plan.problem.gather:
            source_type, source = gathered_source(site, source_type, source_of)
            writer = WithGather(writer)
        work, headers = schedule(problem, tiling, workspace), ["source.cuh", str(writer.header)]
        scheduler_type = "ClaimingScheduler<Config>" if workspace else "StridingScheduler<Config>"
        if config.shifts:
            assert not (problem.gather or problem.ragged_k)
            source_type = "ShiftingSource<Config>"
            headers.append("sm90/shifting.cuh")
        if problem.is_ragged:
            work = grouped_schedule(problem, tiling, workspace, status)
            scheduler_type = template("GroupedScheduler", "Config", workspace is not None)
            headers.append("experts/scheduler.cuh")
        if problem.ragged_k:
            source, work = ragged_k_params(problem.ragged_k, source, work)
            source_type, scheduler_type = "RaggedKSource<Config>", "RaggedKScheduler<Config>"
            headers.append("experts/ragged_k.cuh")
        has_alphas = problem.experts and problem.experts.alpha  # which the writer applies
        arguments: dict[str, Value] = {
            "source": source,
            "writer": writer._params(site),
            "schedule": work,
            "alpha_on_device": Wide(0) if has_alphas else Pointer("alpha_on_device"),
            "status": Wide(ctypes.addressof(status)),
            "alpha": Number("alpha"),
            "next_grid": _next_grid(tiling, workspace),
        }
        fields = vars(config) | {
            "splits_tail": tiling.tail is not None,
            "staging_bytes": config.staging_bytes,
            "grouped": problem.is_ragged,
            "m_k_major": config.shifts or bool(m.tma_strides),
            "n_k_major": bool(n.tma_strides),
        }
        if config.any_cluster:
            fields |= {"cluster_m": 0, "cluster_n": 0}
        constants = "".join(f"  static constexpr auto {k} = {cpp(v)};\n" for k, v in fields.items())
        inputs = f"  using Input = {cpp(m.dtype)};\n  using InputN = {cpp(n.dtype)};\n"
        return Parts(
            site,
            writer,
            arguments,
            f"struct Fields {{\n{inputs}{constants}}};\n",
            source_type,
            scheduler_type,
            writer._device_type(site),
            headers,
        )

    def steps(self, chip: str, definitions: str, *types: str) -> list[Step]:
        """All that one call puts on the stream. The kernel is `chip::Gemm<Config, types...>`."""
        tiling = self.site.tiling
        source = instantiate(
            f"dist_gemm_{chip}",
            template(f"{chip}::Gemm", "Config", *types),
            [f"{chip}/gemm.cuh", *self.headers],
            len(pack(self.arguments).data),
            f"{self.fields}{definitions}{self.writer._definitions(self.site)}",
        )
        geometry = Geometry(
            blocks=tiling.blocks,
            threads=tiling.config.threads,
            cluster_size=tiling.cluster_size,
            shared_bytes=tiling.config.shared_bytes,
            overlaps_prior_grid=tiling.overlap,
        )
        return self.writer._steps(self.site, KernelLaunch(source, geometry, self.arguments))


def _next_grid(tiling: Tiling, workspace: Workspace | None) -> int:
    """`NextGrid` of csrc/arguments.cuh."""
    after_this_one, after_the_tiles, early = range(3)
    if tiling.meets or not tiling.overlap:  # a meeting that starts early spoils the next placement
        return after_this_one
    if workspace:  # on a shared GPU, the next grid's idle blocks would take SMs from a peer
        return after_the_tiles if workspace.overlap_next_grid else after_this_one
    return after_the_tiles if tiling.in_order else early


def _source_params(tiling: Tiling, loads: TileConfig, matrices: Matrices) -> Struct:
    m_name, n_name = ("b", "a") if tiling.config.swap_ab else ("a", "b")
    m, n = getattr(matrices, m_name), getattr(matrices, n_name)
    ragged = "a" if matrices.offsets else None
    m_loads = loads.tile_m, loads.cluster_n, tiling.evictions[0], m_name == ragged
    n_loads = loads.tile_n, loads.cluster_m, tiling.evictions[1], n_name == ragged
    n_maps = _operand_maps(n_name, n, *n_loads, loads.any_cluster)
    if loads.shifts:
        return shifting.source_params(tiling, m, n_maps)
    return {"m": _operand_maps(m_name, m, *m_loads, loads.any_cluster), "n": n_maps}


def _operand_maps(
    name: str, factor: Matrix, tile: int, parts: int, eviction: int, any_start: bool, uneven: bool
) -> Struct:
    """Each of the `parts` blocks that share a tile loads one box of each panel."""
    k_major = factor.tma_strides is not None
    lines = factor if k_major else factor.transposed
    panel = tile if k_major else TILE_K
    box_lines = round_up(ceil_div(panel, parts), 8)  # whole periods of the swizzle
    assert lines.tma_strides and (uneven or parts * box_lines == panel)
    line = 128 // factor.dtype.itemsize
    box = line, box_lines, 1
    whole = TensorMap(Pointer(name), lines.dtype, lines.shape[::-1], lines.tma_strides, box)
    # The stand-in for an empty K is one zero, and needs TMA's fill for the rest. So do
    # tiles that may start anywhere.
    extent = factor.shape[1] if k_major and not (factor.zero or any_start) else _NO_EDGE

    def ending_at(end: int) -> TensorMap:
        return replace(whole, box=(line, end % box_lines or box_lines, 1))

    maps: Struct = {
        "whole": whole,
        "last": whole if extent == _NO_EDGE else ending_at(extent % panel),
        "extent": extent,
        "eviction": eviction,
        "parts": parts,
        "part_lines": box_lines,
    }
    return {**maps, "shorter": ending_at(panel)} if uneven else maps
