"""Where a chip's SMs lie, and which tiles each gets: the host half of csrc/sm90/seats.cuh.

A GPC is a group of SMs with one path to L2. All of this is only a hint: with a wrong idea of the
chip, a product takes longer and is still right.
"""

import functools
from collections.abc import Callable

from dist_gemm.tiles import Capacity

MOST_SMS = 144
MOST_GPCS = 8
CLAIMS_BYTES = 4 * MOST_SMS + 16
NO_SEAT = 255
_PAIR = 2  # SMs come in pairs
_LARGEST_GPC = 18
_FIRST_WAVES = 3


def gpcs_of(sms: int, clusters_at_once: Callable[[int], int]) -> tuple[int, ...]:
    """Each GPC's SMs, from the smallest, since a cluster lies within one. A few stray pairs
    take no larger cluster, and are left out. Nothing if the counts fit no such chip."""
    gpcs: list[int] = []
    for size in range(_LARGEST_GPC, _PAIR, -_PAIR):
        if size == _LARGEST_GPC:  # no cluster is that large, but only these hold two of 9
            count = clusters_at_once(9) - clusters_at_once(10)
        else:
            count = clusters_at_once(size) - sum(larger // size for larger in gpcs)
        if count < 0:
            return ()
        gpcs += [size] * count
    fits = sms * 3 // 4 < sum(gpcs) <= sms <= MOST_SMS and len(gpcs) <= MOST_GPCS
    return tuple(sorted(gpcs)) if fits else ()


def sms_by_gpc(chip: Capacity) -> list[list[int]]:
    """Hopper numbers a pair from each GPC in turn, and then the strays. Unless their GPCs are
    known, those are taken to belong to the smallest."""
    gpcs = chip.gpcs
    members: list[list[int]] = [[] for _ in gpcs]
    turns = [i for held in range(0, max(gpcs), _PAIR) for i, size in enumerate(gpcs) if size > held]
    turns += chip.strays
    for sm in range(chip.sms):
        members[turns[sm // _PAIR] if sm // _PAIR < len(turns) else 0].append(sm)
    return members


@functools.lru_cache(maxsize=MOST_SMS)
def places_of(chip: Capacity, cluster_size: int) -> tuple[int, ...]:
    """How many clusters each GPC holds."""
    sizes = chip.gpcs if cluster_size > _PAIR else map(len, sms_by_gpc(chip))
    return tuple(each // cluster_size for each in sizes)


@functools.lru_cache(maxsize=8 * MOST_SMS)
def shares_of(chip: Capacity, seats: int, cluster_size: int = 1) -> tuple[int, ...]:
    """Each GPC's run of seats, as even as can be."""
    shares = list(places_of(chip, cluster_size))
    for _ in range(sum(shares) - seats):
        shares[max(reversed(range(len(shares))), key=shares.__getitem__)] -= 1
    return tuple(shares)


@functools.lru_cache(maxsize=2 * MOST_SMS)
def seat_of_each_sm(chip: Capacity, seats: int) -> bytes:
    """A GPC fills one SM of each pair first."""
    seated = [
        sm
        for each, share in zip(sms_by_gpc(chip), shares_of(chip, seats), strict=True)
        for sm in sorted(sorted(each, key=lambda sm: sm % _PAIR)[:share])
    ]
    return bytes(seated.index(sm) if sm in seated else NO_SEAT for sm in range(MOST_SMS))


@functools.lru_cache(maxsize=MOST_SMS)
def gpc_of_each_sm(chip: Capacity) -> bytes:
    gpc_of = {sm: gpc for gpc, members in enumerate(sms_by_gpc(chip)) for sm in members}
    return bytes(gpc_of.get(sm, 0) for sm in range(MOST_SMS))


@functools.lru_cache(maxsize=1 << 14)
def spans(
    down: int, across: int, band: int, shares: tuple[int, ...]
) -> tuple[tuple[int, int], ...]:
    """How many rows and columns of tiles each run of `shares` has: see csrc/order.cuh."""
    found, top, place = [], 0, 0
    for left in shares:
        rows = cols = earlier_cols = 0
        while left:
            height = min(band, down - top)
            taken = min(left, height * across - place)
            rows += min(height, taken)
            # The next band starts from the side at which this one ends.
            cols = max(cols, (place + taken - 1) // height - place // height + 1)
            left, place = left - taken, place + taken
            if place == height * across:
                top, place = top + height, 0
            if top == down:  # the next batch, or the next part of K, shares nothing with this one
                top, cols, earlier_cols = 0, 0, earlier_cols + cols
        found.append((rows, earlier_cols + cols))
    return tuple(found)


def fullest_lines(
    down: int, across: int, band: int, shares: tuple[int, ...], tile: tuple[int, int]
) -> float:
    """The most different lines that any GPC loads, as a mean over the first waves."""
    left, runs = down * across, []
    for share in shares * min(_FIRST_WAVES, -(-left // sum(shares))):
        runs.append(min(share, left))
        left -= runs[-1]
    found = spans(down, across, band, tuple(runs))
    lines = [rows * tile[0] + cols * tile[1] for rows, cols in found]
    waves = range(0, len(lines), len(shares))
    return sum(max(lines[first : first + len(shares)]) for first in waves) / len(waves)
