"""The closer choice of tiles for a few waves, and its networks. Needs no GPU."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dist_gemm import plan, plan_refined, plan_sm90, seats
from dist_gemm.backends import chips
from dist_gemm.backends.gpu import Status
from dist_gemm.catalogue import H100
from dist_gemm.problem import Layout
from dist_gemm.tiles import CONFIGS, Capacity
from test_plan import BF16, problem_of, repeatably

TOOLS = Path(__file__).parents[1] / "tools"
shapes = st.tuples(st.integers(65, 2000), st.integers(1, 800), st.integers(1, 2000))


@pytest.mark.parametrize("chip", ["h100", "h200"])
def test_the_correction_halves_the_loss_on_layers_that_it_was_not_fitted_to(chip, monkeypatch):
    """It fails if cost.py has changed much since tools/fit_correction.py last ran."""
    monkeypatch.syspath_prepend(TOOLS)
    from fit_correction import Timings, read_sweep

    timings = Timings([read_sweep(TOOLS / f"timings/{chip}_held_out.json.xz")], held_out=True)
    assert timings.regret(timings.corrected()) < timings.regret(timings.modelled) / 2


@repeatably
@given(shapes, st.booleans())
def test_each_finalist_can_be_launched_and_precompiled(shape, batch_invariant):
    m, n, k = shape
    problem = problem_of(m, 8 * n, 8 * k)
    assert plan_refined.applies(problem, H100)
    finalists = plan_refined.ranked(problem, H100, batch_invariant)
    assert {each.tiling.config for each in finalists} <= set(plan_sm90.configs_for(problem))
    assert not (batch_invariant and any(each.tiling.splits_k for each in finalists))
    for each in finalists[::7]:
        assert chips.steps(each, Status(), None, 1.0)


def test_it_keeps_to_the_products_and_chips_that_were_timed():
    plain = problem_of(512, 2048, 4096)
    rows, columns = (Layout((512, 2048), each, BF16, True) for each in [(2048, 1), (1, 512)])
    by_row = Layout((4096, 2048), (2048, 1), BF16, True)
    changes = {"residual": rows}, {"out": columns}, {"out_dtype": torch.float32}, {"b": by_row}
    others = [replace(plain, **each) for each in changes]
    others += [problem_of(64, 2048, 4096), problem_of(4096, 4096, 4096)]
    others += [problem_of(512, 2048, 4096, ranks=2)]
    assert plan_refined.applies(plain, H100)
    assert not any(plan_refined.applies(each, H100) for each in others)
    smaller = Capacity.of_sms(114)._replace(gpcs=(14,) * 5 + (16,) * 2)
    for chip in H100.within(131), smaller, H100._replace(slow_memory=2.4):
        assert not plan_refined.applies(plain, chip)


@pytest.mark.parametrize("strays", [(), (0, 3, 0, 5), (7, 7, 7, 7)], ids=str)
@pytest.mark.parametrize("size", range(2, 9))
def test_the_gpcs_have_a_place_for_each_cluster_that_fits(size, strays):
    assert sum(seats.places_of(H100._replace(strays=strays), size)) == H100.clusters[size - 1]


def test_clusters_draw_no_seats_where_the_gpcs_do_not_account_for_them():
    problem, pairs = problem_of(1024, 2048, 4096), CONFIGS[:1]
    chosen = next(plan.candidates(problem, None, H100, pairs))
    assert plan.with_drawn_seats(chosen, H100).tiling.blocks == 132
    assert plan.with_drawn_seats(chosen, H100._replace(clusters=(132, 65))) is None
