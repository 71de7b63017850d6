"""The planner, and the arithmetic that the host does for the kernels. Needs no GPU."""

import itertools
import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dist_gemm import plan, plan_sm90
from dist_gemm.catalogue import H100, kernels_of
from dist_gemm.comm.census import gains_from_a_gpc
from dist_gemm.comm.link import Link
from dist_gemm.comm.workspace import Room
from dist_gemm.cost import Size
from dist_gemm.jit.arguments import divisor
from dist_gemm.matrices import ceil_div
from dist_gemm.problem import Layout, Problem, Scatter
from dist_gemm.shards import Shards
from dist_gemm.tiles import ANY_CLUSTER_CONFIGS, CONFIGS, STRADDLING_CONFIGS, Capacity, TileConfig
from dist_gemm.writers import ReduceScatterWriter, RegisterToGMemWriter, StandardOutputWriter

BF16 = torch.bfloat16
repeatably = settings(derandomize=True, deadline=None, database=None)


def problem_of(m, n, k, ranks=1):
    """`x @ weight.t()`."""
    a, b = Layout((m, k), (k, 1), BF16, True), Layout((k, n), (1, k), BF16, True)
    scatter = Scatter(0, ranks, 0, False, BF16) if ranks > 1 else None
    return Problem(torch.device("cuda", 0), a, b, None, None, None, BF16, scatter)


def tiling_of(m, n, k, ranks=1, capacity=H100, **options):
    writer = ReduceScatterWriter() if ranks > 1 else None
    return plan.plan_kernel(problem_of(m, n, k, ranks), writer, capacity, **options).tiling


@repeatably
@given(*[st.integers(1, 40_000)] * 3, st.integers(1, 8), st.integers(1, 132))
def test_any_shape_has_a_plan_within_max_sms(m, n, k, ranks, sms):
    tiling = tiling_of(m, n, k, ranks, H100.within(sms))
    assert 1 <= tiling.clusters * tiling.cluster_size <= sms


def test_batch_invariance_turns_off_the_split_of_k():
    for shape in (8, 1024, 8192), (256, 1280, 8192):
        assert tiling_of(*shape).splits_k
        assert not tiling_of(*shape, batch_invariant=True).splits_k


@repeatably
@given(*[st.integers(1, 12_000)] * 3, st.integers(2, 132))
def test_a_sum_over_ranks_splits_k_for_all_rows_alike(m, n, k, sms):
    problem = problem_of(m, n, k, ranks=2)
    for each in plan.candidates(problem, ReduceScatterWriter(), H100.within(sms)):
        tail, tile = each.tiling.tail, each.tiling.config.cluster_tile
        assert not tail or tail.tiles == plan.size_of(problem).tiles(tile)


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_an_all_reduce_splits_k_as_its_reduce_scatter_does(ranks):
    def split_of(problem):
        tiling = plan.plan_kernel(problem, ReduceScatterWriter(), H100).tiling
        return tiling.split, tiling.tail

    grid = itertools.product((8, 96, 192, 384, 768), (576, 1280, 2560, 4096), (3072, 8192))
    for shape in *grid, (1792, 768, 7168), (1216, 256, 8192):
        problem = problem_of(*shape, ranks)
        to_all = replace(problem, scatter=replace(problem.scatter, dim=1, to_all=True))
        assert split_of(to_all) == split_of(problem), shape


@pytest.mark.parametrize("ranks", [2, 4])
def test_a_tilings_cost_does_not_depend_on_which_way_it_walks(ranks):
    def costs(problem):
        plans = plan.candidates(problem, ReduceScatterWriter(), H100)
        return [plan.microseconds(each, H100) for each in plans if not plan._shares_cells(each)]

    by_rows = problem_of(1024, 256, 8192, ranks)
    assert costs(replace(by_rows, scatter=replace(by_rows.scatter, dim=1))) == costs(by_rows)


@repeatably
@given(*[st.integers(1, 12_000)] * 3, st.integers(2, 132))
def test_a_tail_covers_k_and_leaves_a_spare_cluster(m, n, k, sms):
    problem = problem_of(m, n, k)
    for each in plan.candidates(problem, None, H100.within(sms)):
        if tail := each.tiling.tail:
            steps = plan.size_of(problem).k_steps
            assert (tail.parts - 1) * tail.steps < steps <= tail.parts * tail.steps
            assert tail.tiles * (tail.parts - 1) < each.tiling.clusters


def test_a_sum_over_ranks_takes_a_tile_that_fills_its_waves():
    tiling = tiling_of(512, 8192, 3584, 4, Capacity((26, 14, 0, 0, 0, 0, 0, 0), under_mps=True))
    waves = ceil_div(Size(1, 512, 8192, 3584).tiles(tiling.config.cluster_tile), tiling.clusters)
    assert waves * tiling.clusters * math.prod(tiling.config.cluster_tile) < 1.05 * 512 * 8192


def test_oversized_tiles_take_only_plain_local_products():
    def has_any(problem, writer=None):
        return any(p.tiling.config.is_oversized for p in plan.candidates(problem, writer, H100))

    plain = problem_of(3000, 1152, 6912)
    assert has_any(plain)
    assert not has_any(replace(plain, residual=Layout((3000, 1152), (1152, 1), BF16, True)))
    assert not has_any(problem_of(3000, 1152, 6912, ranks=2), ReduceScatterWriter())


def test_a_residual_gets_a_tile_that_can_hide_it():
    residual = Layout((8192, 8192), (8192, 1), BF16, True)
    problem = replace(problem_of(8192, 8192, 3584), residual=residual)
    assert plan.plan_kernel(problem, None, H100).tiling.config.can_defer


@repeatably
@given(st.integers(1, 60_000), st.integers(1, 60_000), st.integers(2, 8))
def test_fewer_rows_never_need_a_larger_workspace(m, more, ranks):
    room = Room().grown_for(Shards.of(problem_of(m + more, 8192, 64, ranks)))
    assert room.holds(Shards.of(problem_of(m, 8192, 64, ranks)))


def test_only_a_short_collective_starts_early_on_a_shared_gpu():
    shared = H100.within(62)._replace(under_mps=True)
    assert tiling_of(8, 8192, 3584, 2, shared).overlap
    long = tiling_of(8192, 8192, 3584, 2, shared)
    assert long.overlap == long.meets  # then it starts when the meeting ends
    assert not tiling_of(8192, 8192, 3584, 2, Capacity((62, *[0] * 7), True)).overlap
    assert not tiling_of(8, 8192, 3584, 1, shared).overlap
    assert tiling_of(8192, 8192, 3584, 2).overlap


def test_ranks_meet_first_only_for_clusters_on_a_shared_gpu():
    four_ranks = Capacity((26, 14, 0, 0, 0, 0, 0, 0), under_mps=True)
    assert tiling_of(8192, 8192, 3584, 4, four_ranks).meets
    assert not tiling_of(8, 8192, 3584, 4, four_ranks).meets
    assert not tiling_of(8192, 8192, 3584, 1, four_ranks).meets
    assert not tiling_of(8192, 8192, 3584, 4).meets


@pytest.mark.parametrize(("max_sms", "most"), [(1, 1), (31, 28), (32, 32), (None, 32)])
def test_where_ranks_hold_gpcs_every_plan_meets_and_a_capped_rank_holds_none(max_sms, most):
    four_ranks = Capacity((26, 14, 0, 0, 0, 0, 0, 0), under_mps=True)
    larger = four_ranks._replace(clusters=(32, 16, 0, 0, 0, 0, 0, 0), meets=True, holds_gpc=True)
    link = SimpleNamespace(capacity=four_ranks, _capacity_with_gpc=larger)
    problem = problem_of(512, 8192, 64, 4)
    capacity = Link.capacity_for(link, problem, max_sms)
    tilings = [each.tiling for each in plan.candidates(problem, ReduceScatterWriter(), capacity)]
    assert {(each.meets, each.holds_gpc) for each in tilings} == {(True, most == 32)}
    assert max(each.blocks for each in tilings) == most


def test_holding_a_gpc_goes_only_by_what_the_ranks_agree_on():
    for m, n, expected in (256, 8192, True), (255, 8192, False), (128, 65536, False):
        assert {gains_from_a_gpc(problem_of(m, n, k, 4)) for k in (0, 8, 8192)} == {expected}
    assert not gains_from_a_gpc(problem_of(8192, 8192, 8192))


@pytest.mark.parametrize("ranks", [1, 2, 8])
@pytest.mark.parametrize("m", [1, 8, 64])
def test_few_rows_read_the_weights_once(m, ranks):
    assert tiling_of(m, 8192, 3584, ranks).config.cluster_tile[0] >= m


def test_rows_that_start_within_a_sector_are_multicast():
    assert tiling_of(700, 1280, 2560).cluster_size == 1
    assert tiling_of(700, 1280, 2600).cluster_size > 1


def test_further_clusters_go_by_where_rows_start_and_not_by_k():
    def has_any(k, pitch):
        a, b = Layout((64, k), (pitch, 1), BF16, True), Layout((k, 64), (1, pitch), BF16, True)
        configs = plan_sm90.configs_for(replace(problem_of(64, 64, k), a=a, b=b))
        return set(configs) >= set(STRADDLING_CONFIGS)

    assert has_any(1000, 1000) and has_any(1024, 1032)
    assert not has_any(1000, 1024)


def test_all_shapes_of_a_tiles_clusters_share_one_kernel():
    configs = [c for c in ANY_CLUSTER_CONFIGS if (c.tile, c.swap_ab) == ((128, 128), False)]
    assert len(configs) == 19
    assert len(kernels_of(problem_of(512, 512, 520), StandardOutputWriter(), configs)) == 1


@pytest.mark.parametrize("shape", [(24, 8192, 1848), (640, 4096, 1712), (12000, 1152, 2152)])
@pytest.mark.parametrize("sms", [1, 3, 132])
def test_the_shortlist_of_clusters_keeps_the_quickest(shape, sms):
    problem, capacity = problem_of(*shape), H100.within(sms)
    writer = StandardOutputWriter()  # which keeps it from plan_refined.py
    of_all = plan.plan_kernel(problem, writer, capacity, configs=CONFIGS + STRADDLING_CONFIGS)
    assert plan_sm90.plan_kernel(problem, writer, capacity) == of_all


def test_only_a_blocks_one_plain_tile_skips_the_staging():
    def writer_of(problem, writer=None):
        return type(plan.plan_kernel(problem, writer, H100, configs=(TileConfig(64, 128),)).writer)

    one_wave = problem_of(512, 2048, 512)
    assert writer_of(one_wave) is RegisterToGMemWriter
    assert writer_of(one_wave, StandardOutputWriter()) is StandardOutputWriter
    assert writer_of(problem_of(2048, 2048, 512)) is StandardOutputWriter
    assert writer_of(problem_of(512, 2048, 8192)) is StandardOutputWriter  # its blocks could drift
    rows, columns = (Layout((512, 2048), each, BF16, True) for each in [(2048, 1), (1, 512)])
    for change in {"residual": rows}, {"out": columns}, {"out_dtype": torch.float32}:
        assert writer_of(replace(one_wave, **change)) is StandardOutputWriter


def test_the_copy_of_a_long_row_starts_on_a_line():
    matrices = plan.plan_kernel(problem_of(512, 256, 4099), None, H100).matrices
    assert matrices.a.copied and matrices.alignments == (128, 128)


def test_a_transposed_weight_is_not_copied():
    matrices = plan.plan_kernel(problem_of(512, 256, 256), None, H100).matrices
    assert not (matrices.a.copied or matrices.b.copied or matrices.out.copied)


def test_the_standard_writer_finds_a_tile_for_few_transposed_rows():
    problem = problem_of(8, 4096, 512)
    transposed = replace(problem, out=Layout((8, 4096), (1, 8), BF16, True))
    chosen = plan.plan_kernel(transposed, StandardOutputWriter(), H100)
    assert chosen.writer == StandardOutputWriter()
    assert not chosen.matrices.out.copied


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_a_workspace_is_two_inboxes_and_little_else(ranks):
    room = Room().grown_for(Shards.of(problem_of(16384, 8192, 64, ranks)))
    assert room.total <= 2 * 16384 * 8192 * BF16.itemsize + (4 << 20)


@repeatably
@given(st.integers(1, 2**31 - 1), st.integers(0, 2**31 - 1))
def test_a_divisor_divides_exactly(value, near):
    fields = divisor(value)
    assert fields["multiplier"] < 2**32
    multiple = near - near % value
    for dividend in near, multiple, max(multiple - 1, 0), 2**31 - 1:
        assert dividend * fields["multiplier"] >> fields["shift"] == dividend // value
