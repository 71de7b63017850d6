"""Runs a program as torch operations on whole tensors, with the kernels' meaning."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dist_gemm.epilogue.primitives import PRIMITIVES
from dist_gemm.epilogue.program import Closure


def evaluate(closure: Closure, inputs: Sequence[Tensor], sound: bool = True) -> Tensor:
    """`inputs` are those of INPUTS, and broadcast to the first. Unless `sound`, it stores NaN."""
    program, tensors, numbers = closure
    last_use = {arg: index for index, node in enumerate(program.nodes) for arg in node.args}
    values: dict[int, Tensor] = {}
    for index, (op, dtype, sources, slot) in enumerate(program.nodes):
        args = [values[source] for source in sources]
        if op == "input":
            values[index] = inputs[slot]
        elif op == "number":
            values[index] = inputs[0].new_full((), numbers[slot], dtype=dtype)
        elif op == "cast":
            values[index] = args[0].to(dtype)
        elif op == "load":
            values[index] = _load(tensors[slot], args)
        elif op == "store":
            *indices, stored, _ = torch.broadcast_tensors(*args, inputs[0])
            if not sound and dtype.is_floating_point:
                stored = torch.full_like(stored, torch.nan)
            _store(tensors[slot], indices, stored)
        else:
            values[index] = PRIMITIVES[op].run(*args)
        for source in sources:  # each may be as large as the product
            if last_use[source] == index and source != program.result:
                values.pop(source, None)
    if program.result is None:
        return inputs[0]
    # A copy, since callers add to it in place.
    return torch.empty_like(inputs[0]).copy_(values[program.result])


def _inside(tensor: Tensor, indices: Sequence[Tensor]) -> Tensor:
    inside = tensor.new_ones((), dtype=torch.bool)
    for index, size in zip(indices, tensor.shape, strict=True):
        inside = inside & (index >= -size) & (index < size)
    return inside


def _load(tensor: Tensor, indices: Sequence[Tensor]) -> Tensor:
    zero = tensor.new_zeros(())
    if tensor.numel() == 0:
        return zero
    safe = (index.clamp(-size, size - 1) for index, size in zip(indices, tensor.shape, strict=True))
    # A 0-D index would be read on the host.
    return tensor[tuple(map(torch.atleast_1d, safe))].where(_inside(tensor, indices), zero)


def _store(tensor: Tensor, indices: Sequence[Tensor], stored: Tensor) -> None:
    inside = _inside(tensor, indices)
    tensor[tuple(index[inside] for index in indices)] = stored[inside]
