"""What `dispatch` hands to a backend, and how much it keeps."""

import gc
import weakref
from collections import deque

import pytest
import torch

import dist_gemm
from dist_gemm import dispatch
from dist_gemm.backends import kernel
from dist_gemm.backends.gpu import Geometry, KernelLaunch
from dist_gemm.jit.arguments import Pointer
from job import configured


def from_memory(tensor):
    """As a kernel sees it."""
    assert tensor.data_ptr()
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage(), *layout)


@pytest.fixture
def prepared(monkeypatch):
    """The problems prepared so far, for a backend that goes by addresses alone."""
    problems = []

    def backend(operands):
        x = {name: from_memory(each) for name, each in operands.tensors().items()}
        result = x["a"] @ x["b"] * x.get("alpha", 1) + x.get("bias", 0) + x.get("residual", 0)
        return result if operands.out is None else (x["out"].copy_(result), operands.out)[1]

    monkeypatch.setattr(dispatch, "_local_calls", {})
    monkeypatch.setattr(dispatch, "_oldest_first", deque())
    monkeypatch.setattr(dispatch, "_prepare", lambda each, *_: problems.append(each) or backend)
    return problems


@pytest.mark.parametrize("name", ["a", "b", "alpha", "bias", "residual", "out"])
def test_a_backend_never_sees_a_negative_view(prepared, name):
    shapes = {"a": (3, 4), "b": (4, 8), "alpha": (), "bias": (8,), "residual": (3, 8)}
    given = {key: torch.full(shape, 2.0) for key, shape in (shapes | {"out": (3, 8)}).items()}
    for changes in {}, {name: torch._neg_view(torch.full_like(given[name], -2))}:
        operands = given | changes
        assert dist_gemm.matmul(**operands) is operands["out"] and operands["out"].eq(36).all()


def test_a_backend_never_sees_a_lazy_zero(prepared):
    a, b = torch.ones(3, 4, requires_grad=True), torch.ones(4, 8, requires_grad=True)
    dist_gemm.matmul(a, b).sgn().sum().backward()
    assert not a.grad.any() and not b.grad.any()


def test_a_freed_storage_is_refused(prepared):
    a, b = torch.ones(3, 4), torch.ones(4, 8)
    dist_gemm.matmul(a, b)
    b.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="b has no memory"):
        dist_gemm.matmul(a, b)


def test_the_oldest_call_is_forgotten_whatever_its_group(prepared, monkeypatch):
    monkeypatch.setattr(dispatch, "MOST_CALLS", 3)
    groups_calls = {}
    dispatch.remember(groups_calls, "key", "call")
    with configured(backend="auto"):
        for m in 1, 2, 3, 1, 4, 3, 1:
            dist_gemm.matmul(torch.ones(m, 4), torch.ones(4, 8))
    assert [problem.m for problem in prepared] == [1, 2, 3, 4, 1] and not groups_calls


def test_all_launches_share_one_limit_on_their_argument_bytes():
    class Gpu:
        def launcher(self, source, geometry):
            return lambda arguments, stream: None

    launch = KernelLaunch(None, Geometry(1, 32), {"a": Pointer("a")})
    first, second = (kernel.bind(launch, Gpu()) for _ in range(2))
    first(values := (Address(16),), 0)
    kept = weakref.ref(values[0])
    del values
    assert kept()
    for address in range(kernel.MOST_ARGUMENT_SETS):
        second((address,), 0)
    gc.collect()
    assert not kept()


class Address:
    def __init__(self, value):
        self.to_bytes = value.to_bytes
