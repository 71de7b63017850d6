"""Where the planner takes a chip's SMs to lie, and who shares claims. Needs no GPU."""

import itertools
from dataclasses import replace
from unittest import mock

import pytest
from hypothesis import assume, example, given
from hypothesis import strategies as st

from dist_gemm import plan, seats
from dist_gemm.backends.claims import Claims
from dist_gemm.backends.strays import Strays
from dist_gemm.catalogue import H100
from dist_gemm.tiles import TileConfig
from test_plan import problem_of, repeatably, tiling_of


@pytest.mark.parametrize(
    ("sms", "gpcs"),
    [(132, H100.gpcs), (132, (16,) * 6 + (18,) * 2), (114, (14,) * 5 + (16,) * 2), (78, (10,) * 7)],
    ids=str,
)
def test_the_gpcs_follow_from_how_many_clusters_fit(sms, gpcs):
    assert seats.gpcs_of(sms, lambda size: sum(each // size for each in gpcs)) == gpcs


@pytest.mark.parametrize("at_once", [lambda _: 0, lambda size: 132 // size, lambda size: size])
def test_counts_that_fit_no_chip_give_no_gpcs(at_once):
    assert seats.gpcs_of(132, at_once) == ()


@pytest.mark.parametrize("count", [9, 66, 67, 120, 128, 131, 132])
@pytest.mark.parametrize("strays", [(), (0, 3, 0, 5), (1, 2, 3, 4), (7, 7, 7, 7)], ids=str)
def test_each_seat_has_one_sm_and_a_gpc_has_a_run_of_them(count, strays):
    chip = H100._replace(strays=strays)
    table = seats.seat_of_each_sm(chip, count)
    in_order = [table[sm] for gpc in seats.sms_by_gpc(chip) for sm in gpc]
    assert [seat for seat in in_order if seat != seats.NO_SEAT] == list(range(count))


@repeatably
@given(st.integers(2, 40), st.integers(2, 40), st.integers(1, 12))
def test_a_gpcs_span_is_that_of_its_tiles_in_the_order(down, across, band):
    order = [
        (row, across - 1 - step if top // band % 2 else step)
        for top in range(0, down, band)
        for step in range(across)
        for row in range(top, min(top + band, down))
    ]
    shares, tiles = seats.shares_of(H100, min(132, len(order))), iter(order)
    runs = [list(itertools.islice(tiles, share)) for share in shares]
    expected = [(len({row for row, _ in run}), len({col for _, col in run})) for run in runs]
    assert list(seats.spans(down, across, band, shares)) == expected


def test_a_gpc_that_has_tiles_of_two_parts_of_k_shares_nothing_between_them():
    assert seats.spans(2, 3, 2, (4, 4, 4)) == ((2, 2), (4, 2), (2, 2))


@pytest.mark.parametrize("down", range(2, 14))
def test_seated_bands_are_as_even_as_their_count_allows(down):
    tiling = tiling_of(64 * down, 5120, 4096, configs=(TileConfig(64, 160),))
    assert tiling.seated_on
    assert -down % tiling.band < -(-down // tiling.band)


def test_the_fullest_gpc_counts_in_each_wave():
    # The first wave's GPCs have 2 x 2 tiles each, and the second's one has a row of 4.
    assert seats.fullest_lines(3, 4, 2, (4, 4), (10, 1)) == ((20 + 2) + (10 + 4)) / 2


def test_no_band_is_chosen_that_leaves_a_gpc_one_long_row():
    assert tiling_of(13 * 88, 2560, 2560, configs=(TileConfig(128, 88, True),)).band != 4


def test_one_wave_of_a_few_steps_does_not_wait_for_seats():
    assert not tiling_of(384, 1024, 128).seated_on
    assert tiling_of(384, 1024, 1024).seated_on


def test_only_a_local_product_with_the_whole_chip_is_seated():
    shape, single = (2048, 768, 4096), {"configs": (TileConfig(128, 96), TileConfig(128, 128))}
    tiling = tiling_of(*shape, **single)
    assert (tiling.clusters, tiling.blocks) == (128, 132)
    assert replace(tiling, seated_on=None).blocks == 128
    assert not tiling_of(*shape, capacity=H100.within(131), **single).seated_on
    assert not tiling_of(*shape, ranks=2, **single).seated_on


def clocks_of(chip, late=0):
    """Each SM reads a little later than the one before, and each GPC's count has its own start."""
    gpc_of = seats.gpc_of_each_sm(chip)
    times = [10**15 + 30 * sm + late * (sm == 5) for sm in range(chip.sms)]
    counts = [10**12 + gpc_of[sm] ** 2 * 50_000 + 2 * (at - 10**15) for sm, at in enumerate(times)]
    return list(itertools.chain.from_iterable(zip(times, counts, strict=True)))


@pytest.mark.parametrize("strays", [(0, 0, 0, 0), (0, 3, 0, 5), (4, 3, 2, 1)], ids=str)
def test_a_stray_is_in_the_gpc_whose_clock_it_shares(strays):
    chip = H100._replace(strays=strays)
    assert Strays(clocks_of(chip), lambda: True).placed(H100) == chip
    assert Strays(clocks_of(chip, late=10**6), lambda: True).placed(H100) == H100


def test_clocks_are_read_once_outside_a_capture_and_used_when_they_have_come():
    chip, clocks = H100._replace(strays=(0, 3, 0, 5)), [0] * 264
    launch = mock.Mock(side_effect=[False, True])
    strays = Strays(clocks, launch)
    assert [strays.placed(H100) for _ in range(3)] == [H100] * 3
    clocks[:] = clocks_of(chip)
    assert strays.placed(H100) == chip
    assert launch.call_count == 2


@repeatably
@given(st.integers(65, 3000), st.integers(512, 9000), st.integers(512, 15_000))
@example(2560, 2944, 12288)
def test_where_the_strays_lie_changes_no_bits(m, n, k):
    """The band decides which tiles are in the tail, whose K is split."""
    chosen = plan.plan_kernel(problem_of(m, n, k), None, H100)
    assume(chosen.tiling.seated_on)
    chip = H100._replace(strays=(0, 3, 0, 5))
    before, after = chosen.tiling, plan.reseated(chosen, chip).tiling
    band = before.band if before.tail else after.band
    assert after == replace(before, seated_on=chip, band=band, evictions=after.evictions)


def test_only_grids_that_follow_each_other_share_claims():
    claims = Claims(itertools.count(1 << 30, 1 << 30).__next__)
    eager, captured = claims.of_stream(7), claims.of_capture(7, 1)
    assert (claims.of_stream(7), claims.of_capture(7, 1)) == (eager, captured)
    others = [claims.of_stream(8), claims.of_capture(8, 1)]
    others += [claims.of_capture(7, capture) for capture in range(2, 3000)]
    starts = sorted([eager, captured, *others])
    assert min(b - a for a, b in itertools.pairwise(starts)) >= seats.CLAIMS_BYTES
