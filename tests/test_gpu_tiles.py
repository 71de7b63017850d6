"""Every tile configuration on a Hopper GPU, whether or not the planner would pick it.

Under compute-sanitizer, this file checks the local kernel's memory accesses:

    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer python -m pytest tests/test_gpu_tiles.py
"""

import pytest
import torch

from cases import BF16, FP32
from dist_gemm import plan, settings
from dist_gemm.backends import cuda
from dist_gemm.backends.calls import LocalCall
from dist_gemm.problem import Operands, Options
from dist_gemm.tiles import CONFIGS
from dist_gemm.validate import describe
from dist_gemm.writers import RegisterToGMemWriter, StandardOutputWriter
from tile_cases import many_tiles, two_clusters

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0),
    reason="needs a Hopper GPU",
)


def check_every_split(config, writer=None, **fields):
    case = many_tiles(config, **fields)
    capacity = cuda.gpu(0).capacity.within(two_clusters(config))

    def operands_of(call):
        return Operands(call.a, call.b, **call.options)

    problem = describe(operands_of(case.call(device="cuda:0")), Options())
    plans = list(plan.candidates(problem, writer, capacity, (config,)))
    assert plans
    for chosen in plans:
        call = case.call(device="cuda:0")
        call.check(LocalCall(chosen, settings.current())(operands_of(call)))


@pytest.mark.parametrize("config", CONFIGS, ids=str)
def test_a_configuration_is_exact(config):
    check_every_split(config)


@pytest.mark.parametrize("writer", [StandardOutputWriter(), RegisterToGMemWriter()], ids=str)
@pytest.mark.parametrize("config", [CONFIGS[0], CONFIGS[-1]], ids=str)
@pytest.mark.parametrize(
    "fields",
    [
        {"out_layout": "padded", "bias": BF16, "residual": BF16, "alpha": 0.5},
        {"out_layout": "column_padded", "out_dtype": FP32, "residual": FP32, "b_layout": "row"},
    ],
    ids=["rows", "columns"],
)
def test_a_writer_is_exact_with_terms_and_padding(writer, config, fields):
    check_every_split(config, writer, **fields)
