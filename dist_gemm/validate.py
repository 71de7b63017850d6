"""Checks a call's arguments, before anything is launched or sent."""

import numbers
from collections.abc import Sequence

import torch
from torch.autograd import forward_ad

from dist_gemm.overlap import overlap, overlaps_itself, same_view
from dist_gemm.problem import (
    FLOAT_DTYPES,
    Experts,
    Extras,
    Layout,
    Operands,
    Options,
    Problem,
    Scatter,
)
from dist_gemm.scales import FP8_DTYPES, QUANTISED_DTYPES, describe_scales

_FLOATS = "torch.bfloat16, torch.float16 or torch.float32"
_FACTOR_DTYPES = (*FLOAT_DTYPES, *QUANTISED_DTYPES)
_EXTRAS_DTYPES = {
    "offsets": (torch.int32,),
    "combine's rows": (torch.int32, torch.int64),
    "combine's weights": FLOAT_DTYPES,
}
_UNWRAP = {"DTensor": "its .to_local()", "AsyncCollectiveTensor": "its .wait()"}


def describe(operands: Operands, options: Options, rank: int = 0, world_size: int = 1) -> Problem:
    """The Problem of a call. Makes every check that holds for all calls with these layouts."""
    a, b, alpha, bias, residual, out, _, extras, _ = operands
    extras = extras or Extras()
    _check_tensor("a", a, a, _FACTOR_DTYPES)
    _check_tensor("b", b, a, _FACTOR_DTYPES)
    for name, tensor in ("bias", bias), ("residual", residual), ("out", out):
        if tensor is not None:
            _check_tensor(name, tensor, a)
    for name, tensor in extras.by_name().items():
        _check_tensor(name, tensor, a, _EXTRAS_DTYPES.get(name))
    _check_factors(a, b, grouped=extras.offsets is not None)
    experts = _experts(b, alpha, extras)
    _check_alpha(alpha, a.device, experts)
    out_dtype = _out_dtype(options.out_dtype, a, out)
    scatter = _scatter(options, a.dim(), out_dtype, rank, world_size)
    problem = Problem(
        device=a.device,
        a=Layout.of(a),
        b=Layout.of(b),
        bias=None if bias is None else Layout.of(bias),
        residual=None if residual is None else Layout.of(residual),
        out=None if out is None else Layout.of(out),
        out_dtype=out_dtype,
        scatter=scatter if world_size > 1 else None,
        lambdas=options.lambdas,
        scales=describe_scales(a, b, extras.a_scale, extras.b_scale),
        experts=experts,
    )
    meaning = "one value for each of b's columns"
    if experts:
        meaning += f", or {[experts.count, problem.n]} for each expert's"
    if not (experts and bias is not None and bias.shape == (experts.count, problem.n)):
        _check_shape("bias", bias, (problem.n,), meaning)
    meaning = "that of the product"
    if world_size > 1 and not options.to_all:
        meaning = (
            f"rank {rank}'s shard of the {list(problem.product_shape)} product along "
            f"dimension {scatter.dim} (see dist_gemm.shard_range)"
        )
    _check_shape("residual", residual, problem.result_shape, meaning)
    _check_shape("out", out, problem.result_shape, meaning)
    if out is not None and overlaps_itself(out):
        raise ValueError(
            f"out overlaps itself (shape {list(out.shape)}, strides {list(out.stride())}), as an "
            "expanded tensor does; pass one whose elements each have their own memory"
        )
    return problem


def check_call(operands: Operands) -> None:
    """The checks that depend on the tensors themselves. `describe` must have passed.

    A call whose `a`, `b`, `bias` or `residual` needs a gradient has gone to recorded/ instead.
    """
    a, b, alpha, bias, residual, out, _, extras, _ = operands
    if (
        (out is not None and out.requires_grad)
        or (type(alpha) is not float and getattr(alpha, "requires_grad", False))
        or (extras is not None and any(x is not None and x.requires_grad for x in extras))
    ) and torch.is_grad_enabled():
        name = next(name for name, tensor in operands.tensors().items() if tensor.requires_grad)
        raise ValueError(
            f"{name} requires a gradient, which dist_gemm cannot give; call it under "
            f"torch.no_grad() or torch.inference_mode(), or pass {name}.detach()"
        )
    if forward_ad._current_level >= 0:
        _check_no_tangent(operands)
    if out is None:
        return
    others = extras.by_name().items() if extras else ()
    for name, tensor in ("a", a), ("b", b), ("bias", bias), ("alpha", alpha), *others:
        if isinstance(tensor, torch.Tensor) and overlap(out, tensor):
            raise ValueError(f"out overlaps {name} in memory; pass an out with memory of its own")
    if residual is None or residual is out:
        return
    if overlap(out, residual) and not same_view(out, residual):
        raise ValueError(
            "out overlaps residual in memory; they must be the very same view, or be disjoint"
        )


def _check_no_tangent(operands: Operands) -> None:
    for name, tensor in operands.tensors().items():
        if forward_ad.unpack_dual(tensor).tangent is not None:
            raise ValueError(
                f"{name} has a tangent, but there is no forward-mode derivative; use backward()"
            )


def _check_tensor(
    name: str, tensor: object, a: torch.Tensor, dtypes: Sequence[torch.dtype] | None = FLOAT_DTYPES
) -> None:
    check_plain(name, tensor)
    assert isinstance(tensor, torch.Tensor)
    if dtypes and tensor.dtype not in dtypes:
        choices = " or ".join(", ".join(map(str, dtypes)).rsplit(", ", 1))
        raise TypeError(f"{name} must have dtype {choices}, got {tensor.dtype}")
    if tensor.device != a.device:
        raise ValueError(f"{name} must be on a's device, {a.device}, but is on {tensor.device}")


def check_plain(name: str, tensor: object) -> None:
    """Only a tensor with an address and strides of its own can go to a kernel."""
    kind = type(tensor)
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {kind.__name__}")
    if tensor.is_nested or tensor.layout != torch.strided:
        given = "a nested tensor" if tensor.is_nested else f"layout {tensor.layout}"
        raise TypeError(f"{name} must be a dense, strided tensor, got {given}")
    if torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python):
        remedy = _UNWRAP.get(kind.__name__, "the plain tensor that it wraps")
        raise TypeError(f"{name} must be a plain torch.Tensor, got {kind.__name__}; pass {remedy}")
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        raise TypeError(
            f"{name} comes from a torch.func transform, such as vmap or grad, which dist_gemm does "
            "not support; use leading dimensions, or backward()"
        )
    if torch.jit.is_tracing():  # a trace would record neither our kernels nor what peers send
        raise TypeError(f"{name} is in torch.jit.trace; use torch.compile or torch.export instead")
    if tensor.is_meta:
        raise ValueError(f"{name} is on the meta device, and has no values; move it to a real one")
    if tensor.numel() and not tensor.data_ptr() and not tensor._is_zerotensor():
        raise ValueError(f"{name} has no memory: its storage has been freed, as by FSDP's reshard")


def _check_factors(a: torch.Tensor, b: torch.Tensor, grouped: bool) -> None:
    if a.dtype != b.dtype and not (a.dtype in FP8_DTYPES and b.dtype in FP8_DTYPES):
        raise TypeError(f"a and b must have the same dtype, got {a.dtype} and {b.dtype}")
    shapes = f"a is {list(a.shape)} and b is {list(b.shape)}"
    if a.dim() == 0:
        raise ValueError(f"a must be [..., K], but {shapes}")
    if grouped and (a.dim() != 2 or b.dim() != 3 or len(b) == 0):
        raise ValueError(
            f"with offsets, a must be [M, K] and b must be [E, K, N] with E > 0, but {shapes}"
        )
    if b.dim() not in (2, 3):
        raise ValueError(f"b must be [K, N], or [B, K, N] for a batch, but {shapes}")
    if b.dim() == 3 and not grouped and (a.dim() != 3 or a.shape[0] != b.shape[0]):
        raise ValueError(f"with b [B, K, N] and no offsets, a must be [B, M, K], but {shapes}")
    if a.shape[-1] != b.shape[-2]:
        hint = "; for a Linear's weight, pass weight.t()" if a.shape[-1] == b.shape[-1] else ""
        raise ValueError(f"a [..., K] and b [K, N] must have the same K, but {shapes}{hint}")


def _experts(b: torch.Tensor, alpha: object, extras: Extras) -> Experts | None:
    _, _, offsets, rows, weights = extras
    if offsets is None:
        if rows is not None:
            raise ValueError("combine needs offsets: it sums the rows of a grouped product")
        return None
    _check_shape("offsets", offsets, (len(b),), "one end row for each of b's experts")
    if rows is not None:
        if rows.dim() != 2:
            raise ValueError(f"combine's rows must be [T, top_k], got {list(rows.shape)}")
        _check_shape("combine's weights", weights, rows.shape, "that of its rows")
    alphas = None
    if isinstance(alpha, torch.Tensor) and alpha.numel() != 1:
        check_plain("alpha", alpha)
        _check_shape("alpha", alpha, (len(b),), "one value for each expert, or have one element")
        alphas = alpha
    layouts = (None if each is None else Layout.of(each) for each in (alphas, rows, weights))
    return Experts(len(b), Layout.of(offsets), *layouts)


def _check_alpha(alpha: object, device: torch.device, experts: Experts | None) -> None:
    if not isinstance(alpha, torch.Tensor):
        if isinstance(alpha, bool) or not isinstance(alpha, numbers.Real):
            raise TypeError(
                f"alpha must be a float or a one-element tensor, got {type(alpha).__name__}"
            )
        return
    check_plain("alpha", alpha)
    if alpha.numel() != 1 and not experts:
        raise ValueError(f"alpha must have one element, got shape {list(alpha.shape)}")
    if alpha.is_complex() or alpha.dtype == torch.bool:
        raise TypeError(f"alpha must hold a real number, got dtype {alpha.dtype}")
    if alpha.device != device and not alpha.is_cpu:
        raise ValueError(
            f"alpha must be on a's device, {device}, or on the CPU, but is on {alpha.device}"
        )


def _check_dtype(name: str, dtype: object) -> None:
    if dtype is not None and dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be {_FLOATS}, got {dtype!r}")


def _out_dtype(asked: torch.dtype | None, a: torch.Tensor, out: torch.Tensor | None) -> torch.dtype:
    _check_dtype("out_dtype", asked)
    if out is None:
        return asked or (torch.bfloat16 if a.dtype in QUANTISED_DTYPES else a.dtype)
    if asked not in (None, out.dtype):
        raise TypeError(f"out has dtype {out.dtype}, but out_dtype is {asked}; leave out_dtype out")
    return out.dtype


def _scatter(
    options: Options, dims: int, out_dtype: torch.dtype, rank: int, world_size: int
) -> Scatter:
    dim = options.scatter_dim
    if isinstance(dim, bool) or not isinstance(dim, numbers.Integral):
        raise TypeError(f"scatter_dim must be an int, got {type(dim).__name__}")
    if not -dims <= dim < dims:
        raise ValueError(
            f"scatter_dim must be from {-dims} to {dims - 1} for a {dims}-D product, got {dim}"
        )
    if not isinstance(options.reduce_op, str):
        raise TypeError(f"reduce_op must be the string 'sum' or 'avg', got {options.reduce_op!r}")
    if options.reduce_op not in ("sum", "avg"):
        raise ValueError(f"reduce_op must be 'sum' or 'avg', got {options.reduce_op!r}")
    _check_dtype("wire_dtype", options.wire_dtype)
    return Scatter(
        rank=rank,
        world_size=world_size,
        dim=int(dim) % dims,
        average=options.reduce_op == "avg",
        wire_dtype=options.wire_dtype or out_dtype,
        to_all=options.to_all,
    )


def _check_shape(
    name: str, tensor: torch.Tensor | None, shape: Sequence[int], meaning: str
) -> None:
    if tensor is not None and tuple(tensor.shape) != tuple(shape):
        raise ValueError(
            f"{name} must have shape {list(shape)}, {meaning}, got {list(tensor.shape)}"
        )
