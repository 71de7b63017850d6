"""What a lambda computes, apart from the tensors and numbers that it captures."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

ROLES = ("partial_epilogue", "epilogue", "store")
INPUTS = ("value", "row", "col", "local_row", "local_col")
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
DTYPES = (torch.bool, *INTEGERS, torch.bfloat16, torch.float16, torch.float32)


class Node(NamedTuple):
    """One step. `op` is a primitive, "cast", or one of these, with `slot` saying which:

    input: of INPUTS. number: of the captured numbers. load: of the captured tensors, at the
    indices `args`. store: the same, with the value as the last of `args`.
    """

    op: str
    dtype: torch.dtype
    args: tuple[int, ...] = ()  # earlier nodes
    slot: int = 0


@dataclass(frozen=True, eq=False)
class Program:
    """Made by `program_of`, so that equal programs are one object and quick to compare."""

    nodes: tuple[Node, ...]
    tensors: tuple[tuple[torch.dtype, int], ...]  # each one's dtype and number of dimensions
    result: int | None  # None for a `store`

    @functools.cached_property
    def numbers(self) -> tuple[torch.dtype, ...]:
        return tuple(node.dtype for node in self.nodes if node.op == "number")

    @functools.cached_property
    def written(self) -> frozenset[int]:
        return frozenset(node.slot for node in self.nodes if node.op == "store")

    @functools.cached_property
    def read(self) -> frozenset[int]:
        return frozenset(node.slot for node in self.nodes if node.op == "load")

    @functools.cached_property
    def updated(self) -> frozenset[int]:
        """The tensors that it reads only where it stores, as in `dst[row, col] += value`."""
        places = {(n.slot, n.args[:-1]) for n in self.nodes if n.op == "store"}
        places |= {(n.slot, n.args) for n in self.nodes if n.op == "load"}
        slots = [slot for slot, _ in places]
        return frozenset(slot for slot in self.written if slots.count(slot) == 1)


program_of = functools.cache(Program)


class Closure(NamedTuple):
    """A program with one call's captures."""

    program: Program
    tensors: tuple[torch.Tensor, ...]
    numbers: tuple[float, ...]


class Lambdas(NamedTuple):
    """The part of a call's lambdas that decides its kernel."""

    partial_epilogue: Program | None
    epilogue: Program | None
    store: Program | None
    has_result: bool  # not with a `store`, nor with a writer of the user's


class Captures(NamedTuple):
    """The part that may change from call to call."""

    partial_epilogue: Closure | None
    epilogue: Closure | None
    store: Closure | None
    write: Callable[[torch.Tensor], None] | None  # a user's writer, for the portable backend
    packed: tuple[bytes, ...]  # the same four as kernel arguments
