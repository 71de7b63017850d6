"""All that a function's trace can depend on, found without running it.

It follows each name that the code reads, with the attributes read from it. Whatever it does not
know to be a plain value or a pure function ends the search, and such a function is traced anew at
each call.
"""

import builtins
import dis
import functools
import math
from collections.abc import Hashable
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType
from typing import Any

import torch

from dist_gemm.epilogue.lowering import ALIASES, LOWERINGS
from dist_gemm.epilogue.trace import FILLS

_PLAIN = {int, bool, str, type(None), torch.dtype, torch.device}
_TENSORS = (torch.Tensor, torch.nn.Parameter)
_PURE = {id(each) for each in (abs, bool, float, int, len, max, min, pow, range, round, sum, zip)}
_PURE |= {id(each) for each in vars(math).values() if isinstance(each, BuiltinFunctionType)}
_PURE |= {
    id(getattr(module, name))
    for module in (torch, torch.nn.functional, torch.special)
    for name in (*LOWERINGS, *ALIASES, *FILLS, "logsigmoid", "expit")
    if hasattr(module, name)
}
_MOST_VALUES = 256  # beyond this a trace is as quick; it also ends a cycle
_Path = tuple[str, str, tuple[str, ...]]  # a scope, a name in it, and attributes


class _UnknownError(Exception):
    pass


def fingerprint(function: Any) -> tuple[Hashable, list[torch.Tensor]] | None:
    """A key, and the tensors within reach, of which the key holds only the layouts."""
    walk = _Walk()
    try:
        walk.visit(function)
    except (_UnknownError, AttributeError, KeyError, ValueError, RuntimeError):
        return None  # the last four: a name that is not bound, or a tensor without strides
    return tuple(walk.key), walk.tensors


class _Walk:
    def __init__(self) -> None:
        self.key: list[Any] = []
        self.tensors: list[torch.Tensor] = []

    def visit(self, value: Any) -> None:
        kind, note = type(value), self.key.append
        if len(self.key) > _MOST_VALUES:
            raise _UnknownError
        if kind in _PLAIN:
            note((kind, value))
        elif kind is float:
            note(value.hex())  # tells -0.0 from 0.0
        elif kind in _TENSORS and not value.__dict__:
            self.tensors.append(value)
            first = next(i for i, each in enumerate(self.tensors) if each is value)
            note((first, value.shape, value.stride(), value.dtype, value.device))
        elif id(value) in _PURE:
            note(value)
        elif kind is FunctionType:
            self._visit_function(value, None)
        elif kind is MethodType and type(value.__func__) is FunctionType:
            self._visit_function(value.__func__, value.__self__)
        elif kind is functools.partial and not value.__dict__:
            note(kind)
            self.visit((value.func, value.args, value.keywords))
        elif kind in (tuple, list, torch.Size, dict):
            note((kind, len(value)))
            for each in value.items() if kind is dict else value:
                self.visit(each)
        else:
            raise _UnknownError

    def _visit_function(self, function: FunctionType, owner: Any) -> None:
        code = function.__code__
        paths = _paths(code, owner is not None)
        if paths is None or function.__dict__:
            raise _UnknownError
        self.key.append((code, owner is None))
        self.visit(function.__defaults__)
        self.visit(function.__kwdefaults__)
        for scope, name, attributes in paths:
            if scope == "global":
                names = function.__globals__
                value = names[name] if name in names else getattr(builtins, name)
            elif scope == "cell":
                value = (function.__closure__ or ())[code.co_freevars.index(name)].cell_contents
            else:
                value = owner
            for attribute in attributes:
                if isinstance(value, torch.Tensor | tuple | list | dict):
                    break  # visited whole
                value = getattr(value, attribute)
            self.visit(value)


@functools.lru_cache(maxsize=1024)
def _paths(code: CodeType, is_method: bool) -> tuple[_Path, ...] | None:
    """What the code reads from outside. None if it has effects, or other ways to read."""
    nested = any(isinstance(constant, CodeType) for constant in code.co_consts)
    if nested or (is_method and not code.co_argcount):
        return None
    owner = code.co_varnames[0] if is_method else None
    paths: list[_Path] = []
    extends = False  # whether the last instruction left the last path's value on the stack
    for instruction in dis.get_instructions(code):
        op, name = instruction.opname, instruction.argval
        if op == "EXTENDED_ARG":
            continue
        if op.startswith(("IMPORT", "DELETE", "STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")):
            return None
        if extends and op in ("LOAD_ATTR", "LOAD_METHOD"):
            paths[-1] = (*paths[-1][:2], (*paths[-1][2], name))
            continue
        extends = True
        if op == "LOAD_GLOBAL":
            paths.append(("global", name, ()))
        elif op == "LOAD_DEREF":
            paths.append(("cell", name, ()))
        elif owner and "FAST" in op and owner in (name if isinstance(name, tuple) else (name,)):
            if "STORE" in op or (isinstance(name, tuple) and name[0] == owner):
                return None
            paths.append(("owner", owner, ()))
        else:
            extends = False
    return tuple(dict.fromkeys(paths))
