"""Cases for the all-reduce and the all-gather, in the manner of cases.py."""

from dataclasses import dataclass, fields, replace

import torch

from cases import BF16, BY_NAME, FP16, FP32, NUMBERS, Call, Case, assert_exact, lay_out


@dataclass(frozen=True)
class AllReduceCase(Case):
    """The same numbers as the reduce-scatter's case, with all of the shards."""

    def call(self, rank=0, world_size=1, device="cpu"):
        call = super().call(rank, world_size, device)
        return replace(
            call, scatter_options=call.scatter_options | {"scatter_dim": -1, "to_all": True}
        )

    def _shard(self, whole, rank, world_size):
        return whole


@dataclass(frozen=True)
class GatherCase(Case):
    """`rows` are the gathered `a`'s. Each rank has its own `b`, bias and residual."""

    gather_dim: int = 0
    returns: bool = False  # return_gathered
    own_n: tuple[int, ...] | None = None  # instead of `n`, for each rank
    salt: int = 0

    def call(self, rank=0, world_size=1, device="cpu"):
        n = self.own_n[rank % len(self.own_n)] if self.own_n else self.n
        local = Case.call(replace(self, n=n, salt=rank, a_layout="row"), device=device)
        shard = _chunk(local.a, rank, world_size, self.gather_dim)
        shard = lay_out(shard.cpu(), self.a_layout, device)
        where = {"gather_dim": self.gather_dim, "gathered_size": local.a.shape[self.gather_dim]}
        whole = local.a if self.returns else None
        return GatherCall(shard, local.b, local.options, where, local.expected, whole)

    def _integers(self, role, shape, span):
        return super()._integers(role if role == "a0" else f"{role} {self.salt}", shape, span)


@dataclass(frozen=True)
class GatheredWeightCase(Case):
    """The gradient of a column-parallel weight: `b` is gathered, and `depth` are its leading
    dimensions, which together are K."""

    depth: tuple[int, ...] = (200,)
    gather_dim: int = 0
    salt: int = 0

    def call(self, rank=0, world_size=1, device="cpu"):
        k = torch.Size(self.depth).numel()
        local = Case.call(replace(self, k=k, salt=rank), device=device)
        shard = _chunk(local.b.view(*self.depth, self.n), rank, world_size, self.gather_dim)
        where = {"gather_dim": self.gather_dim, "gathered_size": self.depth[self.gather_dim]}
        return GatherCall(
            local.a, shard.contiguous(), local.options, where, local.expected, None, "b"
        )

    def _integers(self, role, shape, span):
        return super()._integers(role if role == "b0" else f"{role} {self.salt}", shape, span)


@dataclass(frozen=True)
class GatherCall(Call):
    gathered: torch.Tensor | None = None  # what return_gathered must give
    operand: str = "a"

    def check(self, result):
        if self.gathered is not None:
            gathered, result = result
            assert_exact(gathered, self.gathered)
        super().check(result)


def _chunk(whole, rank, world_size, dim):
    chunks = whole.chunk(world_size, dim)
    return chunks[rank] if rank < len(chunks) else whole.narrow(dim, 0, 0)


def all_reduce_of(case, **changes):
    values = {field.name: getattr(case, field.name) for field in fields(case)}
    return AllReduceCase(**values | {"name": f"all_reduce_{case.name}"} | changes)


def _gather(name, **changes):
    defaults = {"rows": (136,), "n": 72, "k": 88, "span": 8, "b_layout": "column"}
    return GatherCase(f"gather_{name}", **defaults | changes)


def _weight(name, **changes):
    defaults = {"rows": (72,), "n": 328, "a_layout": "column"}
    return GatheredWeightCase(f"gather_b_{name}", **defaults | changes)


_TERMS = {"alpha": 0.5, "bias": BF16, "residual": BF16}
_ALL_REDUCED = """m10 m1 m0 m514_n257_k72 n1 n0 k0_on_the_second_rank a_1d a_3d batched
    batched_scatter_rows few_rows_m7 few_rows_with_terms out_transposed layouts_differ_by_rank
    fp32_out_bf16_wire fp32_wire avg residual_is_out tiles_with_terms
    few_rows_unaligned_weights""".split()

ALL_REDUCES = [
    *(all_reduce_of(BY_NAME[name]) for name in _ALL_REDUCED),
    *(all_reduce_of(case, rows=(24,), n=64) for case in NUMBERS),
    # From three ranks on, the owners relay these.
    AllReduceCase("all_reduce_relayed", rows=(1800,), n=1024, k=72, large=True, **_TERMS),
    AllReduceCase(
        "all_reduce_relayed_odd", rows=(3, 401), n=1001, k=40, out_dtype=FP32, large=True
    ),
]

GATHERS = [
    *(_gather(f"m{m}", rows=(m,), returns=m < 512, large=m > 512) for m in (512, 10, 1, 0, 4097)),
    _gather("m514_n257_k72", rows=(514,), n=257, k=72, returns=True),
    _gather("ragged_k", rows=(131,), n=67, k=45, returns=True),
    _gather("k0", k=0, bias=FP32, returns=True),
    _gather("n0", n=0, returns=True),
    _gather("n_differs_by_rank", own_n=(72, 0, 200)),
    _gather("wide_rows", rows=(40,), k=2056),
    _gather("terms", **_TERMS),
    _gather("fp16_to_fp32", dtype=FP16, out_dtype=FP32, b_layout="row"),
    _gather("dim_0_of_3d", rows=(5, 27), returns=True),
    _gather("dim_1", rows=(2, 256), gather_dim=1),
    _gather("dim_1_uneven", rows=(3, 50), gather_dim=-2, returns=True),
    _gather("dim_1_of_one_row", rows=(70, 1), gather_dim=1),
    _gather("dim_1_of_4d", rows=(2, 7, 11), gather_dim=1),
    _gather("batches", rows=(5, 72), batched=True, returns=True),
    _gather("batched_rows", rows=(3, 131), batched=True, gather_dim=1),
    *(_gather(f"a_{each}", a_layout=each) for each in ("padded", "column", "offset", "sparse")),
    _gather("a_3d_permuted", rows=(5, 27), a_layout="permuted", gather_dim=1),
    _gather("out_transposed", rows=(192,), out_layout="column"),
    _gather("out_odd", rows=(131,), n=67, out_layout="odd"),
    _gather("tiles", rows=(4096,), n=1104, k=1032, returns=True, large=True, **_TERMS),
    _gather("tiles_uneven", rows=(3001,), n=1304, k=520, large=True),
    _gather("tiles_dim_1", rows=(3, 2048), n=520, k=264, gather_dim=1, large=True),
    _weight("rows"),
    _weight("one_row", depth=(1,)),
    _weight("no_rows", depth=(0,)),
    _weight("ragged", n=67),
    _weight("dim_1_uneven", depth=(3, 50), gather_dim=1),
    _weight("into_fp32", residual=FP32, residual_layout="out", out_layout="row", out_dtype=FP32),
    _weight("tiles", rows=(1304,), n=4104, depth=(2, 515), gather_dim=1, span=2, large=True),
]
