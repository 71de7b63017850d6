"""A program as a C++ struct, and a call's captures as that struct's bytes."""

import functools
import struct

import torch

from dist_gemm.epilogue.primitives import PRIMITIVES
from dist_gemm.epilogue.program import INPUTS, Closure, Node, Program

_TYPES = {
    torch.bool: "bool",
    torch.uint8: "u8",
    torch.int8: "signed char",
    torch.int16: "short",
    torch.int32: "int",
    torch.int64: "i64",
    torch.bfloat16: "bf16",
    torch.float16: "f16",
    torch.float32: "float",
}


def definition(name: str, program: Program) -> str:
    """A lambda as csrc/lambdas/lambda.cuh describes it."""
    members = [
        f"Captured<{_TYPES[dtype]}, {dims}> tensor{slot};"
        for slot, (dtype, dims) in enumerate(program.tensors)
    ]
    members += [f"{_TYPES[dtype]} number{slot};" for slot, dtype in enumerate(program.numbers)]
    body = [_statement(index, node) for index, node in enumerate(program.nodes)]
    body.append("return value;" if program.result is None else f"return x{program.result};")
    lines = [
        f"static constexpr int instructions = {length(program)};",
        *(members or ["u64 unused;"]),
        "DG_DEVICE float operator()(float value, const Place& at, bool sound = true) const {",
        *(f"  {line}" for line in body),
        "}",
    ]
    return f"struct alignas(8) {name} {{\n" + "".join(f"  {line}\n" for line in lines) + "};\n"


def size_of(program: Program) -> int:
    return _layout(program).size


def pack(closure: Closure) -> bytes:
    fields: list[float] = []
    for tensor in closure.tensors:
        fields += (tensor.data_ptr(), *tensor.shape, *tensor.stride())
    return _layout(closure.program).pack(*fields, *closure.numbers)


@functools.cache
def _layout(program: Program) -> struct.Struct:
    tensors = "".join("P" + "qq" * dims for _, dims in program.tensors)
    numbers = "".join("f" if dtype.is_floating_point else "q" for dtype in program.numbers)
    return struct.Struct(f"@{tensors + numbers or 'x'}0q")


def _statement(index: int, node: Node) -> str:
    args = [f"x{arg}" for arg in node.args]
    if node.op == "store":
        return f"tensor{node.slot}.store({', '.join([args[-1], 'sound', *args[:-1]])});"
    if node.op == "input":
        expression = f"u32(at.{INPUTS[node.slot]})" if node.slot else "value"
    elif node.op == "number":
        expression = f"number{node.slot}"
    elif node.op == "load":
        expression = f"tensor{node.slot}.load({', '.join(args)})"
    elif node.op == "cast":
        expression = f"fn::cast<{_TYPES[node.dtype]}>({args[0]})"
    else:
        expression = f"fn::{node.op}({', '.join(args)})"
    held = "float" if node.dtype.is_floating_point else _TYPES[node.dtype]
    return f"[[maybe_unused]] const {held} x{index} = {expression};"


def length(program: Program) -> int:
    return max(1, sum(map(_instructions, program.nodes)))


def _instructions(node: Node) -> int:
    if node.op in ("load", "store"):
        return 12 * len(node.args)
    if node.op in PRIMITIVES:
        return PRIMITIVES[node.op].instructions * (2 if node.dtype == torch.int64 else 1)
    return int(node.op == "cast")
