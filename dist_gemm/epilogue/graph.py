"""A program under construction."""

import ctypes
from dataclasses import dataclass
from typing import Any

import torch

from dist_gemm.epilogue.primitives import PRIMITIVES
from dist_gemm.epilogue.program import Closure, Node, program_of


class Graph:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.tensors: list[torch.Tensor] = []
        self._numbers: list[float] = []

    def add(self, op: str, dtype: torch.dtype, *args: "Value", slot: int = 0) -> "Value":
        self.nodes.append(Node(op, dtype, tuple(arg.node for arg in args), slot))
        return Value(self, len(self.nodes) - 1, dtype)

    def number(self, number: Any, dtype: torch.dtype) -> "Value":
        """Every number is an argument of the kernel: a trace cannot tell which ones may change."""
        if dtype.is_floating_point:
            held, number = torch.float32, ctypes.c_float(float(number)).value
        else:
            number = bool(number) if dtype == torch.bool else int(number)
            held, number = torch.int64, ctypes.c_int64(number).value
        self._numbers.append(number)
        return self.add("number", held, slot=len(self._numbers) - 1).to(dtype)

    def slot_of(self, tensor: torch.Tensor) -> int:
        for slot, known in enumerate(self.tensors):
            if known is tensor:
                return slot
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def close(self, result: "Value | None") -> Closure:
        kinds = tuple((tensor.dtype, tensor.dim()) for tensor in self.tensors)
        program = program_of(tuple(self.nodes), kinds, result and result.node)
        return Closure(program, tuple(self.tensors), tuple(self._numbers))


@dataclass(frozen=True, eq=False)
class Value:
    graph: Graph
    node: int
    dtype: torch.dtype

    def to(self, dtype: torch.dtype) -> "Value":
        return self if dtype == self.dtype else self.graph.add("cast", dtype, self)

    def like(self, other: Any) -> "Value":
        """A value or a number, in this one's dtype."""
        if isinstance(other, Value):
            return other.to(self.dtype)
        return self.graph.number(other, self.dtype)

    def apply(self, op: str, *others: Any) -> "Value":
        dtype = torch.bool if PRIMITIVES[op].is_test else self.dtype
        return self.graph.add(op, dtype, self, *map(self.like, others))

    def where(self, condition: "Value", other: Any) -> "Value":
        return self.graph.add("where", self.dtype, condition.to(torch.bool), self, self.like(other))

    def __add__(self, other: Any) -> "Value":
        return self.apply("add", other)

    def __sub__(self, other: Any) -> "Value":
        return self.apply("sub", other)

    def __mul__(self, other: Any) -> "Value":
        return self.apply("mul", other)

    def __truediv__(self, other: Any) -> "Value":
        return self.apply("div", other)

    def __neg__(self) -> "Value":
        return self.apply("neg")

    def __gt__(self, other: Any) -> "Value":
        return self.apply("gt", other)

    def __lt__(self, other: Any) -> "Value":
        return self.apply("lt", other)
