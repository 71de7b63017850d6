"""Lambdas, and checks of them against torch, for the portable backend, the model and the GPU.

A check takes `run(a, b, **options)`, which is `matmul` on the backend under test.
"""

import math

import torch
import torch.nn.functional as F

from cases import BF16, FP16, FP32, assert_exact

SPECIAL = [0.0, 1.0, -1.0, 2.5, -2.5, 1e-20, 1e9, -80.0, 80.0, math.inf, -math.inf, math.nan]

# Functions of one value. Each group is one kernel.
GROUPS = {
    "activations": [
        *(F.silu, F.gelu, F.relu, F.relu6, F.leaky_relu, F.elu, F.softplus, F.hardtanh),
        *(F.hardswish, F.hardsigmoid, F.softsign, torch.sigmoid, torch.tanh),
        lambda v: F.gelu(v, approximate="tanh"),
    ],
    "more activations": [F.mish, F.logsigmoid, F.selu, F.celu, torch.erfc, torch.atan, torch.tan],
    "transcendental": [
        *(torch.exp, torch.exp2, torch.expm1, torch.log, torch.log2, torch.log10, torch.log1p),
        *(torch.sin, torch.cos, torch.sqrt, torch.rsqrt, torch.erf, torch.reciprocal),
    ],
    "arithmetic": [
        *(torch.sign, torch.frac, torch.round, torch.ceil, torch.nan_to_num, torch.isfinite),
        *(torch.isnan, torch.isinf, torch.square),
        lambda v: v**1.5,
        lambda v: v // -0.7,
        lambda v: v % -0.7,
        lambda v: 3 / v - (1 - v),
        lambda v: v.masked_fill(v > 1, -3).lerp(v, 0.75),
        lambda v: (v.nan_to_num(0, 0, 0).long() << 33) // -7 % 1000,
    ],
}

# These round once, so a result has one right value, however they are nested.
_FLOAT = [
    *("({f} + {f})", "({f} - {i})", "({f} * {f})", "({f} / 4)", "(2 - {f})", "-{f}", "abs({f})"),
    *("F.relu({f})", "{f}.clamp(-3, 5.5)", "torch.maximum({f}, {f})", "{f}.floor()", "({f} % 3)"),
    *("torch.where({b}, {f}, {f})", "torch.where({b}, 1.5, {f})", "{f}.to(BF16)", "{f}.half()"),
    *("({i} * 0.25)", "({f} * scale)", "table[{i} % 16 - 8, {i} % 5]", "({f} * {b})"),
]
_INTEGER = [
    *("({i} + {i})", "({i} - 7)", "({i} * {i})", "({i} // -3)", "({i} % -5)", "({i} ^ {i})"),
    *("(9 // ({i} | 1))", "({i} >> 1)", "{i}.int()", "{i}.to(torch.int8).long()", "{b}.long()"),
    *("order[{i} % 11]", "torch.minimum({i}, {i})", "torch.fmod({i}, 4)"),
]
_BOOL = ["({f} > {f})", "({i} <= {i})", "({f} == 2)", "({b} & {b})", "~{b}", "({f} != {f})"]
_RULES = {"f": _FLOAT, "i": _INTEGER, "b": _BOOL}
_LEAVES = {"f": ["v", "vector[col]"], "i": ["row", "col", "(row - col)"], "b": ["(row > col)"]}


def expression(random, kind="f", depth=3):
    if depth == 0:
        return random.choice(_LEAVES[kind])
    first, *rest = random.choice(_RULES[kind]).split("{")
    parts = (expression(random, part[0], depth - 1) + part[2:] for part in rest)
    return "(" + first + "".join(parts) + ")"


def integers(*shape, device="cpu", dtype=BF16, seed=0):
    generator = torch.Generator().manual_seed(seed + math.prod(shape))
    return torch.randint(-3, 4, shape, generator=generator).to(device, dtype)


def places(shape, device="cpu"):
    rows = torch.arange(math.prod(shape[:-1]), device=device).view(*shape[:-1], 1)
    return torch.broadcast_tensors(rows, torch.arange(shape[-1], device=device))


def _each(run, functions, values, device):
    """Each function's results on `values`, from one call."""
    rows, cols = values.shape
    results = torch.full((len(functions), rows, cols), 77.0, device=device)

    def store(v, row, col):
        for index, function in enumerate(functions):
            results[index, row, col] = function(v, row, col)

    a, b = (torch.zeros(size, 8, dtype=BF16, device=device) for size in (rows, cols))
    assert run(a, b.t(), residual=values.to(device), store=store) is None
    return results.cpu()


def _sample(rows, cols):
    values = 3 * torch.randn(rows, cols, generator=torch.Generator().manual_seed(0))
    values[1, : len(SPECIAL)] = torch.tensor(SPECIAL)
    return values


def check_group(run, name, device="cpu"):
    functions, values = GROUPS[name], _sample(9, 40)
    results = _each(run, [lambda v, *_, f=f: f(v) for f in functions], values, device)
    for index, (function, result) in enumerate(zip(functions, results, strict=True)):
        expected = function(values).float()
        if function is F.gelu:  # torch's CPU kernel gives NaN for inf, and its GPU kernel inf
            expected = expected.where(values != math.inf, math.inf)
        torch.testing.assert_close(
            result,
            expected,
            rtol=2e-6,
            atol=1e-6,
            equal_nan=True,
            msg=lambda m, i=index: f"{i}: {m}",
        )


def check_expressions(run, texts, device="cpu"):
    def compiled(device):
        names = {"torch": torch, "F": F, "BF16": BF16, "scale": -1.5}
        names["vector"] = integers(40, device=device) / 8
        names["table"] = integers(5, 8, device=device, dtype=FP16).t()
        names["order"] = integers(11, device=device, dtype=torch.int32)
        return [eval(f"lambda v, row, col: {text}", names) for text in texts]

    values = _sample(9, 40)
    results = _each(run, compiled(device), values, device)
    for text, function, result in zip(texts, compiled("cpu"), results, strict=True):
        expected = function(values, *places(values.shape)).float()
        torch.testing.assert_close(
            result, expected, rtol=0, atol=0, equal_nan=True, msg=lambda m, t=text: f"{t}: {m}"
        )


def check_epilogue(run, shape, device="cpu", out_layout="row", k=24):
    """The order of alpha, both lambdas and the addends, on batches with ragged edges."""
    batches, m, n = shape
    a, b = integers(batches, m, k, device=device), integers(batches, n, k, device=device).mT
    bias, residual = integers(n, device=device), integers(*shape, device=device, seed=1)
    gate = integers(batches * m, n, device=device, seed=2)

    def first(v, row, col):
        return v.clamp(max=6) + (row & 3)

    def last(v, row, col):
        return F.relu(v) * gate[row, col] + col

    where = places(shape, device)
    expected = last(first(a.float() @ b.float() * 0.5, *where) + bias + residual, *where)
    out = residual if out_layout == "row" else torch.empty_like(residual.mT.contiguous()).mT
    options = {"alpha": 0.5, "bias": bias, "residual": residual, "out": out}
    assert_exact(run(a, b, partial_epilogue=first, epilogue=last, **options), expected.to(BF16))


def check_silu(run, m, n, device="cpu"):
    a, b = integers(m, 8, device=device), integers(n, 8, device=device).t()
    bias, residual = integers(n, device=device), integers(m, n, device=device, seed=1)
    expected = F.silu((a.double() @ b.double()) + bias + residual).to(BF16)
    assert_exact(
        run(a, b, bias=bias, residual=residual, epilogue=lambda v, r, c: F.silu(v)), expected
    )


def check_outside(run, device="cpu"):
    """A load outside a captured tensor gives 0, and a store there is dropped."""
    a, b = integers(20, 8, device=device), integers(24, 8, device=device).t()
    memory = torch.full((40,), 5.0, device=device)
    source, target = memory[10:14].copy_(torch.arange(1, 5)), torch.ones(30, 30, device=device)
    window = target[5:15, 5:25]

    def store(v, row, col):
        window[row, col] += v + source[col - 8] + source[(row + 1) << 32]

    expected = target.clone()
    added = torch.tensor([0] * 4 + [1, 2, 3, 4] * 2 + [0] * 8, device=device)
    expected[5:15, 5:25] += (a.float() @ b.float())[:10, :20] + added
    run(a, b, store=store)
    assert_exact(target, expected)


def check_new_captures(run, device="cpu"):
    """New numbers, tensors and sizes each give their own result."""
    a, b = integers(16, 8, device=device), integers(24, 8, device=device).t()
    for scale, size in (2, 24), (-0.5, 24), (-0.5, 24), (3.0, 99):
        vector = torch.randint(9, (size,), device=device)
        result = run(a, b, out_dtype=FP32, epilogue=lambda v, r, c: v * scale + vector[c])  # noqa: B023
        assert_exact(result, a.float() @ b.float() * scale + vector[:24])


# Each way to spell an operation reaches the tracer under a name of its own.
SPELLINGS = [
    *(
        "2 ** (col % 5)",
        "(row - 3) ** 3",
        "7 % (col + 1)",
        "1 << (col % 9)",
        "900 >> col",
        "5 & row",
    ),
    *("torch.rsub(v, 2)", "torch.add(v, col, alpha=2)", "torch.sub(3, v)", "+v", "row / 4"),
    *("torch.div(row - 4, 3, rounding_mode='trunc')", "v.div(2, rounding_mode='floor')"),
    *("v.where(v > 0, 2)", "torch.where(v > 0, input=v, other=-v)", "torch.where(row > 2, 1, 0)"),
    *("torch.max(v, torch.tensor(0.5))", "v.min(other=col)", "v.clip(min=row, max=col)"),
    *("torch.full_like(v, 3)", "torch.zeros_like(col) + torch.ones_like(v)", "v.type_as(table)"),
    *("torch.logical_and(v, row)", "(row > 1) + (col > 1)", "row.to(torch.uint8) - 5", "row > 2.5"),
    *(
        "v.to(BF16) == 2.501",
        "v.to(BF16) + v.half()",
        "v.bool()",
        "v.to(v.device).clone().detach()",
    ),
    *("v * vector.shape[0]", "table.t()[-1, row - 8 + (row == 8).long() * -1]", "order[3] + row"),
    *(
        "torch.remainder(5, col + 1)",
        "F.hardtanh(v, -2, 3)",
        "F.leaky_relu(v, 0.5)",
        "v.abs().neg_()",
    ),
]
