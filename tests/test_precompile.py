"""`dist-gemm precompile` has the kernels that real calls go on to ask for."""

import argparse
import contextlib
import functools
import itertools
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

import dist_gemm
from dist_gemm import catalogue, cli, dispatch, outer
from dist_gemm.backends import chips, strays
from dist_gemm.backends.experts import kernel_call
from dist_gemm.backends.gpu import Status
from dist_gemm.cli.precompile import command, kernels
from dist_gemm.comm.group import forget_destroyed
from dist_gemm.comm.workspace import Room, Workspace
from dist_gemm.gather.alone import GatherKernel
from dist_gemm.gather.calls import can_fuse
from dist_gemm.jit import compiler
from dist_gemm.tiles import Capacity
from dist_gemm.writers import ReduceScatterWriter
from job import configured

RANKS = 4
FEWER_SMS = Capacity((114, 57, 36, 26, 20, 16, 14, 12))


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


@pytest.fixture
def asked_for(monkeypatch):
    """Calls inside it run nothing, as rank 3 of 4. It collects what they would load on a chip."""

    @contextlib.contextmanager
    def collect(chip=chips.HOPPER, capacity=catalogue.H100):
        sources = set()
        gpu = SimpleNamespace(launcher=lambda s, _: sources.add(s), encode=lambda *_: bytes(128))
        gpu.claims = None

        def load(problem, writer=None, whole_k=False):
            workspace = Workspace(RANKS - 1, (0,) * RANKS, Room(), Status())
            if problem.gather and not (problem.n and can_fuse(problem)):
                GatherKernel(problem.gather, gpu, workspace, 1.0, capacity.sms)
            else:
                writer = writer or (ReduceScatterWriter() if problem.scatter else None)
                plan = chip.plan_kernel(problem, writer, capacity, whole_k)
                kernel_call(plan, gpu, Status(), workspace if problem.is_collective else None, 1.0)
            return lambda _: empty(*problem.result_shape, dtype=problem.out_dtype)

        monkeypatch.setattr(dispatch, "_local_calls", {})
        monkeypatch.setattr(dispatch, "_prepare", lambda problem, _, writer: load(problem, writer))
        monkeypatch.setattr(outer, "_kernel", lambda problem, _: load(problem, whole_k=True))
        monkeypatch.setattr(dist_gemm.gather.run, "_gather_scales", lambda *_: None)
        yield sources
        assert sources

    dist.init_process_group("fake", rank=RANKS - 1, world_size=RANKS, store=FakeStore())
    yield collect
    dist.destroy_process_group()
    forget_destroyed()


def precompiled(flags):
    command.add_arguments(parser := argparse.ArgumentParser())
    arguments = parser.parse_args(["--ranks", str(RANKS), *flags.split()])
    return {source for source, _ in command.wanted(arguments)}


def test_a_later_call_compiles_nothing(asked_for, tmp_path, monkeypatch, capsys):
    flags = f"precompile --ranks {RANKS} --op reduce-scatter --shape 16x512x256".split()
    with asked_for() as sources:
        dist_gemm.matmul_reduce_scatter(empty(16, 256), empty(512, 256).t())
    with configured(cache_dir=tmp_path):
        assert cli.main([*flags, "--dry-run"]) == 0 and not list(tmp_path.iterdir())
        assert cli.main(flags) == 0
        monkeypatch.setattr(compiler, "compile_kernel", None)
        for source in *sources, strays.PROBE:
            assert compiler.cubin_of(source).startswith(b"\x7fELF")
        assert cli.main(flags) == 0 and capsys.readouterr().out.endswith("lacks 0\n")


def test_training_at_any_size_on_any_hopper(asked_for):
    with asked_for(capacity=FEWER_SMS) as sources:
        for m, hidden, inner in (4, 4096, 1024), (200, 1024, 3584), (5000, 2048, 512):
            up, down = (empty(*x).requires_grad_() for x in ((inner, hidden), (hidden, inner)))
            x = empty(m // RANKS, hidden).requires_grad_()
            y = dist_gemm.matmul_reduce_scatter(dist_gemm.all_gather_matmul(x, up.t()), down.t())
            torch.autograd.grad(y, (x, up, down), torch.empty_like(y))
    assert not sources - precompiled("--op all-gather reduce-scatter --with backward")


def test_the_backward_pass_of_narrow_layers_and_of_few_rows(asked_for):
    with asked_for() as sources:
        for m, n, k in (11400, 480, 896), (136, 480, 8192), (248, 4952, 3200):
            x, weight = empty(m, k).requires_grad_(), empty(n, k).requires_grad_()
            y = dist_gemm.matmul(x, weight.t())
            torch.autograd.grad(y, (x, weight), torch.empty_like(y))
            dist_gemm.matmul_all_reduce(torch.empty_like(y), weight.detach())
    assert not sources - precompiled("--op matmul --with backward")


@pytest.mark.parametrize("sms", [16, 132])
def test_an_all_reduce_of_any_size(asked_for, sms):
    sizes = itertools.product((8, 64, 128, 242, 1024), (512, 2472, 5120), (1024, 14336))
    with asked_for(capacity=catalogue.H100.within(sms)) as sources:
        for m, n, k in sizes:
            dist_gemm.matmul_all_reduce(empty(m, k), empty(n, k).t())
    assert not sources - precompiled("--op all-reduce")


def test_one_row_with_a_scale_for_each_row(asked_for):
    a, b = (empty(rows, 512, dtype=torch.float8_e4m3fn) for rows in (1, 1024))
    with asked_for() as sources:
        dist_gemm.matmul(a, b.t(), a_scale=torch.ones(1, 1), b_scale=torch.ones(1, 1024))
    assert not sources - precompiled("--op matmul --dtype fp8-row")


@pytest.mark.parametrize("slow_memory", [1.0, 1.4], ids=["H200", "H100"])
def test_a_shape_on_either_full_hopper(asked_for, slow_memory):
    with asked_for(capacity=catalogue.H100._replace(slow_memory=slow_memory)) as sources:
        dist_gemm.matmul(empty(2048, 8192), empty(3584, 8192).t())
    assert not sources - precompiled("--op matmul --shape 2048x3584x8192")


def test_any_k_at_any_size(asked_for):
    with asked_for() as sources:
        for m, k in itertools.product((1, 2, 3, 8, 9, 300, 2000), (720, 2152, 3420)):
            dist_gemm.matmul(empty(m, k), empty(1152, k).t())
        for m in 9, 100, 180:
            dist_gemm.matmul(empty(m, 6826), empty(2560, 6826).t())
    assert any("ShiftingSource" in source.text for source in sources)
    assert {"dist_gemm_dots", "dist_gemm_pad"} < {source.name for source in sources}
    assert not sources - precompiled("--op matmul")


def test_a_models_shapes(asked_for, monkeypatch):
    with asked_for() as sources:
        for m in 8, 2048:
            x = dist_gemm.all_gather_matmul(empty(m // RANKS, 4096), empty(3584, 4096).t())
            dist_gemm.matmul_all_reduce(x, empty(4096, 3584).t(), bias=empty(4096))
    flags = "--model llama3-8b --tokens 8 2048 --op all-gather all-reduce --with bias"
    found = precompiled(flags)
    assert not sources - found and len(found) < 40
    for capacity in kernels._FULL_CHIPS[chips.HOPPER]:
        monkeypatch.setitem(kernels._FULL_CHIPS, chips.HOPPER, [capacity])
        assert len(precompiled(flags)) < 30


@pytest.mark.parametrize(
    ("architecture", "chip"), [("sm_90a", chips.HOPPER), ("sm_100a", chips.BLACKWELL)]
)
def test_fp8_and_experts(asked_for, architecture, chip):
    fp8, fp32, int32 = (
        functools.partial(empty, dtype=dtype)
        for dtype in (torch.float8_e4m3fn, torch.float32, torch.int32)
    )
    with asked_for(chip) as dense:
        for m in 4, 4000:
            a, b = fp8(m, 512), fp8(1024, 512).t()
            dist_gemm.matmul_all_reduce(a, b, a_scale=fp32(m, 4), b_scale=fp32(8, 4).t())
            dist_gemm.all_gather_matmul(a, b, a_scale=fp32(1), b_scale=fp32(1))
    flags = f"--arch {architecture} --op"
    assert not dense - (
        precompiled(f"{flags} all-reduce --dtype fp8-blockwise")
        | precompiled(f"{flags} all-gather --dtype fp8-tensor")
    )
    with asked_for(chip) as grouped:
        for m in 64, 4096:
            a, b = empty(m, 256).requires_grad_(), empty(16, 2048, 256).requires_grad_()
            routing = {"offsets": int32(16), "combine": (int32(m // 4, 4), fp32(m // 4, 4))}
            dist_gemm.matmul_reduce_scatter(a, b.mT, **routing)
            y = dist_gemm.matmul(a, b.mT, offsets=int32(16))
            torch.autograd.grad(y, (a, b), torch.empty_like(y))
    flags += " matmul reduce-scatter --experts 16 --with combine backward"
    assert not grouped - precompiled(flags)


def test_a_combine_with_a_bias_for_each_expert(asked_for):
    b, bias = empty(16, 2048, 256).mT, empty(16, 2048)
    with asked_for() as sources:
        for tokens in 16, 8192:
            combine = empty(tokens, 2, dtype=torch.int32), empty(tokens, 2, dtype=torch.float32)
            offsets = empty(16, dtype=torch.int32)
            dist_gemm.matmul(empty(2 * tokens, 256), b, bias=bias, offsets=offsets, combine=combine)
    assert not sources - precompiled("--op matmul --experts 16 --with combine bias")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--dtype nvfp4", "need Blackwell"),
        ("--tokens 8", "name one with --model"),
        ("--with combine", "give --experts"),
        ("--model llama3-8b --ranks 3", "another degree with --ranks"),
        ("--shape 8x8", "a shape is MxNxK"),
        ("--jobs 0", "above 0"),
        ("--op matmul --shape 8x8x8 --jobs 1", "cannot be written"),
    ],
)
def test_a_mistake_is_explained(tmp_path, capsys, flags, message):
    (tmp_path / "file").touch()
    with configured(cache_dir=tmp_path / "file"), pytest.raises(SystemExit, match="2"):
        cli.main(["precompile", *flags.split()])
    assert message in capsys.readouterr().err
