"""Whether strided views share memory, exactly: interleaved views may well be disjoint."""

from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

# The question is NP-hard in general. Views made by slicing and transposing need a few steps.
_MAX_WORK: Any = 100_000  # numpy's stubs admit only -1 and 0


class _View(NamedTuple):
    offset: int  # in bytes
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    itemsize: int


def overlap(x: torch.Tensor, y: torch.Tensor) -> bool:
    """Whether two tensors on one device have a byte in common."""
    offset = y.data_ptr() - x.data_ptr()
    if offset >= _span(x) or -offset >= _span(y):
        return False
    return _views_overlap(
        _View(0, x.shape, x.stride(), x.itemsize), _View(offset, y.shape, y.stride(), y.itemsize)
    )


def overlaps_itself(x: torch.Tensor) -> bool:
    """Whether two indices of `x` name the same element."""
    if x.is_contiguous():
        return False
    # Two such indices first differ in some dimension; shift them so that one is 0 there.
    for dim, size in enumerate(x.shape):
        inner, strides = tuple(x.shape[dim + 1 :]), x.stride()[dim:]
        first, rest = _View(0, (1, *inner), strides, 1), (size - 1, *inner)
        if size > 1 and _views_overlap(first, _View(strides[0], rest, strides, 1)):
            return True
    return False


def same_view(x: torch.Tensor, y: torch.Tensor) -> bool:
    """Whether each index names the same element in both tensors, which have one shape."""
    return (
        x.data_ptr() == y.data_ptr()
        and x.dtype == y.dtype
        and all(n == 1 or s == t for n, s, t in zip(x.shape, x.stride(), y.stride(), strict=True))
    )


def _span(x: torch.Tensor) -> int:
    if x.is_contiguous():  # so is every empty tensor
        return x.nbytes
    return _elements_spanned(x.shape, x.stride()) * x.itemsize


@lru_cache(maxsize=1024)
def _elements_spanned(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


@lru_cache(maxsize=1024)
def _views_overlap(x: _View, y: _View) -> bool:
    try:
        return np.shares_memory(_unbacked_array(x), _unbacked_array(y), max_work=_MAX_WORK)
    except RuntimeError:  # numpy gave up
        return True


def _unbacked_array(view: _View) -> np.ndarray:
    """An array at a made-up address, for numpy's solver. It must never be read."""
    interface = {
        "version": 3,
        "data": (2**60 + view.offset, True),
        "shape": tuple(view.shape),
        "strides": tuple(stride * view.itemsize for stride in view.strides),
        "typestr": f"|V{view.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
