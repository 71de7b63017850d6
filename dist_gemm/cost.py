"""A model of the kernel's time, good enough to rank the tilings of one product."""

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


def microseconds(size: Size, tiling: Tiling) -> float:
    config = tiling.config
    tiles = size.tiles(config.cluster_tile)
    waves = ceil_div(tiles, tiling.clusters)
    steps = ceil_div(size.k_steps, tiling.split)
    mma = config.tile_m / 16 * max(config.tile_n / 2, (64 + config.tile_n) / 4)
    ingest = (config.tile_m + config.tile_n) * 128 / 56
    fetched = (config.tile_m / config.cluster_n + config.tile_n / config.cluster_m) * 128
    l2 = tiles * tiling.cluster_size * steps * fetched / 3000
    compute = waves * (steps * max(mma, ingest, 150) + 600 + 400 * (tiling.split - 1))
    memory = size.batches * 2 * (size.m * size.k + size.n * size.k + size.m * size.n) / 1600
    return float((compute**4 + l2**4 + memory**4) ** 0.25 / 1700)
