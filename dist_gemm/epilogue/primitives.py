"""The operations that programs are made of. Each has a namesake in csrc/lambdas/functions.cuh.

Operands have one dtype, which is fp32 if it is floating.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Primitive(NamedTuple):
    run: Callable[..., Tensor]
    instructions: int = 1  # roughly, on the GPU
    is_test: bool = False  # it gives a bool


def _dividing(divide: Callable[[Tensor, Tensor], Tensor]) -> Primitive:
    """An integer divided by zero gives zero: a kernel cannot raise."""

    def run(x: Tensor, y: Tensor) -> Tensor:
        if x.is_floating_point():
            return divide(x, y)
        return torch.where(y == 0, 0, divide(x, torch.where(y == 0, 1, y)))

    return Primitive(run, 60)


def _power(x: Tensor, y: Tensor) -> Tensor:
    result = torch.pow(x, y)
    if x.is_floating_point():
        for exponent, exact in (2, x * x), (3, x * x * x), (0.5, x.sqrt()):
            result = torch.where(y == exponent, exact, result)
    return result


def _named(names: str, instructions: int = 1, is_test: bool = False) -> dict[str, Primitive]:
    return {name: Primitive(getattr(torch, name), instructions, is_test) for name in names.split()}


PRIMITIVES = {
    **_named("add sub mul neg abs where bitwise_and bitwise_or bitwise_xor bitwise_not"),
    **_named("eq ne lt le gt ge", is_test=True),
    **_named("maximum minimum bitwise_left_shift bitwise_right_shift", 3),
    **_named("floor ceil trunc round sigmoid exp2 rsqrt", 4),
    **_named("div exp", 10),
    **_named("sqrt tanh", 16),
    **_named("log log2 log10 log1p expm1 erf", 30),
    **_named("sin cos erfc atan", 50),
    "floor_divide": _dividing(torch.floor_divide),
    "trunc_divide": _dividing(lambda x, y: torch.div(x, y, rounding_mode="trunc")),
    "remainder": _dividing(torch.remainder),
    "fmod": _dividing(torch.fmod),
    "pow": Primitive(_power, 100),
}
