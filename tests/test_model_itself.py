"""The CPU model accepts small right kernels, and names what is wrong with each flawed one."""

import functools
import re
import struct

import pytest
import torch

from model import build, tensor_map
from model.machine import Kernel, Machine, ModelError

SEEDS = range(20)
SOURCE = build.HERE / "probes.cuh"
PROBES, FLAWS = (
    re.findall(r"\w+", re.search(rf"enum {name} {{(.*?)}}", SOURCE.read_text(), re.S)[1])
    for name in ("Probe", "Flaw")
)
X = torch.randint(-4, 5, (64, 64), generator=torch.Generator().manual_seed(0)).bfloat16()
EXPECTED = {
    "message": torch.arange(32.0),
    "copy_message": torch.arange(32.0),
    "square": (X[:, :16].float() @ X[:8, :16].float().T).flatten(),
    "neighbours": torch.tensor([5.0]),
    "chained": torch.tensor([3.0]),
}


@functools.cache
def kernel():
    return Kernel("probes", f'#include "{SOURCE}"\n')


def run(probe, flaw="none", seed=0, open_to_peers=True, **options):
    """Returns the probe's result, and the schedule's hash."""
    ranks = 2 if "message" in probe else 1
    machine = Machine(ranks)
    memory, flag = torch.full((160,), torch.nan), torch.zeros(1, dtype=torch.int32)
    data = memory[-memory.data_ptr() % 128 // 4 :]
    out = torch.zeros_like(EXPECTED[probe])
    machine.add_buffer("x", X, 0)
    machine.add_buffer("out", out, ranks - 1)
    machine.add_buffer("data", data, 1, open_to_peers)
    machine.add_buffer("flag", flag, 1, open_to_peers)
    if probe == "square":
        box = tensor_map.encode(X.data_ptr(), 2, (64, 64, 1), (128, 0), (64, 64, 1))
    else:
        box = tensor_map.encode(data.data_ptr(), 4, (32, 4, 1), (128, 0), (32, 8, 1))
    blocks = 2 if probe == "neighbours" else 1
    geometry = {"blocks": blocks, "cluster": blocks, "threads": 128 if probe == "square" else 32}
    for rank in (0, 0, 0) if probe == "chained" else range(ranks):
        pointers = 0, data.data_ptr(), 0, flag.data_ptr(), out.data_ptr()
        numbers = PROBES.index(probe), FLAWS.index(flaw), rank
        arguments = box + struct.pack("5Q3i12x", *pointers, *numbers)
        overlap = probe == "chained"
        machine.launch(rank, kernel(), arguments, shared_bytes=9216, overlap=overlap, **geometry)
    return out, machine.run(seed, **options)


@pytest.mark.parametrize("probe", PROBES)
def test_a_right_kernel_is_right_under_every_schedule(probe):
    for seed in SEEDS:
        assert torch.equal(run(probe, seed=seed)[0], EXPECTED[probe])


def test_a_seed_fixes_the_schedule_and_other_seeds_change_it():
    traces = [run("square", seed=seed)[1] for seed in SEEDS]
    assert traces == [run("square", seed=seed)[1] for seed in SEEDS]
    assert len(set(traces)) == len(SEEDS)


@pytest.mark.parametrize(
    ("probe", "flaw", "report"),
    [
        ("message", "no_release", "data race on byte .* of rank 1's data"),
        ("message", "no_acquire", "data race"),
        ("message", "no_signal", r"deadlock\n.* warp 0 waits for .*rank 1's flag.* probes.cuh:\d+"),
        ("message", "past_the_end", "out of bounds: .* byte 128 of rank 1's out"),
        ("message", "misaligned", "misaligned|out of bounds"),
        ("message", "divergent", "divergence"),
        ("copy_message", "no_proxy_fence", "no fence_async_shared"),
        ("copy_message", "only_read", "data race on byte .* of rank 1's data"),
        ("copy_message", "early_reuse", "data race on byte 0 of the shared memory"),
        ("copy_message", "negative", "negative coordinates"),
        ("square", "no_wait", "data race(.|\n)*wgmma"),
        ("square", "no_mma_fence", "no mma_fence"),
        ("square", "no_mma_wait", "before mma_wait"),
        ("square", "few_bytes", "deadlock\n.* warp 0 1 2 3 waits for parity 0 of the mbarrier"),
        ("chained", "no_wait", "before wait_for_prior_grid"),
    ],
)
def test_a_flaw_is_reported_under_every_schedule(probe, flaw, report):
    for seed in SEEDS:
        with pytest.raises(ModelError, match=report):
            run(probe, flaw, seed)


@pytest.mark.parametrize(
    ("flaw", "report"), [("early_exit", "has exited"), ("no_cluster_sync", "not initialised")]
)
def test_a_flaw_of_timing_is_reported_under_some_schedule(flaw, report):
    with pytest.raises(ModelError, match=report):
        for seed in SEEDS:
            run("neighbours", flaw, seed)


@pytest.mark.parametrize("flaw", ["only_read", "early_reuse"])
def test_copies_are_late_enough_to_spoil_a_result(flaw):
    results = (run("copy_message", flaw, seed, check_races=False)[0] for seed in range(100))
    assert not all(torch.equal(result, EXPECTED["copy_message"]) for result in results)


def test_a_rank_reaches_only_the_memory_that_its_peers_open():
    with pytest.raises(ModelError, match="rank 0 cannot reach .* rank 1's data"):
        run("message", open_to_peers=False)


def test_a_deadline_expires_only_when_nothing_else_can_happen():
    assert run("message", "no_signal", let_deadlines_expire=True)[0].tolist() == [-1] * 32
    for seed in SEEDS:
        result, _ = run("message", seed=seed, let_deadlines_expire=True)
        assert torch.equal(result, EXPECTED["message"])


@pytest.mark.parametrize(
    "change",
    [
        {"address": 4104},
        {"sizes": (64, 0, 1)},
        {"strides": (136, 0)},
        {"box": (64, 257, 1)},
        {"box": (128, 8, 1)},
    ],
)
def test_a_tensor_map_keeps_the_drivers_limits(change):
    legal = {"address": 4096, "sizes": (64, 64, 1), "strides": (128, 0), "box": (64, 8, 1)}
    assert len(tensor_map.encode(element_bytes=2, **legal)) == 128
    with pytest.raises(ValueError, match="a tensor map needs"):
        tensor_map.encode(element_bytes=2, **legal | change)
