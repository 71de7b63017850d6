"""A user's smallest job, in the variant that the first argument names. Each rank prints a line."""

import os
import sys
import time

import torch
import torch.distributed as dist

import dist_gemm
from dist_gemm.comm import launchers
from dist_gemm.comm.group import resolve


def call(value=1):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    rank, size = dist.get_rank(), dist.get_world_size()
    a = torch.full((2 * size, 8), value * (rank + 1), dtype=torch.bfloat16, device=device)
    result = dist_gemm.matmul_reduce_scatter(a, torch.ones(8, 8, dtype=a.dtype, device=device))
    assert result.tolist() == [[value * 4 * size * (size + 1)] * 8] * 2, result
    sys.stdout.write(f"rank {rank} of {size} is right\n")


def plain():
    dist_gemm.init()
    group = dist.group.WORLD
    dist_gemm.init()
    assert dist.group.WORLD is group
    call()


def own_group():
    dist.init_process_group("gloo")
    dist_gemm.init()
    launchers.shutdown()
    call()
    dist.destroy_process_group()


def twice():
    for value in 1, 2:
        dist_gemm.init()
        time.sleep(0.3 * dist.get_rank())  # rank 0 would meet the keys of the first life
        assert resolve(None).exchange("life", value) == [value] * dist.get_world_size()
        call(value)
        dist.destroy_process_group()


def nvshmem_started_by_torch():
    import torch.distributed._symmetric_memory as symm_mem

    dist_gemm.init()
    dist_gemm.configure(backend="kernel")
    symm_mem.set_backend("NVSHMEM")
    theirs = symm_mem.empty(1024, device="cuda").fill_(dist.get_rank())
    handle = symm_mem.rendezvous(theirs, dist.group.WORLD)
    call()
    memory = resolve(None).link._memory
    assert type(memory).__name__ == "NvshmemHeap" and not memory._started, memory
    dist_gemm.finalize()
    dist.barrier()
    assert handle.get_buffer(0, (1024,), theirs.dtype).eq(0).all()  # torch's runtime lives on
    assert symm_mem.empty(1 << 20, device="cuda").fill_(1).all()
    call(2)


def split_communicator():
    from mpi4py import MPI

    dist_gemm.init(MPI.COMM_WORLD.Split(MPI.COMM_WORLD.Get_rank() // 2))
    call()


def rank_0_leaves_first():
    dist_gemm.init()
    call()
    others = dist.new_group([1, 2])
    if dist.get_rank() > 0:
        time.sleep(1.5)
        assert resolve(others).exchange("late", dist.get_rank()) == [1, 2]


def rank_1_raises():
    dist_gemm.init()
    if dist.get_rank() == 1:
        raise KeyError("the user's own bug")
    time.sleep(100)


def rank_1_dies():
    dist_gemm.init()
    call()
    dist.barrier()
    if dist.get_rank() == 1:
        os._exit(0)
    call()


globals()[sys.argv[1]]()
