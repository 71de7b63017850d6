"""Tiles that are dealt out by SM, on a Hopper GPU: alone, in graphs, and beside other grids."""

import contextlib
import threading

import pytest
import torch

import dist_gemm
from cases import assert_exact
from dist_gemm import seats
from dist_gemm.backends import claims, cuda
from dist_gemm.backends.gpu import Geometry, KernelLaunch
from dist_gemm.backends.kernel import bind
from dist_gemm.comm.census import staying
from dist_gemm.jit.arguments import Wide
from dist_gemm.jit.source import KernelSource
from dist_gemm.tiles import MAX_SHARED_BYTES
from job import configured
from marks import needs_hopper

pytestmark = needs_hopper

CALLS = 200
SHAPES = (2048, 768, 512), (1024, 1280, 1024), (512, 1024, 1024)
LONG_K = 256, 768, 12288
WHERE = KernelSource(
    "where",
    """#include <ptx/ptx.cuh>
    extern "C" __global__ void where(int* sms) {
      sms[blockIdx.x] = dg::ptx::sm_index();
      dg::ptx::sleep_ns(20000);
    }""",
)


@pytest.fixture(autouse=True)
def on_kernels():
    with configured(backend="kernel"):
        yield


class Counter:
    """Adds a product to its total in place, so that a tile made twice shows as one skipped does."""

    def __init__(self, m, n, k):
        self.a, weight = (torch.randint(-2, 3, (rows, k)).cuda().bfloat16() for rows in (m, n))
        self.b, self.total = weight.t(), torch.zeros(m, n, device="cuda")
        tiling = dist_gemm.explain(self.a, self.b, **self.options).kernel.tiling
        assert tiling.seated_on
        assert bool(tiling.tail) == ((m, n, k) == LONG_K)
        torch.cuda.synchronize()

    @property
    def options(self):
        return {"residual": self.total, "out": self.total}

    def add(self, times=1):
        for _ in range(times):
            dist_gemm.matmul(self.a, self.b, **self.options)

    def check(self, times):
        torch.cuda.synchronize()
        assert not cuda.gpu(0).status.fault
        assert_exact(self.total, (times * (self.a.double() @ self.b.double())).float())


def captured(counter, times):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        counter.add(times)
    return graph


@contextlib.contextmanager
def holding(sms):
    """Another stream's grid has that many SMs, until after the work that is queued within."""
    other, starts = torch.cuda.Stream(), torch.zeros(sms, dtype=torch.int64, device="cuda")
    hold = bind(staying(Geometry(sms, 32, 1, MAX_SHARED_BYTES), starts, 200_000_000), cuda.gpu(0))
    torch.cuda.synchronize()
    hold((), other.cuda_stream)
    yield
    torch.cuda.current_stream().synchronize()
    assert not other.query(), "the products waited for the SMs that were held"


def test_a_cluster_lies_within_one_of_the_gpcs_that_we_expect():
    gpu, size = cuda.gpu(0), 8
    members = seats.sms_by_gpc(gpu.capacity)
    gpc_of = seats.gpc_of_each_sm(gpu.capacity)
    sms = torch.zeros(200, size, dtype=torch.int32, device="cuda")
    geometry = Geometry(sms.numel(), 32, size, MAX_SHARED_BYTES // 3)
    bind(KernelLaunch(WHERE, geometry, {"sms": Wide(sms.data_ptr())}), gpu)((), 0)
    found = [{gpc_of[sm] for sm in cluster} for cluster in sms.tolist()]
    assert {len(each) for each in found} == {1}
    assert len(set().union(*found)) >= len(members) - 1


def test_the_clocks_put_each_stray_in_a_gpc_that_has_room_for_it():
    gpu = cuda.gpu(0)
    gpu.strays.placed(gpu.capacity)
    torch.cuda.synchronize()
    chip = gpu.strays.placed(gpu.capacity)
    assert sum(chip.gpcs) + 2 * len(chip.strays) == chip.sms
    assert max(map(len, seats.sms_by_gpc(chip))) <= 18


@pytest.mark.parametrize("shape", [*SHAPES, LONG_K], ids=str)
def test_calls_in_a_row_make_each_tile_once(shape):
    counter = Counter(*shape)
    counter.add(CALLS)
    graph = captured(counter, CALLS)
    graph.replay()
    counter.check(2 * CALLS)


def test_claims_can_first_be_needed_during_a_capture(monkeypatch):
    gpu, counter = cuda.gpu(0), Counter(*SHAPES[0])
    monkeypatch.setattr(gpu, "_claims", claims.Claims(gpu._new_claims))
    captured(counter, 3).replay()
    counter.check(3)


def test_graphs_of_one_stream_may_run_at_once_beside_its_eager_calls():
    counters = [Counter(*shape) for shape in SHAPES]
    graphs = [captured(each, CALLS) for each in counters[1:]]
    for graph in graphs:
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.replay()
    with torch.cuda.stream(torch.cuda.graph.default_capture_stream):
        counters[0].add(CALLS)
    for each in counters:
        each.check(CALLS)


def test_threads_may_use_their_own_default_streams():
    counters = [Counter(*shape) for shape in SHAPES]

    def work(counter):
        with torch.cuda.stream(torch.cuda.ExternalStream(2)):  # cudaStreamPerThread
            torch.cuda._sleep(50_000_000)  # so that the calls queue up, and then run together
            counter.add(CALLS)

    threads = [threading.Thread(target=work, args=[each]) for each in counters]
    for each in counters:
        each.add()
    torch.cuda.synchronize()
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for each in counters:
        each.check(1 + CALLS)


@pytest.mark.parametrize("held", [1, 16, 120])
@pytest.mark.parametrize("shape", [SHAPES[0], LONG_K], ids=str)
def test_other_work_may_hold_some_sms(shape, held):
    counter = Counter(*shape)
    graph = captured(counter, 20)
    graph.replay()
    with holding(held):
        graph.replay()
    counter.check(40)
