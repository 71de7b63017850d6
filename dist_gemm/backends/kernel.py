"""Runs a plan on our kernels. A repeated call only looks up its arguments and launches."""

import ctypes
import functools
import math
import operator
from collections.abc import Callable

import torch

from dist_gemm.backends import chips, pad
from dist_gemm.backends.gpu import Gpu, KernelLaunch, Status
from dist_gemm.comm.workspace import Workspace
from dist_gemm.epilogue.program import ROLES
from dist_gemm.jit.arguments import Captured, Number, Pointer, TensorMap, pack
from dist_gemm.matrices import Matrix
from dist_gemm.plan import KernelPlan
from dist_gemm.problem import Extras, Operands

# What fills a launch's holes, in the order of a call's `values`.
_ADDRESSES = ("a", "b", "out", "scratch", "claims", "bias", "residual", "gathered")
_ALPHA = ("alpha_on_device", "alpha")
_CAPTURES = (*ROLES, "writer")
_Values = tuple[float | bytes, ...]
# In the whole process. A model's step has a set of addresses for each of its matmuls.
MOST_ARGUMENT_SETS = 8192  # of about 3 KB
_arguments = functools.lru_cache(MOST_ARGUMENT_SETS)(operator.call)
_encoded = functools.lru_cache(MOST_ARGUMENT_SETS)(operator.call)


class KernelCall:
    """A plan, compiled and bound to a GPU and a workspace."""

    def __init__(
        self,
        plan: KernelPlan,
        gpu: Gpu,
        status: Status,
        workspace: Workspace | None,
        timeout: float,
    ) -> None:
        self.plan, problem = plan, plan.problem
        names = *_ADDRESSES, *_ALPHA, *(_CAPTURES if problem.lambdas else ()), *Extras._fields
        self._steps = [
            bind(step, gpu, names) if isinstance(step, KernelLaunch) else _ignore_values(step)
            for step in chips.steps(plan, status, workspace, timeout)
        ]
        padding = pad.launch_of(plan)
        self._pad = padding and bind(padding, gpu, pad.ADDRESSES)
        self._padded = tuple(pad.factors(plan))
        self._copies = any(matrix and matrix.copied for matrix in vars(plan.matrices).values())
        shape = problem.result_shape if problem.has_result else (0,)
        self._new_result = _allocator(shape, problem.out_dtype, problem.device)
        self._new_scratch = _allocator((chips.scratch_bytes(plan),), torch.uint8, problem.device)
        self._has_scratch = chips.scratch_bytes(plan) > 0
        self._claims = gpu.claims if plan.tiling.seated_on else None
        self._is_direct = problem.has_result and not self._copies

    def __call__(self, operands: Operands, stream: int) -> torch.Tensor | None:
        result = self._new_result() if operands.out is None else operands.out
        if self._is_direct and type(operands.alpha) is float:
            self.launch(operands, result, stream)
            return result
        operands, target = self._stand_ins(operands, result, stream)
        self.launch(operands, target, stream)
        if not self.plan.problem.has_result:
            return None
        return result if target is result else result.copy_(target.reshape(result.shape))

    def _stand_ins(
        self, operands: Operands, result: torch.Tensor, stream: int
    ) -> tuple[Operands, torch.Tensor]:
        """The operands and the result, with buffers for those that the kernel cannot reach."""
        matrices, (a, b, alpha, _, residual, *_) = self.plan.matrices, operands
        if matrices.a.copied:
            a = matrices.a.allocate(a.device) if "a" in self._padded else _copy(a, matrices.a)
        if matrices.b.copied:
            b = matrices.b.allocate(b.device) if "b" in self._padded else _copy(b.mT, matrices.b)
        if residual is not None and matrices.residual and matrices.residual.copied:
            residual = _copy(residual, matrices.residual)
        if extras := operands.extras:
            for name, matrix in ("a_scale", matrices.a_scale), ("b_scale", matrices.b_scale):
                if matrix and matrix.copied:
                    extras = extras._replace(**{name: _copy(getattr(extras, name), matrix)})
        if isinstance(alpha, torch.Tensor) and (alpha.device == a.device or alpha.numel() > 1):
            alpha = alpha.to(a.device, torch.float32).contiguous()
        else:
            alpha = float(alpha)
        target = matrices.out.allocate(a.device) if matrices.out.copied else result
        if self._pad:
            self._pad(tuple([each.data_ptr() for each in (operands.a, operands.b, a, b)]), stream)
        return operands._replace(a=a, b=b, alpha=alpha, residual=residual, extras=extras), target

    def launch(self, operands: Operands, target: torch.Tensor, stream: int) -> None:
        a, b, alpha, bias, residual = operands[:5]
        captures = operands.captures
        scratch = self._new_scratch() if self._has_scratch else None
        values: _Values = (
            a.data_ptr(),
            b.data_ptr(),
            target.data_ptr(),
            0 if scratch is None else scratch.data_ptr(),
            0 if self._claims is None else self._claims(stream),
            0 if bias is None else bias.data_ptr(),
            0 if residual is None else residual.data_ptr(),
            0 if operands.gathered is None else operands.gathered.data_ptr(),
            *((0, alpha) if isinstance(alpha, float) else (alpha.data_ptr(), 1.0)),
        )
        if captures is not None:
            values += captures.packed
        if operands.extras is not None:
            values += tuple([0 if each is None else each.data_ptr() for each in operands.extras])
        for step in self._steps:
            step(values, stream)


def values_of(addresses: dict[str, int]) -> _Values:
    """For a bound launch that needs only some addresses."""
    return tuple([addresses.get(name, 0) for name in _ADDRESSES])


def _allocator(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Callable[[], torch.Tensor]:
    """Of contiguous tensors. `device` must be the current one when it is called."""
    # What torch.compile's own code calls. It takes a third of the time.
    quick = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
    if quick is None or device.type != "cuda":
        return functools.partial(torch.empty, shape, dtype=dtype, device=device)
    strides = tuple(math.prod(max(1, n) for n in shape[i + 1 :]) for i in range(len(shape)))
    return functools.partial(quick, tuple(map(int, shape)), strides, dtype)


def _copy(tensor: torch.Tensor, buffer: Matrix) -> torch.Tensor:
    copy = buffer.allocate(tensor.device)
    if tensor.itemsize == 1:  # torch has few kernels for some of these dtypes
        copy, tensor = copy.view(torch.uint8), tensor.view(torch.uint8)
    if tensor.numel() == 0:
        return copy.zero_()
    copy.view(tensor.shape).copy_(tensor)
    return copy


def _ignore_values(step: Callable[[int], None]) -> Callable[[_Values, int], None]:
    return lambda _, stream: step(stream)


def bind(
    launch: KernelLaunch, gpu: Gpu, names: tuple[str, ...] = _ADDRESSES
) -> Callable[[_Values, int], None]:
    """The result launches with values in the order of `names`, on a stream."""
    launcher = gpu.launcher(launch.source, launch.geometry)
    packed = pack(launch.arguments)
    size, fixed = len(packed.data), bytearray(packed.data + bytes(8))
    fillers: list[tuple[int, int, Callable[..., bytes]]] = []
    encoders: dict[TensorMap, Callable[[int], bytes]] = {}  # so that equal maps are encoded once
    for offset, hole in packed.holes:
        if isinstance(hole, Pointer):
            fillers.append((offset, names.index(hole.name), _pointer_bytes))
        elif isinstance(hole, Number):
            fillers.append((offset, names.index(hole.name), _float_bytes))
        elif isinstance(hole, Captured):
            fillers.append((offset, names.index(hole.name), bytes))
        elif isinstance(hole.start, Pointer):
            encode = encoders.setdefault(hole, functools.partial(gpu.encode, hole))
            encoder = functools.partial(_encoded, encode)
            fillers.append((offset, names.index(hole.start.name), encoder))
        else:
            fixed[offset : offset + 128] = gpu.encode(hole, hole.start)
    buffer_type = ctypes.c_char * len(fixed)

    # Each set of values has bytes of its own, so threads can launch at the same time.
    def fill_in(values: _Values) -> tuple[int, object]:
        data = fixed.copy()
        for offset, index, fill in fillers:
            filling = fill(values[index])
            data[offset : offset + len(filling)] = filling
        buffer = buffer_type.from_buffer(data)
        address = ctypes.addressof(buffer)
        data[size:] = _pointer_bytes(address)
        return address + size, buffer

    def step(values: _Values, stream: int) -> None:
        pointer, _keep_alive = _arguments(fill_in, values)
        launcher(pointer, stream)

    return step


def _pointer_bytes(address: int) -> bytes:
    return address.to_bytes(8, "little")


def _float_bytes(value: float) -> bytes:
    return bytes(ctypes.c_float(value))
