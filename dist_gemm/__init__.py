"""A tensor-parallel matmul, fused with its reduce-scatter."""

import importlib
from types import ModuleType

from dist_gemm import writers
from dist_gemm.comm.launchers import init
from dist_gemm.errors import PeerTimeoutError
from dist_gemm.ops import (
    all_gather_matmul,
    explain,
    finalize,
    matmul,
    matmul_all_reduce,
    matmul_reduce_scatter,
    synchronize,
)
from dist_gemm.packing import pack_scale
from dist_gemm.problem import shard_range
from dist_gemm.quantization import quantize
from dist_gemm.recorded import gradients as _gradients
from dist_gemm.settings import configure

__version__ = "0.1.0"
__all__ = [
    "PeerTimeoutError",
    "all_gather_matmul",
    "configure",
    "explain",
    "finalize",
    "init",
    "matmul",
    "matmul_all_reduce",
    "matmul_reduce_scatter",
    "pack_scale",
    "quantize",
    "shard_range",
    "synchronize",
    "writers",
]

_gradients.register()


def __getattr__(name: str) -> ModuleType:
    """These are imported on first use, since DTensor and the compiler take a second to import."""
    if name not in ("compat", "nn", "parallel"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
