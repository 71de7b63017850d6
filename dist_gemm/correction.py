"""Small networks that predict how far cost.py's time for a tiling is from the measured one.

tools/fit_correction.py fits them to timings. See docs/performance.md.
"""

import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dist_gemm import cost, seats
from dist_gemm.matrices import ceil_div
from dist_gemm.tiles import Capacity, Tiling

WEIGHTS = Path(__file__).with_name("correction.npz")
MOST = 0.5  # that one adds to a time's logarithm, or takes from it


class Layout(NamedTuple):
    """What the networks are told beside the `Demand`."""

    m: int
    n: int
    k: int
    n_factor: int  # the powers of two in them, which decide where rows fall in L2 and in memory
    k_factor: int
    tile_m: int
    tile_n: int
    swap_ab: bool
    blocks_down: int  # in a cluster
    blocks_across: int
    band: int
    fullest_lines: float  # if seated: see seats.py


FEATURES = (*cost.Demand._fields, *Layout._fields, "microseconds")


def features(
    size: cost.Size, capacity: Capacity, tilings: Sequence[tuple[Tiling, bool]]
) -> np.ndarray:
    """A row for each tiling of a local product, which comes with whether it is staged. The last
    column is cost.py's time."""
    needs = [cost.demand(size, each, capacity, staged, False) for each, staged in tilings]
    layouts = [_layout(size, each) for each, _ in tilings]
    demands = np.array(needs, dtype=np.float64)
    rates = cost.rates_for(needs[0], tilings[0][0].config)
    return np.column_stack([demands, layouts, cost.predict(cost.Demand(*demands.T), rates)])


def _layout(size: cost.Size, tiling: Tiling) -> Layout:
    config = tiling.config
    (rows, cols), (cluster_rows, cluster_cols) = config.tile, config.cluster_tile
    fullest = 0.0
    if tiling.seated_on:
        down, across = ceil_div(size.m, cluster_rows), ceil_div(size.n, cluster_cols)
        shares = seats.shares_of(tiling.seated_on, tiling.clusters, config.sharers)
        fullest = seats.fullest_lines(down, across, tiling.band, shares, config.cluster_tile)
    return Layout(
        size.m,
        size.n,
        size.k,
        math.gcd(size.n, 1024),
        math.gcd(size.k, 1024),
        config.tile_m,
        config.tile_n,
        config.swap_ab,
        cluster_rows // rows,
        cluster_cols // cols,
        tiling.band,
        fullest,
    )


def microseconds(table: np.ndarray) -> np.ndarray:
    """For each row of `features`. Rounded, so that no choice rests on the order of a sum."""
    *hidden, (weight, bias) = _layers()  # each has a matrix for each network
    values = np.log1p(table)
    for each, offset in hidden:
        values = values @ each + offset
        values *= 0.5 + 0.5 * np.tanh(0.5 * values)  # SiLU, which cannot overflow like this
    changes = MOST * np.tanh(values @ weight + bias)[..., 0]
    # Where they disagree, few such tilings have been timed, and most untried ones are slow.
    change = changes.mean(0) + changes.std(0)
    return (table[:, -1] * np.exp(change)).round(5)


@functools.cache
def _layers() -> list[tuple[np.ndarray, np.ndarray]]:
    with np.load(WEIGHTS) as file:
        assert tuple(file["features"]) == FEATURES, "fit it again: see docs/performance.md"
        return [(file[f"weight{i}"], file[f"bias{i}"]) for i in range(len(file.files) // 2)]
