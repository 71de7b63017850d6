"""Scales and experts on the portable backend, and what their bad arguments are told."""

import pytest
import torch

import dist_gemm
from cases import BF16, FP32
from job import configured
from scaled_cases import BY_NAME, E4M3, FP4


@pytest.fixture(autouse=True)
def any_backend():
    with configured(backend="auto"):
        yield


def ones(*shape, dtype=FP32):
    return torch.ones(shape).to(dtype)


def ends(*values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize("case", BY_NAME.values(), ids=str)
def test_portable_result_is_exact(case):
    call = case.call()
    call.check(dist_gemm.matmul(call.a, call.b, **call.options))


def test_fp4_codes_are_read_low_nibble_first():
    codes = torch.arange(16, dtype=torch.uint8)
    a = (codes[0::2] | codes[1::2] << 4).view(FP4)[None]
    picks = torch.eye(16, dtype=torch.uint8) * 2  # the code of 1.0
    b = (picks[0::2] | picks[1::2] << 4).view(FP4)
    result = dist_gemm.matmul(a, b, a_scale=ones(1, 1, dtype=E4M3), b_scale=ones(1, 16, dtype=E4M3))
    values = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    assert result.tolist() == [values + [-value for value in values]]


def scaled(**changes):
    arguments = {"a": ones(6, 192, dtype=E4M3), "b": ones(192, 200, dtype=E4M3)}
    return dist_gemm.matmul(**arguments | {"a_scale": ones(6, 2), "b_scale": ones(2, 2)} | changes)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"a_scale": ones(6, 3)}, ValueError, r"^a_scale is \[6, 3\]"),
        ({"b_scale": ones(1, 2)}, ValueError, r"^b_scale is \[1, 2\]"),
        ({"b_scale": ones(1, 200)}, ValueError, "which do not mix"),
        ({"a_scale": ones(6, 2, dtype=BF16)}, TypeError, "^a_scale is .* of torch.bfloat16"),
        ({"b_scale": None}, ValueError, "^b_scale is missing"),
    ],
)
def test_wrong_scale_is_told_the_accepted_shapes(changes, error, message):
    scaled()
    with pytest.raises(error, match=message) as raised:
        scaled(**changes)
    for shapes in "[1] and [1]", "[6, 1] and [1, 200]", "[6, 2] and [2, 2]", "[6, 6] and [6, 200]":
        assert shapes in str(raised.value)
    assert scaled().unique().tolist() == [192]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"a_scale": 2.0}, TypeError, "a_scale must be a torch.Tensor"),
        ({"a": ones(6, 192, dtype=BF16)}, TypeError, "same dtype"),
        ({"a": ones(6, 192), "b": ones(192, 200)}, TypeError, "a_scale is for FP8 and FP4"),
        ({"b_scale": ones(2, 2).requires_grad_()}, ValueError, "b_scale requires a gradient"),
        ({"out": ones(6, 200, dtype=E4M3)}, TypeError, "out must have dtype"),
    ],
)
def test_bad_quantised_argument_is_named(changes, error, message):
    scaled()
    with pytest.raises(error, match=message):
        scaled(**changes)


def test_out_that_overlaps_a_scale_is_refused():
    out = ones(6, 200)
    with pytest.raises(ValueError, match="out overlaps a_scale"):
        scaled(a_scale=out[:, :2], out=out)


def grouped(**changes):
    arguments = {"a": ones(6, 4, dtype=BF16), "b": ones(3, 4, 8, dtype=BF16)}
    return dist_gemm.matmul(**arguments | {"offsets": ends(1, 1, 6)} | changes)


ROWS = torch.zeros(5, 2, dtype=torch.int64)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"offsets": [1, 1, 6]}, TypeError, "offsets must be a torch.Tensor"),
        ({"offsets": ends(1, 1, 6).long()}, TypeError, "offsets must have dtype torch.int32"),
        ({"offsets": ends(0, 1, 1, 6)}, ValueError, r"offsets must have shape \[3\]"),
        ({"offsets": ends(2, 1, 6)}, ValueError, r"offsets\[1\] is 1, after 2"),
        ({"offsets": ends(1, 1, 7)}, ValueError, r"a's 6 rows.*offsets\[2\] is 7"),
        ({"offsets": ends(-1, 1, 6)}, ValueError, r"offsets\[0\] is -1"),
        ({"offsets": None}, ValueError, "no offsets"),
        ({"b": ones(4, 8, dtype=BF16)}, ValueError, r"b must be \[E, K, N\]"),
        ({"a": ones(3, 2, 4, dtype=BF16)}, ValueError, r"a must be \[M, K\]"),
        ({"alpha": ones(2)}, ValueError, r"alpha must have shape \[3\]"),
        ({"bias": ones(2, 8)}, ValueError, r"bias must have shape \[8\].*\[3, 8\]"),
        ({"combine": ROWS}, TypeError, "combine must be a pair"),
        ({"combine": (ROWS, None)}, TypeError, r"combine must be a pair.*\(Tensor, NoneType\)"),
        ({"combine": (ones(5, 2), ROWS)}, TypeError, "combine's rows must have dtype"),
        ({"combine": (ROWS[0], ones(2))}, ValueError, r"rows must be \[T, top_k\]"),
        ({"combine": (ROWS, ones(5, 3))}, ValueError, r"weights must have shape \[5, 2\]"),
        ({"combine": (ROWS, ones(5, 2)), "residual": ones(6, 8)}, ValueError, r"shape \[5, 8\]"),
        (
            {"combine": (ROWS, ones(5, 2)), "offsets": None, "b": ones(4, 8, dtype=BF16)},
            ValueError,
            "combine needs offsets",
        ),
    ],
)
def test_bad_expert_argument_is_named(changes, error, message):
    grouped()
    with pytest.raises(error, match=message):
        grouped(**changes)
    assert grouped().unique().tolist() == [4]


def test_store_skips_the_rows_past_the_last_offset():
    target = torch.full((6, 8), -1.0)

    def store(value, row, col):
        target[row, col] = value

    grouped(offsets=ends(1, 1, 4), store=store)
    assert target[:, 0].tolist() == [4, 4, 4, 4, -1, -1]
