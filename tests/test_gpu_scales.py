"""FP8 and grouped tile configurations on a Hopper GPU, and FP8's accuracy there."""

import pytest
import torch

import dist_gemm
from cases import BF16, FP32
from dist_gemm import plan_fp8, plan_sm90, settings
from dist_gemm.backends import cuda
from dist_gemm.backends.calls import LocalCall
from dist_gemm.backends.chips import HOPPER
from dist_gemm.plan_fp8 import Fp8Config
from job import configured
from marks import needs_hopper
from scaled_cases import many_tiles
from test_compile_scales import problem_of
from tile_cases import two_clusters

pytestmark = needs_hopper


def check_every_split(config, case):
    call = case.call(device="cuda:0")
    problem, operands = problem_of(call)
    capacity = cuda.gpu(0).capacity.within(two_clusters(config))
    plans = list(HOPPER.candidates(problem, None, capacity, (config,)))
    assert plans
    for chosen in plans:
        result = LocalCall(chosen, settings.current())(operands)
        call.check(result)
        result.fill_(torch.nan)  # the next call may get its memory


@pytest.mark.parametrize("scales", ["row", "blockwise"])
@pytest.mark.parametrize("config", plan_fp8.CONFIGS, ids=str)
def test_an_fp8_configuration_is_exact(config, scales):
    check_every_split(config, many_tiles(config, scales))


@pytest.mark.parametrize("config", plan_sm90.GROUPED + plan_fp8.GROUPED, ids=repr)
def test_a_grouped_configuration_is_exact(config):
    scales = "blockwise" if isinstance(config, Fp8Config) else None
    check_every_split(config, many_tiles(config, scales, grouped=True))


def quantised(m, n, k, positive=False):
    generator = torch.Generator("cuda").manual_seed(0)
    x, weight = (torch.randn(rows, k, device="cuda", generator=generator) for rows in (m, n))
    a, a_scale = dist_gemm.quantize(x.abs() if positive else x, (1, 128))
    b, b_scale = dist_gemm.quantize((weight.abs() if positive else weight).t(), (128, 128))
    return a, b, a_scale, b_scale


@pytest.mark.parametrize("positive", [False, True])
@pytest.mark.parametrize("out_dtype", [BF16, FP32], ids=str)
def test_blockwise_error_at_a_long_k_is_within_a_tenth_of_torchs(out_dtype, positive):
    with configured(backend="kernel"):
        a, b, a_scale, b_scale = quantised(512, 1024, 16384, positive)
        ours = dist_gemm.matmul(a, b, a_scale=a_scale, b_scale=b_scale, out_dtype=out_dtype)
    torchs = torch._scaled_mm(a, b, a_scale.t().contiguous().t(), b_scale, out_dtype=out_dtype)
    exact = (a.double() * a_scale.repeat_interleave(128, 1)) @ (
        b.double() * b_scale.repeat_interleave(128, 0).repeat_interleave(128, 1)
    )
    assert (ours - exact).norm() <= 1.1 * (torchs - exact).norm()


def test_an_fp8_rows_bits_do_not_depend_on_the_batch():
    with configured(backend="kernel", batch_invariant=True):
        a, b, a_scale, b_scale = quantised(2048, 2048, 4096)
        whole, *parts = (
            dist_gemm.matmul(a[:m], b, a_scale=a_scale[:m], b_scale=b_scale, out_dtype=FP32)
            for m in (2048, 1, 40, 300)
        )
    assert all(torch.equal(part, whole[: len(part)]) for part in parts)
