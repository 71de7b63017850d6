"""The tile configurations that kernels are compiled for, and how one covers a product."""

from dataclasses import dataclass
from typing import NamedTuple

MAX_SHARED_BYTES = 227 * 1024
MAX_CLUSTER_SIZE = 8
TILE_K = 64


class Capacity(NamedTuple):
    """How many clusters of 1, 2, ... blocks run at once."""

    clusters: tuple[int, ...]

    @property
    def sms(self) -> int:
        return self.clusters[0]

    def within(self, sms: int | None) -> "Capacity":
        if sms is None:
            return self
        return Capacity(tuple(min(n, sms // size) for size, n in enumerate(self.clusters, 1)))


@dataclass(frozen=True)
class TileConfig:
    """Compiled into the kernel. m and n are the tensor cores': see csrc/tile.cuh."""

    tile_m: int  # 64 for each consumer warp group
    tile_n: int
    swap_ab: bool = False
    cluster_m: int = 1  # neighbouring tiles, which share their loads by multicast
    cluster_n: int = 1
    max_split: int = 1  # the most blocks that can share one tile's K
    shared_bytes: int = MAX_SHARED_BYTES

    @property
    def threads(self) -> int:
        return 128 + 2 * self.tile_m

    @property
    def tile(self) -> tuple[int, int]:
        """A block's rows and columns."""
        return self._in_product(self.tile_m, self.tile_n)

    @property
    def cluster_tile(self) -> tuple[int, int]:
        return self._in_product(self.tile_m * self.cluster_m, self.tile_n * self.cluster_n)

    def __str__(self) -> str:
        text = "{}x{}".format(*self.tile) + " swapped" * self.swap_ab
        if self.cluster_m * self.cluster_n > 1:
            text += " in {}x{} clusters".format(*self._in_product(self.cluster_m, self.cluster_n))
        return text

    def _in_product(self, m: int, n: int) -> tuple[int, int]:
        return (n, m) if self.swap_ab else (m, n)


@dataclass(frozen=True)
class Tiling:
    """A configuration, and the choices that a launch can make without compiling."""

    config: TileConfig
    split: int  # blocks that share each tile's K
    clusters: int  # in the grid
    band: int  # see csrc/order.cuh
    evictions: tuple[int, int] = (0, 0)  # of the m and n operands: `Eviction` of types.cuh
    prefetch_steps: int = 0
    discard: bool = False
    overlap: bool = True

    @property
    def cluster_size(self) -> int:
        return self.config.cluster_m * self.config.cluster_n * self.split

    def __str__(self) -> str:
        split = f", K split {self.split} ways" * (self.split > 1)
        return f"{self.config}{split}, {self.clusters * self.cluster_size} blocks"


CONFIGS = (
    TileConfig(128, 256, cluster_m=2),
    TileConfig(128, 256, cluster_n=2),
    TileConfig(128, 256),
    TileConfig(128, 192, cluster_m=2),
    TileConfig(128, 192, cluster_n=2),
    TileConfig(128, 128, cluster_m=2),
    TileConfig(128, 128, cluster_n=2),
    TileConfig(128, 128, max_split=2),
    TileConfig(128, 64, cluster_n=2),
    TileConfig(128, 64, max_split=3),
    TileConfig(128, 224, swap_ab=True, cluster_m=2),
    TileConfig(128, 192, swap_ab=True, cluster_m=2),
    TileConfig(128, 160, swap_ab=True, cluster_m=2),
    TileConfig(128, 96, swap_ab=True, cluster_m=2),
    TileConfig(128, 64, swap_ab=True, max_split=3),
    TileConfig(64, 64, swap_ab=True, max_split=4),
    TileConfig(128, 32, swap_ab=True, max_split=4),
    TileConfig(64, 32, swap_ab=True, max_split=8),
    TileConfig(128, 16, swap_ab=True, max_split=8),
    TileConfig(64, 16, swap_ab=True, max_split=8),
)
