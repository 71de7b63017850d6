"""Clusters that draw their seats, on a Hopper GPU: alone, in graphs, and beside other grids."""

import pytest
import torch

from cases import assert_exact
from dist_gemm import plan, settings
from dist_gemm.backends import cuda
from dist_gemm.backends.calls import LocalCall
from dist_gemm.problem import Operands, Options
from dist_gemm.tiles import EVERY_CONFIG, TileConfig
from dist_gemm.validate import describe
from marks import needs_hopper
from test_gpu_seats import captured, holding

pytestmark = needs_hopper

CALLS = 40
SMALL = [TileConfig(64, 112, True, cluster_m=size, any_cluster=True) for size in range(2, 9)]
# One shape of cluster for each kernel.
KERNELS = [
    each
    for each in EVERY_CONFIG
    if each.sharers > 1 and (not each.any_cluster or (each.cluster_m, each.cluster_n) == (3, 1))
]


class Products:
    """Each call has a result of its own, in which a tile that it skipped stays NaN."""

    def __init__(self, config, down=5, across=5, calls=CALLS):
        rows, cols = config.cluster_tile
        m, n, k = down * rows - 5, across * cols - 8, 520
        self.a, weight = (torch.randint(-2, 3, (each, k)).cuda().bfloat16() for each in (m, n))
        self.b, self.used = weight.t(), 0
        self.results = torch.full((calls, m, n), torch.nan, dtype=torch.bfloat16, device="cuda")
        problem = describe(Operands(self.a, self.b, out=self.results[0]), Options())
        capacity = cuda.gpu(0).capacity
        chosen = next(plan.candidates(problem, None, capacity, (config,)))
        chosen = plan.with_drawn_seats(chosen, capacity) or chosen
        assert chosen.tiling.seated_on
        self.call = LocalCall(chosen, settings.current())
        torch.cuda.synchronize()

    def add(self, times=1):
        for out in self.results[self.used : self.used + times]:
            self.call(Operands(self.a, self.b, out=out))
        self.used += times

    def check(self):
        torch.cuda.synchronize()
        assert not cuda.gpu(0).status.fault
        expected = (self.a.double() @ self.b.double()).bfloat16()
        assert_exact(self.results, expected.expand_as(self.results))


@pytest.mark.parametrize("config", KERNELS, ids=str)
def test_a_kernel_is_exact_over_several_waves(config):
    products = Products(config, down=7, across=11, calls=2)
    products.add(2)
    products.check()


def test_grids_of_any_clusters_and_of_single_blocks_may_follow_each_other():
    kinds = [Products(config) for config in (*SMALL, TileConfig(64, 112, True))]

    def in_turn():
        for each in kinds * (CALLS // 2):
            each.add()

    in_turn()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        in_turn()
    graph.replay()
    for each in kinds:
        each.check()


def test_graphs_may_run_at_once():
    kinds = [Products(config) for config in SMALL]
    graphs = [captured(each, CALLS) for each in kinds]
    for graph in graphs:
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.replay()
    for each in kinds:
        each.check()


@pytest.mark.parametrize("held", [1, 16, 40])
@pytest.mark.parametrize("config", SMALL[:3], ids=str)
def test_other_work_may_hold_some_sms(config, held):
    products = Products(config)
    graph = captured(products, CALLS)
    graph.replay()
    products.results.fill_(torch.nan)
    with holding(held):
        graph.replay()
    products.check()
