"""Lambdas and a writer from outside the package, in our kernels on a Hopper GPU."""

import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

import dist_gemm
import lambdas
from cases import assert_exact
from dist_gemm.backends import cuda
from dist_gemm.writers import RegisterToGMemWriter, StandardOutputWriter
from job import configured
from marks import needs_hopper
from test_writers import check_all_to_all

pytestmark = needs_hopper

WRITERS = {
    "registers": StandardOutputWriter(),
    "staged": StandardOutputWriter(register_based_epilogue=False),
    "direct": RegisterToGMemWriter(),
}


def run(a, b, **options):
    assert dist_gemm.explain(a, b, **options).backend == "sm90"
    return dist_gemm.matmul(a, b, **options)


def expressions(first):
    return [lambdas.expression(random.Random(first + index)) for index in range(5)]


CHECKS = {
    **{name: partial(lambdas.check_group, run, name) for name in lambdas.GROUPS},
    **{
        f"random {n}": partial(lambdas.check_expressions, run, expressions(5 * n)) for n in range(8)
    },
    **{
        f"{name} {shape} {layout}": partial(
            lambdas.check_epilogue, partial(run, writer=writer), shape, out_layout=layout
        )
        for name, writer in WRITERS.items()
        for shape, layout in [((2, 2056, 4136), "row"), ((3, 24, 136), "column")]
    },
    **{
        f"deferred over K = {k}": partial(lambdas.check_epilogue, run, (2, 4104, 4136), k=k)
        for k in (384, 1088, 3584)
    },
    "spellings": partial(lambdas.check_expressions, run, lambdas.SPELLINGS),
    "silu": partial(lambdas.check_silu, run, 4104, 8200),
    "outside": partial(lambdas.check_outside, run),
    "all to all": partial(check_all_to_all, run),
}


@pytest.fixture(scope="module")
def outcomes():
    """In threads, so that the kernels compile side by side."""
    torch.zeros(1, device="cuda")
    assert cuda.gpu(torch.cuda.current_device()).capacity
    with configured(backend="kernel"), ThreadPoolExecutor(12) as pool:
        return {name: pool.submit(check, device="cuda") for name, check in CHECKS.items()}


@pytest.mark.parametrize("name", CHECKS)
def test_the_kernel_agrees_with_torch(outcomes, name):
    outcomes[name].result()


def test_new_captures_load_one_kernel():
    kernels = cuda.gpu(torch.cuda.current_device())._functions
    before = set(kernels)
    lambdas.check_new_captures(run, "cuda")
    assert sum("epilogue_lambda_type" in each.text for each in set(kernels) - before) == 1


def test_a_graph_reads_captured_tensors_anew():
    a, b = lambdas.integers(64, 8, device="cuda"), lambdas.integers(8, 64, device="cuda")
    scale, graph = torch.ones((), device="cuda"), torch.cuda.CUDAGraph()
    run(a, b, epilogue=lambda v, row, col: v * scale)
    with torch.cuda.graph(graph):
        result = run(a, b, epilogue=lambda v, row, col: v * scale)
    scale.fill_(2)
    graph.replay()
    assert_exact(result, a @ b * 2)
