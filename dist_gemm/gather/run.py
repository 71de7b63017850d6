"""`all_gather_matmul` without autograd: one gather, for one or more products."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dist_gemm import dispatch, lazy, settings
from dist_gemm.comm.group import Group
from dist_gemm.custom import Lambda, customise
from dist_gemm.gather import alone
from dist_gemm.gather.describe import describe_gather, gathered_shape
from dist_gemm.problem import Extras, Operands, Options
from dist_gemm.validate import check_call, check_plain

Product = tuple[Operands, torch.dtype | None, Sequence[Lambda]]  # with out_dtype, and by ROLES


def run(
    products: Sequence[Product],
    group: Group,
    dim: int,
    size: int | None,
    return_gathered: bool,
    dry_run: bool = False,
) -> tuple[Tensor | None, list[Tensor | None]]:
    """The gathered `a`, if asked for, and the results. All products have the same `a` and
    `a_scale`. The first one's kernel gathers, and the others read its copy. None is launched
    unless all are right."""
    a, extras = products[0][0].a, products[0][0].extras
    if not isinstance(a, Tensor) or a.is_nested:
        check_plain("a", a)
    index, shape = gathered_shape(a, dim, size, group.rank, group.size)
    is_alone, a_scale = group.size == 1, extras.a_scale if extras else None
    scales = None if a_scale is None or is_alone else _scales(a, a_scale, shape)
    whole, calls = None, list[tuple[dispatch.Call, Operands]]()
    for operands, out_dtype, lambdas in products:
        if calls and whole is not None:
            operands = operands._replace(a=whole)
        if torch._C._is_any_autocast_enabled():
            operands = dispatch.autocast(operands)
        if scales and operands.extras:
            operands = operands._replace(extras=operands.extras._replace(a_scale=scales[1]))
        if calls:
            options = Options(out_dtype, follows_gather=True)
        else:
            a, options = operands.a, Options(out_dtype, gather=("a", index, shape[index]))
            if not is_alone and (return_gathered or len(products) > 1):
                whole = a.new_empty(shape)
                operands = operands._replace(gathered=whole)
        operands, fields, _ = customise(operands, options, None, lambdas)
        calls.append((dispatch.run(operands, fields, group, None, dry_run=True), operands))
    if dry_run:
        return None, []

    if scales:
        _gather_scales(scales, group, index)
    results = [dispatch.launch(*call) for call in calls]
    if is_alone and return_gathered:
        whole = a.clone(memory_format=torch.contiguous_format)
    return whole if return_gathered else None, results


def _scales(a: Tensor, a_scale: Tensor, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """This rank's, and room for all. One scale for a whole shard becomes one for each row: ranks
    may have their own, and a shard of one row could not tell the two kinds apart."""
    check_plain("a_scale", a_scale)
    check_call(Operands(a, a, extras=Extras(a_scale)))  # the gathered copy would hide a gradient
    a_scale = lazy.resolve(a_scale)
    if a_scale.numel() == 1:
        a_scale = a_scale.reshape(1).expand(*a.shape[:-1], 1)
    if a_scale.shape[:-1] != a.shape[:-1]:
        raise ValueError(
            f"a_scale must have one element, or a row for each of this rank's rows of a, but a is "
            f"{list(a.shape)} and a_scale is {list(a_scale.shape)}"
        )
    return a_scale, a_scale.new_empty((*shape[:-1], a_scale.shape[-1]))


def _gather_scales(scales: tuple[Tensor, Tensor], group: Group, dim: int) -> None:
    """After the products have been prepared, which makes the group's link if they use one."""
    (own, whole), current = scales, settings.current()
    gather = describe_gather(own, dim, whole.shape[dim], group.rank, group.size)
    on_kernels = own.is_cuda and current.backend != "portable" and group.link is not None
    on_kernels = on_kernels and not group.link.obstacle
    key = gather, on_kernels, id(current)
    known = group.calls.get(key)
    if known is None:
        known = dispatch.remember(group.calls, key, alone.prepare(gather, group, on_kernels))
    known[0](scales)
