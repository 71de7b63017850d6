"""Clusters that draw their seats, on the CPU model, where they often come to a GPC that is full."""

from dataclasses import replace

import pytest

from dist_gemm import plan
from dist_gemm.tiles import Capacity, TileConfig
from model.job import ModelJob
from tile_cases import rows_of

PAIR = TileConfig(64, 16, True, cluster_m=2, any_cluster=True)
DRAWN = -2  # the low half of `Claims::drawn`


@pytest.fixture(autouse=True)
def seats_for_any_k(monkeypatch):
    monkeypatch.setattr("dist_gemm.plan._STEPS_OF_A_CLAIM", 0)


def job_on(*gpcs, **options):
    job = ModelJob(**options)
    clusters = tuple(sum(each // size for each in gpcs) for size in range(1, 9))
    job.capacity = Capacity(clusters, gpcs=gpcs)
    return job


def queue(job, down, across, config=PAIR, **fields):
    rows, cols = config.cluster_tile
    case = rows_of(rows * down - 3, f"{down} x {across}", n=cols * across - 8, **fields)
    job.chip = replace(job.chip, configs_for=lambda _: (config,))
    job.queue(case, config=lambda plans: plan.with_drawn_seats(plans[0], job.capacity) or plans[0])


@pytest.mark.parametrize("resident_clusters", [None, 1, 3])
@pytest.mark.parametrize("shape", [(2, 2), (2, 3), (3, 5)], ids=str)
def test_each_tile_is_made_once_however_few_clusters_run_at_once(shape, resident_clusters):
    job = job_on(2, 4, 6, resident_clusters=resident_clusters)
    for seed in range(3):
        for _ in range(3):  # each may draw while the one before runs
            queue(job, *shape)
        job.check(seed)
    assert not job.gpus[0].claimed.any()


@pytest.mark.parametrize("seed", range(3))
def test_grids_of_any_clusters_and_of_single_blocks_share_claims(seed):
    job = job_on(2, 8, 12)  # the first holds only a pair
    for cluster_m, cluster_n in (2, 1), (1, 3), (2, 2), (1, 2):
        queue(job, 2, 2, replace(PAIR, cluster_m=cluster_m, cluster_n=cluster_n))
        queue(job, 2, 3, TileConfig(64, 16, True))
    job.check(seed)
    assert job.gpus[0].claimed[[0, DRAWN]].tolist() == [4 * 22, 0]


def test_the_last_of_eight_gpcs_has_its_count_in_the_highest_byte():
    job = job_on(*[2] * 7, 4, resident_clusters=2)
    for _ in range(2):
        queue(job, 3, 3, k=8)
    job.check(seed=0)
    assert not job.gpus[0].claimed.any()


def test_counts_that_were_left_full_are_reported():
    job = job_on(2, 4, 6)
    job.gpus[0].claimed[DRAWN] = 0x030201
    queue(job, 2, 3)
    job.run(seed=0)
    assert job.gpus[0].status.fault == 1
