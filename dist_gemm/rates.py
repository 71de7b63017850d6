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
    wandering: float = 6.47e-07  # more in a full GPC, for each step over which its blocks may drift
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
    mma=0.614,
    power=0.018,
    step=0.0987,
    one_loader=0.041,
    filling=0.000503,
    reading=0.000437,
    in_fours=0.118,
    fetched=0.00153,
    merging=0.0242,
    spreading=0.271,
    gpc=0.000939,
    unmerged=0.000593,
    drift=0.11,
    request=0.0012,
    a_request=0.589,
    double_request=0.000359,
    straddling=0.139,
    straddling_fetch=0.000352,
    straddling_line=0.00141,
    shifted_line=0.00219,
    shifted_arrival=0.00244,
    shifted_filling=0.000285,
    misaligned_alone=0.669,
    misaligned_twice=0.166,
    misaligned_split=0.187,
    misaligned_spreading=0.371,
    slow_paths=0.391,
    overhang=0.496,
    shares_both=0.104,
    latency=1.4,
    l2=0.000945,
    l2_seated=0.00224,
    weights=1.12,
    dram=3.03e-05,
    room=12.3,
    lost=2.75,
    few_readers=0.424,
    reading_together=0.118,
    short_runs=1.55,
    waiting=0.037,
    waiting_seated=0.0748,
    writes=1.18,
    sharpness=25.6,
    launch=1.28,
    crowded=0.198,
    clustered=0.0256,
    cluster_block=0.0198,
    busy=0.0901,
    in_order=0.432,
    over_half=0.346,
    takes_all=0.303,
    seated=0.365,
    second_loader=0.433,
    tile=0.264,
    stored=1.03,
    in_halves=0.871,
    unstaged=0.0606,
    in_pairs=0.153,
    direct=0.373,
    drain=0.678,
    cluster_part=2.18,
    tail=2.69,
    copied_part=0.0636,
    copied_area=1.98,
    loaded_area=3.54,
    tail_turn=0.47,
)
