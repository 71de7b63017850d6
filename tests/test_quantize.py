"""`quantize`, against a reference that takes one block at a time."""

import itertools
import math

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import dist_gemm
from cases import BF16, FP16, FP32, assert_exact, lay_out
from dist_gemm import quantization
from dist_gemm.backends.quantize import QuantizeCall
from dist_gemm.problem import Layout
from job import configured
from scaled_cases import E4M3, E5M2

ON_GPU = torch.cuda.is_available()
CASES = {
    "activations": ((37, 392), (1, 128), "row", BF16, E4M3),
    "activations_3d": ((2, 5, 256), (1, 128), "padded", BF16, E4M3),
    "activations_1d": ((200,), (1, 128), "row", BF16, E4M3),
    "weights": ((200, 136), (128, 128), "row", BF16, E4M3),
    "weights_transposed": ((2, 136, 200), (128, 128), "column", BF16, E4M3),
    "rows": ((9, 520), (1, None), "row", FP16, E5M2),
    "long_rows": ((2, 16_904), (1, None), "row", BF16, E4M3),
    "columns": ((520, 9), (None, 1), "column", FP16, E5M2),
    "columns_across_memory": ((13, 24), (None, 1), "row", FP32, E4M3),
    "odd": ((7, 45), (2, 6), "odd", FP32, E4M3),
    "offset": ((7, 48), (3, 4), "offset", FP32, E4M3),
    "larger_block": ((5, 16), (128, 128), "row", BF16, E4M3),
    "each_matrix": ((2, 130, 136), (None, None), "row", BF16, E4M3),
    "tensor": ((2, 70, 136), None, "row", BF16, E4M3),
}


def reference(x, block, dtype):
    if block is None:
        values, scale = reference(x.reshape(1, -1), (None, None), dtype)
        return values.view(x.shape), scale.view((1,) * x.dim())
    whole = torch.atleast_2d(x.cpu().double())
    *stack, rows, cols = whole.shape
    height, width = block[0] or rows, block[1] or cols
    values = torch.empty(whole.shape)
    scales = torch.empty(*stack, math.ceil(rows / height), math.ceil(cols / width))
    for *matrix, i, j in itertools.product(*map(range, scales.shape)):
        place = (*matrix, slice(i * height, (i + 1) * height), slice(j * width, (j + 1) * width))
        scales[*matrix, i, j] = whole[place].abs().max() / torch.finfo(dtype).max or 1
        values[place] = whole[place] / scales[*matrix, i, j].double()
    return values.to(dtype).view(x.shape), scales.view(scales.shape[-x.dim() :])


def on_model(x, block, dtype):
    from model.job import ModelJob
    from model.stream import OnStream

    job, how = ModelJob(), quantization.describe(Layout.of(x), block, dtype)
    kernel = QuantizeCall(job.gpus[0], *how.matrices, how.block)
    job.machine.add_buffer("x", x, 0)
    with OnStream(job.machine, 0):
        results = [torch.empty_strided(*each[:2], dtype=each.dtype) for each in how[:2]]
        kernel(x, *results, 0)
    job.run(seed=0)
    return results


@pytest.fixture(params=["portable", "kernel"])
def quantize(request):
    """Without a GPU, the kernel runs on the model."""

    def run(x, block, dtype=E4M3):
        if request.param == "kernel" and not ON_GPU:
            return on_model(x, block, dtype)
        with configured(backend=request.param):
            return [each.cpu() for each in dist_gemm.quantize(x, block, dtype=dtype)]

    return run


DEVICE = "cuda" if ON_GPU else "cpu"


@pytest.mark.parametrize("name", CASES)
def test_each_block_is_divided_by_its_own_scale(quantize, name):
    shape, block, layout, dtype, fp8 = CASES[name]
    generator = torch.Generator().manual_seed(0)
    spread = torch.randn(shape, generator=generator).exp()
    x = lay_out((torch.randn(shape, generator=generator) * spread).to(dtype), layout, DEVICE)
    values, scales = quantize(x, block, fp8)
    expected_values, expected_scales = reference(x, block, fp8)
    assert values.dtype == fp8
    assert_exact(scales, expected_scales)
    assert_exact(values.float(), expected_values.float())
    assert all((x.mT if layout == "column" else x).is_contiguous() for x in (values, scales))


def test_zeros_stay_zeros_and_a_nan_or_an_infinity_spoils_only_its_block(quantize):
    x = torch.ones(5, 256, dtype=BF16)
    x[0, :128], x[1, 3], x[2, 4], x[3, :128], x[4, :128] = (
        0,
        math.nan,
        math.inf,
        2.0**-130,
        2.0**127,
    )
    values, scales = quantize(x.to(DEVICE), (1, 128))
    restored = values.float() * scales.repeat_interleave(128, 1)
    assert scales[0, 0] == 1
    assert restored[1:3, :128].isnan().all()
    restored[1:3, :128] = x[1:3, :128] = 0
    assert_exact(restored.bfloat16(), x)


@pytest.mark.parametrize(
    ("shape", "block", "scales"),
    [((0, 256), (1, 128), (0, 2)), ((3, 0), (1, 128), (3, 0)), ((3, 0), (1, None), (3, 1))],
)
def test_empty_tensor_has_the_scales_that_a_matmul_expects(shape, block, scales):
    values, scale = dist_gemm.quantize(torch.ones(shape, device=DEVICE), block)
    assert (values.shape, scale.shape) == (shape, scales)
    assert scale.eq(1).all()


@pytest.mark.parametrize("block", [(1, 128), None])
def test_leading_dimensions_may_have_any_strides(block):
    x = lay_out(torch.randn(2, 3, 4, 16), "permuted", DEVICE)
    with configured(backend="kernel" if ON_GPU else "auto"):
        results = dist_gemm.quantize(x, block)
    for result, expected in zip(results, reference(x, block, E4M3), strict=True):
        assert_exact(result.float().cpu(), expected.float())


@pytest.mark.parametrize(
    ("a_block", "b_block"), [((1, 128), (128, 128)), ((1, None), (None, 1)), (None, None)]
)
def test_results_are_a_matmuls_operands_as_they_stand(a_block, b_block):
    x = torch.randn(2, 9, 400, device=DEVICE, dtype=BF16)
    weight = torch.randn(200, 400, device=DEVICE, dtype=BF16)
    with configured(backend="kernel" if ON_GPU else "auto"):
        a, a_scale = dist_gemm.quantize(x, a_block)
        b, b_scale = dist_gemm.quantize(weight.t(), b_block)
        result = dist_gemm.matmul(a, b, a_scale=a_scale, b_scale=b_scale)
    exact = x.double() @ weight.double().t()
    # e4m3 rounds by up to 1/16, and by about 2.7% of a normal value's size on average.
    assert (result - exact).norm() < 0.045 * exact.norm()


@pytest.mark.parametrize("mode", ["real", "fake"])
def test_a_tracer_sees_it(mode):
    """As torch.export's does. A kernel's launch would leave no mark in the graph."""
    graph = make_fx(lambda x: dist_gemm.quantize(x, (1, 4)), tracing_mode=mode)(torch.ones(2, 8))
    assert "dist_gemm.quantize" in graph.code
    values, scales = graph(torch.full((2, 8), 896.0))
    assert values.float().eq(448).all() and scales.eq(2).all()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": [1.0]}, TypeError, "x must be a torch.Tensor"),
        ({"x": torch.ones(4, dtype=torch.int32)}, TypeError, "x must be of bf16"),
        ({"x": torch.ones(())}, ValueError, "x must have at least one dimension"),
        ({"x": torch.ones(4, requires_grad=True)}, ValueError, "x requires a gradient"),
        ({"block": 128}, TypeError, r"block must be \(rows, columns\)"),
        ({"block": (1, 128.0)}, TypeError, "block must hold ints"),
        ({"block": (0, 128)}, ValueError, "block must hold sizes from 1"),
        ({"dtype": BF16}, TypeError, "dtype must be torch.float8"),
    ],
)
def test_bad_argument_is_named(changes, error, message):
    with pytest.raises(error, match=message):
        dist_gemm.quantize(**{"x": torch.ones(4, 4), "block": (1, 128)} | changes)
