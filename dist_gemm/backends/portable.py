"""The backend for any device and any group: torch's matmul and torch.distributed.

It sends partial products to their owners and sums them there. A ready-made reduce-scatter
would round at every hop, in an order of its own.
"""

import math
from typing import Any

import torch

from dist_gemm import settings
from dist_gemm.comm import collectives
from dist_gemm.comm.group import Group
from dist_gemm.epilogue.evaluate import evaluate
from dist_gemm.epilogue.program import Closure
from dist_gemm.errors import PeerTimeoutError
from dist_gemm.problem import Operands, Problem, shard_range

_INVARIANT_ROWS = {"cpu": 64, "cuda": 256}


def run(problem: Problem, operands: Operands, group: Group | None) -> torch.Tensor | None:
    captures = operands.captures
    with torch.no_grad(), torch.autocast(problem.device.type, enabled=False):
        if problem.scatter is None:
            total = _own_partial(problem, operands)
        else:
            assert group is not None
            try:
                total = _sum_over_ranks(problem, operands, group)
            except PeerTimeoutError:
                if operands.out is not None:
                    operands.out.fill_(torch.nan)
                if captures and captures.store:
                    spoiled = torch.full(problem.result_shape, torch.nan, device=problem.device)
                    _apply(captures.store, spoiled.float(), problem, is_shard=True, sound=False)
                raise
        if operands.bias is not None:
            total += _own_columns(problem, operands.bias)
        if operands.residual is not None:
            total += operands.residual
        if captures:
            for closure in filter(None, (captures.epilogue, captures.store)):
                total = _apply(closure, total, problem, is_shard=True)
            if captures.write:
                captures.write(total)
            if not problem.has_result:
                return None
        if operands.out is not None:
            return operands.out.copy_(total)
        return total.to(problem.out_dtype, memory_format=torch.contiguous_format).contiguous()


def _apply(
    closure: Closure, values: torch.Tensor, problem: Problem, is_shard: bool, sound: bool = True
) -> torch.Tensor:
    """Runs a lambda on the whole product, or on this rank's shard of it."""

    def places(shape: tuple[int, ...]) -> list[torch.Tensor]:
        rows = torch.arange(math.prod(shape[:-1]), device=values.device).view(*shape[:-1], 1)
        return [rows, torch.arange(shape[-1], device=values.device)]

    whole, scatter = places(problem.product_shape), problem.scatter
    if is_shard and scatter:
        own = shard_range(problem.product_shape[scatter.dim], scatter.rank, scatter.world_size)
        axis, dim = (1, 0) if problem.scatters_columns else (0, scatter.dim)
        whole[axis] = whole[axis].narrow(dim, own.start, len(own))
    return evaluate(closure, [values, *whole, *places(values.shape)], sound)


def _own_partial(problem: Problem, operands: Operands) -> torch.Tensor:
    partial, closure = (
        _partial(problem, operands),
        operands.captures and operands.captures.partial_epilogue,
    )
    return _apply(closure, partial, problem, is_shard=False) if closure else partial


def _own_columns(problem: Problem, bias: torch.Tensor) -> torch.Tensor:
    scatter = problem.scatter
    if scatter is None or scatter.dim < len(problem.product_shape) - 1:
        return bias
    columns = shard_range(problem.n, scatter.rank, scatter.world_size)
    return bias[columns.start : columns.stop]


def _sum_over_ranks(problem: Problem, operands: Operands, group: Group) -> torch.Tensor:
    scatter = problem.scatter
    assert scatter is not None
    group.raise_if_failed()
    collectives.check_carries(group, problem.device)
    partial = _own_partial(problem, operands).movedim(scatter.dim, 0)
    wire = partial.to(scatter.wire_dtype, memory_format=torch.contiguous_format).contiguous()
    del partial
    # Messages of unequal sizes would abort gloo, and hang NCCL or mix up its rows.
    collectives.compare(group, problem.agreed_fields() | {"a's device": problem.device.type})
    counts = [len(shard_range(len(wire), rank, group.size)) for rank in range(group.size)]
    first, *others = collectives.all_to_all(group, wire, counts).unbind()
    total = first.to(torch.float32, copy=True)
    for other in others:
        total += other
    if scatter.average:
        # With a Python number for a divisor, CUDA multiplies by the rounded reciprocal.
        total /= total.new_full((), group.size)
    return total.movedim(0, scatter.dim)


def _partial(problem: Problem, operands: Operands) -> torch.Tensor:
    """alpha * (a @ b) in fp32, in new memory."""
    a, b, alpha = operands.a, operands.b, operands.alpha
    if a.numel() == 0 or b.numel() == 0:
        product = a.new_zeros(problem.product_shape, dtype=torch.float32)
    else:
        dtype = _dtype_to_multiply(a)
        a = a.to(dtype).reshape(*b.shape[:-2], problem.m, problem.k)
        multiply = _multiply_in_blocks if settings.current().batch_invariant else _multiply
        product = multiply(a, b.to(dtype)).view(problem.product_shape)
    if isinstance(alpha, torch.Tensor):
        return product.mul_(alpha.reshape(()).float())
    return product if alpha == 1 else product.mul_(float(alpha))


def _dtype_to_multiply(a: torch.Tensor) -> torch.dtype:
    """The narrowest dtype in which torch accumulates with at least fp32's precision.

    torch's precision switches are shared by all threads, so they are read and never changed.
    """
    library: Any = torch.backends.cuda if a.is_cuda else torch.backends.mkldnn
    switches = library.matmul
    if a.is_cuda and a.dtype == torch.float16 and not switches.allow_fp16_accumulation:
        return a.dtype
    if a.is_cuda and a.dtype == torch.bfloat16:
        if torch.cuda.get_device_capability(a.device) >= (8, 0):
            return a.dtype
    return torch.float32 if switches.fp32_precision in ("none", "ieee") else torch.float64


def _multiply(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    multiply = torch.mm if b.dim() == 2 else torch.bmm
    if a.itemsize == 2:
        return multiply(a, b, out_dtype=torch.float32)
    return multiply(a, b).float()


def _multiply_in_blocks(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """BLAS picks its order of summation by shape and layout, so show it only one of each."""
    if b.dim() == 3:
        return torch.stack([_multiply_in_blocks(x, y) for x, y in zip(a, b, strict=True)])
    block = a.new_zeros(_INVARIANT_ROWS.get(a.device.type, 64), a.shape[1])
    product = a.new_empty((len(a), b.shape[1]), dtype=torch.float32)
    for rows, target in zip(a.split(len(block)), product.split(len(block)), strict=True):
        block[: len(rows)] = rows
        target.copy_(_multiply(block, b)[: len(rows)])
    return product
