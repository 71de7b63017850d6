"""Inductor keeps a rank's collectives, whatever its shards. No graph here needs a C++ kernel."""

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from dist_gemm import all_gather_matmul, dispatch, matmul_reduce_scatter
from dist_gemm.comm.group import forget_destroyed

pytestmark = pytest.mark.filterwarnings("ignore:dynamo_pgo", "ignore:`torch.jit.script_method`")


@pytest.fixture
def calls_of(monkeypatch):
    """Runs a function as rank 3 of 4, and gives the shapes of its collectives' products."""
    log = []

    def prepare(problem, *_):
        return lambda _: log.append(problem.product_shape) or torch.zeros(problem.result_shape)

    def run(function, *shapes):
        log.clear()
        function(*map(torch.ones, shapes))
        return log.copy()

    monkeypatch.setattr(dispatch, "_prepare", prepare)
    dist.init_process_group("fake", rank=3, world_size=4, store=FakeStore())
    with torch.compiler.config.patch(force_disable_caches=True):
        yield run
    dist.destroy_process_group()
    forget_destroyed()


def test_a_call_whose_shard_is_empty_still_runs(calls_of):
    def layer(x, w):
        return matmul_reduce_scatter(x, w).relu()

    assert calls_of(torch.compile(layer, fullgraph=True), (3, 8), (8, 16)) == [(3, 16)]


def swapped_to_save_memory(x, y, up, down):
    return all_gather_matmul(x, up), matmul_reduce_scatter(y, up) @ down


def swapped_for_locality(x, y, up, down):
    first, second = matmul_reduce_scatter(x, up), matmul_reduce_scatter(y, up)
    return second @ down, first @ down


@pytest.mark.parametrize("layers", [swapped_to_save_memory, swapped_for_locality])
def test_calls_keep_their_order(calls_of, layers):
    shapes = (400, 8), (40, 8), (8, 4096), (4096, 8)
    assert calls_of(torch.compile(layers, fullgraph=True), *shapes) == calls_of(layers, *shapes)
