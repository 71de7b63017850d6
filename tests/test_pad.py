"""Factors whose rows TMA cannot follow are copied by one kernel, on the CPU model and the GPU."""

import pytest
import torch

import dist_gemm
from cases import Case
from dist_gemm.backends import pad
from dist_gemm.catalogue import H100
from dist_gemm.plan_sm90 import plan_kernel
from dist_gemm.problem import Operands, Options
from dist_gemm.validate import describe
from dist_gemm.writers import StandardOutputWriter
from job import configured
from model.job import ModelJob

# With the factors that the kernel must copy. Most take several blocks, the last of them in part.
CASES = {
    Case("rows of 8-byte words", rows=(17,), n=24, k=524, b_layout="column"): "ab",
    Case("rows of 4-byte words", rows=(3,), n=136, k=70, b_layout="column"): "ab",
    Case("rows of single values", rows=(131,), n=8, k=67, b_layout="column"): "ab",
    Case("columns", rows=(21,), n=30, k=400, a_layout="column"): "ab",
    Case("batches", rows=(3, 40), n=16, k=76, batched=True, b_layout="column"): "ab",
    Case("only a", rows=(9,), n=16, k=64, a_layout="offset"): "a",
    Case("only b", rows=(9,), n=16, k=64, b_layout="odd"): "b",
    Case("a by torch", rows=(9,), n=12, k=64, a_layout="sparse"): "b",
}


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_kernel_takes_contiguous_rows_and_columns(case):
    call = case.call()
    chosen = plan_kernel(describe(Operands(call.a, call.b), Options()), None, H100)
    assert "".join(pad.factors(chosen)) == CASES[case]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_padded_product_is_exact_on_the_model(case):
    job = ModelJob(sms=2)
    for _ in range(2):  # the second copy may start while the first product runs
        job.queue(case)
    job.check(seed=case.k)


def test_a_padded_result_has_room_for_its_last_rows_store():
    job = ModelJob(sms=2)
    job.queue(Case("ragged rows", rows=(9,), n=67, k=64, b_layout="column"), StandardOutputWriter())
    job.check(seed=0)


@pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0),
    reason="needs a Hopper GPU",
)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_padded_product_is_exact_on_the_gpu(case):
    call = case.call(device="cuda:0")
    with configured(backend="kernel"):
        call.check(dist_gemm.matmul(call.a, call.b, **call.options))
