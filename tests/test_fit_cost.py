"""tools/fit_cost.py reads the sweeps that people have kept."""

import runpy
from dataclasses import asdict
from pathlib import Path

import pytest

from dist_gemm import cost
from dist_gemm.catalogue import H100
from dist_gemm.tiles import CONFIGS, Tiling

TOOL = runpy.run_path(str(Path(__file__).parents[1] / "tools/fit_cost.py"))
Timings = TOOL["Timings"]


@pytest.mark.parametrize("machine", [{"sms": 132}, {"capacity": list(H100)}], ids=lambda m: str(*m))
def test_a_sweep_is_predicted_as_the_planner_would(machine):
    shape, tiling = (4096, 4096, 4096), Tiling(CONFIGS[0], 1, 66, 8)
    entry = {"tiling": asdict(tiling), "staged": True, "microseconds": 190.0}
    timings = Timings([machine | {"shapes": [{"shape": shape, "cublas": 200, "tilings": [entry]}]}])
    expected = cost.microseconds(cost.Size(1, *shape), tiling, H100, True, False)
    assert float(timings.predict(cost.RATES).exp()) == pytest.approx(expected)


def test_a_fit_moves_towards_the_timings_and_leaves_zeros_alone():
    entry = {"tiling": asdict(Tiling(CONFIGS[0], 1, 66, 8)), "staged": True, "microseconds": 400.0}
    row = {"shape": (4096, 4096, 4096), "cublas": 400, "tilings": [entry]}
    timings = Timings([{"sms": 132, "shapes": [row] * 50}])
    fitted = TOOL["fit"](timings)
    assert timings.predict(cost.RATES)[0] < timings.predict(fitted)[0] < timings.time[0]
    assert cost.RATES.in_order == fitted.in_order == 0


@pytest.mark.parametrize(("straddling", "count"), [(None, 3), (True, 2), (False, 1)])
def test_shapes_are_picked_by_where_their_rows_start(straddling, count):
    entry = {"tiling": asdict(Tiling(CONFIGS[0], 1, 66, 8)), "staged": True, "microseconds": 190.0}
    lengths = 4096, 4104, 4128, 4100
    rows = [{"shape": (4096, 4096, k), "cublas": 200, "tilings": [entry]} for k in lengths]
    assert len(Timings([{"sms": 132, "shapes": rows}], straddling).time) == count
