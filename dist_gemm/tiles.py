"""The tile configurations that kernels are compiled for, and how one covers a product."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

MAX_SHARED_BYTES = 227 * 1024
MAX_CLUSTER_SIZE = 8
GPC_SMS = 16  # of most of a Hopper's GPCs
TILE_K = 64
_TALLY_BYTES = 128
_STAGING_BYTES = 32 << 10


class Capacity(NamedTuple):
    """How many clusters of 1, 2, ... blocks run at once."""

    clusters: tuple[int, ...]
    under_mps: bool = False  # other processes may hold some of those SMs
    slow_memory: float = 1.0  # an H200's bandwidth over this chip's
    gpcs: tuple[int, ...] = ()  # see seats.py; none unless the process has all of a Hopper
    strays: tuple[int, ...] = ()  # which of those each further pair of SMs lies in, if known
    meets: bool = False  # peers may hold GPCs, so this rank must not start before they do
    holds_gpc: bool = False  # so many fit only if each rank first does: see comm/census.py

    @staticmethod
    def of_sms(sms: int) -> "Capacity":
        """A chip on which any SMs can form a cluster."""
        return Capacity(tuple(sms // size for size in range(1, MAX_CLUSTER_SIZE + 1)))

    @property
    def sms(self) -> int:
        return max(count * size for size, count in enumerate(self.clusters, 1))

    def within(self, sms: int | None) -> "Capacity":
        if sms is None:
            return self
        fewer = (min(count, sms // size) for size, count in enumerate(self.clusters, 1))
        return self._replace(clusters=tuple(fewer), gpcs=self.gpcs if sms >= self.sms else ())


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
    splits_tail: bool = False  # whether it has a second kernel, for tilings with a `Tail`
    any_cluster: bool = False  # whether its kernel leaves the cluster's shape to the launch
    staging_slots: ClassVar[int] = 1  # as in csrc/writers/staging.cuh
    shifts: ClassVar[bool] = False  # whether its source is that of csrc/sm90/shifting.cuh

    @property
    def threads(self) -> int:
        return 128 + 2 * self.tile_m

    @property
    def sharers(self) -> int:
        """The blocks of a cluster that share their loads by multicast."""
        return self.cluster_m * self.cluster_n

    @property
    def staging_bytes(self) -> int:
        """The most that a writer's buffer takes. It shrinks by up to half to keep four stages, and
        grows to hold a whole tile of 16 bits where that costs no stage."""
        room, stage = MAX_SHARED_BYTES - 2048, 128 * (self.tile_m + self.tile_n)
        whole = 2 * self.tile_m * (self.tile_n + (0 if self.swap_ab else -self.tile_n % 64))
        is_free = (room - whole) // stage == (room - _STAGING_BYTES) // stage
        if is_free and self.is_plain and self.tile_n <= 256:  # the most that a TMA box takes
            return max(whole, _STAGING_BYTES)
        left = room - 4 * stage
        return left if _STAGING_BYTES // 2 <= left < _STAGING_BYTES else _STAGING_BYTES

    @property
    def is_plain(self) -> bool:
        """Whether it is for Hopper's loop for 16 bits."""
        return type(self) is TileConfig

    @property
    def can_be_seated(self) -> bool:
        """Whether csrc/sm90/seats.cuh takes it: a block must have an SM to itself."""
        is_single = self.sharers * self.max_split == 1
        return is_single and self.shared_bytes == MAX_SHARED_BYTES and not self.shifts

    @property
    def has_two_loaders(self) -> bool:
        """In a local product, as in csrc/sm90/gemm.cuh, for tiles small enough that it matters."""
        is_smallest = self.can_be_seated and self.tile_m + self.tile_n <= 128
        return is_smallest or self.sharers > 1

    @property
    def is_oversized(self) -> bool:
        """Whether its sums leave too few registers for anything but a plain, local product."""
        return self.tile_m > 128 or self.tile_n > 256

    @property
    def can_defer(self) -> bool:
        """Whether csrc/writers/deferred.cuh takes it. Only Hopper's loop for 16 bits has time
        between its steps, and registers to spare."""
        is_tall = (self.tile_m, self.swap_ab, self.shared_bytes) == (128, False, MAX_SHARED_BYTES)
        return self.is_plain and is_tall and self.tile_n in range(128, 256 + 1, 16)

    @property
    def tile(self) -> tuple[int, int]:
        """A block's rows and columns."""
        return self._in_product(self.tile_m, self.tile_n)

    @property
    def cluster_tile(self) -> tuple[int, int]:
        return self._in_product(self.tile_m * self.cluster_m, self.tile_n * self.cluster_n)

    def __str__(self) -> str:
        text = "{}x{}".format(*self.tile) + " swapped" * self.swap_ab
        if self.sharers > 1:
            text += " in {}x{} clusters".format(*self._in_product(self.cluster_m, self.cluster_n))
        return text + f", K in up to {self.max_split}" * (self.max_split > 1)

    def _in_product(self, m: int, n: int) -> tuple[int, int]:
        return (n, m) if self.swap_ab else (m, n)


class Tail(NamedTuple):
    """The last, partial wave, with its K shared out: `Tail` of csrc/scheduler.cuh."""

    tiles: int
    parts: int  # of each
    steps: int  # in each part but the last


@dataclass(frozen=True)
class Tiling:
    """A configuration, and the choices that a launch can make without compiling."""

    config: TileConfig
    split: int  # blocks of a cluster that share each tile's K
    clusters: int  # that have tiles
    band: int  # see csrc/order.cuh
    evictions: tuple[int, int] = (0, 0)  # of the m and n operands: `Eviction` of types.cuh
    overlap: bool = True  # whether it may start before the grid ahead of it ends
    tail: Tail | None = None
    meets: bool = False  # whether it waits for all ranks first: see csrc/scatter/meeting.cuh
    holds_gpc: bool = False  # during that meeting: see csrc/scatter/gpc_holder.cuh
    # Whether the next grid waits until all tiles are done. Its blocks then start together, and do
    # not crowd onto the SMs that this one leaves free.
    in_order: bool = False
    seated_on: Capacity | None = None  # the chip, if the grid fills it: see seats.py

    @property
    def splits_k(self) -> bool:
        return self.split > 1 or self.tail is not None

    @property
    def scratch_bytes(self) -> int:
        """What csrc/split_tail.cuh needs during the call."""
        if self.tail is None:
            return 0
        part = 4 * self.config.tile_m * self.config.tile_n
        return self.tail.tiles * self.cluster_size * (_TALLY_BYTES + self.tail.parts * part)

    @property
    def cluster_size(self) -> int:
        return self.config.sharers * self.split

    @property
    def blocks(self) -> int:
        size = self.cluster_size
        return size * (self.seated_on.clusters[size - 1] if self.seated_on else self.clusters)

    def __str__(self) -> str:
        split = f" (here {self.split})" * (self.config.max_split > 1)
        if self.tail:
            split += f", the last {self.tail.tiles} with K in {self.tail.parts}"
        seated = " seated by GPC" * bool(self.seated_on)
        return f"{self.config}{split}, {self.clusters * self.cluster_size} blocks{seated}"


def _upright(tile_m: int, widths: tuple[int, ...], **fields: Any) -> list[TileConfig]:
    return [TileConfig(tile_m, tile_n, **fields) for tile_n in widths]


def _swapped(tile_m: int, widths: tuple[int, ...], **fields: Any) -> list[TileConfig]:
    return _upright(tile_m, widths, swap_ab=True, **fields)


_HALF = MAX_SHARED_BYTES // 2 - 512  # leaves room on the SM for the next grid to set itself up

# Chosen from sweeps over public models' layers: see docs/performance.md.
CONFIGS = (
    # Many rows.
    TileConfig(128, 256, cluster_m=2),
    TileConfig(128, 192, cluster_m=2, splits_tail=True),
    # A few waves or only one, which a tile of the right width or height fills. These are also for
    # one SM and for shared GPUs, where there are no clusters.
    *_upright(192, (112, 192)),
    *_swapped(192, (112, 144, 176)),
    *_upright(128, (96, 112, 128, 160, 176, 192, 208, 224, 240, 256)),
    *_swapped(128, (16, 64, 72, 88, 104, 120, 136, 144, 176, 192, 240)),
    *_upright(64, (48, 56, 72, 80, 96, 112, 144, 160, 192)),
    *_swapped(64, (56, 80, 112, 120, 176, 192)),
    # The same, or with a long K, several blocks to each tile.
    *_swapped(128, (80, 96, 112, 160), splits_tail=True),
    *_upright(128, (144,), splits_tail=True),
    *_upright(64, (128,), splits_tail=True),
    *_swapped(64, (64, 96), splits_tail=True),
    # Where blocks cannot be seated, or their loads would not merge enough.
    *_upright(128, (144, 208, 240, 320), cluster_m=2),
    *_swapped(128, (160, 224, 272), cluster_m=2),
    *_upright(64, (96, 112), cluster_m=2),
    *_upright(128, (224,), cluster_n=2),
    *_swapped(128, (64, 96), cluster_n=2),
    *_swapped(64, (160,), cluster_m=4),
    *_swapped(64, (32, 48), cluster_n=4),
    *_upright(64, (128, 192), cluster_m=2, cluster_n=4),
    *_swapped(64, (112,), cluster_m=2, cluster_n=4),
    # Too few tiles for the chip.
    *_swapped(64, (8,), shared_bytes=_HALF),
    *_swapped(64, (32,), max_split=2, shared_bytes=_HALF),
    *_swapped(64, (128,), max_split=2),
    *_swapped(64, (16,), max_split=4, shared_bytes=_HALF),
    *_swapped(64, (48, 64, 96), max_split=4),
    *_swapped(64, (128,), splits_tail=True),
    *_upright(128, (128,), cluster_m=2, splits_tail=True),
    *_swapped(64, (96,), cluster_n=2, splits_tail=True),
    *_swapped(64, (32,), max_split=8),
)


def _in_any_cluster(*tiles: TileConfig) -> tuple[TileConfig, ...]:
    """Each block loads a part of an operand, of at most 256 lines."""
    sides = range(1, MAX_CLUSTER_SIZE + 1)
    shapes = [(m, n) for m in sides for n in sides if 1 < m * n <= MAX_CLUSTER_SIZE]
    return tuple(
        replace(tile, cluster_m=m, cluster_n=n, any_cluster=True)
        for tile in tiles
        for m, n in shapes
        if tile.tile_n <= 256 * m
    )


# Further ones for a local product whose rows straddle L2's lines. Each row then takes more
# requests, and it pays to share them among more blocks. A tile's clusters all use one kernel.
ANY_CLUSTER_CONFIGS = _in_any_cluster(
    *_upright(192, (80, 96, 112, 128, 144, 160, 176, 192, 208, 224)),
    *_swapped(192, (72, 88, 104, 120, 144, 160, 208, 224)),
    *_upright(128, (56, 80, 96, 112, 128, 144, 160, 176, 208, 224, 288)),
    *_swapped(128, (72, 80, 88, 96, 112, 136, 144, 160, 168, 176, 208, 224, 232, 256)),
    *_swapped(128, (288, 304, 320)),
    *_upright(64, (48, 56, 64, 80, 96, 112, 128, 144, 160)),
    *_swapped(64, (80, 96, 112, 128, 144, 160, 192)),
)
# Those that cost.py can rank without plan_refined.py: of 2, 4 or 8 blocks, which load equal parts.
STRADDLING_CONFIGS = tuple(
    each
    for each in ANY_CLUSTER_CONFIGS
    if each.sharers.bit_count() == 1 and each.tile_n % (8 * each.cluster_m) == 0
)
# And those that also pay where rows are aligned.
ALIGNED_ANY_CLUSTER_CONFIGS = _in_any_cluster(
    *_upright(192, (160, 208)),
    *_swapped(192, (104, 160)),
    *_upright(128, (80, 96)),
    *_swapped(128, (80, 88, 208, 304)),
    *_upright(64, (80, 96)),
    *_swapped(64, (80, 96, 104, 112, 120, 136)),
)
# Sizes between those of CONFIGS, which only plan_refined.py can tell apart.
CLOSER_CONFIGS = (
    *_swapped(192, (80, 88, 96)),
    *_swapped(128, (152, 168, 184, 200, 216, 224, 232, 248)),
    *_swapped(128, (72, 136), splits_tail=True),
    *_swapped(64, (88, 104)),
)
EVERY_CONFIG = tuple(
    dict.fromkeys(CONFIGS + CLOSER_CONFIGS + ANY_CLUSTER_CONFIGS + ALIGNED_ANY_CLUSTER_CONFIGS)
)
