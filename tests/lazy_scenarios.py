"""Tensors whose memory does not hold their values. scenarios.py registers these."""

import pytest
import torch

import dist_gemm
from cases import BF16, FP32, Case, assert_exact
from tensor_parallel.support import leaf, own, same, signs


def negative_view(values):
    view = torch._neg_view(-values)
    assert view.is_neg() and view.equal(values)
    return view


def negative_views_keep_their_sign(job):
    terms = {"bias": BF16, "residual": BF16, "alpha": 0.5, "alpha_on": "device"}
    call = job.build(Case("negative", rows=(40,), n=72, k=88, **terms))
    given = {"a": call.a, "b": call.b, "out": torch.zeros_like(call.expected), **call.options}
    for name in [None, *given, "out", None]:
        operands = given | {"out": torch.zeros_like(call.expected)}
        if name:
            operands[name] = negative_view(operands[name])
        assert dist_gemm.matmul_reduce_scatter(**operands, group=job.group) is operands["out"]
        assert_exact(operands["out"], call.expected)


def negative_views_are_gathered_captured_and_quantized(job):
    a, b, gate = signs(job, "a", 8 * job.size, 128), signs(job, "b", 128, 8), signs(job, "g", 8)
    shard, gate_view = negative_view(own(job, a)), negative_view(gate)
    product = a.double() @ b.double()
    same(dist_gemm.all_gather_matmul(shard, b, job.group), product)
    same(dist_gemm.matmul(a, b, epilogue=lambda v, row, col: v * gate_view[col]), product * gate)

    values, scale = dist_gemm.quantize(shard, (1, None))
    assert_exact(values.float(), own(job, a).float() * 448)
    scales = {"a_scale": torch.full_like(scale, 1 / 64), "b_scale": scale.new_ones(1)}
    b = b.t().contiguous().t().to(values.dtype)
    for name in None, *scales:
        changed = scales | ({name: negative_view(scales[name])} if name else {})
        same(
            dist_gemm.all_gather_matmul(values, b, job.group, **changed, out_dtype=FP32),
            product * 7,
        )

    def store(value, row, col):
        gate_view[col] = value

    with pytest.raises(ValueError, match="store assigns to is a negative view"):
        dist_gemm.matmul(a[:1], a[:8].t(), store=store)


def gradient_may_be_autograds_lazy_zero(job):
    a, b = leaf(signs(job, "a", 8 * job.size, 16)), leaf(signs(job, "b", 16, 8))
    result = dist_gemm.matmul_reduce_scatter(a, b, job.group)
    zero = torch._efficientzerotensor(result.shape, dtype=BF16, device=job.device)
    for grad in torch.autograd.grad(result, (a, b), zero):
        assert not grad.any()


SCENARIOS = [
    negative_views_keep_their_sign,
    negative_views_are_gathered_captured_and_quantized,
    gradient_may_be_autograds_lazy_zero,
]
