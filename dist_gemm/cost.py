"""A model of the kernel's time, good enough to rank the tilings of one product.

The rates are a least-squares fit to a sweep of tilings on an H200: see docs/performance.md.
"""

from typing import NamedTuple

from dist_gemm.matrices import ceil_div
from dist_gemm.tiles import TILE_K, Tiling


class Size(NamedTuple):
    batches: int
    m: int
    n: int
    k: int

    @property
    def k_steps(self) -> int:
        return max(1, ceil_div(self.k, TILE_K))

    def tiles(self, tile: tuple[int, int]) -> int:
        return self.batches * ceil_div(self.m, tile[0]) * ceil_div(self.n, tile[1])


class Rates(NamedTuple):
    """Microseconds for each unit of work."""

    mma: float = 0.587  # a step of a 128 x 256 tile, on an idle chip
    power: float = 0.12  # how much a chip whose tensor cores are all busy slows down
    step: float = 0.12  # the least that a step takes
    ingest: float = 1.1e-3  # a 128-byte line into one SM
    l2: float = 1.5e-5  # a line out of L2
    dram: float = 2.4e-7  # a byte
    launch: float = 2.0
    tile: float = 0.3  # between two tiles
    drain: float = 1.5  # storing a last tile of 128 x 256
    split: float = 0.3
    part: float = 3.0  # summing one more part of 128 x 256
    sharpness: float = 6.0  # how nearly the slowest unit alone sets the time


def microseconds(size: Size, tiling: Tiling, sms: int, rates: Rates = Rates()) -> float:  # noqa: B008
    """For a process that has `sms` SMs, and as much of the memory system."""
    config, share = tiling.config, sms / 132
    tiles = size.tiles(config.cluster_tile)
    waves, steps = ceil_div(tiles, tiling.clusters), ceil_div(size.k_steps, tiling.split)
    block_steps = tiles * tiling.cluster_size * steps
    area = config.tile_m * config.tile_n / (128 * 256)
    rows, cols = config.tile
    busy = tiles * tiling.cluster_size / (waves * sms) * min(1, size.m / rows)

    lines = min(rows, size.m) + min(cols, size.n)
    cluster_rows, cluster_cols = config.cluster_tile
    fetched = min(cluster_rows, size.m) + min(cluster_cols, size.n)
    elements = size.batches * (size.m * size.k + size.n * size.k + size.m * size.n)
    limits = (
        waves * steps * area * rates.mma * (1 + rates.power * busy),
        waves * steps * rates.step,
        waves * steps * lines * rates.ingest,
        block_steps / (config.cluster_m * config.cluster_n) * fetched * rates.l2 / share,
        2 * elements * rates.dram / share,
    )
    main = sum(limit**rates.sharpness for limit in limits) ** (1 / rates.sharpness)
    summing = (tiling.split > 1) * rates.split + (tiling.split - 1) * area * rates.part
    return float(rates.launch + main + waves * (rates.tile + summing) + area * rates.drain)
