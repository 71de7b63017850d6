"""A problem's tensors as the kernels see them: batches of matrices, in place or as copies."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from dist_gemm.problem import Layout, Problem
from dist_gemm.scales import Scale

_TMA_ALIGNMENT = 16  # bytes, for an address and for each stride
LINE_BYTES = 128  # of L2


class Matrix(NamedTuple):
    shape: tuple[int, int, int]  # batches, rows, columns
    strides: tuple[int, int, int]  # in elements
    dtype: torch.dtype
    aligned: bool = True
    copied: bool = False  # this describes a buffer that stands in for the caller's tensor
    zero: bool = False  # that buffer is one zero, for a factor with an empty K

    @staticmethod
    def of(layout: Layout, shape: tuple[int, int, int]) -> "Matrix":
        """`layout` with its leading dimensions merged, or a buffer if no one stride spans them."""
        first = int(shape[0] > 1)
        row = _merged_stride(layout.shape[first:-1], layout.strides[first:-1])
        if row is None:
            return padded(shape, layout.dtype)
        strides = (layout.strides[0] if first else 0, row, layout.strides[-1])
        return Matrix(shape, strides, layout.dtype, layout.aligned)

    @property
    def transposed(self) -> "Matrix":
        (batches, rows, cols), (batch, row, col) = self.shape, self.strides
        return self._replace(shape=(batches, cols, rows), strides=(batch, col, row))

    @property
    def tma_strides(self) -> tuple[int, int] | None:
        """The bytes between rows and between batches, if TMA can follow them along the rows."""
        (batches, rows, cols), (batch, row, col) = self.shape, self.strides
        size = self.dtype.itemsize
        pitch = row * size if rows > 1 else round_up(cols * size, _TMA_ALIGNMENT)
        batch_pitch = batch * size if batches > 1 else pitch
        usable = (
            self.aligned
            and (col == 1 or cols == 1)
            and cols * size <= pitch < 1 << 40
            and 0 < batch_pitch < 1 << 40
            and pitch % _TMA_ALIGNMENT == batch_pitch % _TMA_ALIGNMENT == 0
        )
        return (pitch, batch_pitch) if usable else None

    @property
    def alignment(self) -> int:
        """Of a factor: the bytes, up to a line, at whose multiples its rows or columns start."""
        strides = self.tma_strides or self.transposed.tma_strides
        return math.gcd(strides[0] if strides else 0, LINE_BYTES)

    @property
    def in_runs(self) -> bool:
        """Whether its rows are whole, aligned runs of 8 elements."""
        return self.shape[2] % 8 == 0 and self.tma_strides is not None

    def allocate(self, device: torch.device) -> torch.Tensor:
        """With the last row's padding too, which kernels may write."""
        elements = max(map(operator.mul, self.shape, self.strides))
        memory = torch.empty(elements, dtype=self.dtype, device=device)
        return memory.as_strided(self.shape, self.strides)


@dataclass(frozen=True)
class Matrices:
    """K runs along the rows of both factors: `b` here is the transpose of the caller's."""

    a: Matrix
    b: Matrix
    bias: Matrix | None
    residual: Matrix | None
    out: Matrix
    a_scale: Matrix | None = None  # these two unless they are packed, and laid out as the caller's
    b_scale: Matrix | None = None
    offsets: Matrix | None = None  # of a ragged product: the same for each of its rows

    @property
    def alignments(self) -> tuple[int, int]:
        return self.a.alignment, self.b.alignment

    @staticmethod
    def of(problem: Problem) -> "Matrices":
        shape = problem.result_shape
        # A reduce-scatter's result is one matrix, whose rows are the shard's.
        batches = 1 if problem.scatter else problem.batches
        result = (batches, math.prod(shape[:-1]) // batches, shape[-1])
        experts, stored_k = problem.experts, problem.a.shape[-1]
        stack = experts.count if experts else problem.batches
        a, b = factors_of(problem)
        bias = problem.bias
        scales = problem.scales if stored_k else None
        out = _dense(result, problem.out_dtype)
        return Matrices(
            # TMA starts only at multiples of 16 bytes, and an expert's rows start anywhere.
            a=_loadable(a, only_along_k=experts is not None),
            b=_loadable(b),
            bias=bias and Matrix.of(bias, (math.prod(bias.shape[:-1]), 1, problem.n)),
            residual=problem.residual and Matrix.of(problem.residual, result),
            out=Matrix.of(problem.out, result) if problem.out else out,
            a_scale=scales and _scale(scales.a, problem.batches, k_dim=2),
            b_scale=_scale(scales.b, stack, k_dim=1) if scales and not scales.b_is_packed else None,
            offsets=Matrix.of(experts.offsets, (1, problem.m, stack))
            if experts and problem.is_ragged
            else None,
        )


def factors_of(problem: Problem) -> tuple[Matrix, Matrix]:
    """`a` and the transpose of `b`, whether or not TMA can follow them."""
    experts, stored_k = problem.experts, problem.a.shape[-1]
    a_rows = problem.batches, problem.a.shape[0] if experts else problem.m
    stack = experts.count if experts else problem.batches
    b = Matrix.of(problem.b, (stack, stored_k, problem.n))
    return Matrix.of(problem.a, (*a_rows, stored_k)), b.transposed


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def padded(shape: tuple[int, int, int], dtype: torch.dtype) -> Matrix:
    """A buffer that TMA can follow along its rows. It is quickest if they start on a line."""
    is_long = shape[2] * dtype.itemsize >= 8 * LINE_BYTES
    pitch = round_up(shape[2], (LINE_BYTES if is_long else _TMA_ALIGNMENT) // dtype.itemsize)
    return Matrix(shape, (shape[1] * pitch, pitch, 1), dtype, copied=True)


def _dense(shape: tuple[int, int, int], dtype: torch.dtype) -> Matrix:
    return Matrix(shape, (shape[1] * shape[2], shape[2], 1), dtype)


def _merged_stride(shape: Sequence[int], strides: Sequence[int]) -> int | None:
    steps = [(size, stride) for size, stride in zip(shape, strides, strict=True) if size != 1]
    for (_, outer), (size, inner) in zip(steps, steps[1:], strict=False):
        if outer != size * inner:
            return None
    return steps[-1][1] if steps else 0


def _scale(scale: Scale, matrices: int, k_dim: int) -> Matrix:
    count = math.prod(scale.shape)
    if scale.lines == 0:
        return Matrix((count, 1, 1), (scale.strides[0] if count > 1 else 0, 0, 0), scale.dtype)
    shape = matrices, math.prod(scale.shape[:-1]) // matrices, scale.shape[-1]
    matrix = Matrix.of(Layout(scale.shape, scale.strides, scale.dtype, True), shape)
    too_far = shape[k_dim] > 1 and matrix.strides[k_dim] >= 1 << 31
    return padded(shape, scale.dtype) if too_far else matrix


def _loadable(factor: Matrix, only_along_k: bool = False) -> Matrix:
    if factor.shape[2] == 0:
        return padded((1, 1, 1), factor.dtype)._replace(zero=True)
    if only_along_k or factor.dtype.itemsize == 1:  # the tensor cores cannot transpose bytes
        return factor if factor.tma_strides else padded(factor.shape, factor.dtype)
    if factor.tma_strides or factor.transposed.tma_strides:
        return factor
    if factor.strides[1] == 1 and factor.strides[2] != 1:  # a copy is quickest in its own order
        return padded(factor.transposed.shape, factor.dtype).transposed
    return padded(factor.shape, factor.dtype)
