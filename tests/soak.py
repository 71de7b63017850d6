"""A long run of mixed calls, with random shapes and delays: all exact, and nothing grows.

    launch/one_gpu.sh 4 launch/torchrun.sh 4 tests/soak.py --calls 100000

The first fifth of the calls fills the library's caches. The rest keep evicting from them, and
must leave device memory, host memory and open files where they were.
"""

import argparse
import gc
import os
import random
import time
from collections import Counter, deque
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

import dist_gemm
from dist_gemm import catalogue, dispatch, tiles
from dist_gemm.backends import kernel
from dist_gemm.jit import compiler
from dist_gemm.problem import Operands, Options
from dist_gemm.validate import describe
from job import Job

OPERATIONS = "reduce-scatter", "reduce-scatter between barriers", "all-reduce", "gather", "local"
MIB = 1 << 20
# Enough for a kernel that is first used late, and for the heap's slack. Over 80,000 calls, a leak
# of one block of torch's allocator, or of 200 bytes on the host, is more.
ALLOWANCE = {"tensors": 0, "device, outside torch": 8 * MIB, "host": 16 * MIB, "open files": 0}
_SHIFTS = 256  # places at which a call's rows and columns may start


class Shape(NamedTuple):
    operation: str
    m: int
    n: int
    k: int


class Range(NamedTuple):
    """The largest M and N, and the values of K."""

    m: int
    n: int
    ks: tuple[int, ...]

    def draw(self, chance):
        m = chance.randint(0, chance.choice([self.m // 16, self.m]))
        n = 8 * chance.randint(1, self.n // 8)
        return Shape(chance.choice(OPERATIONS), m, n, chance.choice(self.ks))


ON_GPU = Range(1000, 1024, (72, 520))  # the largest all-reduces are relayed
ON_CPU = Range(48, 32, (8, 24))


def few_tiles():
    """The smallest of each kind: all of them would take minutes to compile."""
    kinds = {}
    for config in sorted(tiles.CONFIGS, key=lambda each: each.tile_m * each.tile_n):
        blocks = config.sharers * config.max_split
        if blocks <= 2 and config.tile[1] % 64 == 0 and not config.splits_tail:
            kinds.setdefault((config.swap_ab, blocks, config.max_split), config)
    return tuple(kinds.values())


class Factors:
    """Each call multiplies other slices of these, so what an earlier one left cannot pass."""

    def __init__(self, job, sizes, k):
        def signs(rank, lines):
            generator = torch.Generator().manual_seed(hash((rank, lines, k)))
            return torch.randint(-1, 2, (lines + _SHIFTS, k), generator=generator).float()

        ranks = range(job.size)
        a, b = [signs(r, sizes.m) for r in ranks], [signs(r, sizes.n).t() for r in ranks]
        partials = [(x @ y).bfloat16() for x, y in zip(a, b, strict=True)]
        total = sum(each.float() for each in partials)
        tensors = a[job.rank], b[job.rank], a[0], partials[job.rank], total, a[0] @ b[job.rank]
        self.a, self.b, self.common_a, self.partial, self.total, self.common_product = (
            each.to(job.device, torch.bfloat16) for each in tensors
        )


class Soak:
    def __init__(self, job, sizes):
        self.job, self.sizes, self.rank, self.size = job, sizes, job.rank, job.size
        self.factors = {k: Factors(job, sizes, k) for k in sizes.ks}
        self.barriers = dist_gemm.writers.ReduceScatterWriter(job.group, sync="barrier")
        self.chance = random.Random(0)  # the same on all ranks
        self.recent, self.counts = deque(maxlen=64), Counter()

    def run(self, calls, new_shapes):
        """Results are compared on the device, so the host runs ahead as it does in a model."""
        chance, wrong = self.chance, torch.zeros(calls, dtype=torch.bool, device=self.job.device)
        for index in range(calls):
            if index * new_shapes % calls < new_shapes:
                self.recent.append(shape := self.sizes.draw(chance))
            else:
                shape = chance.choice(self.recent)
            self.delay()
            result, expected = self.call(shape, *(chance.randrange(_SHIFTS) for _ in "mn"))
            assert result.shape == expected.shape, (shape, result.shape)
            torch.any(result != expected, out=wrong[index])
            self.counts[shape.operation] += 1
        self.job.synchronize()
        assert not wrong.any(), f"wrong calls: {wrong.nonzero().flatten().tolist()[:20]}"

    def grow_workspace_to_the_full(self):
        # The largest all-reduce that is not relayed needs more than some that are.
        for m in range(self.sizes.m, 0, -self.sizes.m // 12):
            self.call(Shape("all-reduce", m, self.sizes.n, self.sizes.ks[0]), 0, 0)
        self.call(Shape("gather", self.sizes.m, 8, self.sizes.ks[-1]), 0, 0)

    def delay(self):
        draw, length = self.chance.randrange(200 * self.size), self.chance.random()
        if draw % self.size != self.rank:
            return
        if draw < self.size:
            time.sleep(length * 1e-3)
        elif draw < 8 * self.size and self.job.on_kernels:
            torch.cuda._sleep(int(length * 400_000))

    def call(self, shape, row, col):
        """The result, and what it should be."""
        (operation, m, n, k), group = shape, self.job.group
        x, own = self.factors[k], dist_gemm.shard_range(m, self.rank, self.size)
        rows, cols = slice(row, row + m), slice(col, col + n)
        own_rows, b = slice(row + own.start, row + own.stop), x.b[:, cols]
        if operation == "gather":
            result = dist_gemm.all_gather_matmul(x.common_a[own_rows], b, group, gathered_size=m)
            return result, x.common_product[rows, cols]
        a = x.a[rows]
        if operation == "local":
            return dist_gemm.matmul(a, b), x.partial[rows, cols]
        if operation == "all-reduce":
            return dist_gemm.matmul_all_reduce(a, b, group), x.total[rows, cols]
        if operation == "reduce-scatter":
            return dist_gemm.matmul_reduce_scatter(a, b, group), x.total[own_rows, cols]
        return dist_gemm.matmul(a, b, writer=self.barriers), x.total[own_rows, cols]


def usage(job):
    """Collective. Ranks may share a GPU, so all must be at rest."""
    job.synchronize()
    gc.collect()
    torch.cuda.empty_cache()
    job.meet()
    found = {
        "host": int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE"),
        "open files": len(os.listdir("/proc/self/fd")),
    }
    if job.on_kernels:
        free, total = torch.cuda.mem_get_info()
        mine, everyone = (job.device.index, torch.cuda.memory_reserved()), [None] * job.size
        dist.all_gather_object(everyone, mine, job.control)
        torchs = sum(size for gpu, size in everyone if gpu == job.device.index)
        found["device, outside torch"] = total - free - torchs
        found["tensors"] = torch.cuda.memory_allocated()
    job.meet()
    return found


def load_compiler():
    """Its first use takes some 70 MB. With most kernels cached, that could come at any call."""
    a = torch.empty(512, 512, dtype=torch.bfloat16)
    problem = describe(Operands(a, a.t()), Options(), 0, 4)
    writer = dist_gemm.writers.ReduceScatterWriter()
    compiler.compile_kernel(catalogue.kernels_of(problem, writer)[0])


def run(job, calls):
    """Returns what to report."""
    soak, start = Soak(job, ON_GPU if job.on_kernels else ON_CPU), time.monotonic()
    if job.on_kernels:
        load_compiler()
    soak.grow_workspace_to_the_full()
    soak.run(calls // 5, new_shapes=min(calls // 5, dispatch.MOST_CALLS * 9 // 8))
    assert len(dispatch._oldest_first) >= dispatch.MOST_CALLS, "too few calls to fill the caches"
    if job.on_kernels:
        assert kernel._arguments.cache_info().currsize == kernel.MOST_ARGUMENT_SETS
    before, filled = usage(job), time.monotonic()
    soak.run(calls - calls // 5, new_shapes=dispatch.MOST_CALLS // 2)
    after = usage(job)
    changes = ", ".join(f"{name} {before[name]} {after[name] - before[name]:+}" for name in before)
    assert all(after[name] - before[name] <= ALLOWANCE[name] for name in before), changes
    times = f"{filled - start:.1f} + {time.monotonic() - filled:.1f} s"
    return f"{soak.counts.total()} calls exact in {times}: {dict(soak.counts)}; {changes}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--calls", type=int, default=100_000, help="at least 25,000")
    parser.add_argument("--timeout", type=float, default=60, help="seconds to wait for a peer")
    parser.add_argument("--every-tile", action="store_true", help="well over 100 kernels, not 30")
    arguments = parser.parse_args()
    if not arguments.every_tile:
        tiles.CONFIGS, tiles.CLOSER_CONFIGS, tiles.STRADDLING_CONFIGS = few_tiles(), (), ()
        tiles.ANY_CLUSTER_CONFIGS = tiles.ALIGNED_ANY_CLUSTER_CONFIGS = ()
    dist_gemm.init()
    on_gpu = torch.cuda.is_available()
    dist_gemm.configure(backend="kernel" if on_gpu else "auto", timeout=arguments.timeout)
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    job = Job(device, dist.new_group(backend="gloo"))
    print(f"rank {job.rank}: {run(job, arguments.calls)}", flush=True)
    job.meet()


if __name__ == "__main__":
    main()
