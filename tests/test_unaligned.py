"""Factors whose rows TMA cannot follow, on the CPU model and the GPU."""

import pytest

import dist_gemm
from cases import BF16, FP16, FP32, Case
from dist_gemm.backends import pad
from dist_gemm.catalogue import H100
from dist_gemm.plan_dots import DotsConfig
from dist_gemm.plan_sm90 import plan_kernel
from dist_gemm.problem import Operands, Options
from dist_gemm.validate import describe
from dist_gemm.writers import ReduceScatterWriter, StandardOutputWriter
from job import configured
from marks import needs_hopper
from model.job import ModelJob

# With the factors that the kernel must copy. Most take several blocks, the last of them in part.
PADDED = {
    Case("rows of 8-byte words", rows=(17,), n=24, k=524, b_layout="column"): "ab",
    Case("rows of 4-byte words", rows=(9,), n=136, k=70, b_layout="column"): "ab",
    Case("rows of single values", rows=(131,), n=8, k=67, b_layout="column"): "ab",
    Case("columns", rows=(21,), n=30, k=400, a_layout="column"): "ab",
    Case("batches", rows=(3, 40), n=16, k=76, batched=True, b_layout="column"): "ab",
    Case("only a", rows=(9,), n=16, k=64, a_layout="offset"): "a",
    Case("only b", rows=(9,), n=16, k=64, b_layout="odd"): "b",
    Case("a by torch", rows=(9,), n=12, k=64, a_layout="sparse"): "b",
}
TERMS = {"alpha": 0.5, "alpha_on": "device", "bias": FP32, "residual": BF16}
# Each takes several rounds along K. With two SMs, or with 2,200 columns, some warps take two.
DOTS = [
    Case("one row of 8-byte words", rows=(1,), n=37, k=1804, b_layout="column"),
    Case("one row of 4-byte words", rows=(1,), n=3, k=902, b_layout="column"),
    Case("one row of single values", rows=(1,), n=2200, k=451, b_layout="column"),
    Case("8 rows of 8-byte words", rows=(2, 4), n=33, k=516, b_layout="column"),
    Case("3 rows of 4-byte words", rows=(3,), n=8, k=258, b_layout="column", alpha=2.0),
    Case("a at an odd address", rows=(2,), n=8, k=132, a_layout="offset", b_layout="column"),
    Case("terms", (5,), 9, 131, dtype=FP16, b_layout="column", out_layout="column", **TERMS),
]


def plan_of(case, writer=None, capacity=H100, **options):
    call = case.call()
    return plan_kernel(describe(Operands(call.a, call.b), Options()), writer, capacity, **options)


@pytest.mark.parametrize("case", PADDED, ids=str)
def test_one_kernel_copies_contiguous_rows_and_columns(case):
    assert "".join(pad.factors(plan_of(case))) == PADDED[case]


@pytest.mark.parametrize(("meets", "copied"), [(False, "ab"), (True, "")])
def test_it_copies_for_a_sum_over_ranks_too_unless_they_meet_first(meets, copied):
    call = next(iter(PADDED)).call()
    problem = describe(Operands(call.a, call.b), Options(), 0, 2)
    chosen = plan_kernel(problem, ReduceScatterWriter(), H100._replace(meets=meets))
    assert "".join(pad.factors(chosen)) == copied
    assert meets or not pad.launch_of(chosen).geometry.overlaps_prior_grid


@pytest.mark.parametrize("case", DOTS, ids=str)
def test_few_rows_need_no_copy(case):
    chosen = plan_of(case, capacity=H100.within(2))
    assert isinstance(chosen.tiling.config, DotsConfig) and chosen.tiling.blocks == 2
    assert not (chosen.matrices.a.copied or chosen.matrices.b.copied)


def test_a_writer_or_batch_invariance_keeps_few_rows_on_the_tensor_cores():
    for chosen in plan_of(DOTS[0], StandardOutputWriter()), plan_of(DOTS[0], batch_invariant=True):
        assert not isinstance(chosen.tiling.config, DotsConfig)


def test_a_long_k_with_few_columns_is_shared_out():
    assert plan_of(Case("long", rows=(8,), n=16, k=50257, b_layout="column")).tiling.splits_k


@pytest.mark.parametrize("case", [*PADDED, *DOTS], ids=str)
def test_a_product_is_exact_on_the_model(case):
    job = ModelJob(sms=2)
    for _ in range(2):  # the second may start while the first runs
        job.queue(case)
    job.check(seed=case.k)


def test_a_padded_result_has_room_for_its_last_rows_store():
    job = ModelJob(sms=2)
    job.queue(Case("ragged rows", rows=(9,), n=67, k=64, b_layout="column"), StandardOutputWriter())
    job.check(seed=0)


@needs_hopper
@pytest.mark.parametrize("case", [*PADDED, *DOTS], ids=str)
def test_a_product_is_exact_on_the_gpu(case):
    call = case.call(device="cuda:0")
    with configured(backend="kernel"):
        call.check(dist_gemm.matmul(call.a, call.b, **call.options))
