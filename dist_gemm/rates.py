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
    straddling_line: float = 0.00119  # and how long the copy engine takes over it
    shifted_line: float = 0.00293  # or how much longer
    shifted_arrival: float = 0.00245  # a line of those into shared memory
    misaligned_alone: float = 0.654  # the part of a line's time paid with a pair of SMs to itself
    misaligned_twice: float = 0.26  # and how much more where an SM has room for two of a cluster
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
    seated: float = 0.194
    tile: float = 0.206
    stored: float = 0.159  # more, for its area
    in_halves: float = 0.292
    unstaged: float = 0.0725
    direct: float = 0.2  # saved
    drain: float = 1.85  # storing the last wave
    cluster_part: float = 1.69
    tail: float = 2.11
    copied_part: float = 0.14
    copied_area: float = 2.14
    loaded_area: float = 3.39
    tail_turn: float = 0.393


RATES = Rates()
# For csrc/sm90/shifting.cuh. Not fitted, but set to give each tile's measured time for a step.
SHIFTING_RATES = Rates(step=0.5, filling=0.0015, reading=0.00085)
# For a local product in 16 bits whose rows straddle L2's lines. Only these use the rates that are
# zero above.
STRADDLING_RATES = Rates(
    mma=0.638,
    power=0.0381,
    step=0.105,
    one_loader=0.0302,
    filling=0.000323,
    reading=0.000603,
    fetched=0.00189,
    merging=0.0316,
    spreading=0.422,
    gpc=0.00186,
    unmerged=0.000302,
    drift=0.0838,
    request=0.000913,
    a_request=0.867,
    double_request=0.000723,
    straddling=0.157,
    straddling_line=0.00126,
    shifted_line=0.00259,
    shifted_arrival=0.0024,
    misaligned_alone=0.647,
    misaligned_twice=0.182,
    misaligned_spreading=0.324,
    slow_paths=0.381,
    overhang=0.358,
    shares_both=0.0672,
    latency=1.51,
    l2=0.00115,
    l2_seated=0.00264,
    weights=1.11,
    dram=2.2e-05,
    room=24.1,
    few_readers=0.526,
    short_runs=3.11,
    waiting=0.0382,
    waiting_seated=0.0629,
    sharpness=18.5,
    launch=0.911,
    crowded=0.33,
    clustered=0.0447,
    cluster_block=0.0271,
    busy=0.465,
    in_order=0.383,
    seated=0.344,
    tile=0.518,
    stored=0.16,
    in_halves=0.798,
    unstaged=0.0741,
    direct=0.358,
    drain=1.05,
    cluster_part=2.46,
    tail=2.46,
    copied_part=0.0877,
    copied_area=0.985,
    loaded_area=3.75,
    tail_turn=0.498,
)
