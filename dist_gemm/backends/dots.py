"""The host half of csrc/dots.cuh."""

from dist_gemm.backends.gpu import Geometry, KernelLaunch
from dist_gemm.jit.arguments import Number, Pointer, Struct, Wide, pack
from dist_gemm.jit.source import instantiate, template
from dist_gemm.plan import KernelPlan
from dist_gemm.writers.epilogue import epilogue_params, epilogue_type

_THREADS = 512


def launch_of(plan: KernelPlan) -> KernelLaunch:
    problem, matrices, tiling = plan.problem, plan.matrices, plan.tiling
    arguments: Struct = {
        "factors": [Pointer("a"), Pointer("b")],
        "strides": [Wide(matrices.a.strides[1]), Wide(matrices.b.strides[1])],
        "epilogue": epilogue_params(matrices),
        "shape": [problem.m, problem.n],
        "k": problem.k,
        "alpha": Number("alpha"),
        "alpha_on_device": Pointer("alpha_on_device"),
    }
    epilogue = epilogue_type(matrices, starts_aligned=False)
    kernel = template("DotsKernel", matrices.a.dtype, tiling.config.tile_n, epilogue)
    source = instantiate("dist_gemm_dots", kernel, ["dots.cuh"], len(pack(arguments).data))
    geometry = Geometry(tiling.blocks, _THREADS, overlaps_prior_grid=tiling.overlap)
    return KernelLaunch(source, geometry, arguments)
