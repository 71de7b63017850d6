"""The gradient of a grouped product's `b`: for each expert, a product whose K is its rows."""

import functools
from itertools import pairwise

from torch import Tensor

from dist_gemm import dispatch, settings
from dist_gemm.backends import cuda
from dist_gemm.backends.calls import LocalCall
from dist_gemm.matrices import Matrix, ceil_div, padded
from dist_gemm.problem import Extras, Layout, Operands, Problem
from dist_gemm.tiles import TILE_K


def run(left: Tensor, right: Tensor, offsets: Tensor, alpha: float | Tensor) -> Tensor:
    """`alpha * left[rows].t() @ right[rows]` for each expert, stacked. The forward pass has checked
    all of these. On the kernels it is one launch, and reads nothing on the host."""
    left, right = in_rows(left.detach()), in_rows(right.detach())
    if isinstance(alpha, Tensor) and alpha.numel() > 1:
        return run(left, right, offsets, 1.0).mul_(alpha.to(left.device).view(-1, 1, 1))
    problem = describe(left, right, len(offsets))
    if not (left.numel() and right.numel()):
        return left.new_zeros(problem.result_shape)
    if kernel := _kernel(problem, settings.current()):
        stack = kernel(Operands(left, right, alpha, extras=Extras(offsets=offsets.contiguous())))
        assert stack is not None
        return stack
    result = left.new_empty(problem.result_shape)
    for out, (start, end) in zip(result, pairwise([0, *offsets.tolist()]), strict=True):
        operands = Operands(left[start:end].t(), right[start:end], alpha, out=out)
        dispatch.run(operands, (None,), None, None)
    return result


def in_rows(tensor: Tensor) -> Tensor:
    """Itself, or a copy, such that TMA can follow its rows."""
    shape = 1, tensor.shape[0], tensor.shape[1]
    strides = Matrix.of(Layout.of(tensor), shape).tma_strides
    if not tensor.numel() or (strides and strides[0] == tensor.stride(0) * tensor.itemsize):
        return tensor
    return padded(shape, tensor.dtype).allocate(tensor.device)[0].copy_(tensor)


def describe(left: Tensor, right: Tensor, experts: int) -> Problem:
    """A batched product with the experts' mean K, which is all that the planner can go by."""
    k, (m_pitch, n_pitch) = (
        max(TILE_K, ceil_div(len(left), experts)),
        (left.stride(0), right.stride(0)),
    )
    a = Layout((experts, left.shape[1], k), (m_pitch, 1, m_pitch), left.dtype, True)
    b = Layout((experts, k, right.shape[1]), (n_pitch, n_pitch, 1), right.dtype, True)
    return Problem(left.device, a, b, None, None, None, left.dtype, None, ragged_k=len(left))


@functools.lru_cache(maxsize=4096)
def _kernel(problem: Problem, current: settings.Settings) -> LocalCall | None:
    if dispatch.make_plan(problem, None, None).kernel is None:
        return None
    capacity = cuda.gpu(problem.device.index).local_capacity.within(current.max_sms)
    whole_k = cuda.chip(problem.device).plan_kernel(problem, None, capacity, True)
    return LocalCall(whole_k, current)
