"""Torch's operations in terms of primitives.

Each takes torch's own arguments, with a Value in the dtype of the computation for the first and
for every tensor.
"""

import math
from collections.abc import Callable
from typing import Any

from dist_gemm.epilogue.graph import Value
from dist_gemm.epilogue.primitives import PRIMITIVES

Lowering = Callable[..., Value]


def _primitive(op: str) -> Lowering:
    return lambda input, other=None: input.apply(op) if other is None else input.apply(op, other)


def _rounding(op: str) -> Lowering:
    return lambda input: input.apply(op) if input.dtype.is_floating_point else input


def _scaled(op: str) -> Lowering:
    def lower(input: Value, other: Any, *, alpha: Any = None) -> Value:
        return input.apply(op, other if alpha is None else input.like(other) * alpha)

    return lower


def _div(input: Value, other: Any, *, rounding_mode: str | None = None) -> Value:
    return input.apply(f"{rounding_mode}_divide" if rounding_mode else "div", other)


def _clamp(input: Value, min: Any = None, max: Any = None) -> Value:
    input = input if min is None else input.apply("maximum", min)
    return input if max is None else input.apply("minimum", max)


def _gelu(input: Value, approximate: str = "none") -> Value:
    if approximate == "none":
        return input * 0.5 * ((input * math.sqrt(0.5)).apply("erf") + 1)
    scale = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(u)) / 2 is sigmoid(2 u)
    return input * (input * (input * input * (0.044715 * scale) + scale)).apply("sigmoid")


def _softplus(input: Value, beta: float = 1.0, threshold: float = 20.0) -> Value:
    scaled = input * beta
    return input.where(scaled > threshold, scaled.apply("exp").apply("log1p") / beta)


def _elu(input: Value, alpha: float = 1.0) -> Value:
    return input.where(input > 0, input.apply("expm1") * alpha)


def _log_sigmoid(input: Value) -> Value:
    return _clamp(input, max=0) - (-input.apply("abs")).apply("exp").apply("log1p")


def _nan_to_num(input: Value, nan: float, posinf: float, neginf: float) -> Value:
    result = input.where(input.apply("eq", input), nan)
    result = result.where(input.apply("ne", math.inf), posinf)
    return result.where(input.apply("ne", -math.inf), neginf)


def _is_infinite(input: Value) -> Value:
    if not input.dtype.is_floating_point:
        return input.apply("ne", input)
    return input.apply("abs").apply("eq", math.inf)


def _is_finite(input: Value) -> Value:
    return (
        (input - input).apply("eq", 0)
        if input.dtype.is_floating_point
        else input.apply("eq", input)
    )


def _lerp(input: Value, end: Value, weight: Any) -> Value:
    span, weight = end - input, input.like(weight)
    return (input + weight * span).where(weight.apply("abs") < 0.5, end + span * (weight - 1))


LOWERINGS: dict[str, Lowering] = {
    **{op: _primitive(op) for op in PRIMITIVES if op != "trunc_divide"},
    **{op: _rounding(op) for op in ("floor", "ceil", "trunc", "round")},
    **{f"logical_{op}": _primitive(f"bitwise_{op}") for op in ("and", "or", "xor", "not")},
    "add": _scaled("add"),
    "sub": _scaled("sub"),
    "div": _div,
    "pow": lambda input, exponent: input.apply("pow", exponent),
    "square": lambda input: input * input,
    "reciprocal": lambda input: input.like(1) / input,
    "sign": lambda input: input.like(input > 0) - (input < 0),
    "frac": lambda input: input - input.apply("trunc"),
    "tan": lambda input: input.apply("sin") / input.apply("cos"),
    "lerp": _lerp,
    "where": lambda input, condition, other: input.where(condition, other),
    "masked_fill": lambda input, mask, value: input.like(value).where(mask, input),
    "clamp": _clamp,
    "clamp_min": lambda input, min: _clamp(input, min=min),
    "clamp_max": lambda input, max: _clamp(input, max=max),
    "isnan": lambda input: input.apply("ne", input),
    "isinf": _is_infinite,
    "isfinite": _is_finite,
    "nan_to_num": _nan_to_num,
    "relu": lambda input: _clamp(input, 0),
    "relu6": lambda input: _clamp(input, 0, 6),
    "hardtanh": lambda input, min_val=-1.0, max_val=1.0: _clamp(input, min_val, max_val),
    "leaky_relu": lambda input, negative_slope=0.01: input.where(input > 0, input * negative_slope),
    "silu": lambda input: input * input.apply("sigmoid"),
    "gelu": _gelu,
    "elu": _elu,
    "selu": lambda input: _elu(input, 1.6732632423543772) * 1.0507009873554805,
    "celu": lambda input, alpha=1.0: input.where(input > 0, (input / alpha).apply("expm1") * alpha),
    "softplus": _softplus,
    "softsign": lambda input: input / (input.apply("abs") + 1),
    "mish": lambda input: input * input.apply("exp").apply("log1p").apply("tanh"),
    "log_sigmoid": _log_sigmoid,
    "hardsigmoid": lambda input: _clamp(input + 3, 0, 6) / 6,
    "hardswish": lambda input: input * _clamp(input + 3, 0, 6) / 6,
}

COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
PREDICATES = ("isnan", "isinf", "isfinite")

ALIASES = {
    **{op: f"bitwise_{op}" for op in ("and", "or", "xor")},
    **{f"special_{op}": op for op in ("erf", "erfc", "exp2", "expm1", "log1p", "round")},
    "invert": "bitwise_not",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
    "truediv": "div",
    "true_divide": "div",
    "divide": "div",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "multiply": "mul",
    "subtract": "sub",
    "negative": "neg",
    "absolute": "abs",
    "fix": "trunc",
    "arctan": "atan",
    "clip": "clamp",
    "max": "maximum",
    "min": "minimum",
    "greater": "gt",
    "greater_equal": "ge",
    "less": "lt",
    "less_equal": "le",
    "not_equal": "ne",
    "special_expit": "sigmoid",
}
