"""A model of the kernel's time, good enough to rank the tilings of one product.

`Demand` is what a tiling asks of the chip, and `Rates` what each unit of that costs.
See docs/performance.md.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from dist_gemm import seats
from dist_gemm.matrices import LINE_BYTES, ceil_div
from dist_gemm.rates import RATES, SHIFTING_RATES, STRADDLING_RATES, Rates
from dist_gemm.tiles import GPC_SMS, MAX_SHARED_BYTES, TILE_K, Capacity, TileConfig, Tiling

STEPS_TO_DRIFT = 48
_UNIT_AREA = 128 * 256
_SECTOR_BYTES = 32
_FULL_GPC = 14 / GPC_SMS  # from here on, its blocks' loads often fail to merge
_NEARBY = 32  # blocks in a row of the order whose loads may merge by chance
_ALONE = 0.3  # of the cost of a fetched line, for a block with a pair of SMs to itself
_FEW_WAVES = 3  # after which all of `a` is read again, by the next call if not by this one
# A sweep's short, local runs do not show these, in microseconds.
_CLAIMING_STEP = 0.06  # added to the least step, where the loading thread claims its tiles
_CLAIMING_TILE = 4.0  # and to each tile, which is then sent and signalled
_LATE_START, _MEETING = 2.0, 4.0
_HEAT_OF_A_LINE = 1e-4  # what a fetched line costs a chip that runs at its power limit


class Size(NamedTuple):
    batches: int
    m: int
    n: int
    k: int
    alignments: tuple[int, int] = (LINE_BYTES, LINE_BYTES)  # of a's rows, and of b's

    @property
    def k_steps(self) -> int:
        return max(1, ceil_div(self.k, TILE_K))

    def tiles(self, tile: tuple[int, int]) -> int:
        return self.batches * ceil_div(self.m, tile[0]) * ceil_div(self.n, tile[1])


class Demand(NamedTuple):
    """Of one block. Areas count in tiles of 128 x 256, and lines are 128 bytes."""

    area: float
    stored: float  # the part of that area which lies inside the product
    stage_lines: float  # that are written to shared memory at each step
    operand_lines: float  # and read from it
    a_lines: float  # the lines of each factor that it fetches at each step
    b_lines: float
    overhang: float  # those are means, and the tiles reach this much past the product's edges
    shares_both: float  # by multicast
    a_neighbours: float  # the other clusters nearby that fetch the same lines, unless by multicast
    b_neighbours: float
    seated: float
    gpc_lines: float  # if so, the different lines of the GPC that has most, for each of its SMs
    gpc_load: float  # and the part of those SMs that work
    gpc_is_full: float
    a_served: float  # its share of the lines that L2 serves, once neighbours' loads have merged
    b_served: float
    straddling: float  # rows do not start at multiples of 128 bytes, so a line lies in two of L2's
    straddling_lines: float  # how many of those that it fetches do
    shifted_lines: float  # and how many start within a sector of 32 bytes
    shifted_arrivals: float  # the same, of all that reach it
    a_bytes: float  # its share of each factor at each step
    b_bytes: float
    a_held: float  # megabytes that L2 must hold, in both its halves, if `a` is to be read only once
    rereads: float  # other clusters read its part of b too
    slow_memory: float
    stages: float
    claims_tiles: float
    one_loader: float
    clustered: float
    cluster_size: float
    in_fours: float
    in_order: float
    over_half: float  # of the clusters that fit, so that not all of the next grid can start early
    takes_all: float  # or none of it
    crowded: float  # the next grid finds no room on the SM to set itself up
    starts_late: float  # it may not even try
    meets: float
    in_halves: float  # the tile is wider than an instruction, and few of its values can wait
    unstaged: float  # each thread stores its own values
    in_pairs: float  # an unstaged tile's last 8 columns leave two values at a time
    direct: float  # and that ends the kernel sooner
    whole_waves: float
    steps: float  # of each
    load: float  # the part of the SMs that work in them
    last_steps: float  # the same for the last wave, if it is partial
    last_load: float
    cluster_parts: float  # the further parts of a split K, within its cluster
    copied_parts: float  # and in global memory, that the copy engine fetches
    loaded_parts: float  # or that it does not
    tail_turns: float  # the further short parts of each spare cluster
    drifting_steps: float  # in a part, for a local product's clusters, which nothing keeps in step


def microseconds(
    size: Size, tiling: Tiling, capacity: Capacity, staged: bool, claims_tiles: bool
) -> float:
    """A process is taken to have as large a share of the memory system as of the SMs."""
    need = demand(size, tiling, capacity, staged, claims_tiles)
    return predict(need, rates_for(need, tiling.config))


def rates_for(need: Demand, config: TileConfig) -> Rates:
    if config.shifts:
        return SHIFTING_RATES
    has_own_rates = need.straddling and config.is_plain and not need.claims_tiles
    return STRADDLING_RATES if has_own_rates else RATES


def ends_sooner_unstaged(size: Size, tiling: Tiling) -> bool:
    """A block's only tile has nothing to hide its staging behind. An upright one can leave the
    registers 16 bytes at a time, which is quicker unless it is of the widest."""
    config = tiling.config
    is_narrow = config.is_plain and not config.swap_ab and config.tile_n < 256
    is_only = size.tiles(config.cluster_tile) <= tiling.clusters and not tiling.splits_k
    # The buffer's room goes to the ring, and in a longer ring small seated tiles drift further.
    is_long = size.k_steps >= STEPS_TO_DRIFT and min(size.alignments) == LINE_BYTES
    return is_narrow and is_only and not (tiling.seated_on and is_long and config.tile_m == 64)


def likeliest(
    configs: tuple[TileConfig, ...], size: Size, capacity: Capacity, count: int
) -> tuple[TileConfig, ...]:
    """By a much quicker guess, for a local product with multicast."""
    area, rows, cols, sharers = _dimensions(configs)
    resident, rates = np.array(capacity.clusters)[sharers - 1], STRADDLING_RATES
    fetched = (np.minimum(rows, size.m) + np.minimum(cols, size.n)) / sharers
    step = np.maximum(area / _UNIT_AREA * rates.mma, fetched * rates.fetched)
    tiles = size.batches * -(-size.m // rows) * -(-size.n // cols)
    time = -(-tiles // np.maximum(resident, 1)) * (size.k_steps * step + rates.tile)
    order = np.argsort(np.where(resident > 0, time, math.inf), kind="stable")
    return tuple(configs[i] for i in order[:count])


@functools.lru_cache(maxsize=4)
def _dimensions(configs: tuple[TileConfig, ...]) -> np.ndarray:
    table = [(each.tile_m * each.tile_n, *each.cluster_tile, each.sharers) for each in configs]
    return np.array(table, dtype=np.int64).reshape(-1, 4).T


def demand(
    size: Size, tiling: Tiling, capacity: Capacity, staged: bool, claims_tiles: bool
) -> Demand:
    config, tail, sms = tiling.config, tiling.tail, capacity.sms
    (rows, cols), (cluster_rows, cluster_cols) = config.tile, config.cluster_tile
    down, across = ceil_div(size.m, cluster_rows), ceil_div(size.n, cluster_cols)
    tiles, steps = size.batches * down * across, ceil_div(size.k_steps, tiling.split)
    whole_waves, rest = divmod(tiles, tiling.clusters)
    last_steps, last_clusters, turns = steps if rest else 0, float(rest), 0
    if tail:
        whole_waves, last_steps = (tiles - tail.tiles) // tiling.clusters, tail.steps
        last_clusters = tail.tiles * size.k_steps / tail.steps
        turns = (tail.tiles - 1) // (tiling.clusters - tail.tiles * (tail.parts - 1))
    sharers = config.sharers
    resident = capacity.clusters[tiling.cluster_size - 1]
    inside = min(rows, size.m / down), min(cols, size.n / across)
    a_lines, b_lines = size.m / down / sharers, size.n / across / sharers
    nearby = _NEARBY / tiling.cluster_size
    height = min(down, tiling.band, nearby)
    gpc_lines, gpc_load, a_part, b_part = 0.0, 0.0, 1.0, 1.0
    if tiling.seated_on:
        shares = seats.shares_of(tiling.seated_on, tiling.clusters, sharers)
        spans = seats.spans(down, across, tiling.band, shares)
        gpc_lines = max(tall * a_lines + wide * b_lines for tall, wide in spans) * sharers / GPC_SMS
        gpc_load = max(shares) * sharers / GPC_SMS
        a_part, b_part = (sum(each) / tiling.clusters for each in zip(*spans, strict=True))
    rows_held = size.m if tiles <= _FEW_WAVES * tiling.clusters else tiling.band * cluster_rows
    copies = 2 - 2 ** (1 - across * a_part)  # in the halves of L2 that its readers lie in
    stages_bytes = config.shared_bytes - (config.max_split - 1) * 4 * rows * cols
    in_halves = config.tile_n > (192 if config.tile_m > 128 else 256)
    parts_that_fit = (config.shared_bytes - staged * config.staging_bytes) // (4 * rows * cols)
    copied_parts = min(tail.parts, parts_that_fit) - 1 if tail and not claims_tiles else 0
    a_straddling, b_straddling = (1 - each / LINE_BYTES for each in size.alignments)
    a_shifted, b_shifted = (max(0, 1 - each / _SECTOR_BYTES) for each in size.alignments)
    return Demand(
        area=rows * cols / _UNIT_AREA,
        stored=inside[0] * inside[1] / _UNIT_AREA,
        stage_lines=rows + cols,
        operand_lines=config.tile_m * (1 + in_halves + config.tile_n / 64),
        a_lines=a_lines,
        b_lines=b_lines,
        overhang=2 - size.m / (down * cluster_rows) - size.n / (across * cluster_cols),
        shares_both=cluster_rows > rows and cluster_cols > cols,
        a_neighbours=(min(nearby / height, across) - 1) * (cluster_cols == cols),
        b_neighbours=(height - 1) * (cluster_rows == rows),
        seated=bool(tiling.seated_on),
        gpc_lines=gpc_lines,
        gpc_load=gpc_load,
        gpc_is_full=gpc_load >= _FULL_GPC,
        a_served=a_lines * a_part,
        b_served=b_lines * b_part,
        straddling=min(size.alignments) < LINE_BYTES,
        straddling_lines=a_lines * a_straddling + b_lines * b_straddling,
        shifted_lines=a_lines * a_shifted + b_lines * b_shifted,
        shifted_arrivals=inside[0] * a_shifted + inside[1] * b_shifted,
        a_bytes=128 * a_lines / across,
        b_bytes=128 * b_lines / down,
        a_held=2e-6 * min(size.m, rows_held) * size.k * max(1, copies),
        rereads=down > 1,
        slow_memory=capacity.slow_memory,
        stages=stages_bytes / (128 * (rows + cols)),
        claims_tiles=claims_tiles,
        one_loader=claims_tiles or not config.has_two_loaders,
        clustered=tiling.cluster_size > 1,
        cluster_size=tiling.cluster_size,
        in_fours=sharers == 4,
        in_order=tiling.in_order,
        over_half=sharers > 1 and 2 * tiling.clusters > resident,
        takes_all=sharers > 1 and tiling.clusters == resident,
        crowded=config.shared_bytes > MAX_SHARED_BYTES // 2,
        starts_late=not tiling.overlap,
        meets=tiling.meets,
        in_halves=in_halves,
        unstaged=not staged,
        in_pairs=not (staged or config.swap_ab) and cols % 16 > 0,
        direct=not staged and ends_sooner_unstaged(size, tiling),
        whole_waves=whole_waves,
        steps=steps,
        load=tiling.clusters * tiling.cluster_size / sms,
        last_steps=last_steps,
        last_load=last_clusters * tiling.cluster_size / sms,
        cluster_parts=tiling.split - 1,
        copied_parts=copied_parts,
        loaded_parts=tail.parts - 1 - copied_parts if tail else 0,
        tail_turns=turns,
        drifting_steps=last_steps if tail and sharers > 1 and not claims_tiles else 0,
    )


def predict(need: Demand, rates: Rates) -> float:
    """Arithmetic alone, with no branch, so that the fit can pass it arrays."""
    start = rates.launch + need.crowded * rates.crowded + need.clustered * rates.clustered
    start = start + need.seated * rates.seated + need.cluster_size * rates.cluster_block
    start = start + need.in_order * rates.in_order + need.load * rates.busy
    start = start + need.over_half * rates.over_half + need.takes_all * rates.takes_all
    start = start + need.seated * (1 - need.one_loader) * rates.second_loader
    start = start + need.starts_late * _LATE_START + need.meets * _MEETING
    steps = need.whole_waves * need.steps * _step(need, rates, need.load)
    drift = 1 + need.drifting_steps * rates.tail_drift
    steps = steps + need.last_steps * _step(need, rates, need.last_load) * drift
    each_tile = rates.tile + need.stored * (rates.stored + need.unstaged * rates.unstaged)
    each_tile = each_tile + need.in_halves * rates.in_halves + need.in_pairs * rates.in_pairs
    each_tile = each_tile + need.cluster_parts * need.area * rates.cluster_part
    each_tile = each_tile + need.claims_tiles * _CLAIMING_TILE
    tail = (
        (need.copied_parts + need.loaded_parts > 0) * rates.tail
        + need.copied_parts * (rates.copied_part + need.area * rates.copied_area)
        + need.loaded_parts * need.area * rates.loaded_area
        + need.tail_turns * rates.tail_turn
    )
    drain = need.stored * rates.drain * (need.last_load + (need.last_steps == 0) * need.load)
    drain = drain * (1 + need.shares_both * rates.shares_both_drain)
    return start + steps + _waves(need) * each_tile + tail + drain - need.direct * rates.direct


def _waves(need: Demand) -> float:
    return need.whole_waves + (need.last_steps > 0)


def _step(need: Demand, rates: Rates, load: float) -> float:
    """Nearly the time of the slowest unit alone, with that part of the SMs at work."""
    straddling = 1 + need.straddling * rates.straddling
    heat = (need.a_lines + need.b_lines) * _HEAT_OF_A_LINE * load
    traffic = load * need.slow_memory  # L2 has as many slices as memory has channels
    memory = traffic * _from_memory(need, rates) * (1 + rates.few_readers * (1 - load))
    memory = memory / need.cluster_size**rates.reading_together
    shared = need.stage_lines * rates.filling + need.operand_lines * rates.reading
    shared = shared + need.shifted_arrivals * rates.shifted_filling
    seated, loose = need.seated, 1 - need.seated
    fetching = seated * _seated_fetch(need, rates) + loose * _loose_fetch(need, rates, load)
    fetching = fetching + need.straddling_lines * load * rates.straddling_fetch
    waiting = seated * rates.waiting_seated + loose * need.rereads * rates.waiting
    l2 = seated * rates.l2_seated + loose * rates.l2
    fullest = 1 + need.overhang * rates.overhang
    path = fullest * need.slow_memory**rates.slow_paths * (1 + need.shares_both * rates.shares_both)
    path = path * need.steps ** (seated * rates.long_k)
    limits = (
        need.area * rates.mma * (1 + load * rates.power) + heat,
        rates.step + need.one_loader * rates.one_loader + need.claims_tiles * _CLAIMING_STEP,
        shared / (1 + need.in_fours * rates.in_fours),
        fetching * straddling * path + waiting * memory,
        _requests(need, rates) * path,
        _misaligned_fetch(need, rates, load) * path,
        need.shifted_arrivals * rates.shifted_arrival,
        rates.latency / need.stages,
        traffic * need.stored * rates.writes / need.steps,
        traffic * (need.a_served + need.b_served * rates.weights) * straddling * l2 * fullest,
        memory,
    )
    return sum(limit**rates.sharpness for limit in limits) ** (1 / rates.sharpness)


def _loose_fetch(need: Demand, rates: Rates, load: float) -> float:
    merged = need.a_lines / (1 + rates.merging * need.a_neighbours)
    merged = merged + need.b_lines / (1 + rates.merging * need.b_neighbours)
    # Single blocks share no pair of SMs while there is one free.
    crowding: float = need.clustered * load**rates.spreading
    crowding = crowding + (1 - need.clustered) * (_ALONE + (load > 0.5) * (1 - _ALONE))
    return merged * crowding * rates.fetched


def _seated_fetch(need: Demand, rates: Rates) -> float:
    fetched = (need.a_lines + need.b_lines) * need.gpc_load
    in_step = 1 / (1 + rates.drift * (_waves(need) - 1))
    return (fetched + in_step * (need.gpc_lines - fetched)) * rates.gpc + fetched * rates.unmerged


def _requests(need: Demand, rates: Rates) -> float:
    lines = need.a_lines * rates.a_request + need.b_lines
    wandering = need.gpc_is_full * (1 - need.straddling) * rates.wandering * need.steps
    wandering = wandering * need.slow_memory**2  # an H100's drift about twice as often
    requests = lines * rates.request + need.straddling_lines * rates.double_request
    return requests * need.gpc_load + lines * wandering


def _misaligned_fetch(need: Demand, rates: Rates, load: float) -> float:
    """Two SMs of a pair share that path. Single blocks share no pair while there is one free."""
    is_alone = (1 - need.clustered) * (load <= 0.5)
    fetching = need.straddling_lines * rates.straddling_line
    fetching = fetching + need.shifted_lines * rates.shifted_line
    fetching = fetching * (1 + (need.cluster_parts > 0) * rates.misaligned_split)
    fetching = fetching * (1 + (1 - need.crowded) * need.clustered * rates.misaligned_twice)
    fetching = fetching * load ** (need.clustered * rates.misaligned_spreading)
    return fetching * (1 + is_alone * (rates.misaligned_alone - 1))


def _from_memory(need: Demand, rates: Rates) -> float:
    excess = (need.a_held / rates.room) ** 4 * need.slow_memory**2  # slower chips have less L2
    read = need.b_bytes + need.a_bytes * rates.lost * excess / (1 + excess)
    return read * rates.dram * (1 + rates.short_runs / need.stages)
