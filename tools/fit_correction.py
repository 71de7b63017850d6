"""Fits the networks of dist_gemm/correction.py to sweeps of tools/sweep_tiles.py. Needs no GPU.

python tools/fit_correction.py tools/timings/* new.json

It replaces the package's weights. Held-out layers are left out of the fit, and judge it.
"""

import argparse
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from fit_cost import capacity_of, read_sweep, size_of, tilings_of
from sweep_tiles import HELD_OUT_LAYERS
from torch import Tensor, nn

from dist_gemm import correction, plan_refined

_COUNT, _WIDTH = 4, 64
_STEPS, _SHAPES_IN_A_STEP = 20_000, 192
_NOISE = 0.07  # errors beyond this count only in proportion
_HOPEFUL = 5  # how much more an error counts if the tiling was slower than predicted
_BEHIND = 8  # and how much more a shape counts at cuBLAS's time than far ahead of it


class Timings:
    """A row for each shape, and a column for each of its tilings. Times are logarithms."""

    def __init__(self, sweeps: list[dict[str, Any]], held_out: bool) -> None:
        rows = [
            (capacity_of(sweep), row)
            for sweep in sweeps
            for row in sweep["shapes"]
            if _suits(*row["shape"], held_out) and len(row["tilings"]) > 1
        ]
        features = [
            correction.features(size_of(row), chip, tilings_of(row, chip)) for chip, row in rows
        ]
        times = [[each["microseconds"] for each in row["tilings"]] for _, row in rows]
        self.features, self.time = _padded(features, 1), _padded(times, torch.inf).log()
        self.cublas = torch.tensor([row["cublas"] for _, row in rows]).log()[:, None]
        self.is_timed = self.time.isfinite()
        self.modelled = self.features[..., -1].log()

    def corrected(self) -> Tensor:
        """By the package's weights."""
        times = correction.microseconds(self.features.flatten(0, 1).numpy())
        return torch.tensor(times).view_as(self.time).log()

    def regret(self, predicted: Tensor) -> float:
        """How much longer the chosen tilings take than the quickest, as a mean of logarithms."""
        return float((self._chosen(predicted) - self.time.amin(1, True)).mean())

    def report(self, predicted: Tensor) -> str:
        ratios = (self._chosen(predicted) - self.cublas).exp()
        counts = ", ".join(f"{int((ratios > x).sum())} over {x}" for x in (1.05, 1.07, 1.1))
        return f"{self.regret(predicted):.2%} too long; of {len(ratios)} ratios to cuBLAS, {counts}"

    def _chosen(self, predicted: Tensor) -> Tensor:
        return self.time.gather(1, predicted.where(self.is_timed, torch.inf).argmin(1, True))


class Networks(nn.Module):
    """They differ only in their first weights."""

    def __init__(self, timings: Timings) -> None:
        super().__init__()
        inputs = timings.features[timings.is_timed].log1p()
        # A feature that never varied gets no weight.
        self.mean, self.scale = inputs.mean(0), (inputs.std(0) > 1e-4) / (inputs.std(0) + 1e-2)
        sizes = list(pairwise((len(correction.FEATURES), _WIDTH, _WIDTH, 1)))
        self.weights = nn.ParameterList(torch.randn(_COUNT, n, m) / n**0.5 / 2 for n, m in sizes)
        self.biases = nn.ParameterList(torch.zeros(_COUNT, 1, m) for _, m in sizes)

    def forward(self, features: Tensor) -> Tensor:
        """Each network's logarithm of each time."""
        values = (features.log1p() - self.mean) * self.scale
        for i, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            values = (nn.functional.silu(values) if i else values) @ weight + bias
        return features[:, -1].log() + correction.MOST * values[..., 0].tanh()

    def save(self) -> None:
        """With the inputs' scales folded into the first layer."""
        weights, biases = list(self.weights), list(self.biases)
        weights[0] = self.scale[:, None] * weights[0]
        biases[0] = biases[0] - self.mean[None] @ weights[0]
        arrays: dict[str, Any] = {"features": correction.FEATURES}
        for i, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
            arrays |= {f"weight{i}": weight.detach().numpy(), f"bias{i}": bias.detach().numpy()}
        np.savez_compressed(correction.WEIGHTS, **arrays)


def fit(timings: Timings, steps: int = _STEPS) -> Networks:
    """Mostly to the differences between a shape's good tilings, since a chip's clock varies."""
    torch.manual_seed(0)
    torch.set_flush_denormal(True)  # which would halve the pace
    networks, best = Networks(timings), timings.time.amin(1, True)
    shares = ((best - timings.time) / 0.15).softmax(1)
    times = timings.time.where(timings.is_timed, best)
    closeness = ((best - timings.cublas + 0.1) / 0.1).clamp(0, 1)[:, 0]
    chances = (1 + (_BEHIND - 1) * closeness) * timings.is_timed.sum(1).sqrt()
    optimizer = torch.optim.AdamW(networks.parameters(), weight_decay=0.02)
    pace = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, total_steps=steps)
    for shapes in chances.multinomial(steps * _SHAPES_IN_A_STEP, True).view(steps, -1):
        is_timed, weights = timings.is_timed[shapes], shares[shapes]
        predicted = torch.zeros(_COUNT, *weights.shape)
        predicted[:, is_timed] = networks(timings.features[shapes][is_timed])
        error = predicted - times[shapes]
        offset = (weights * error).sum(-1, True)
        weights = weights * torch.where(error < offset, _HOPEFUL, 1)
        loss = (weights * _robust(error - offset)).sum() + 0.1 * _robust(offset).sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        pace.step()
    return networks


def _robust(error: Tensor) -> Tensor:
    return (error**2 + _NOISE**2).sqrt()


def _suits(m: int, n: int, k: int, held_out: bool) -> bool:
    """A K that is no multiple of 8 needs a copy, which is not modelled."""
    is_refined = m > plan_refined.ROWS_ABOVE and m * n <= plan_refined.MOST_ELEMENTS
    return is_refined and n % 8 == k % 8 == 0 and (k in HELD_OUT_LAYERS.get(n, ())) == held_out


def _padded(rows: list[Any], fill: float) -> Tensor:
    tensors = [torch.tensor(each, dtype=torch.float32) for each in rows]
    return nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=fill)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sweeps", type=Path, nargs="+", help="at least one with --held-out")
    sweeps = [read_sweep(path) for path in parser.parse_args().sweeps]
    judge = Timings(sweeps, held_out=True)
    fit(Timings(sweeps, held_out=False)).save()
    print(f"On held-out layers, cost.py's choice takes {judge.report(judge.modelled)}")
    print(f"With the correction, it takes {judge.report(judge.corrected())}")
