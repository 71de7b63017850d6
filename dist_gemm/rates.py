"""What each unit of cost.py's demand costs. tools/fit_cost.py fits these to timings."""

from typing import NamedTuple


class Rates(NamedTuple):
    """Microseconds for each unit of demand, unless it is a ratio."""

    mma: float = 0.555  # a step of the unit area
    power: float = 0.0895  # how much a chip whose SMs are all busy slows down
    step: float = 0.0878  # the least that a step takes
    one_loader: float = 0.0367  # and how much more
    filling: float = 0.000478  # a line into shared memory
    reading: float = 0.000349  # and out of it
    in_fours: float = 0  # how much quicker those two are in a cluster of four
    fetched: float = 0.00241  # a line on its way through a GPC, for blocks that are not seated
    merging: float = 0.174  # how much of that each neighbour saves
    spreading: float = 0.439  # the power of the load by which a line costs clusters more
    gpc: float = 0.00175  # the same line, for seated blocks
    unmerged: float = 0.000201  # what they still pay for each line that they fetch
    drift: float = 0.0859  # how many more of their loads miss each other with each further wave
    request: float = 0.000685  # a line that a seated block asks for, merged or not
    a_request: float = 1.49  # one of a, against one of b
    wandering: float = 3.3e-07  # more in a full GPC, for each step over which its blocks may drift
    long_k: float = 0  # the power of the steps by which all of a seated block's fetches cost more
    double_request: float = 0.00104  # or more, if the line lies in two
    straddling: float = 0.151  # how much more such a line costs elsewhere
    straddling_fetch: float = 0  # and on its way through a GPC
    straddling_line: float = 0.00119  # and how long the copy engine takes over it
    shifted_line: float = 0.00293  # or how much longer
    shifted_arrival: float = 0.00245  # a line of those into shared memory
    shifted_filling: float = 0  # and how much more of that memory's time it takes
    misaligned_alone: float = 0.654  # the part of a line's time paid with a pair of SMs to itself
    misaligned_twice: float = 0.26  # and how much more where an SM has room for two of a cluster
    misaligned_split: float = 0  # or where a cluster shares out K
    misaligned_spreading: float = 0  # `spreading`, for that time
    slow_paths: float = 0  # the power of `slow_memory` by which fetches are slower too
    overhang: float = 0  # how much more the fullest tile's cost
    shares_both: float = 0  # and those of a cluster that multicasts both factors
    latency: float = 1.2  # of a load, which the stages share
    l2: float = 0.00112  # a line for every SM at once
    l2_seated: float = 0.00228
    weights: float = 1.27  # a line of b, against one of a
    dram: float = 2.5e-05  # a byte for every SM at once
    room: float = 27.0  # the megabytes of `a` of which an H200's L2 loses half
    lost: float = 1.48  # a byte of those, against one of b
    few_readers: float = 0.507  # how much slower memory is when SMs are idle
    reading_together: float = 0  # the power of a cluster's size by which it is quicker
    short_runs: float = 0.975  # and when the stages hold little of each row
    waiting: float = 0.0458  # the part of memory's time that adds to the fetches of shared lines
    waiting_seated: float = 0.0641
    writes: float = 1.91  # storing the unit area, for every SM at once
    sharpness: float = 9.32  # how nearly the slowest unit alone sets a step's time
    launch: float = 1.32
    crowded: float = 0.386
    clustered: float = 0.385
    cluster_block: float = 0
    busy: float = 0  # with all SMs at work
    in_order: float = 0
    over_half: float = 0
    takes_all: float = 0
    seated: float = 0.194
    second_loader: float = 0.45  # which waits for the seat
    tile: float = 0.206
    stored: float = 0.159  # more, for its area
    in_halves: float = 0.292
    unstaged: float = 0.0725
    in_pairs: float = 0
    direct: float = 0.2  # saved
    drain: float = 1.85  # storing the last wave
    shares_both_drain: float = 0  # how much more where a cluster multicasts both factors
    cluster_part: float = 1.69
    tail: float = 2.11
    copied_part: float = 0.14
    copied_area: float = 2.14
    loaded_area: float = 3.39
    tail_turn: float = 0.393
    tail_drift: float = 0.00065  # how much longer each step takes, for each that there is


RATES = Rates()
# For csrc/sm90/shifting.cuh. Not fitted, but set to give each tile's measured time for a step.
SHIFTING_RATES = Rates(step=0.5, filling=0.0015, reading=0.00085)
# For a local product in 16 bits whose rows straddle L2's lines. Only these use the rates that are
# zero above.
STRADDLING_RATES = Rates(
    mma=0.62,
    power=0.0107,
    step=0.0986,
    one_loader=0.0587,
    filling=0.000473,
    reading=0.000452,
    in_fours=0.109,
    fetched=0.00158,
    merging=0.0213,
    spreading=0.341,
    gpc=0.000865,
    unmerged=0.000579,
    drift=0.155,
    request=0.00118,
    a_request=0.413,
    long_k=0.0222,
    double_request=0.000314,
    straddling=0.133,
    straddling_fetch=0.000297,
    straddling_line=0.00132,
    shifted_line=0.00238,
    shifted_arrival=0.0025,
    shifted_filling=0.000348,
    misaligned_alone=0.66,
    misaligned_twice=0.266,
    misaligned_split=0.19,
    misaligned_spreading=0.374,
    slow_paths=0.401,
    overhang=0.603,
    shares_both=0.102,
    latency=1.47,
    l2=0.000932,
    l2_seated=0.0029,
    weights=0.986,
    dram=2.76e-05,
    room=15.9,
    lost=2.63,
    few_readers=0.522,
    reading_together=0.0918,
    short_runs=2.1,
    waiting=0.0379,
    waiting_seated=0.062,
    writes=1.07,
    sharpness=35.1,
    launch=1.33,
    crowded=0.228,
    clustered=0.019,
    cluster_block=0.0141,
    busy=0.0437,
    in_order=0.485,
    over_half=0.338,
    takes_all=0.274,
    seated=0.14,
    second_loader=0.525,
    tile=0.259,
    stored=0.924,
    in_halves=1.02,
    unstaged=0.0531,
    in_pairs=0.177,
    direct=0.38,
    drain=0.484,
    shares_both_drain=1.64,
    cluster_part=2,
    tail=2.15,
    copied_part=0.0601,
    copied_area=2.61,
    loaded_area=3.33,
    tail_turn=0.427,
    tail_drift=0.000375,
)
