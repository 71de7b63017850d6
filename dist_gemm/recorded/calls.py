"""From a public call's arguments to the operations of library.py."""

import inspect
import math
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.distributed.device_mesh import DeviceMesh

from dist_gemm import dispatch
from dist_gemm.comm.group import resolve
from dist_gemm.custom import Lambda, customise
from dist_gemm.epilogue.program import INPUTS, ROLES
from dist_gemm.gather import run as gathering
from dist_gemm.problem import Extras, Operands, Options
from dist_gemm.recorded import library
from dist_gemm.scales import QUANTISED_DTYPES
from dist_gemm.writers import OutputWriter, ReduceScatterWriter, StandardOutputWriter

LOCAL = "_no_group"  # in place of a group, whose None is the default one
_dispatch_modes = torch._C._len_torch_dispatch_stack


class Ranks(NamedTuple):
    """A group as a compiled graph knows it."""

    name: str
    rank: int
    size: int


def is_recorded(a: Any, b: Any, bias: Any, residual: Any) -> bool:
    """Every call asks this, so it is kept quick."""
    if is_dynamo_compiling() or _dispatch_modes():
        return True
    try:
        return (
            a.requires_grad
            or b.requires_grad
            or (bias is not None and bias.requires_grad)
            or (residual is not None and residual.requires_grad)
        ) and torch.is_grad_enabled()
    except AttributeError:
        return False  # the checks will name what is not a tensor


def product(
    operands: Operands,
    options: tuple[Any, ...],
    group: Any,
    writer: OutputWriter | None,
    lambdas: Sequence[Lambda],
    whole_bias_grad: bool = True,
    replicas: Any = LOCAL,
) -> Any:
    """`options` are the fields of an Options, and `lambdas` are in the order of ROLES. The
    last two are for layers: see `library.Product`."""
    _check_gradients(operands, lambdas, writer)
    if reason := _needs_eager(operands, lambdas, writer):
        return outside_graph(run_eagerly, reason)(operands, options, group, writer, lambdas)
    if not is_tracing():
        with torch.no_grad():  # torch's dispatcher would have errors of its own
            run_eagerly(operands, options, group, writer, lambdas, dry_run=True)
    operands = _cast(operands)
    out_dtype, dim, reduce_op, wire_dtype, to_all, *_ = Options(*options)
    out_dtype, made_as = _dtypes(operands, out_dtype, lambdas)
    ranks = Ranks("", 0, 1) if group is LOCAL else identify(group)
    operation = library.matmul_all_reduce if to_all else library.matmul_reduce_scatter
    alpha, alpha_tensor = split_alpha(operands.alpha)
    result = (library.matmul if group is LOCAL else operation)(
        operands.a,
        operands.b,
        operands.bias,
        operands.residual,
        alpha_tensor,
        *(operands.extras or Extras()),
        alpha,
        made_as,
        dim,
        reduce_op,
        wire_dtype or out_dtype,
        _writer_name(writer),
        whole_bias_grad,
        "" if replicas is LOCAL else identify(replicas).name,
        *ranks,
    )
    if not any(each is not None for each in lambdas):
        return _deliver(result, operands, out_dtype, lambdas, None)
    whole = _places(result, library.product_shape(operands.a.shape, operands.b, _rows(operands)))
    if group is not LOCAL and not to_all:
        dim %= result.dim()
        axis, along = (1, 0) if dim == result.dim() - 1 else (0, dim)
        size, rank, world_size = whole[axis].shape[along], *ranks[1:]
        first = min(size, rank * ((size + world_size - 1) // world_size))
        whole[axis] = whole[axis].narrow(along, first, result.shape[dim])
    return _deliver(result, operands, out_dtype, lambdas, whole)


def gathered_products(
    products: Sequence[gathering.Product], group: Any, dim: int, size: Any, return_gathered: bool
) -> tuple[Tensor | None, list[Tensor | None]]:
    """As `gather.run.run`."""
    for operands, _, lambdas in products:
        _check_gradients(operands, lambdas, None)
    where = dim, size, return_gathered
    for operands, _, lambdas in products:
        if reason := _needs_eager(operands, lambdas, None):
            return outside_graph(_run_gathering, reason)(products, group, *where)
    if not is_tracing():
        with torch.no_grad():
            _run_gathering(products, group, *where, dry_run=True)
    cast = [_cast(operands) for operands, _, _ in products]
    a, extras = cast[0].a, cast[0].extras or Extras()
    dtypes = [
        _dtypes(x, dtype, lambdas) for x, (_, dtype, lambdas) in zip(cast, products, strict=True)
    ]
    alphas = [split_alpha(each.alpha) for each in cast]
    name, _, world_size = identify(group)
    results = library.all_gather_matmul(
        a,
        [each.b for each in cast],
        library.filled([each.bias for each in cast]),
        library.filled([each.residual for each in cast]),
        library.filled([tensor for _, tensor in alphas]),
        library.filled([None if each.extras is None else each.extras.b_scale for each in cast]),
        extras.a_scale,
        extras.offsets,
        extras.rows,
        extras.weights,
        [number for number, _ in alphas],
        [str(made_as) for _, made_as in dtypes],
        dim,
        a.shape[dim] * world_size if size is None else size,
        return_gathered,
        name,
    )
    delivered = [
        _deliver(results[index], operands, dtypes[index][0], lambdas, None)
        for index, (operands, _, lambdas) in enumerate(products)
    ]
    return results[-1] if return_gathered else None, delivered


def identify(group: Any) -> Ranks:
    if isinstance(group, Ranks):
        return group
    if not is_dynamo_compiling():
        group = resolve(group).process_group
    elif group is None:
        group = dist.group.WORLD
    elif isinstance(group, DeviceMesh):
        group = group.get_group()
    return Ranks(group.group_name, dist.get_rank(group), dist.get_world_size(group))


def arrived(tensor: Tensor) -> Tensor:
    """What one of torch's own collectives has made, as a plain tensor. DTensor leaves such."""
    if is_dynamo_compiling() or type(tensor).__name__ != "AsyncCollectiveTensor":
        return tensor
    return _Wait.apply(tensor)


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Any) -> Tensor:
        return tensor.wait().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def split_alpha(alpha: Any) -> tuple[float, Tensor | None]:
    return (1.0, alpha) if isinstance(alpha, Tensor) else (float(alpha), None)


def is_tracing() -> bool:
    return is_dynamo_compiling() or _dispatch_modes() > 0


def _check_gradients(
    operands: Operands, lambdas: Sequence[Lambda], writer: OutputWriter | None
) -> None:
    if not torch.is_grad_enabled():
        return
    tensors = operands.tensors()
    needy = [name for name, each in tensors.items() if getattr(each, "requires_grad", False)]
    if not needy:
        return
    causes = [role for role, each in zip(ROLES, lambdas, strict=True) if each is not None]
    if operands.out is not None:
        causes.append("out")
    if writer is not None and not writer._built_in:
        causes.append(type(writer).__name__)
    if getattr(operands.a, "dtype", None) in QUANTISED_DTYPES:
        causes.append(f"{operands.a.dtype} operands")
    barred = [name for name in needy if name not in ("a", "b", "bias", "residual")]
    if barred or causes:
        name, cause = (barred[0], "") if barred else (needy[0], f" with {causes[0]}")
        raise ValueError(
            f"{name} requires a gradient, which dist_gemm cannot give{cause}; call it under "
            f"torch.no_grad() or torch.inference_mode(), or pass {name}.detach()"
        )


def _needs_eager(
    operands: Operands, lambdas: Sequence[Lambda], writer: OutputWriter | None
) -> str | None:
    """What no operation of library.py takes. A compiled graph can apply the rest itself."""
    has_lambdas = any(each is not None for each in lambdas)
    if writer is not None and not writer._built_in:
        return "a writer of your own"
    if lambdas[0] is not None:
        return "partial_epilogue"
    if has_lambdas and operands.extras is not None and operands.extras.offsets is not None:
        return "a lambda with offsets"
    if (has_lambdas or operands.out is not None) and not is_dynamo_compiling():
        return "a lambda or out"
    return None


def outside_graph(function: Callable[..., Any], reason: str) -> Any:
    if not is_dynamo_compiling():
        return function
    torch._dynamo.graph_break(msg=f"dist_gemm runs a call with {reason} outside the graph")
    return torch.compiler.disable(function)


def run_eagerly(
    operands: Operands,
    options: tuple[Any, ...],
    group: Any,
    writer: OutputWriter | None,
    lambdas: Sequence[Lambda],
    dry_run: bool = False,
) -> Any:
    operands, options, writer = customise(operands, options, writer, lambdas)
    return dispatch.run(
        operands, options, None if group is LOCAL else resolve(group), writer, dry_run
    )


def _run_gathering(products: Any, group: Any, *where: Any, dry_run: bool = False) -> Any:
    return gathering.run(products, resolve(group), *where, dry_run)  # type: ignore[call-arg]


def _cast(operands: Operands) -> Operands:
    return dispatch.autocast(operands) if torch._C._is_any_autocast_enabled() else operands


def _writer_name(writer: OutputWriter | None) -> str:
    if isinstance(writer, ReduceScatterWriter):
        return "barrier" if writer.sync == "barrier" else ""
    if writer is None:
        return ""
    return "standard" if isinstance(writer, StandardOutputWriter) else "registers"


def _dtypes(
    operands: Operands, asked: torch.dtype | None, lambdas: Sequence[Lambda]
) -> tuple[torch.dtype, torch.dtype]:
    """The result's, and the operation's: lambdas take the values before they are rounded."""
    out = operands.out
    if out is not None and asked not in (None, out.dtype):
        raise TypeError(f"out has dtype {out.dtype}, but out_dtype is {asked}; leave out_dtype out")
    dtype = out.dtype if out is not None else asked or library.default_dtype(operands.a)
    return dtype, torch.float32 if any(each is not None for each in lambdas) else dtype


def _rows(operands: Operands) -> Tensor | None:
    return None if operands.extras is None else operands.extras.rows


def _places(like: Tensor, shape: Sequence[int]) -> list[Tensor]:
    rows = torch.arange(math.prod(shape[:-1]), device=like.device).view(*shape[:-1], 1)
    return [rows, torch.arange(shape[-1], device=like.device)]


def _deliver(
    values: Tensor,
    operands: Operands,
    dtype: torch.dtype,
    lambdas: Sequence[Lambda],
    whole: list[Tensor] | None,
) -> Tensor | None:
    """Under torch.compile, `epilogue`, `store` and `out` become operations of the graph."""
    _, epilogue, store = lambdas
    out = operands.out
    if store is not None and out is not None:
        raise ValueError("out cannot be given with store, which stores the values itself")
    if out is not None and out.shape != values.shape:
        raise ValueError(f"out must have shape {list(values.shape)}, got {list(out.shape)}")
    if epilogue is not None or store is not None:
        local = _places(values, values.shape)
        places = [each.expand(values.shape) for each in (*(whole or local), *local)]
        if epilogue is not None:
            finished = epilogue(values, *places[: _takes(epilogue) - 1])
            values = torch.as_tensor(finished, device=values.device).float().expand(values.shape)
        if store is not None:
            store(values, *places[: _takes(store) - 1])
            return None
        values = values.to(dtype).contiguous()
    return values if out is None else out.copy_(values)


def _takes(function: Callable[..., Any]) -> int:
    """How many arguments. The compiler cannot follow `inspect` into a function that it has made."""
    if isinstance(function, FunctionType):
        code, optional = function.__code__, len(function.__defaults__ or ())
        names = list(code.co_varnames[: code.co_argcount])
    else:
        parameters = inspect.signature(function).parameters
        names = list(parameters)
        optional = sum([each.default is not each.empty for each in parameters.values()])
    return 5 if len(names) - optional == 5 or names[3:5] == list(INPUTS[3:]) else 3
