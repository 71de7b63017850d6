"""The operations as `torch.ops.dist_gemm.*`, with their fake kernels. gradients.py adds autograd.

Their arguments are private. They hold the rank, because a result's shape follows from it, and
ranks share the compiler's cache.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.distributed_c10d import _resolve_process_group

from dist_gemm import dispatch, outer
from dist_gemm.comm.group import Group, resolve
from dist_gemm.gather import run as gathering
from dist_gemm.problem import Extras, Operands, Options
from dist_gemm.recorded import inductor
from dist_gemm.scales import QUANTISED_DTYPES
from dist_gemm.writers import (
    OutputWriter,
    ReduceScatterWriter,
    RegisterToGMemWriter,
    StandardOutputWriter,
)

WRITERS: dict[str, OutputWriter | None] = {
    "": None,
    "standard": StandardOutputWriter(),
    "registers": RegisterToGMemWriter(),
    "barrier": ReduceScatterWriter(sync="barrier"),
}
_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    list[Tensor]: "Tensor[]",
    torch.dtype | None: "ScalarType?",
    torch.SymInt | int: "SymInt",
    list[float]: "float[]",
    list[str]: "str[]",
    **{kind: kind.__name__ for kind in (bool, int, float, str)},
}


class Product(NamedTuple):
    """The arguments of `matmul`, `matmul_reduce_scatter` and `matmul_all_reduce`."""

    a: Tensor
    b: Tensor
    bias: Tensor | None
    residual: Tensor | None
    alpha_tensor: Tensor | None  # in place of `alpha`
    a_scale: Tensor | None
    b_scale: Tensor | None
    offsets: Tensor | None
    rows: Tensor | None
    weights: Tensor | None
    alpha: float
    out_dtype: torch.dtype | None
    scatter_dim: int
    reduce_op: str
    wire_dtype: torch.dtype | None
    writer: str  # of WRITERS
    whole_bias_grad: bool  # or only the part from this rank's shard
    replicas: str  # a group whose ranks all have this `a`, and sum its gradient; or ""
    group_name: str
    rank: int
    world_size: int


class Gathering(NamedTuple):
    """Those of `all_gather_matmul`. The lists of tensors are `filled` ones."""

    a: Tensor
    b: list[Tensor]
    bias: list[Tensor]
    residual: list[Tensor]
    alpha_tensor: list[Tensor]
    b_scale: list[Tensor]
    a_scale: Tensor | None
    offsets: Tensor | None
    rows: Tensor | None
    weights: Tensor | None
    alpha: list[float]
    out_dtype: list[str]  # "" for None
    gather_dim: int
    gathered_size: torch.SymInt | int
    return_gathered: bool  # it follows the results
    group_name: str


class GatheredFactor(NamedTuple):
    """`alpha * a @ b`, where the ranks' `b`, joined and flattened to [K, N], are the factor."""

    a: Tensor
    b: Tensor
    alpha_tensor: Tensor | None
    alpha: float
    gather_dim: int
    gathered_size: torch.SymInt | int
    group_name: str


class GroupedOuter(NamedTuple):
    """`alpha * left[rows].t() @ right[rows]`, for the rows of each expert."""

    left: Tensor
    right: Tensor
    offsets: Tensor
    alpha_tensor: Tensor | None
    alpha: float


def filled(tensors: list[Any]) -> list[Tensor]:
    """Autograd overlooks a list with None in it, so an empty bool tensor takes that place."""
    present = [each for each in tensors if each is not None]
    if not present:
        return []
    return [present[0].new_empty(0, dtype=torch.bool) if x is None else x for x in tensors]


def entry(tensors: list[Tensor], index: int) -> Tensor | None:
    """Of a `filled` list."""
    return tensors[index] if tensors and tensors[index].dtype != torch.bool else None


def group_named(name: str) -> Group:
    return resolve(_resolve_process_group(name))  # type: ignore[arg-type]


def _define(
    name: str,
    arguments: Any,
    result: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    is_collective: bool = True,
) -> Any:
    fields = ", ".join(f"{_SCHEMA_TYPES[v]} {k}" for k, v in arguments.__annotations__.items())
    operation = torch.library.custom_op(
        f"dist_gemm::{name}",
        lambda *values: _not_views(run(arguments(*values))),
        mutates_args=(),
        schema=f"({fields}) -> {result}",
    )

    @operation.register_fake
    def _(*values: Any) -> Any:
        if is_collective:
            inductor.keep_in_order(getattr(torch.ops.dist_gemm, name).default)
        return fake(arguments(*values))

    return operation


def _not_views(result: Any) -> Any:
    """Autograd would refuse to let a view be changed in place. The portable backend makes some."""
    if isinstance(result, list):
        return [_not_views(each) for each in result]
    return result if result._base is None else result.detach()


def _define_product(name: str, has_group: bool, to_all: bool) -> Any:
    def run(call: Product) -> Any:
        alpha = call.alpha if call.alpha_tensor is None else call.alpha_tensor
        extras = _extras(call.a_scale, call.b_scale, call)
        operands = Operands(call.a, call.b, alpha, call.bias, call.residual, None, None, extras)
        options = call.out_dtype, call.scatter_dim, call.reduce_op, call.wire_dtype, to_all
        group = group_named(call.group_name) if has_group else None
        with torch.no_grad():
            return dispatch.run(operands, options, group, WRITERS[call.writer])

    def fake(call: Product) -> Tensor:
        shape = product_shape(call.a.shape, call.b, call.rows)
        if has_group and not to_all:
            shape[call.scatter_dim] = own_size(shape[call.scatter_dim], call.rank, call.world_size)
        return call.a.new_empty(shape, dtype=call.out_dtype or default_dtype(call.a))

    return _define(name, Product, "Tensor", run, fake, is_collective=has_group)


def own_size(size: Any, rank: int, world_size: int) -> Any:
    """The length of `shard_range`. A symbolic size stays one, and nothing is assumed of it."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # slow to import

    if statically_known_true(size % world_size == 0):
        return size // world_size
    chunk = (size + world_size - 1) // world_size
    return chunk if rank == 0 else torch.sym_max(0, torch.sym_min(chunk, size - rank * chunk))


def default_dtype(a: Tensor) -> torch.dtype:
    return torch.bfloat16 if a.dtype in QUANTISED_DTYPES else a.dtype


def product_shape(a_shape: Any, b: Tensor, rows: Tensor | None) -> list[Any]:
    return [*(a_shape[:-1] if rows is None else rows.shape[:1]), b.shape[-1]]


def _extras(a_scale: Any, b_scale: Any, call: Product | Gathering) -> Extras | None:
    combine = None if call.rows is None else (call.rows, call.weights)
    return Extras.of(a_scale, b_scale, call.offsets, combine)


def _dtype_named(name: str) -> torch.dtype | None:
    return getattr(torch, name.removeprefix("torch.")) if name else None


def _run_gathering(call: Gathering) -> list[Any]:
    products = []
    for index, b in enumerate(call.b):
        alpha, bias, residual, b_scale = (
            entry(each, index)
            for each in (call.alpha_tensor, call.bias, call.residual, call.b_scale)
        )
        factor = call.alpha[index] if alpha is None else alpha
        extras = _extras(call.a_scale, b_scale, call)
        operands = Operands(call.a, b, factor, bias, residual, None, None, extras)
        products.append((operands, _dtype_named(call.out_dtype[index]), (None, None, None)))
    where = group_named(call.group_name), call.gather_dim, int(call.gathered_size)
    with torch.no_grad():
        gathered, results = gathering.run(products, *where, call.return_gathered)
    return [*results, gathered] if call.return_gathered else results


def _fake_gathering(call: Gathering) -> list[Tensor]:
    a, shape = call.a, list[Any](call.a.shape)
    shape[call.gather_dim] = call.gathered_size
    results = [
        a.new_empty(
            product_shape(shape, b, call.rows), dtype=_dtype_named(name) or default_dtype(a)
        )
        for b, name in zip(call.b, call.out_dtype, strict=True)
    ]
    return [*results, a.new_empty(shape)] if call.return_gathered else results


def run_gathered_factor(call: GatheredFactor, total: Tensor | None = None) -> Any:
    """With `total`, it adds the product to that."""
    alpha = call.alpha if call.alpha_tensor is None else call.alpha_tensor
    options = Options(gather=("b", call.gather_dim, int(call.gathered_size)))
    with torch.no_grad():
        operands = Operands(call.a, call.b, alpha, None, total, total)
        return dispatch.run(operands, options, group_named(call.group_name), None)


matmul = _define_product("matmul", has_group=False, to_all=False)
matmul_reduce_scatter = _define_product("matmul_reduce_scatter", has_group=True, to_all=False)
matmul_all_reduce = _define_product("matmul_all_reduce", has_group=True, to_all=True)
all_gather_matmul = _define(
    "all_gather_matmul", Gathering, "Tensor[]", _run_gathering, _fake_gathering
)
grouped_outer = _define(
    "grouped_outer",
    GroupedOuter,
    "Tensor",
    lambda call: outer.run(
        call.left,
        call.right,
        call.offsets,
        call.alpha if call.alpha_tensor is None else call.alpha_tensor,
    ),
    lambda call: call.left.new_empty(
        (call.offsets.shape[0], call.left.shape[1], call.right.shape[1])
    ),
    is_collective=False,
)
matmul_gathered_factor = _define(
    "matmul_gathered_factor",
    GatheredFactor,
    "Tensor",
    run_gathered_factor,
    lambda call: call.a.new_empty((call.a.shape[0], call.b.shape[-1])),
)
