"""Tensors whose memory does not hold their values, which a kernel would misread.

A negative view, such as `z.conj().imag`, only carries a flag. And autograd's zeros, such as the
gradient through `sgn`, have no memory at all.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from dist_gemm.problem import Extras, Operands


def is_lazy(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and (tensor.is_neg() or tensor._is_zerotensor())


def resolve(value: Any) -> Any:
    """`value`, or a copy that holds its values."""
    return value.detach().clone() if is_lazy(value) else value


def resolved(operands: Operands) -> Operands:
    extras = operands.extras and Extras._make(map(resolve, operands.extras))
    return Operands._make(map(resolve, operands))._replace(extras=extras)


def run(call: Callable[[Operands], Tensor | None], operands: Operands) -> Tensor | None:
    """`call` has been prepared for the `resolved` operands."""
    plain, out = resolved(operands), operands.out
    if out is None or plain.out is None or plain.out is out:
        return call(plain)
    try:
        call(plain)
    finally:  # a fault leaves NaN there
        out.detach().copy_(plain.out)
    return out


def check_holds_its_values(name: str, tensor: Tensor) -> None:
    """For what the user's own code writes to."""
    if is_lazy(tensor):
        raise ValueError(
            f"{name} is a negative view or a lazy zero, whose memory does not hold its values; "
            "use a .clone() of it"
        )
