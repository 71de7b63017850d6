"""A lambda's program and its captures as they are now, with no trace where an earlier one holds."""

from collections.abc import Callable, Hashable
from typing import Any

import torch

from dist_gemm.epilogue.fingerprint import fingerprint
from dist_gemm.epilogue.program import Closure, Program
from dist_gemm.epilogue.trace import check_needs_no_gradient, trace

_MOST_TRACES = 1024
# With the places of the captured tensors among the fingerprint's, so that none is kept alive.
_traces: dict[Hashable, tuple[Program, tuple[int, ...], tuple[float, ...]]] = {}


def capture(role: str, function: Callable[..., Any], device: torch.device) -> Closure:
    """`role` is the argument that `function` was given as."""
    found, reached = fingerprint(function) or (None, [])
    key = role, device, torch.get_default_dtype(), found
    if known := _traces.get(key):
        program, places, numbers = known
        closure = Closure(program, tuple([reached[place] for place in places]), numbers)
    else:
        closure, read_values = trace(role, function, device)
        if found and not read_values:
            _remember(key, closure, reached)
    for tensor in closure.tensors:
        check_needs_no_gradient(role, tensor)
    return closure


def _remember(key: Hashable, closure: Closure, reached: list[torch.Tensor]) -> None:
    place_of = {id(tensor): place for place, tensor in enumerate(reached)}
    if not all(id(tensor) in place_of for tensor in closure.tensors):
        return
    if len(_traces) >= _MOST_TRACES:
        _traces.clear()
    places = tuple(place_of[id(tensor)] for tensor in closure.tensors)
    _traces[key] = closure.program, places, closure.numbers
