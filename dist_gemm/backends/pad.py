"""The host half of csrc/pad.cuh. Two of torch's copies would take longer than a small product."""

from dist_gemm.backends.gpu import Geometry, KernelLaunch
from dist_gemm.jit.arguments import Pointer, Struct, Wide, divisor
from dist_gemm.jit.source import instantiate
from dist_gemm.matrices import Matrix, ceil_div, factors_of
from dist_gemm.plan import KernelPlan

SOURCE = instantiate("dist_gemm_pad", "PadKernel", ["pad.cuh"], argument_bytes=152)
ADDRESSES = ("a", "b", "a's copy", "b's copy")
_THREADS, _PIECES_OF_A_BLOCK = 256, 512
_MOST_ELEMENTS = 1 << 30


def factors(plan: KernelPlan) -> dict[str, tuple[Matrix, Matrix]]:
    """Those that the kernel copies: the source and the target, each with contiguous rows."""
    problem, found = plan.problem, {}
    # It lets the next grid start early, which would spoil a meeting's placement.
    if plan.tiling.meets or problem.gather or problem.experts or problem.a.dtype.itemsize != 2:
        return {}
    for name, source in zip("ab", factors_of(problem), strict=True):
        target: Matrix = getattr(plan.matrices, name)
        if target.strides[2] != 1:
            source, target = source.transposed, target.transposed
        batches, rows, cols = source.shape
        has_rows = source.strides[2] == 1 and not source.copied
        if target.copied and has_rows and 0 < batches * rows * cols <= _MOST_ELEMENTS:
            found[name] = source, target
    return found


def launch_of(plan: KernelPlan) -> KernelLaunch | None:
    jobs = [_job(name, *matrices) for name, matrices in factors(plan).items()]
    if not jobs:
        return None
    blocks = [count for count, _ in jobs]
    arguments: Struct = {"factors": [jobs[0][1], jobs[-1][1]], "blocks_of_first": blocks[0]}
    # On a shared GPU, its idle blocks would take SMs from a peer's last call.
    overlap = plan.tiling.overlap and not plan.problem.is_collective
    geometry = Geometry(sum(blocks), _THREADS, overlaps_prior_grid=overlap)
    return KernelLaunch(SOURCE, geometry, arguments)


def _job(name: str, source: Matrix, target: Matrix) -> tuple[int, Struct]:
    """Its blocks, and its `Padding`."""
    batches, rows, cols = source.shape
    pieces_in_row = ceil_div(cols, 8)
    pieces = batches * rows * pieces_in_row
    return ceil_div(pieces, _PIECES_OF_A_BLOCK), {
        "source": Pointer(name),
        "target": Pointer(f"{name}'s copy"),
        "strides": [Wide(2 * stride) for stride in (*source.strides[:2], target.strides[1])],
        "rows": divisor(rows),
        "pieces_in_row": divisor(pieces_in_row),
        "pieces": pieces,
        "row_bytes": 2 * cols,
    }
