"""Adds the user's own code to a call: its lambdas, and a writer from outside the package."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from dist_gemm import lazy
from dist_gemm.epilogue import emit
from dist_gemm.epilogue.capture import capture
from dist_gemm.epilogue.program import ROLES, Captures, Closure, Lambdas
from dist_gemm.overlap import overlap
from dist_gemm.problem import Operands, Options
from dist_gemm.validate import check_plain
from dist_gemm.writers import OutputWriter
from dist_gemm.writers.external import ExternalWriter

Lambda = Callable[..., Any] | None


def customise(
    operands: Operands,
    options: tuple[Any, ...],
    writer: OutputWriter | None,
    functions: Sequence[Lambda],
) -> tuple[Operands, tuple[Any, ...], OutputWriter | None]:
    """The first three, as `dispatch.run` takes them. `functions` are in the order of ROLES."""
    is_external = writer is not None and not writer._built_in
    if not is_external and all(function is None for function in functions):
        return operands, options, writer
    check_plain("a", operands.a)
    partial, epilogue, store = closures = [
        None if function is None else _resolved(capture(role, function, operands.a.device))
        for role, function in zip(ROLES, functions, strict=True)
    ]
    if (store or is_external) and operands.out is not None:
        cause = "store" if store else type(writer).__name__
        raise ValueError(f"out cannot be given with {cause}, which stores the values itself")
    if store and is_external:
        raise ValueError(
            f"store cannot be given with {type(writer).__name__}: both store the values"
        )
    if store or isinstance(operands.out, torch.Tensor):
        _check_overlaps(operands, closures)
    write, fields = None, b""
    if writer is not None and is_external:
        write = writer.write
        writer, fields = ExternalWriter.of(writer)
    packed = (*[emit.pack(closure) if closure else b"" for closure in closures], fields)
    lambdas = Lambdas(
        partial and partial.program,
        epilogue and epilogue.program,
        store and store.program,
        has_result=not (store or is_external),
    )
    captures = Captures(partial, epilogue, store, write, packed)
    return operands._replace(captures=captures), Options(*options)._replace(lambdas=lambdas), writer


def _resolved(closure: Closure) -> Closure:
    if not any(map(lazy.is_lazy, closure.tensors)):
        return closure
    for slot in closure.program.written:
        lazy.check_holds_its_values("a tensor that store assigns to", closure.tensors[slot])
    return closure._replace(tensors=tuple(map(lazy.resolve, closure.tensors)))


def _check_overlaps(operands: Operands, closures: list[Closure | None]) -> None:
    """A kernel writes some tiles before it reads others."""
    store = closures[-1]
    read = [
        (f"a tensor that {role} reads", closure.tensors[slot])
        for role, closure in zip(ROLES, closures, strict=True)
        if closure
        for slot in closure.program.read - closure.program.updated
    ]
    if store is None:
        assert operands.out is not None
        check_plain("out", operands.out)
        target, written = "out", [operands.out]
    else:
        target = "a tensor that store assigns to"
        written = [store.tensors[slot] for slot in store.program.written]
        read += operands.tensors().items()
    for tensor in written:
        for name, other in read:
            check_plain(name, other)
            if other.device == tensor.device and overlap(tensor, other):
                raise ValueError(f"{target} overlaps {name} in memory; give it memory of its own")
