"""A call's arguments, checked and frozen. Nothing here reads a tensor's values."""

import math
import numbers
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from dist_gemm.epilogue.program import Captures, Lambdas
from dist_gemm.scales import FP4_DTYPE, Scales

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
BYTES_PER_HOP = 2 << 20  # what NVLink carries in about the time of a signal and a copy


class Extras(NamedTuple):
    """The operands that only quantised and grouped products have."""

    a_scale: torch.Tensor | None = None
    b_scale: torch.Tensor | None = None
    offsets: torch.Tensor | None = None
    rows: torch.Tensor | None = None  # these two are `combine`
    weights: torch.Tensor | None = None

    @staticmethod
    def of(
        a_scale: Any = None, b_scale: Any = None, offsets: Any = None, combine: Any = None
    ) -> "Extras | None":
        if combine is None:
            plain = a_scale is None and b_scale is None and offsets is None
            return None if plain else Extras(a_scale, b_scale, offsets)
        is_pair = isinstance(combine, tuple | list) and len(combine) == 2
        if not is_pair or combine[0] is None or combine[1] is None:
            given = type(combine).__name__
            if isinstance(combine, tuple | list):
                given = f"({', '.join(type(each).__name__ for each in combine)})"
            raise TypeError(f"combine must be a pair of tensors, (rows, weights), got {given}")
        return Extras(a_scale, b_scale, offsets, *combine)

    def by_name(self) -> dict[str, torch.Tensor]:
        """Those that the call has, by the names that users know."""
        names = "a_scale", "b_scale", "offsets", "combine's rows", "combine's weights"
        return {name: each for name, each in zip(names, self, strict=True) if each is not None}


class Operands(NamedTuple):
    """What may change between two calls of the same Problem."""

    a: torch.Tensor
    b: torch.Tensor
    alpha: float | torch.Tensor = 1.0
    bias: torch.Tensor | None = None
    residual: torch.Tensor | None = None
    out: torch.Tensor | None = None
    captures: Captures | None = None
    extras: Extras | None = None
    gathered: torch.Tensor | None = None  # gets a gathered operand, whole; new and contiguous

    def tensors(self) -> dict[str, torch.Tensor]:
        """All but the lambdas' captures, by name."""
        own = {k: v for k, v in self._asdict().items() if isinstance(v, torch.Tensor)}
        return own | (self.extras.by_name() if self.extras else {})


class Options(NamedTuple):
    """The arguments that are not operands, as the caller gave them."""

    out_dtype: torch.dtype | None = None
    scatter_dim: int = 0
    reduce_op: str = "sum"
    wire_dtype: torch.dtype | None = None
    to_all: bool = False  # an all-reduce
    gather: tuple[str, int, int | None] | None = None  # the operand, gather_dim and gathered_size
    follows_gather: bool = False  # a local product of what the group's last call has gathered
    lambdas: Lambdas | None = None


class Layout(NamedTuple):
    """All that matters about a tensor but its address and values."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    aligned: bool  # its first element lies on a 16-byte boundary

    @staticmethod
    def of(tensor: torch.Tensor) -> "Layout":
        aligned = tensor.data_ptr() % 16 == 0
        return Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype, aligned)


@dataclass(frozen=True)
class Scatter:
    """How the sum over two or more ranks is made and shared out."""

    rank: int
    world_size: int
    dim: int  # of the product; never negative
    average: bool
    wire_dtype: torch.dtype
    to_all: bool = False  # every rank gets the whole sum, and `dim` is the last


@dataclass(frozen=True)
class Gather:
    """How an operand is put together from the shards of two or more ranks."""

    rank: int
    world_size: int
    dim: int  # never negative, and never the last
    shape: tuple[int, ...]  # of the whole
    dtype: torch.dtype
    operand: str  # "a"; or "b", whose shards divide K, for the gradient of a weight
    shard_pitch: int | None  # bytes between this rank's rows; None if it must be copied first

    def agreed_fields(self) -> dict[str, str]:
        return {
            "the operation": f"a gather of {self.operand}",
            "the gathered shape (uneven shards need gathered_size)": str(list(self.shape)),
            "gather_dim": str(self.dim),
            "the gathered dtype": str(self.dtype),
        }


@dataclass(frozen=True)
class Experts:
    """Consecutive groups of `a`'s rows, each with its own matrix of `b`."""

    count: int
    offsets: Layout
    alpha: Layout | None  # if each has its own
    rows: Layout | None  # these two are `combine`: [tokens, top_k]
    weights: Layout | None


@dataclass(frozen=True)
class Problem:
    device: torch.device
    a: Layout
    b: Layout
    bias: Layout | None
    residual: Layout | None
    out: Layout | None
    out_dtype: torch.dtype
    scatter: Scatter | None  # None for a local product, and for a group of one
    lambdas: Lambdas | None = None
    scales: Scales | None = None
    experts: Experts | None = None
    gather: Gather | None = None  # with one, the layout of that operand is the whole's
    gather_status: int = 0  # the address of a Status whose fault must spoil this local product
    ragged_k: int = 0  # the rows that offsets share out among the batches, as their K: see outer.py

    @property
    def is_collective(self) -> bool:
        return self.scatter is not None or self.gather is not None

    @property
    def is_batched(self) -> bool:
        return len(self.b.shape) == 3 and self.experts is None

    @property
    def is_ragged(self) -> bool:
        """Whether the product's rows are the experts' own, and not combined into tokens."""
        return self.experts is not None and self.experts.rows is None

    @property
    def has_result(self) -> bool:
        return self.lambdas is None or self.lambdas.has_result

    @property
    def batches(self) -> int:
        """How many matrices the product has. A grouped one is one."""
        return self.b.shape[0] if self.is_batched else 1

    @property
    def m(self) -> int:
        """The rows of one matrix of the product."""
        return self.a.shape[1] if self.is_batched else math.prod(self.product_shape[:-1])

    @property
    def n(self) -> int:
        return self.b.shape[-1]

    @property
    def k(self) -> int:
        return self.b.shape[-2] * (2 if self.b.dtype == FP4_DTYPE else 1)

    @property
    def product_shape(self) -> tuple[int, ...]:
        if self.experts and self.experts.rows:
            return self.experts.rows.shape[0], self.n
        return (*self.a.shape[:-1], self.n)

    @property
    def result_shape(self) -> tuple[int, ...]:
        """This rank's shard of the product."""
        shape = list(self.product_shape)
        if (scatter := self.scatter) and not scatter.to_all:
            shard = shard_range(shape[scatter.dim], scatter.rank, scatter.world_size)
            shape[scatter.dim] = len(shard)
        return tuple(shape)

    def own_range(self, dim: int) -> range:
        """This rank's part of one dimension of the product."""
        size, scatter = self.product_shape[dim], self.scatter
        if scatter and not scatter.to_all and scatter.dim == dim % len(self.product_shape):
            return shard_range(size, scatter.rank, scatter.world_size)
        return range(size)

    @property
    def scatters_columns(self) -> bool:
        if self.scatter is None or self.route == "everyone":
            return False
        return self.scatter.dim == len(self.a.shape) - 1

    @property
    def walks_columns(self) -> bool:
        """Whether the kernel should finish the product's columns in turn, and not its rows."""
        return self.scatters_columns or (self.gather is not None and self.gather.operand == "b")

    @property
    def route(self) -> str:
        """`Route` of csrc/scatter/relay.cuh. Sending all partials to everyone saves a hop, and
        costs traffic from three ranks on. It also lets each rank's `store` see the fp32 sums."""
        assert self.scatter is not None
        if not self.scatter.to_all:
            return "owner"
        ranks, itemsize = self.scatter.world_size, self.scatter.wire_dtype.itemsize
        extra = math.prod(self.product_shape) * itemsize * (ranks - 1) * (ranks - 2) // ranks
        return "relayed" if extra > BYTES_PER_HOP and self.has_result else "everyone"

    def agreed_fields(self) -> dict[str, str]:
        """What every rank of the group must pass alike, by the names that users know."""
        assert self.scatter is not None
        operation = "matmul_reduce_scatter"
        if self.scatter.to_all:
            operation = "matmul_all_reduce" + " with store" * (not self.has_result)
        return {
            "the operation": operation,
            "the product's shape": str(list(self.product_shape)),
            "b's batch size": str(self.batches),
            "the number of experts": str(self.experts.count if self.experts else 0),
            "scatter_dim": str(self.scatter.dim),
            "reduce_op": "avg" if self.scatter.average else "sum",
            "wire_dtype": str(self.scatter.wire_dtype),
            "out_dtype": str(self.out_dtype),
        }


def shard_range(size: int, rank: int, world_size: int) -> range:
    """The indices that `rank` owns when `size` of them are shared out as by `torch.chunk`."""
    for name, value, least in ("size", size, 0), ("rank", rank, 0), ("world_size", world_size, 1):
        is_int = isinstance(value, int | torch.SymInt) or isinstance(value, numbers.Integral)
        if isinstance(value, bool) or not is_int:
            raise TypeError(f"{name} must be an int, got {type(value).__name__}")
        if value < least:
            raise ValueError(f"{name} must be at least {least}, got {value}")
    if rank >= world_size:
        raise ValueError(f"rank must be below world_size ({world_size}), got {rank}")
    chunk = -(-size // world_size)
    return range(min(rank * chunk, size), min((rank + 1) * chunk, size))
