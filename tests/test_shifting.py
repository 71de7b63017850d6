"""Large weights whose rows TMA cannot follow, shifted in place: on the model and the GPU."""

from dataclasses import replace

import pytest
import torch

import lambdas
from cases import BF16, BY_NAME, FP16, FP32, Case
from collective_cases import all_reduce_of
from dist_gemm import plan_shifting, settings
from dist_gemm.backends.calls import LocalCall
from dist_gemm.catalogue import H100
from dist_gemm.plan_dots import DotsConfig
from dist_gemm.plan_sm90 import plan_kernel
from dist_gemm.problem import Operands, Options
from dist_gemm.tiles import Capacity
from dist_gemm.validate import describe
from dist_gemm.writers import ReduceScatterWriter, StandardOutputWriter
from marks import needs_hopper
from model.job import ModelJob, on_model
from tile_cases import shifted

NARROW = plan_shifting.CONFIGS[0]
TERMS = {"alpha": 0.5, "bias": FP32, "residual": BF16}
# On four SMs. NaN lies between the rows of "column_odd".
CASES = [
    *(
        (Case(f"K of {k}", rows=(9,), n=131, k=k, b_layout="column"), NARROW)
        for k in range(65, 80)
        if k % 8
    ),
    *(
        (Case(f"{each}", rows=(each.tile_n + 3,), n=300, k=902, b_layout="column", **TERMS), each)
        for each in plan_shifting.CONFIGS[:2]
    ),
    *(
        (Case(f"{each}", rows=(each.tile_n - 3,), n=136, k=771, b_layout="column_odd"), each)
        for each in plan_shifting.CONFIGS[2:]
    ),
    (Case("less than a lead", rows=(2,), n=8, k=3, b_layout="column_odd"), NARROW),
    (Case("whole steps", rows=(1,), n=128, k=128, b_layout="column_odd", dtype=FP16), NARROW),
]


def weights(n, k, dtype=BF16):
    return torch.empty(n, k, dtype=dtype).t()


def plan_of(m, b, ranks=1, to_all=False, **options):
    a = torch.empty(*b.shape[:-2], m, b.shape[-2], dtype=b.dtype)
    problem = describe(Operands(a, b), Options(to_all=to_all), 0, ranks)
    return plan_kernel(problem, ReduceScatterWriter() if ranks > 1 else None, H100, **options)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("m", [3, 32, 200])
def test_a_few_rows_read_large_weights_in_place_on_most_of_the_chip(m, ranks):
    chosen = plan_of(m, weights(2560, 6826), ranks)
    assert chosen.tiling.config.shifts and not chosen.matrices.b.copied
    assert chosen.tiling.blocks >= 100


def test_two_rows_take_dot_products_unless_the_weights_are_very_large():
    assert isinstance(plan_of(2, weights(2560, 6826)).tiling.config, DotsConfig)
    assert plan_of(2, weights(5120, 13653)).tiling.config.shifts


@pytest.mark.parametrize(
    ("m", "b"),
    [
        pytest.param(2048, weights(2560, 6826), id="many rows"),
        pytest.param(32, weights(1280, 3420), id="small"),
        pytest.param(32, weights(256, 50257), id="few columns"),
        pytest.param(32, weights(6826, 2561).t(), id="contiguous along N"),
        pytest.param(32, weights(2560, 13653)[::2], id="every second element"),
        pytest.param(32, weights(2560, 6827)[1:], id="at an odd address"),
        pytest.param(32, weights(1, 6826).expand(-1, 2560), id="one row for all"),
        pytest.param(32, torch.empty(2, 2560, 6826, dtype=BF16).mT, id="batches"),
    ],
)
def test_other_weights_are_copied(m, b):
    chosen = plan_of(m, b)
    assert chosen.matrices.b.copied and not chosen.tiling.config.shifts


def test_aligned_weights_and_batch_invariance_take_the_usual_tiles():
    assert not plan_of(32, weights(2560, 6832)[:6826]).tiling.config.shifts
    assert not plan_of(32, weights(2560, 6826), batch_invariant=True).tiling.config.shifts


@pytest.mark.parametrize("m", [8, 100, 300])
def test_an_all_reduce_splits_k_as_its_reduce_scatter_does(m):
    scatter, to_all = (plan_of(m, weights(4096, 5461), 4, each).tiling for each in (False, True))
    assert scatter.tail and scatter.tail == to_all.tail


@pytest.mark.parametrize(("case", "config"), CASES, ids=[case.name for case, _ in CASES])
def test_a_product_is_exact_on_the_model(case, config):
    job = ModelJob()
    for index in 0, -1:  # with K whole, and in the most parts
        job.queue(case, config=shifted(config, index=index))
    job.check(seed=case.k)


def test_a_sum_over_ranks_is_exact_on_the_model():
    job = ModelJob(2)
    case = Case("sum", rows=(30,), n=136, k=(771, 262), b_layout="column", **TERMS)
    for each in case, all_reduce_of(case):
        job.queue(each, config=shifted(NARROW, ReduceScatterWriter()))
    job.check(seed=0)


def test_a_lambda_is_exact_on_the_model():
    run = on_model(config=shifted(plan_shifting.CONFIGS[1], StandardOutputWriter()))
    lambdas.check_epilogue(run, (1, 40, 136), k=131)


def test_the_shared_case_is_shifted_on_all_ranks_but_one():
    case = BY_NAME["few_rows_unaligned_weights"]
    plans = [plan_of(*case.rows, weights(case.n, k), ranks=4) for k in case.k]
    assert [each.tiling.config.shifts for each in plans] == [True, True, False, True]


@needs_hopper
@pytest.mark.parametrize(("case", "config"), CASES, ids=[case.name for case, _ in CASES])
def test_a_product_is_exact_on_the_gpu(case, config):
    call = case.call(device="cuda:0")
    operands = Operands(call.a, call.b, **call.options)
    plans = plan_shifting.candidates(describe(operands, Options()), None, Capacity.of_sms(4))
    own = [each for each in plans if each.tiling.config == config]
    assert own
    for chosen in own:
        call.check(LocalCall(chosen, settings.current())(operands))


@needs_hopper
@pytest.mark.parametrize("config", plan_shifting.CONFIGS, ids=str)
def test_many_tiles_and_steps_are_exact_on_all_of_the_gpu(config):
    case = replace(BY_NAME["few_rows_unaligned_weights"], rows=(300,), n=9001, k=2051)
    call = case.call(device="cuda:0")
    operands = Operands(call.a, call.b, **call.options)
    plans = plan_shifting.candidates(describe(operands, Options()), None, H100)
    *_, chosen = (each for each in plans if each.tiling.config == config)
    run = LocalCall(chosen, settings.current())
    for result in [run(operands) for _ in range(20)]:
        call.check(result)
