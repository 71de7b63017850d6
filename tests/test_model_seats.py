"""Tiles that are dealt out by SM, on the CPU model, where blocks often come to the same one."""

from dataclasses import replace

import pytest
import torch

from cases import BF16
from dist_gemm.tiles import TileConfig
from dist_gemm.writers import RegisterToGMemWriter
from model.job import ModelJob
from tile_cases import long_tiles, rows_of, seated, seated_with_tail

SMALL = TileConfig(64, 16, swap_ab=True)
SMALL_WITH_TAIL = replace(SMALL, splits_tail=True)


@pytest.fixture(autouse=True)
def seats_for_any_k(monkeypatch):
    monkeypatch.setattr("dist_gemm.plan._STEPS_OF_A_CLAIM", 0)


def tiles(down, across, **fields):
    return rows_of(16 * down - 3, f"{down} x {across}", n=64 * across - 8, **fields)


def queue(job, case, config=SMALL, writer=None, choose=seated, **tiling):
    job.chip = replace(job.chip, configs_for=lambda _: (config,))
    return job.queue(case, writer, config=choose, **tiling)


@pytest.mark.parametrize("resident_clusters", [None, 1, 3])
@pytest.mark.parametrize("shape", [(2, 2), (2, 3), (3, 5)], ids=str)
def test_each_tile_is_made_once_however_few_blocks_run_at_once(shape, resident_clusters):
    job = ModelJob(sms=6, resident_clusters=resident_clusters)
    for seed in range(3):
        for _ in range(3):  # each may claim its SMs while the one before runs
            queue(job, tiles(*shape))
        job.check(seed)
    assert job.gpus[0].claimed[:8].tolist() == [6 * 9, *[9] * 6, 0]


@pytest.mark.parametrize("resident_clusters", [None, 1, 3])
@pytest.mark.parametrize(("shape", "sms"), [((2, 2), 14), ((2, 3), 8), ((3, 4), 8)], ids=str)
def test_each_part_of_a_tail_is_made_once(shape, sms, resident_clusters):
    job, config = ModelJob(sms=sms, resident_clusters=resident_clusters), SMALL_WITH_TAIL
    for seed in range(2):
        for _ in range(2):
            queue(job, tiles(*shape, k=29 * 64 - 8), config, choose=seated_with_tail)
        job.check(seed)
    assert job.gpus[0].claimed[: sms + 2].tolist() == [sms * 4, *[4] * sms, 0]


def test_a_latecomer_looks_past_the_first_warps_worth_of_sms():
    job = ModelJob(sms=40, resident_clusters=4)
    for _ in range(2):
        queue(job, tiles(5, 8, k=8), writer=RegisterToGMemWriter())
    job.check(seed=0)


def test_the_counts_may_wrap():
    job, grids = ModelJob(sms=6), 2**32 - 2
    counts = torch.tensor([6 * grids, *[grids] * 6]).to(torch.int32)
    job.gpus[0].claimed[:7] = counts
    for _ in range(4):
        queue(job, tiles(2, 3))
    job.check(seed=0)
    assert job.gpus[0].claimed[:7].tolist() == [12, *[2] * 6]


@pytest.mark.parametrize("counts", [[0, 10, 20, 30, 40, 50, 60], [12, 0, 0, 0, 0, 0, 0]], ids=str)
def test_spoilt_counts_are_reported(counts):
    job = ModelJob(sms=6)
    job.gpus[0].claimed[:7] = torch.tensor(counts)
    queue(job, tiles(2, 3))
    job.run(seed=0)
    assert job.gpus[0].status.fault == 1


@pytest.mark.parametrize("resident_clusters", [None, 1])
@pytest.mark.parametrize("steps", [5, 6, 13])
def test_a_ring_with_a_spare_stage_goes_round(steps, resident_clusters):
    """It has six. With one cluster at a time, blocks guess wrong, and discard a full ring."""
    config, job = TileConfig(128, 128), ModelJob(sms=4, resident_clusters=resident_clusters)
    queue(job, rows_of(136, n=392, k=64 * steps - 8), config)
    job.check(seed=steps)


def test_a_grid_that_lets_the_next_start_only_after_its_tiles_has_claimed_by_then():
    job = ModelJob(sms=6)
    for _ in range(4):
        queue(job, tiles(2, 2), in_order=True)
    job.check(seed=0)
    assert job.gpus[0].claimed[:7].tolist() == [6 * 4, *[4] * 6]


def test_a_block_without_tiles_takes_a_deferred_epilogue():
    config, job = TileConfig(128, 128), ModelJob(sms=12)
    queue(job, long_tiles(config, residual=BF16), config)
    job.check(seed=0)
