"""One set of cases for the portable backend, the CPU model and the GPU, at any number of ranks.

    call = case.call(rank, world_size, device)
    result = matmul_reduce_scatter(call.a, call.b, **call.options, **call.scatter_options)
    call.check(result)

Operands are small integers, so a product is exact in any order of summation, and each result
has one right value. The reference uses nothing of the library.
"""

import functools
import math
import zlib
from dataclasses import dataclass

import torch

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
UNTOUCHED = -12288.0  # around an `out`; exact in every dtype
_GUARD = 64  # elements before and after each tensor


@dataclass(frozen=True)
class Case:
    """A tuple of per-rank values repeats over the ranks. Layouts are those of `lay_out`."""

    name: str
    rows: tuple[int, ...] = (512,)  # a's leading dimensions
    n: int = 256
    k: int | tuple[int, ...] = 256
    batched: bool = False  # b is [rows[0], K, N]
    dtype: torch.dtype = BF16
    span: int = 4  # random values run from -span to span
    partials: tuple[float, ...] | None = None  # instead, each rank's a @ b is this everywhere
    a_layout: str | tuple[str, ...] = "row"
    b_layout: str | tuple[str, ...] = "row"
    out_layout: str | tuple[str, ...] | None = None  # None: no `out`
    out_dtype: torch.dtype | None = None
    wire_dtype: torch.dtype | None = None
    scatter_dim: int = 0
    reduce_op: str = "sum"
    alpha: float | tuple[float, ...] = 1.0
    alpha_on: str | None = None  # a tensor on the "device" or the "cpu"; None: a float
    alpha_dtype: torch.dtype = FP32
    bias: torch.dtype | None = None
    bias_layout: str = "row"
    bias_value: float | None = None  # None: random
    residual: torch.dtype | None = None
    residual_layout: str = "row"  # or "out": the residual is `out` itself
    residual_value: float | None = None
    on_four_ranks: float | None = None  # the result, worked out apart from the reference
    large: bool = False  # too slow for the CPU model

    def __str__(self):
        return self.name

    @property
    def result_dtype(self):
        return self.out_dtype or self.dtype

    def call(self, rank=0, world_size=1, device="cpu"):
        a, b = self._factors(rank)
        a = lay_out(a.to(self.dtype), _of(self.a_layout, rank), device)
        b = lay_out(b.to(self.dtype), _of(self.b_layout, rank), device)
        expected = _expected(self, rank, world_size, device).clone()
        options = {}
        if self.out_layout is not None:
            blank = torch.full(expected.shape, math.nan, dtype=self.result_dtype)
            options["out"] = lay_out(blank, _of(self.out_layout, rank), device, UNTOUCHED)
        elif self.out_dtype is not None:
            options["out_dtype"] = self.out_dtype
        alpha = _of(self.alpha, rank)
        if self.alpha_on is not None:
            where = device if self.alpha_on == "device" else "cpu"
            options["alpha"] = torch.tensor([alpha], dtype=self.alpha_dtype, device=where)
        elif alpha != 1:
            options["alpha"] = alpha
        if self.bias is not None:
            options["bias"] = lay_out(self._bias(), self.bias_layout, device)
        if self.residual is not None:
            residual = self._shard(self._residual(), rank, world_size)
            if self.residual_layout == "out":
                options["residual"] = options["out"].copy_(residual)
            else:
                options["residual"] = lay_out(residual, self.residual_layout, device)
        scatter_options = {
            "scatter_dim": self.scatter_dim,
            "reduce_op": self.reduce_op,
            "wire_dtype": self.wire_dtype,
        }
        return Call(a, b, options, scatter_options, expected)

    def expected(self, rank=0, world_size=1, device="cpu"):
        """The numerics contract in float64, with each rounding spelled out."""
        total = None
        for peer in range(world_size):
            a, b = (factor.to(device).double() for factor in self._factors(peer))
            alpha = torch.tensor(_of(self.alpha, peer), dtype=self.alpha_dtype).float().item()
            partial = _round(self._shard(a @ b, rank, world_size) * alpha, FP32)
            if world_size > 1:
                partial = _round(partial, self.wire_dtype or self.result_dtype)
            total = partial if total is None else _round(total + partial, FP32)
        if self.reduce_op == "avg":
            total = _round(total / torch.full_like(total, world_size), FP32)
        if self.bias is not None:
            bias = self._shard(self._bias().expand(*self.rows, self.n), rank, world_size)
            total = _round(total + bias.to(device), FP32)
        if self.residual is not None:
            total = _round(total + self._shard(self._residual(), rank, world_size).to(device), FP32)
        return total.float().to(self.result_dtype).contiguous()

    def _factors(self, rank):
        k = _of(self.k, rank)
        a_shape, b_shape = (*self.rows, k), (*self.rows[: self.batched], k, self.n)
        if self.partials is None:
            a = self._integers(f"a{rank}", a_shape, self.span)
            return a, self._integers(f"b{rank}", b_shape, self.span)
        # Two terms, for a partial such as 257 that the operands' dtype cannot hold.
        partial = _of(self.partials, rank)
        a = torch.zeros(a_shape)
        a[..., 0] = high = torch.tensor(partial, dtype=self.dtype).item()
        a[..., -1] = partial - high
        return a, torch.ones(b_shape)

    def _bias(self):
        return self._term("bias", (self.n,), self.bias_value, self.bias)

    def _residual(self):
        return self._term("residual", (*self.rows, self.n), self.residual_value, self.residual)

    def _term(self, role, shape, value, dtype):
        if value is not None:
            return torch.full(shape, value, dtype=dtype)
        # Too many digits for 16 bits, so that an fp32 term must stay fp32.
        return (self._integers(role, shape, 4000) / 8).to(dtype)

    def _integers(self, role, shape, span):
        generator = torch.Generator().manual_seed(zlib.crc32(f"{self.name} {role}".encode()))
        return torch.randint(-span, span + 1, shape, generator=generator, dtype=torch.int16)

    def _shard(self, whole, rank, world_size):
        chunks = whole.chunk(world_size, self.scatter_dim)
        return chunks[rank] if rank < len(chunks) else whole.narrow(self.scatter_dim, 0, 0)


@functools.lru_cache(maxsize=8)
def _expected(case, *where):
    """Scenarios build the same few cases again and again, each with a product for every rank."""
    return case.expected(*where)


@dataclass(frozen=True)
class Call:
    """One rank's arguments. With one rank, `matmul(a, b, **options)` gives the same result."""

    a: torch.Tensor
    b: torch.Tensor
    options: dict  # out, out_dtype, alpha, bias, residual
    scatter_options: dict  # scatter_dim, reduce_op, wire_dtype
    expected: torch.Tensor

    def check(self, result):
        assert_exact(result, self.expected)
        out = self.options.get("out")
        if out is None:
            assert result.is_contiguous(), f"a new result has strides {result.stride()}"
            return
        assert result is out, "the call did not return `out`"
        memory = out._base.clone()
        memory.as_strided(out.shape, out.stride(), out.storage_offset()).fill_(UNTOUCHED)
        spoiled = int((memory != UNTOUCHED).sum())
        assert not spoiled, f"{spoiled} elements outside `out` were written"


def assert_exact(result, expected):
    for field in "shape", "dtype", "device":
        got, wanted = getattr(result, field), getattr(expected, field)
        assert got == wanted, f"the result's {field} is {got}, not {wanted}"
    if torch.equal(result, expected):
        return
    result, expected = result.cpu(), expected.cpu()
    wrong = ((result != expected) & ~(result.isnan() & expected.isnan())).nonzero()
    if len(wrong):
        first = tuple(wrong[0].tolist())
        raise AssertionError(
            f"{len(wrong)} of {result.numel()} elements are wrong ({int(result.isnan().sum())} are "
            f"NaN), between {wrong.amin(0).tolist()} and {wrong.amax(0).tolist()} of "
            f"{list(result.shape)}; at {first}: {result[first].item()}, "
            f"not {expected[first].item()}"
        )


def lay_out(values, layout, device, around=math.nan):
    """A view of `values` on `device`, amid memory that holds `around`.

    row, column: dense, with the last or the second last dimension fastest
    padded, column_padded: the same, with a pitch that is a larger multiple of 16 bytes
    offset: dense rows, from an address that is no multiple of 16 bytes
    odd, column_odd: an odd pitch
    sparse: every second element, so that no stride is 1
    permuted: dense, with the first two dimensions swapped in memory
    """
    order = list(range(values.dim()))  # slowest first
    if layout in ("column", "column_padded", "column_odd"):
        order[-2:] = reversed(order[-2:])
    elif layout == "permuted":
        order[:2] = reversed(order[:2])
    else:
        assert layout in ("row", "padded", "offset", "odd", "sparse"), layout
    strides, step = [0] * len(order), 2 if layout == "sparse" else 1
    for dim in reversed(order):
        strides[dim] = step
        step *= max(values.shape[dim], 1)
        if dim == order[-1] and layout.endswith("padded"):
            step = (step + 15) // 8 * 8
        elif dim == order[-1] and layout.endswith("odd"):
            step += 1 + step % 2
    memory = torch.full((step + 2 * _GUARD,), around, dtype=values.dtype)
    view = (values.shape, strides, _GUARD + 3 * (layout == "offset"))
    memory.as_strided(*view).copy_(values)
    return memory.to(device).as_strided(*view)


def _of(value, rank):
    return value[rank % len(value)] if isinstance(value, tuple) else value


def _round(values, dtype):
    return values.float().to(dtype).double()


def _small(name, **fields):
    """Ragged in every dimension, with rows that are multiples of 16 bytes either way round."""
    return Case(name, **{"rows": (136,), "n": 72, "k": 88, "span": 8} | fields)


def _odd(name, **fields):
    return Case(name, **{"rows": (131,), "n": 67, "k": 45, "span": 8} | fields)


def _number(name, partials, on_four_ranks, **fields):
    return Case(name, partials=partials, on_four_ranks=on_four_ranks, **fields)


_ORDERS = ("row", "column")
_TERMS = {"alpha": 0.5, "bias": BF16, "residual": BF16}

SHAPES = [
    # In this order, a job's workspace is reused for smaller calls, and then grows.
    *(Case(f"m{m}", rows=(m,), large=m > 512) for m in (512, 10, 1, 0, 4097)),
    Case("m514_n257_k72", rows=(514,), n=257, k=72),
    Case("one_element", rows=(1,), n=1, k=1),
    _small("n1", n=1),
    _small("n0", n=0),
    _small("k1", k=1),
    _small("k0", k=0, bias=FP32, residual=BF16),
    _small("k0_on_the_first_rank", k=(0, 88, 88, 88)),
    _small("k0_on_the_second_rank", k=(88, 0, 88, 88), **_TERMS),
    _small("k_differs_by_rank", k=(200, 8, 77, 1, 64)),
    _small("a_1d", rows=()),
    _odd("a_1d_with_terms", rows=(), **_TERMS),
    _small("a_3d", rows=(5, 27)),
    _small("a_3d_empty", rows=(3, 0), scatter_dim=1),
    Case("scatter_dim_1", rows=(2, 64), scatter_dim=1),
    _small("scatter_dim_1_uneven", rows=(3, 50), scatter_dim=1, **_TERMS),
    _small("scatter_dim_1_of_one_row", rows=(70, 1), scatter_dim=1),
    _odd("scatter_dim_minus_2", rows=(2, 131), scatter_dim=-2),
    _small("scatter_dim_minus_3", rows=(9, 15), scatter_dim=-3),
    _small("scatter_dim_1_of_4d", rows=(2, 7, 11), scatter_dim=1, **_TERMS),
    _small("scatter_last", n=256, scatter_dim=-1),
    _odd("scatter_last_uneven", scatter_dim=1, **_TERMS),
    _small("scatter_last_of_3d", rows=(3, 45), scatter_dim=2, **_TERMS),
    _small("scatter_last_to_empty_shards", n=2, scatter_dim=-1, bias=BF16),
    _small("batched", rows=(5, 72), batched=True),
    _small("batched_once", rows=(1, 72), batched=True),
    _small("batched_empty", rows=(0, 72), batched=True),
    _odd("batched_scatter_rows", rows=(3, 131), batched=True, scatter_dim=1, **_TERMS),
    _small("batched_scatter_last", rows=(2, 40), batched=True, scatter_dim=-1, **_TERMS),
    _small("batched_one_row", rows=(6, 1), batched=True, b_layout="column"),
    *(
        Case(f"few_rows_m{m}", rows=(m,), n=136, k=2056, b_layout="column")
        for m in (1, 2, 7, 8, 16, 33, 64)
    ),
    Case("few_rows_with_terms", rows=(5,), n=263, k=1032, **_TERMS),
    Case("few_rows_scatter_last", rows=(9,), n=200, k=1032, scatter_dim=-1, **_TERMS),
    Case("few_rows_wide", rows=(16,), n=4096, k=1024, b_layout="column", large=True),
    Case(
        "few_rows_unaligned_weights",
        rows=(40,),
        n=2056,
        k=(3501, 3510, 3504, 3516),
        b_layout="column",
        large=True,
        **_TERMS,
    ),
    Case("tiles", rows=(1300,), n=1100, k=520, large=True),
    Case("tiles_with_terms", rows=(1300,), n=1104, k=520, b_layout="column", large=True, **_TERMS),
    Case("tiles_scatter_last", rows=(700,), n=1304, k=136, scatter_dim=1, large=True),
    Case("tiles_fp32", rows=(2, 650), n=520, k=200, scatter_dim=1, out_dtype=FP32, large=True),
    Case("more_tiles_than_sms", rows=(3080,), n=2056, k=72, b_layout="column", large=True),
]

LAYOUTS = [
    *(_small(f"a_{a}_b_{b}", a_layout=a, b_layout=b) for a in _ORDERS for b in _ORDERS),
    *(_odd(f"odd_a_{a}_b_{b}", a_layout=a, b_layout=b) for a in _ORDERS for b in _ORDERS),
    *(
        _odd(f"operands_{layout}", a_layout=layout, b_layout=layout)
        for layout in ("padded", "column_padded", "odd", "sparse")
    ),
    _small("a_offset", a_layout="offset"),
    _small("b_offset", b_layout="offset"),
    _small("a_3d_padded", rows=(5, 27), a_layout="padded"),
    _small("a_3d_permuted", rows=(5, 27), a_layout="permuted", scatter_dim=1),
    _small("a_3d_column", rows=(3, 40), a_layout="column"),
    _small("batched_column", rows=(3, 72), batched=True, a_layout="column", b_layout="column"),
    _small("batched_permuted", rows=(3, 72), batched=True, a_layout="permuted", b_layout="padded"),
    _small("out_row", out_layout="row"),
    _small("out_transposed", rows=(192,), out_layout="column"),
    _small("out_offset", out_layout="offset"),
    *(
        _odd(f"odd_out_{layout}", out_layout=layout)
        for layout in ("row", "column", "padded", "column_padded", "odd", "sparse")
    ),
    _odd("out_fp32_padded", out_layout="padded", out_dtype=FP32),
    _small("out_3d_permuted", rows=(9, 15), out_layout="permuted", scatter_dim=1),
    _small("out_of_scatter_last", out_layout="padded", scatter_dim=-1),
    _small("out_of_few_rows", rows=(3,), k=1032, out_layout="column_padded"),
    _small("out_batched_column", rows=(3, 40), batched=True, out_layout="column", scatter_dim=1),
    _small(
        "layouts_differ_by_rank",
        a_layout=("row", "odd", "column"),
        b_layout=("column", "row", "offset"),
        out_layout=("row", "column", "sparse"),
    ),
]

OPTIONS = [
    _small("fp16", dtype=FP16, span=20),
    _odd("fp16_column", dtype=FP16, span=20, a_layout="column", b_layout="column"),
    _small("fp16_to_bf16", dtype=FP16, out_dtype=BF16),
    _small("bf16_to_fp16", span=20, out_dtype=FP16),
    _small("fp32_out", span=100, out_dtype=FP32),
    _odd("fp32_out_bf16_wire", out_dtype=FP32, wire_dtype=BF16),
    _odd("fp32_wire", wire_dtype=FP32),
    _small("fp16_wire", span=20, wire_dtype=FP16, out_dtype=FP32),
    _small("fp16_wire_bf16_out", span=20, wire_dtype=FP16),
    _small("avg", reduce_op="avg", **_TERMS),
    # On 3 ranks, multiplying by a rounded 1/3 misses a third of these.
    _small("avg_divides", reduce_op="avg", out_dtype=FP32),
    _small("alpha", alpha=0.3),
    _small("alpha_zero", alpha=0.0, bias=BF16),
    _small("alpha_is_rounded_before_the_sum", alpha=0.3, out_dtype=FP32, bias=FP32),
    _small("alpha_differs_by_rank", alpha=(-1.5, 1.0, 0.1)),
    _small("alpha_tensor", alpha=(0.3, -2.0), alpha_on="device"),
    _small("alpha_tensor_bf16", alpha=0.3, alpha_on="device", alpha_dtype=BF16),
    _small("alpha_tensor_on_the_cpu", alpha=(0.7, 3.0), alpha_on="cpu"),
    _small("bias", bias=BF16),
    _odd("bias_fp32", bias=FP32, out_dtype=FP32),
    _small("bias_fp16_sparse", bias=FP16, bias_layout="sparse"),
    _small("bias_offset", bias=BF16, bias_layout="offset"),
    _small("residual", residual=BF16),
    _odd("residual_fp32", residual=FP32),
    _small("residual_fp16_column", residual=FP16, residual_layout="column"),
    _small("residual_offset", residual=BF16, residual_layout="offset"),
    _small("residual_is_out", residual=BF16, residual_layout="out", out_layout="row"),
    _odd(
        "residual_is_a_transposed_fp32_out",
        residual=FP32,
        residual_layout="out",
        out_layout="column_padded",
        out_dtype=FP32,
    ),
]

NUMBERS = [
    _number("sum_is_in_fp32", (256, 1, 1, -256), 2),
    _number("fp32_wire_keeps_257", (257, -256, 0, 0), 1, wire_dtype=FP32),
    _number("owner_rounds_its_partial_too", (257, -256, 0, 0), 0),
    _number("sum_of_eights", (8,), 32),
    _number("avg_of_eights", (8,), 8, reduce_op="avg"),
    _number("bias_is_added_once", (0,), 1, bias=BF16, bias_value=1),
    _number("sum_is_in_rank_order", (2**24, 1, -(2**24), 3), 3, wire_dtype=FP32),
    _number("wire_overflows_to_inf", (2**16, -(2**15), 0, 0), math.inf, wire_dtype=FP16),
    _number("alpha_comes_before_the_wire", (2**16,), 2**16, alpha=0.25, wire_dtype=FP16),
    _number("avg_comes_before_rounding", (2**15,), 2**15, dtype=FP16, reduce_op="avg"),
    _number(
        "bias_comes_before_the_residual",
        (2**24, 0, 0, 0),
        0,
        bias=BF16,
        bias_value=1,
        residual=BF16,
        residual_value=-(2**24),
    ),
    _number(
        "result_is_rounded_once",
        (256, 1, 0, 0),
        258,
        bias=BF16,
        bias_value=0.5,
        residual=BF16,
        residual_value=0.5,
    ),
]

CASES = SHAPES + LAYOUTS + OPTIONS + NUMBERS
BY_NAME = {case.name: case for case in CASES}
assert len(BY_NAME) == len(CASES)
