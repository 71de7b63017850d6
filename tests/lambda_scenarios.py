"""Lambdas on a job's ranks. scenarios.py registers these."""

import torch

from cases import BF16, FP32, Call, Case, assert_exact
from lambdas import integers, places


def shard_of(whole, dim, rank, world_size):
    chunks = whole.chunk(world_size, dim)
    return chunks[rank] if rank < len(chunks) else whole.narrow(dim, 0, 0)


def epilogue_follows_the_sum_and_partial_epilogue_precedes_it(job):
    call = job.build(Case("relu", partials=(3, -1, -1, -2)))
    partials = [(3, -1, -1, -2)[rank % 4] for rank in range(job.size)]
    for role, expected in [
        ("epilogue", max(sum(partials), 0)),
        ("partial_epilogue", sum(max(partial, 0) for partial in partials)),
    ]:
        result = job.run(call, **{role: lambda v, row, col: v.relu()})
        assert_exact(result, torch.full_like(call.expected, expected))


def lambdas_see_global_and_local_places(job):
    shape = (2, 67, 72)
    factors = [integers(2, 67, 8, device=job.device, seed=rank) for rank in range(job.size)]
    b, bias = integers(8, 72, device=job.device), integers(72, device=job.device)
    gate, where = integers(134, 72, device=job.device, dtype=BF16), places(shape, job.device)

    def first(v, row, col):
        return v + gate[row, col]

    def last(v, row, col):
        return v + 1000 * row - col

    total = last(sum(first(a.float() @ b.float(), *where) for a in factors) + bias, *where)
    for dim in 1, 2:
        expected = shard_of(total, dim, job.rank, job.size).flatten(0, 1).t()
        target = torch.zeros_like(expected)

        def store(v, row, col, local_row, local_col, target=target):
            target[local_col, local_row] = v

        call = Call(
            factors[job.rank], b, {"bias": bias, "out_dtype": FP32}, {"scatter_dim": dim}, None
        )
        assert job.run(call, partial_epilogue=first, epilogue=last, store=store) is None
        job.synchronize()
        assert_exact(target, expected)


SCENARIOS = [
    epilogue_follows_the_sum_and_partial_epilogue_precedes_it,
    lambdas_see_global_and_local_places,
]
