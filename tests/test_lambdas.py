"""Lambdas on the portable backend: their meaning, their captures and their errors."""

import functools
import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import lambdas
from cases import FP32, assert_exact
from dist_gemm import explain, matmul
from dist_gemm.epilogue import capture

A, B = lambdas.integers(6, 8), lambdas.integers(8, 5)
PRODUCT = A.float() @ B.float()
TABLE = torch.ones(6, 5)
GAIN = 1.0


def apply(function):
    return matmul(A, B, out_dtype=FP32, epilogue=function)


def program(function):
    return capture.capture("epilogue", function, A.device).program


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.randoms(use_true_random=False))
def test_a_random_lambda_agrees_with_torch(random):
    lambdas.check_expressions(matmul, [lambdas.expression(random)])


@pytest.mark.parametrize("name", lambdas.GROUPS)
def test_functions_agree_with_torch(name):
    lambdas.check_group(matmul, name)


@pytest.mark.parametrize("text", lambdas.SPELLINGS)
def test_a_spelling_agrees_with_torch(text):
    lambdas.check_expressions(matmul, [text])


def test_lambdas_come_in_order_stay_in_bounds_and_follow_their_captures():
    lambdas.check_epilogue(matmul, (2, 9, 16))
    lambdas.check_outside(matmul)
    lambdas.check_new_captures(matmul)


def test_each_kind_of_capture_is_read_at_each_call(monkeypatch):
    class Layer(torch.nn.Module):
        def forward(self, v, row, col):
            return v * self.scale

    def helper(v):
        return v * state.scale

    def with_default(v, row, col, scale=1.0):
        return v * scale

    state, layer, box, tensor = SimpleNamespace(), Layer(), {}, torch.ones(5)
    functions = [layer, layer.forward, with_default, lambda v, r, c: helper(v)]
    functions += [lambda v, r, c: v * GAIN, lambda v, r, c: v * box["scale"]]
    functions += [lambda v, r, c: v * tensor[c], lambda v, r, c: v * tensor.max().item()]
    functions += [lambda v, r, c: v * (tensor * 2)[c] / 2, lambda v, r, c: v * tensor[0]]
    for scale in 2.0, -3.0, 2.0:
        state.scale = layer.scale = box["scale"] = scale
        with_default.__defaults__ = (scale,)
        monkeypatch.setitem(globals(), "GAIN", scale)
        tensor.fill_(scale)
        for function in *functions, functools.partial(with_default, scale=scale):
            assert_exact(apply(function), PRODUCT * scale)


def test_values_share_a_program_and_code_does_not():
    def scaled(scale, size):
        vector = torch.ones(size)
        return lambda v, row, col: v**scale * vector[col]

    assert program(scaled(2, 5)) is program(scaled(0.5, 7))
    assert program(lambda v, r, c: v + r) is not program(lambda v, r, c: v + c)


def test_a_repeated_call_is_not_traced_again(monkeypatch):
    def gated(gate):
        return lambda v, row, col: F.relu(v) * gate[row, col]

    apply(gated(TABLE))
    monkeypatch.setattr(capture, "trace", None)
    assert_exact(apply(gated(TABLE * 3)), PRODUCT.relu() * 3)


def test_inference_mode_and_in_place_operations():
    def function(v, row, col):
        v += 1
        F.relu(v, inplace=True)
        return v.mul_(TABLE[row][col] + 1)

    with torch.inference_mode():
        assert_exact(apply(function), (PRODUCT + 1).relu() * 2)


def assign(v, row, col):
    TABLE[row, col] = v


@pytest.mark.parametrize("call", [matmul, explain])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epilogue": lambda v, r, c: v if v > 0 else -v}, "epilogue branches on a traced value"),
        ({"epilogue": lambda v, r, c: math.exp(v)}, "makes a Python number"),
        ({"partial_epilogue": lambda v, r, c: v.cumsum(0)}, "partial_epilogue uses cumsum"),
        ({"epilogue": lambda v, r, c: v.max()}, "uses max"),
        ({"epilogue": lambda v, r, c: v.double()}, "torch.float64"),
        ({"epilogue": lambda v, r, c: v * TABLE}, r"shape \[6, 5\] with 0 indices"),
        ({"epilogue": lambda v, r, c: TABLE[v, c]}, "index must be int32 or int64"),
        ({"epilogue": lambda v, r, c: TABLE.to("meta")[r, c]}, "captures a tensor on meta"),
        ({"epilogue": lambda v, r, c, t=torch.nn.Parameter(TABLE): t[r, c]}, "a gradient"),  # noqa: B008
        ({"epilogue": lambda v, r, c: TABLE[r, 0], "out": TABLE}, "out overlaps a tensor that"),
        ({"epilogue": lambda v: v}, "must be a function of"),
        ({"epilogue": lambda v, r, c: None}, "must return a tensor"),
        ({"epilogue": assign}, "only `store` may"),
        ({"store": lambda v, r, c: v}, "stores nothing"),
        ({"store": assign, "out": TABLE}, "out cannot be given with store"),
        ({"store": assign, "residual": TABLE}, "overlaps residual"),
    ],
)
def test_what_cannot_be_fused_is_named(call, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(A, B, **options)
