"""Cases that work each tile configuration hard, for the CPU model and the GPU alike."""

from dataclasses import replace

from cases import BF16, Case
from dist_gemm import plan_shifting
from dist_gemm.tiles import TILE_K, Capacity


def rows_of(m, name="", **fields):
    """Cases that differ only in M share their kernels, and no two have the same values."""
    return Case(f"m{m} {name}", rows=(m,), **{"n": 136, "k": 72, "b_layout": "column"} | fields)


def many_tiles(config, **fields):
    """Three by three tiles, ragged on every side: enough for each ring of barriers to go round."""
    rows, cols = config.cluster_tile
    k = TILE_K * max(3, config.max_split) - 8
    return rows_of(2 * rows + 8, str(config), n=2 * cols + 40, k=k, **fields)


def long_tiles(config, **fields):
    """With addends, and enough steps for a head start and for every turn of a deferred epilogue."""
    terms = {"alpha": 0.5, "bias": BF16, "residual": BF16} | fields
    return replace(many_tiles(config, **terms), k=17 * TILE_K - 8)


def seated(plans):
    return next(each for each in plans if each.tiling.seated_on)


def seated_with_tail(plans):
    return seated(each for each in plans if each.tiling.tail)


def two_clusters(config):
    return 2 * config.sharers * config.max_split


def shifted(config, writer=None, index=-1):
    """For `ModelJob.queue` on four SMs. The last plan has K in the most parts."""

    def choose(plans):
        own = plan_shifting.candidates(plans[0].problem, writer, Capacity.of_sms(4))
        return [each for each in own if each.tiling.config == config][index]

    return choose
