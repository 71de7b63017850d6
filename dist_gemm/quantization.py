"""`quantize`: FP8 operands, with the fp32 scales that the operations take."""

import contextlib
import functools
import math
import numbers
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dist_gemm import lazy, settings
from dist_gemm.backends import cuda
from dist_gemm.backends.quantize import QuantizeCall, portable
from dist_gemm.matrices import Matrix, ceil_div
from dist_gemm.problem import FLOAT_DTYPES, Layout
from dist_gemm.recorded.calls import is_tracing
from dist_gemm.scales import FP8_DTYPES
from dist_gemm.validate import check_plain

Block = Sequence[int | None] | None

_MOST_INDICES = 1 << 30  # of blocks, and within one


class Quantizing(NamedTuple):
    """The results' layouts, and all three as matrices, with `x`'s fastest dimension last."""

    out: Layout
    scales: Layout
    matrices: tuple[Matrix, Matrix, Matrix]
    block: tuple[int, int]


def quantize(
    x: Tensor, block: Block, *, dtype: torch.dtype = torch.float8_e4m3fn
) -> tuple[Tensor, Tensor]:
    """`x` in FP8, and for each block the fp32 scale that multiplies it back.

    `block` is (rows, columns) of the last two dimensions, with None for a whole one: (1, 128) for
    activations, (128, 128) for weights, (1, None) for rows. `block=None` gives one scale for all.
    A block's largest magnitude maps to `dtype`'s, and a block of zeros gets a scale of 1.
    Both results have `x`'s memory order.
    """
    is_traced = is_tracing() and isinstance(x, Tensor)
    if not is_traced:
        check_plain("x", x)
    if x.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            "x requires a gradient, which quantize cannot give; call it under torch.no_grad(), or "
            "pass x.detach()"
        )
    block = _checked(x, block, dtype)
    if is_traced:
        result: tuple[Tensor, Tensor] = _in_graph(x, [size or 0 for size in block or ()], dtype)
        return result
    x, device = lazy.resolve(x), x.device
    how, kernel = _prepare(Layout.of(x), block, dtype, device, settings.current().backend)
    if how is None:
        return quantize(x.contiguous(), block, dtype=dtype)
    out = torch.empty_strided(*how.out[:2], dtype=dtype, device=device)
    scales = torch.empty_strided(*how.scales[:2], dtype=torch.float32, device=device)
    if x.numel() == 0:
        return out, scales.fill_(1)
    if kernel:
        is_current = torch._C._cuda_getDevice() == device.index  # a change costs microseconds
        with contextlib.nullcontext() if is_current else torch.cuda.device(device):
            kernel(x, out, scales, torch._C._cuda_getCurrentRawStream(device.index))
    else:
        tensors = zip((x, out, scales), how.matrices, strict=True)
        source, target, factors = (tensor.as_strided(*matrix[:2]) for tensor, matrix in tensors)
        portable(source, target, factors, how.block)
    return out, scales


@torch.library.custom_op("dist_gemm::quantize", mutates_args=())
def _in_graph(x: Tensor, block: list[int], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """In `block`, 0 stands for a whole dimension."""
    return quantize(x.detach().contiguous(), [size or None for size in block] or None, dtype=dtype)


@_in_graph.register_fake
def _(x: Tensor, block: list[int], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    grid = [1] * x.dim()
    if block:
        *stack, rows, cols = (1, *x.shape)
        counts = [
            (n + size - 1) // size if size else 1
            for n, size in zip((rows, cols), block, strict=True)
        ]
        grid = [*stack, *counts][1:]
    return x.new_empty(x.shape, dtype=dtype), x.new_empty(grid, dtype=torch.float32)


def _checked(x: Tensor, block: Block, dtype: torch.dtype) -> tuple[int | None, ...] | None:
    if x.dtype not in FLOAT_DTYPES:
        raise TypeError(f"x must be of bf16, fp16 or fp32, got {x.dtype}")
    if x.dim() == 0:
        raise ValueError("x must have at least one dimension")
    if dtype not in FP8_DTYPES:
        raise TypeError(f"dtype must be torch.float8_e4m3fn or torch.float8_e5m2, got {dtype!r}")
    if block is None:
        return None
    if not isinstance(block, tuple | list) or len(block) != 2:
        raise TypeError(f"block must be (rows, columns), such as (1, 128), or None, got {block!r}")
    for size in block:
        if size is None:
            continue
        if type(size) is not int and (
            isinstance(size, bool) or not isinstance(size, numbers.Integral)
        ):
            raise TypeError(f"block must hold ints, or None for a whole dimension, got {block!r}")
        if size < 1:
            raise ValueError(f"block must hold sizes from 1 on, or None, got {block!r}")
    return tuple(size and int(size) for size in block)


def describe(
    x: Layout, block: tuple[int | None, ...] | None, dtype: torch.dtype
) -> Quantizing | None:
    """None if `x` must be made contiguous first."""
    dims = len(x.shape)
    shape, strides = (1, 1, *x.shape)[-max(dims, 2) :], (0, 0, *x.strides)[-max(dims, 2) :]
    *stack, rows, cols = shape
    height, width = block or (None, None)
    grid = (ceil_div(rows, height) if height else 1), (ceil_div(cols, width) if width else 1)
    size = min(height or rows, rows), min(width or cols, cols)
    count, flips = math.prod(stack), strides[-2] == 1 and strides[-1] != 1 and rows > 1
    try:
        unbacked = torch.empty_strided(shape, strides, device="meta").view(count, rows, cols)
        unbacked = unbacked.mT if flips else unbacked
        out = torch.empty(unbacked.shape, device="meta")
        if block is None:
            unbacked = unbacked.view(1, count * unbacked.shape[1], unbacked.shape[2])
    except RuntimeError:  # no one stride spans the dimensions that must merge
        return None
    scales = torch.empty(len(unbacked), *(grid[::-1] if flips else grid), device="meta")
    seen = out.view(unbacked.shape), scales
    shown = (out.mT if flips else out).view(x.shape)
    scales = (scales.mT if flips else scales).view(
        (*stack, *grid)[-dims:] if block else (1,) * dims
    )
    return Quantizing(
        Layout(x.shape, shown.stride(), dtype, True),
        Layout(tuple(scales.shape), scales.stride(), torch.float32, True),
        (
            _matrix(unbacked, x.dtype, x.aligned),
            _matrix(seen[0], dtype),
            _matrix(seen[1], torch.float32),
        ),
        (unbacked.shape[1], unbacked.shape[2]) if block is None else size[::-1] if flips else size,
    )


def _matrix(view: Tensor, dtype: torch.dtype, aligned: bool = True) -> Matrix:
    (batches, rows, cols), (batch, row, col) = view.shape, view.stride()
    return Matrix((batches, rows, cols), (batch, row, col), dtype, aligned)


@functools.lru_cache(maxsize=4096)
def _prepare(
    x: Layout,
    block: tuple[int | None, ...] | None,
    dtype: torch.dtype,
    device: torch.device,
    backend: str,
) -> tuple[Quantizing | None, QuantizeCall | None]:
    how = describe(x, block, dtype)
    return how, _kernel(how, device, backend) if how and math.prod(x.shape) else None


def _kernel(how: Quantizing, device: torch.device, backend: str) -> QuantizeCall | None:
    if backend == "portable":
        return None
    reason, (matrices, rows, cols) = cuda.obstacle(device), how.matrices[0].shape
    indices = math.prod(how.matrices[2].shape), math.prod(how.block), matrices * rows, cols
    if not reason and max(indices) > _MOST_INDICES:
        reason = f"quantize's kernel takes at most {_MOST_INDICES} blocks, and elements in one"
    if reason and backend == "kernel":
        raise RuntimeError(f"backend is 'kernel', but the kernels cannot run: {reason}")
    return None if reason else QuantizeCall(cuda.gpu(device.index), *how.matrices, how.block)
