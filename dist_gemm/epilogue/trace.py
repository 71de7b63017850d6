"""Runs a lambda on stand-ins under a torch function mode, and records what it does.

Each operation also runs for real, on one-element CPU tensors, so torch itself checks the arguments
and gives the result's dtype. One that involves no stand-in is ordinary torch code, and just runs.
make_fx would give the same graph, but takes seconds to import and milliseconds for each trace.
"""

import inspect
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from dist_gemm.epilogue.graph import Graph, Value
from dist_gemm.epilogue.lowering import ALIASES, COMPARISONS, LOWERINGS, PREDICATES
from dist_gemm.epilogue.program import DTYPES, INPUTS, Closure
from dist_gemm.validate import check_plain

CASTS = {"to", "type", "type_as", "float", "half", "bfloat16", "double", "long", "int", "short"}
CASTS |= {"char", "byte", "bool", "clone", "contiguous", "detach", "positive", "pos"}
FILLS = {"zeros_like": 0, "ones_like": 1, "full_like": None}
_READS = {
    "__bool__",
    "__int__",
    "__float__",
    "__index__",
    "__contains__",
    "item",
    "tolist",
    "numpy",
}
_OF_DTYPE = {"dtype", "is_floating_point"}
_OF_LAYOUT = {*_OF_DTYPE, "device", "shape", "size", "dim", "ndim", "stride", "numel", "__len__"}
_MOST_NODES = 1000  # keeps the captures within a kernel's arguments


class Trace(NamedTuple):
    closure: Closure
    read_values: bool  # so the trace depends on more than the captured tensors' layouts


class _Indexed(NamedTuple):
    """A captured tensor with its first few indices."""

    tensor: torch.Tensor
    indices: tuple[Value, ...]


def trace(role: str, function: Callable[..., Any], device: torch.device) -> Trace:
    """`role` is the argument that `function` was given as."""
    tracer = _Tracer(role, device)
    inputs = [tracer.input(slot) for slot in range(_count_inputs(role, function))]
    with tracer:
        returned = function(*inputs)
    return Trace(tracer.close(returned), tracer.read_values)


def _count_inputs(role: str, function: Callable[..., Any]) -> int:
    """Five only where it asks for five: a parameter with a default holds a capture."""
    wanted = "(value, row, col)"
    if role != "partial_epilogue":
        wanted += " or (value, row, col, local_row, local_col)"
    if not callable(function):
        raise TypeError(f"{role} must be a function of {wanted}, got {type(function).__name__}")
    if isinstance(function, torch.nn.Module):
        function = function.forward
    try:
        signature = inspect.signature(function)
    except ValueError:
        raise TypeError(f"{role} must be a function of {wanted}, got {function!r}") from None
    counts = [3] if role == "partial_epilogue" else [3, 5]
    if list(signature.parameters)[3:5] == list(INPUTS[3:]):
        counts.reverse()
    for count in counts:
        try:
            signature.bind(*INPUTS[:count])
        except TypeError:
            continue
        return count
    raise TypeError(f"{role} must be a function of {wanted}, but it takes {signature}")


class _Tracer(TorchFunctionMode):
    def __init__(self, role: str, device: torch.device) -> None:
        super().__init__()
        self.role, self.device, self.graph = role, device, Graph()
        self.read_values = False
        # By id. Each entry keeps its stand-in alive, and so its id.
        self._meanings: dict[int, tuple[torch.Tensor, Value | _Indexed]] = {}

    def input(self, slot: int) -> torch.Tensor:
        return self._stand_in(
            self.graph.add("input", torch.int64 if slot else torch.float32, slot=slot)
        )

    def close(self, returned: Any) -> Closure:
        result = None
        if self.role != "store":
            if not isinstance(returned, torch.Tensor | numbers.Real):
                given = type(returned).__name__
                raise TypeError(f"{self.role} must return a tensor or a number, got {given}")
            result = self._value(returned, torch.float32)
        elif not any(node.op == "store" for node in self.graph.nodes):
            raise self._error("stores nothing; assign to a tensor, as in dst[col, row] = value")
        if len(self.graph.nodes) > _MOST_NODES:
            raise self._error(
                f"has {len(self.graph.nodes)} steps; at most {_MOST_NODES} can be fused"
            )
        return self.graph.close(result)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", repr(func))
        if name == "__get__":
            name = func.__self__.__name__
        if not self._is_traced((args, tuple(kwargs.values()))):
            if name == "__setitem__" and self.role == "store":
                raise self._error("assigns something that depends on none of its arguments")
            self.read_values |= name not in _OF_LAYOUT
            return func(*args, **kwargs)
        if name in _OF_DTYPE:
            return func(*args, **kwargs)
        if name == "device":
            return self.device
        if name in _READS:
            raise self._error(
                f"branches on a traced value, or makes a Python number of it ({name}); use "
                "torch.where for `if`, & and | for `and` and `or`, and torch's functions for math's"
            )
        if name == "__getitem__":
            return self._load(self._index(*args))
        if name == "__setitem__":
            return self._store(self._index(*args[:2]), args[2])
        if name == "index_put_" and not kwargs.get("accumulate", any(args[3:])):
            return self._store(self._index(args[0], tuple(args[1])), args[2])
        return self._compute(func, name, args, kwargs)

    def _compute(self, func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        op, reflected = _canonical(name)
        reduces = name in ("max", "min") and not any(
            isinstance(other, torch.Tensor) for other in (*args[1:], kwargs.get("other"))
        )
        if reduces or not (op in LOWERINGS or op in CASTS or op in FILLS):
            raise self._error(
                f"uses {name}, which cannot be fused; see docs/lambdas.md for what can"
            )
        if kwargs.pop("out", None) is not None:
            raise self._error(f"uses {name} with out=, which cannot be fused")
        samples = [self._sample(arg) for arg in args]
        named_samples = {key: self._sample(arg) for key, arg in kwargs.items()}
        result = func(*samples, **named_samples)
        if result.dtype not in DTYPES:
            raise self._error(f"uses {name} to make {result.dtype}, which cannot be fused")
        if op in CASTS:
            value = self._value(args[0], result.dtype)
        elif op in FILLS:
            value = self._value([*args, kwargs.get("fill_value", FILLS[op])][1], result.dtype)
        else:
            dtype = result.dtype
            if op in COMPARISONS:
                dtype = torch.result_type(*samples, *named_samples.values())
            elif op in PREDICATES:
                dtype = samples[0].dtype
            operands = list(reversed(args) if reflected else args)
            if op == "where" and func is not torch.Tensor.where and len(args) > 1:
                operands[:2] = operands[1], operands[0]
            value = self._lower(name, op, dtype, operands, kwargs).to(result.dtype)
        if samples and result is samples[0]:  # in place, or a cast that changes nothing
            if result is not args[0] and op not in CASTS:
                raise self._error(f"uses {name} to change a captured tensor, which cannot be fused")
        elif op == "detach":
            return args[0]
        self._meanings[id(result)] = result.fill_(1), value  # no later division is by zero
        return result

    def _lower(
        self, name: str, op: str, dtype: torch.dtype, args: list[Any], kwargs: dict[str, Any]
    ) -> Value:
        """As torch on a GPU: tensors are cast to `dtype`, and 16-bit floats computed in fp32."""
        wide = torch.float32 if dtype.is_floating_point else dtype

        def operand(arg: Any) -> Any:
            if isinstance(arg, torch.Tensor) or op in COMPARISONS:
                return self._value(arg, dtype).to(wide)
            return arg

        kwargs = {key: operand(arg) for key, arg in kwargs.items() if key != "inplace"}
        args = [operand(arg) for arg in args]
        if op == "where" and "input" in kwargs and args:
            args.insert(0, kwargs.pop("input"))
        if args and not isinstance(args[0], Value):
            args[0] = self.graph.number(args[0], wide)
        if op == "nan_to_num":
            if not dtype.is_floating_point:
                return args[0]
            limits = {
                "nan": 0.0,
                "posinf": torch.finfo(dtype).max,
                "neginf": torch.finfo(dtype).min,
            }
            given = dict(zip(limits, args[1:], strict=False)) | kwargs
            args, kwargs = args[:1], limits | {k: v for k, v in given.items() if v is not None}
        try:
            return LOWERINGS[op](*args, **kwargs)
        except (TypeError, AttributeError):
            form = ", ".join([f"{len(args)} positional arguments", *kwargs])
            raise self._error(f"uses {name} in a form that cannot be fused ({form})") from None

    def _index(self, tensor: torch.Tensor, key: Any) -> _Indexed:
        start = self._meanings[id(tensor)][1] if id(tensor) in self._meanings else None
        if isinstance(start, Value):
            raise self._error("indexes a traced value, which stands for one element")
        tensor, indices = start or (self._captured(tensor), ())
        for index in key if isinstance(key, tuple) else (key,):
            is_tensor = isinstance(index, torch.Tensor)
            if is_tensor and index.dtype in (torch.int32, torch.int64):
                indices += (self._value(index, torch.int64),)
            elif isinstance(index, numbers.Integral) and not isinstance(index, bool):
                indices += (self.graph.number(index, torch.int64),)
            else:
                given = index.dtype if is_tensor else type(index).__name__
                raise self._error(f"indexes a tensor with {given}; an index must be int32 or int64")
        if len(indices) > tensor.dim():
            raise self._miscounted(_Indexed(tensor, indices))
        return _Indexed(tensor, indices)

    def _load(self, place: _Indexed) -> torch.Tensor:
        tensor, indices = place
        if len(indices) < tensor.dim():
            return self._stand_in(place)
        slot = self.graph.slot_of(tensor)
        return self._stand_in(self.graph.add("load", tensor.dtype, *indices, slot=slot))

    def _store(self, place: _Indexed, stored: Any) -> None:
        if self.role != "store":
            raise self._error("assigns to a tensor, which only `store` may do")
        tensor, indices = place
        if len(indices) < tensor.dim():
            raise self._miscounted(place)
        value = self._value(stored, tensor.dtype)
        self.graph.add("store", tensor.dtype, *indices, value, slot=self.graph.slot_of(tensor))

    def _value(self, operand: Any, dtype: torch.dtype) -> Value:
        if not isinstance(operand, torch.Tensor):
            return self.graph.number(operand, dtype)
        if id(operand) in self._meanings:
            meaning = self._meanings[id(operand)][1]
            if isinstance(meaning, _Indexed):
                raise self._miscounted(meaning)
            return meaning.to(dtype)
        if operand.dim() == 0 and operand.is_cpu and self.device.type != "cpu":
            self.read_values = True  # torch takes such a tensor as a number, too
            return self.graph.number(self._captured(operand, operand.device).item(), dtype)
        if self._captured(operand).numel() != 1:
            raise self._miscounted(_Indexed(operand, ()))
        zeros = [self.graph.number(0, torch.int64) for _ in operand.shape]
        slot = self.graph.slot_of(operand)
        return self.graph.add("load", operand.dtype, *zeros, slot=slot).to(dtype)

    def _captured(self, tensor: torch.Tensor, device: torch.device | None = None) -> torch.Tensor:
        if tensor.device != (device or self.device):
            raise self._error(f"captures a tensor on {tensor.device}, but a is on {self.device}")
        check_plain(f"a tensor that {self.role} captures", tensor)
        if tensor.dtype not in DTYPES:
            raise self._error(f"captures a tensor of {tensor.dtype}, which cannot be fused")
        if device:  # the others are checked at each call
            check_needs_no_gradient(self.role, tensor)
        return tensor

    def _sample(self, arg: Any) -> Any:
        """What torch gets in place of `arg`."""
        if isinstance(arg, torch.Tensor) and id(arg) not in self._meanings:
            return torch.ones((1,)[: arg.dim()], dtype=arg.dtype, device="cpu")
        return "cpu" if isinstance(arg, torch.device) and arg == self.device else arg

    def _stand_in(self, meaning: Value | _Indexed) -> torch.Tensor:
        dtype = meaning.dtype if isinstance(meaning, Value) else meaning.tensor.dtype
        tensor = torch.ones(1, dtype=dtype, device="cpu")
        self._meanings[id(tensor)] = tensor, meaning
        return tensor

    def _is_traced(self, arg: Any) -> bool:
        if isinstance(arg, tuple | list):
            return any(map(self._is_traced, arg))
        if isinstance(arg, slice):
            return self._is_traced((arg.start, arg.stop, arg.step))
        return id(arg) in self._meanings

    def _miscounted(self, place: _Indexed) -> ValueError:
        return self._error(
            f"uses a captured tensor of shape {list(place.tensor.shape)} with {len(place.indices)} "
            "indices; give one for each dimension, as in bias[col] or gate[row, col]"
        )

    def _error(self, cause: str) -> ValueError:
        return ValueError(f"{self.role} {cause}")


def check_needs_no_gradient(role: str, tensor: torch.Tensor) -> None:
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            f"{role} captures a tensor that requires a gradient, which a lambda cannot give; call "
            "under torch.no_grad() or torch.inference_mode(), or capture its .detach()"
        )


def _canonical(name: str) -> tuple[str, bool]:
    """An operation's name among the lowerings, and whether its operands come in reverse."""
    bare = name.strip("_")
    if name == "rsub":
        return "sub", True
    if name.startswith(("__r", "__i")) and ALIASES.get(bare, bare) not in LOWERINGS:
        return ALIASES.get(bare[1:], bare[1:]), bare[0] == "r"
    return ALIASES.get(bare, bare), False
