"""Every tile configuration on a Hopper GPU, whether or not the planner would pick it.

Under compute-sanitizer, this file checks the local kernel's memory accesses:

    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --report-api-errors no \\
        --kernel-name kns=dist_gemm python -m pytest tests/test_gpu_tiles.py

API errors are left out because cuda-python probes the driver for functions that it may not have.
"""

import pytest

from cases import BF16, FP16, FP32
from dist_gemm import plan, settings
from dist_gemm.backends import cuda
from dist_gemm.backends.calls import LocalCall
from dist_gemm.problem import Operands, Options
from dist_gemm.tiles import CONFIGS, EVERY_CONFIG, STRADDLING_CONFIGS
from dist_gemm.validate import describe
from dist_gemm.writers import RegisterToGMemWriter, StandardOutputWriter
from marks import needs_hopper
from tile_cases import long_tiles, many_tiles, two_clusters

pytestmark = needs_hopper


def check_every_split(config, writer=None, tiles=many_tiles, **fields):
    case = tiles(config, **fields)
    capacity = cuda.gpu(0).capacity.within(two_clusters(config))

    def operands_of(call):
        return Operands(call.a, call.b, **call.options)

    problem = describe(operands_of(case.call(device="cuda:0")), Options())
    plans = list(plan.candidates(problem, writer, capacity, (config,)))
    assert plans
    for chosen in plans:
        call = case.call(device="cuda:0")
        call.check(LocalCall(chosen, settings.current())(operands_of(call)))


@pytest.mark.parametrize("config", EVERY_CONFIG, ids=str)
def test_a_configuration_is_exact(config):
    check_every_split(config)


@pytest.mark.parametrize(
    "config",
    [
        *{c.tile: c for c in CONFIGS if c.can_defer}.values(),
        *(c for c in STRADDLING_CONFIGS if c.can_defer),
    ],
    ids=str,
)
def test_a_deferred_epilogue_is_exact(config):
    check_every_split(config, tiles=long_tiles, bias=FP32, residual=FP16)


STANDARD, FROM_REGISTERS = StandardOutputWriter(), RegisterToGMemWriter()
SQUARE = [each for each in EVERY_CONFIG if each.any_cluster and each.tile == (128, 128)]
WIDEST, NARROWEST = CONFIGS[0], CONFIGS[-1]


@pytest.mark.parametrize("config", [c for c in EVERY_CONFIG if not c.swap_ab], ids=str)
def test_an_upright_configuration_is_exact_unstaged(config):
    check_every_split(config, FROM_REGISTERS)


@pytest.mark.parametrize("config", SQUARE, ids=str)
def test_transposed_operands_are_multicast_in_any_cluster(config):
    check_every_split(config, a_layout="column", b_layout="row")


@pytest.mark.parametrize("writer", [STANDARD, FROM_REGISTERS], ids=str)
@pytest.mark.parametrize("config", [WIDEST, NARROWEST], ids=str)
def test_a_writer_is_exact_with_terms_and_padded_rows(writer, config):
    check_every_split(config, writer, out_layout="padded", bias=BF16, residual=BF16, alpha=0.5)


# The narrowest tile is shorter than a TMA line, so the standard writer cannot transpose it.
@pytest.mark.parametrize(
    ("writer", "config"),
    [(STANDARD, WIDEST), (FROM_REGISTERS, WIDEST), (FROM_REGISTERS, NARROWEST)],
    ids=str,
)
def test_a_writer_is_exact_with_padded_columns(writer, config):
    fields = {"out_dtype": FP32, "residual": FP32, "b_layout": "row"}
    check_every_split(config, writer, out_layout="column_padded", **fields)
