"""`dist_gemm.compat`. tests/programs/against_symm_mem.py runs these calls on torch's too."""

import inspect

import pytest
import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory  # defines torch.ops.symm_mem
from torch.utils._pytree import tree_leaves

from dist_gemm import compat

from .support import own, same, signs

FP8, BF16 = torch.float8_e4m3fn, torch.bfloat16


def calls(job):
    """Each operation's name, its arguments and its right result."""
    name, size = (job.group or dist.group.WORLD).group_name, job.size
    a, b = signs(job, "a", 2 * size, 16 * size, 32 * size), signs(job, "b", 64, 32 * size).t()
    rows = 2.0 ** signs(job, "rows", *a.shape[:-1], 1, dtype=torch.float32)
    cols, one = torch.full((1, 64), 2.0, device=job.device), torch.ones(1, device=job.device)
    bias, product = signs(job, "bias", 64), a.double() @ b.double()
    a_part, b_part = own(job, a, 2).contiguous(), own(job, b).t().contiguous().t()
    reduction, divisor = ("avg", size) if size.bit_count() == 1 else ("sum", 1)  # exact in bf16
    for dim in 0, 1:
        shard, own_rows = own(job, a, dim).contiguous(), own(job, rows, dim).contiguous()
        yield (
            "fused_matmul_reduce_scatter",
            (a_part, b_part, "sum", dim, name),
            own(job, product, dim),
        )
        yield "fused_all_gather_matmul", (shard, [b, -b], dim, name), [a, product, -product]
        for flat in False, True:
            x, scale = (each.flatten(0, 1) if flat else each for each in (a_part.to(FP8), rows))
            where = dim, 0 if flat else dim, name, list(product.shape)
            arguments = x, b_part.to(FP8), scale, cols, reduction, *where, None, None, BF16, False
            yield (
                "fused_scaled_matmul_reduce_scatter",
                arguments,
                own(job, product * rows * 2 / divisor, dim),
            )
        for a_scale, b_scale, factor in (
            (2 * one, one, 2),
            (own_rows, cols, 2 * rows),
            (rows, cols, 2 * rows),
        ):
            lists = [bias], [None], [BF16], [False]
            arguments = shard.to(FP8), [b.to(FP8)], a_scale, [b_scale], dim, name, *lists
            yield "fused_all_gather_scaled_matmul", arguments, [a, product * factor + bias]
    yield "fused_all_gather_matmul", (a_part, [b], 2, name), [a, product]


def compare(results, expected):
    for result, wanted in zip(tree_leaves(results), tree_leaves(expected), strict=True):
        same(result.double(), wanted.double())


def check_results(job):
    for name, arguments, expected in calls(job):
        compare(getattr(compat, name)(*arguments), expected)


def check_signatures_are_torchs(job):
    for name in compat.__all__:
        ours = inspect.signature(getattr(compat, name)).parameters.values()
        theirs = getattr(torch.ops.symm_mem, name).default._schema.arguments
        assert [(x.name, x.kind is x.KEYWORD_ONLY, x.default is not x.empty) for x in ours] == [
            (x.name, x.kwarg_only, x.has_default_value()) for x in theirs
        ]


def check_a_bias_is_added_once(job):
    zeros, one = torch.zeros(16, 16, device=job.device).to(FP8), torch.ones(1, device=job.device)
    arguments = zeros, zeros.t(), one, one, "sum", 0, 0
    name = (job.group or dist.group.WORLD).group_name
    result = compat.fused_scaled_matmul_reduce_scatter(*arguments, name, [16, 16], one.expand(16))
    assert result.dtype == BF16 and result.eq(1).all()
    with pytest.raises(ValueError, match="group_name must be"):
        compat.fused_scaled_matmul_reduce_scatter(*arguments, "no such group", None)
