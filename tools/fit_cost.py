"""Fits `cost.Rates` to sweeps of tools/sweep_tiles.py, and prints them. Needs no GPU.

python tools/fit_cost.py h100.json h200.json
"""

import argparse
import json
import lzma
import math
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch

from dist_gemm import cost
from dist_gemm.matrices import LINE_BYTES
from dist_gemm.tiles import TILE_K, Capacity, Tail, TileConfig, Tiling

_ALLOWANCE = 0.05  # how far behind cuBLAS a tiling may be at no further cost
_STEPS = 400
# A sweep's many small shapes would bend these to their own errors, and spoil the large ones' tiles.
_OF_LARGE_SHAPES = "mma", "power", "tile", "stored", "in_halves"


class Timings:
    """One entry for each tiling of each shape. Times are logarithms."""

    def __init__(self, sweeps: list[dict[str, Any]], straddling: bool | None = None) -> None:
        """Of the shapes whose rows straddle lines, or of those whose rows do not, or of both."""
        shapes = [(capacity_of(sweep), row) for sweep in sweeps for row in sweep["shapes"]]
        # A K that is no multiple of 8 needs a copy, which is not modelled.
        rests = {None: range(0, TILE_K, 8), True: range(8, TILE_K, 8), False: range(1)}[straddling]
        shapes = [each for each in shapes if each[1]["shape"][2] % TILE_K in rests]
        entries = [
            (i, *shape, each) for i, shape in enumerate(shapes) for each in shape[1]["tilings"]
        ]
        demands = [
            cost.demand(size_of(row), tiling, capacity, staged, claims_tiles=False)
            for capacity, row in shapes
            for tiling, staged in tilings_of(row, capacity)
        ]
        # A power of an exact zero has no gradient.
        self.need = cost.Demand(*(torch.tensor(demands, dtype=torch.float64).T))
        nudged = "last_load", "straddling_lines", "shifted_arrivals"
        self.need = self.need._replace(**{name: getattr(self.need, name) + 1e-9 for name in nudged})
        self.shape = torch.tensor([entry[0] for entry in entries])
        self.time = torch.tensor([entry[-1]["microseconds"] for entry in entries]).double().log()
        self.regret = self.time - self.of_shape(self.time, "amin")
        cublas = torch.tensor([row["cublas"] for _, _, row, _ in entries]).double().log()
        self.behind = (self.time - cublas - _ALLOWANCE).clamp(min=0)

    def of_shape(self, values: torch.Tensor, reduction: str = "sum") -> torch.Tensor:
        """Each entry's shape's total, or least."""
        reduced = torch.zeros_like(values).scatter_reduce(
            0, self.shape, values, reduction, include_self=False
        )
        return reduced[self.shape]

    def shares(self, times: torch.Tensor, width: float) -> torch.Tensor:
        """Weights that sum to 1 for each shape, and fall off within `width` of its quickest."""
        weights = ((self.of_shape(times.detach(), "amin") - times) / width).exp()
        return weights / self.of_shape(weights)

    def predict(self, rates: Any) -> torch.Tensor:
        return torch.as_tensor(cost.predict(self.need, cost.Rates(*rates))).log()

    def loss(self, rates: torch.Tensor) -> torch.Tensor:
        """Mostly the error between a shape's good tilings, and what a wrong choice would cost. That
        is most where it falls well behind cuBLAS."""
        predicted, weights = self.predict(rates), self.shares(self.time, 0.25)
        error = predicted - self.time
        offset = self.of_shape(weights * error)
        choice = self.shares(predicted, 0.015) * (
            self.regret + 10 * self.regret**2 + 300 * self.behind**2
        )
        return (weights * ((error - offset) ** 2 + 0.1 * offset**2) + 0.05 * choice).sum()

    def mean_regret(self, rates: cost.Rates) -> float:
        """The chosen tiling's time over the quickest one's, as a geometric mean."""
        choice = self.shares(self.predict(rates), 1e-9)
        return float(((choice * self.regret).sum() / choice.sum()).exp())


def fit(
    timings: Timings, only: Collection[str] = cost.Rates._fields, rates: cost.Rates = cost.RATES
) -> cost.Rates:
    """Scales each of `rates`, so one that is zero stays so."""
    start = torch.tensor(rates, dtype=torch.float64)
    held = _OF_LARGE_SHAPES if rates == cost.RATES else ()
    # For a rate that the sweep says little about.
    hold = torch.tensor([100 if name in held else 0.1 for name in cost.Rates._fields])
    logarithms = torch.zeros_like(start, requires_grad=True)
    is_free = torch.tensor([name in only for name in cost.Rates._fields])
    logarithms.register_hook(lambda gradient: gradient * is_free)
    optimizer = torch.optim.Adam([logarithms], lr=0.04)
    slowing = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _STEPS)
    for _ in range(_STEPS):
        optimizer.zero_grad()
        (timings.loss(start * logarithms.exp()) + (hold * logarithms**2).sum()).backward()
        optimizer.step()
        slowing.step()
    return cost.Rates(*(float(f"{rate:.3g}") for rate in (start * logarithms.exp()).tolist()))


def read_sweep(path: Path) -> dict[str, Any]:
    data = path.read_bytes()
    return json.loads(lzma.decompress(data) if path.suffix == ".xz" else data)


def capacity_of(sweep: dict[str, Any]) -> Capacity:
    """A sweep may hold only its count of SMs, and is then taken for an H200's."""
    fields = sweep.get("capacity") or Capacity.of_sms(sweep["sms"])
    return Capacity(*(tuple(each) if isinstance(each, list) else each for each in fields))


def size_of(row: dict[str, Any]) -> cost.Size:
    m, n, k = row["shape"]
    alignment = math.gcd(2 * k, LINE_BYTES)
    return cost.Size(1, m, n, k, (alignment, alignment))


def tilings_of(row: dict[str, Any], capacity: Capacity) -> list[tuple[Tiling, bool]]:
    """Each with whether it was staged."""

    def tiling_of(fields: dict[str, Any]) -> Tiling:
        tail = fields["tail"] and Tail(*fields["tail"])
        parts = {"config": TileConfig(**fields["config"]), "tail": tail}
        return Tiling(**fields | parts | {"seated_on": fields.get("seated_on") and capacity})

    return [(tiling_of(each["tiling"]), each["staged"]) for each in row["tilings"]]


if __name__ == "__main__":
    parser, names = argparse.ArgumentParser(description=__doc__.splitlines()[0]), cost.Rates._fields
    parser.add_argument("sweeps", type=Path, nargs="+")
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="RATE")
    parser.add_argument("--straddling", action="store_true", help="fit STRADDLING_RATES")
    arguments = parser.parse_args()
    # Sums over ranks and FP8 take the rates for misaligned rows from RATES, and --only fits those.
    kind = arguments.straddling or (False if arguments.only is names else None)
    timings = Timings([read_sweep(path) for path in arguments.sweeps], kind)
    current = cost.STRADDLING_RATES if arguments.straddling else cost.RATES
    fitted = fit(timings, arguments.only, current)
    print(fitted)
    before, after = timings.mean_regret(current), timings.mean_regret(fitted)
    print(f"The choice over the quickest tiling: {before:.4f} now, {after:.4f} with these rates")
