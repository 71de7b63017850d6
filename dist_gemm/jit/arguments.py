"""Lays out a kernel's one argument, a nested struct, as the C++ compiler does.

A struct is a dict and an array is a list. An int or a bool is 32 bits, and so is a float. What
changes from call to call is left as a hole, which names the value that fills it.
"""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch


@dataclass(frozen=True)
class Wide:
    """A 64-bit integer or a fixed address."""

    value: int


@dataclass(frozen=True)
class Pointer:
    """The address of the call's tensor of that name; null if there is none."""

    name: str


@dataclass(frozen=True)
class Number:
    """The call's float of that name."""

    name: str


@dataclass(frozen=True)
class Captured:
    """The call's bytes of that name: a struct of what the user's code needs, aligned to 8."""

    name: str
    size: int


@dataclass(frozen=True)
class TensorMap:
    """A TMA descriptor. Triples run from the contiguous dimension out."""

    start: Pointer | int
    dtype: torch.dtype
    extents: tuple[int, int, int]
    strides: tuple[int, int]  # in bytes, of the two outer dimensions
    box: tuple[int, int, int]
    offset: int = 0  # in bytes, from `start`
    swizzled: bool = True  # over 128 bytes


Hole: TypeAlias = Pointer | Number | Captured | TensorMap
Value: TypeAlias = "int | float | Wide | Hole | Mapping[str, Value] | Sequence[Value]"
Struct: TypeAlias = Mapping[str, Value]

_SIZE_AND_ALIGNMENT = {Pointer: (8, 8), Number: (4, 4), TensorMap: (128, 64)}


class Packed(NamedTuple):
    data: bytes
    holes: list[tuple[int, Hole]]  # by offset
    alignment: int


def pack(value: Value) -> Packed:
    if isinstance(value, int):
        return Packed(struct.pack("<i" if value < 0 else "<I", value), [], 4)
    if isinstance(value, float):
        return Packed(struct.pack("<f", value), [], 4)
    if isinstance(value, Wide):
        return Packed(struct.pack("<q" if value.value < 0 else "<Q", value.value), [], 8)
    if isinstance(value, Captured):
        return Packed(bytes(value.size + -value.size % 8), [(0, value)], 8)
    if isinstance(value, Pointer | Number | TensorMap):
        size, alignment = _SIZE_AND_ALIGNMENT[type(value)]
        return Packed(bytes(size), [(0, value)], alignment)
    data, holes, alignment = bytearray(), list[tuple[int, Hole]](), 1
    for member in map(pack, value.values() if isinstance(value, Mapping) else value):
        data += bytes(-len(data) % member.alignment)
        holes += [(len(data) + offset, hole) for offset, hole in member.holes]
        data += member.data
        alignment = max(alignment, member.alignment)
    data += bytes(-len(data) % alignment if data else 1)
    return Packed(bytes(data), holes, alignment)


def divisor(value: int) -> Struct:
    """A `Divisor` of csrc/arithmetic.cuh: exact for every dividend below 2**31."""
    shift = 31 + (value - 1).bit_length()
    return {"value": value, "multiplier": -(-(1 << shift) // value), "shift": shift}
