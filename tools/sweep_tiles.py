"""Times cuBLAS and the planner's likeliest tilings on layers of public models. Needs a Hopper GPU.

    python tools/sweep_tiles.py sweep.json

Each ratio is the median of five replays of CUDA graphs whose calls use different weights. The
graphs take turns. Each tiling's result is checked against cuBLAS's. tools/fit_cost.py and
tools/fit_correction.py read the file.
"""

import argparse
import functools
import json
import operator
import random
import statistics
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

from dist_gemm import catalogue, plan, plan_refined, settings
from dist_gemm.backends import cuda
from dist_gemm.backends.calls import LocalCall
from dist_gemm.backends.chips import HOPPER
from dist_gemm.jit import compiler
from dist_gemm.plan import KernelPlan
from dist_gemm.problem import Operands, Options
from dist_gemm.tiles import EVERY_CONFIG
from dist_gemm.validate import describe

# N and K of row- and column-parallel layers, whole and shared out among 2 to 8 ranks.
LAYERS = {
    512: (2048,),
    576: (1536, 7168),
    768: (3072, 4096),
    896: (608, 4864),
    960: (2560,),
    1024: (128, 2048, 3072, 4096),
    1152: (538, 896, 1076, 2152, 4304),
    1280: (1280, 1710, 3420, 5120, 8192),
    1536: (1120, 4096, 5120, 7168, 8960),
    1600: (800, 1600, 6400),
    2048: (352, 1024, 1368, 1376, 2736, 5472, 5504, 5632, 6144, 8192, 10944, 11008),
    2112: (7168,),
    2304: (1440, 9216, 16384),
    2560: (4096, 6826, 8192, 9728, 10240),
    2880: (360, 720, 1440, 2880, 4096),
    3072: (6144, 8192),
    3200: (1080, 2160, 4320),
    3420: (1280,),
    3584: (896, 1184, 2368, 4096, 4736, 9472, 14336),
    3840: (4096, 15360),
    4096: (
        512,
        688,
        1024,
        1368,
        1376,
        1712,
        1792,
        2736,
        3424,
        4096,
        6848,
        7168,
        10922,
        11008,
        13696,
        14336,
    ),
    4480: (1960, 7840),
    4544: (1136, 2272, 4544),
    4608: (4608, 9216, 36864),
    5120: (864, 1712, 1728, 1792, 3200, 3424, 3456, 4096, 4480, 6912, 8192, 8960, 13653),
    5376: (2688, 5376),
    6144: (2048, 3072, 4096, 6144),
    6400: (5120,),
    6656: (1120, 2240),
    7168: (256, 2048, 2560, 4608, 5120),
    8192: (1024, 1848, 2816, 3584, 3696, 5632, 7392, 14336),
    9216: (3072,),
    11008: (4096,),
    12288: (1536, 4224),
    13824: (5120,),
    14336: (4096,),
    15360: (3840,),
    16384: (2048, 6656),
    18432: (7168,),
    28672: (4096,),
}
ROWS = (1, 8, 16, 32, 48, 64, 96, 128, 192, 256, 320, 384, 512, 768, 1024, 2048, 4096, 8192, 32768)
# Never fit the rates to these: they show how well the cost model does on other shapes.
HELD_OUT_LAYERS = {
    1024: (1312, 2624),
    1408: (1408, 6144),
    1600: (1376, 5504),
    1664: (208, 832, 1664, 8192),
    1792: (15360,),
    2048: (736, 768, 5120, 5888),
    2432: (608, 1216, 2432, 9728),
    2560: (1536, 18432),
    2688: (464, 928, 1856, 3712),
    3072: (9216,),
    3200: (12800,),
    3584: (2560, 20480),
    4096: (800, 10240),
    4608: (12288,),
    5120: (12288, 15360),
    5248: (1024,),
    6144: (2456, 4912, 9216, 9824, 19648),
    7168: (1216, 4864),
    9728: (2432,),
    19648: (6144,),
}
HELD_OUT_ROWS = (3, 24, 72, 144, 224, 448, 896, 1280, 2500, 12000)
_WEIGHTS = 1 << 28  # elements, far more than L2 holds
_GRAPH_MICROSECONDS = 400
_ROUNDS = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", type=Path)
    parser.add_argument("--tilings", type=int, default=12, help="to time for each shape")
    parser.add_argument("--rows", type=int, nargs="+")
    parser.add_argument("--any-rows", type=int, metavar="COUNT", help="for each layer, at random")
    parser.add_argument("--held-out", action="store_true", help="other shapes than the fit's")
    parser.add_argument("--random", type=int, default=0, metavar="COUNT", help="further shapes")
    parser.add_argument(
        "--k-multiple", type=int, default=128, choices=(8, 32, 128), help="of the further shapes"
    )
    arguments = parser.parse_args()

    torch.cuda.set_stream(torch.cuda.Stream())  # the default one cannot be captured
    memory = torch.randn(_WEIGHTS, device="cuda", dtype=torch.bfloat16)
    example = describe(
        Operands(memory[:8192].view(16, -1), _weights(memory, 512, 512)[0]), Options()
    )
    with ThreadPoolExecutor() as pool:
        list(pool.map(compiler.cubin_of, catalogue.kernels_of(example, None, EVERY_CONFIG)))
    layers, counts = (HELD_OUT_LAYERS, HELD_OUT_ROWS) if arguments.held_out else (LAYERS, ROWS)
    shapes = [(m, n, k) for m in arguments.rows or counts for n, ks in layers.items() for k in ks]
    if arguments.any_rows:
        shapes = _at_any_rows(layers, arguments.any_rows)
    shapes += _random_shapes(arguments.random, arguments.k_multiple, seed=3 * arguments.held_out)
    rows = [_measure(shape, memory, arguments.tilings) for shape in shapes]
    machine = {"gpu": torch.cuda.get_device_name(), "capacity": cuda.gpu(0).capacity}
    arguments.output.write_text(json.dumps(machine | {"shapes": rows}))
    ratios = [row["tilings"][0]["microseconds"] / row["cublas"] for row in rows]
    print(
        f"{torch.cuda.get_device_name()}: over cuBLAS's time, the planner's choice has a geometric "
        f"mean of {statistics.geometric_mean(ratios):.3f} and a worst of {max(ratios):.2f}; "
        f"{sum(ratio > 1.1 for ratio in ratios)} of {len(ratios)} shapes are over 1.10"
    )


def _at_any_rows(layers: dict[int, tuple[int, ...]], count: int) -> list[tuple[int, int, int]]:
    between = functools.partial(_between, random.Random(count))
    sizes = [(n, k) for n, ks in layers.items() for k in ks]
    return [(between(16, 5000), n, k) for n, k in sizes * count]


def _random_shapes(count: int, k_multiple: int, seed: int) -> list[tuple[int, int, int]]:
    """Of the sizes at which the choice of tile matters most."""
    between = functools.partial(_between, random.Random(seed))
    return [
        (between(16, 5000), between(512, 16384, 128), between(512, 14336, k_multiple))
        for _ in range(count)
    ]


def _between(chance: random.Random, least: int, most: int, multiple: int = 1) -> int:
    return multiple * round(least / multiple * (most / least) ** chance.random())


def _measure(shape: tuple[int, int, int], memory: torch.Tensor, most: int) -> dict[str, Any]:
    (m, n, k), capacity = shape, cuda.gpu(0).capacity
    a, weights = torch.randn(m, k, device="cuda", dtype=memory.dtype), _weights(memory, n, k)
    predicted = functools.partial(plan.microseconds, capacity=capacity)
    problem = describe(Operands(a, weights[0]), Options())
    plans = [HOPPER.plan_kernel(problem, None, capacity)]
    if most > 1 and k % 8 == 0 and plan_refined.applies(problem, capacity):
        plans = plan_refined.ranked(problem, capacity)[:most]
    elif most > 1:
        others = (each for each in HOPPER.candidates(problem, None, capacity) if each != plans[0])
        plans += sorted(others, key=predicted)[: most - 1]
    # The cost model is of the tensor cores, to which batch invariance keeps a product.
    modelled = HOPPER.plan_kernel(problem, None, capacity, True) if k % 8 else plans[0]
    calls = max(2, min(32, round(_GRAPH_MICROSECONDS / predicted(modelled))))
    weights = [weights[i % len(weights)] for i in range(calls)]
    # In 16 bits, cuBLAS may round each part of a split K.
    expected = torch.mm(a, weights[0], out_dtype=torch.float32).to(a.dtype)

    def checked(chosen: KernelPlan) -> Callable[[torch.Tensor], object]:
        call = LocalCall(chosen, settings.current())
        torch.testing.assert_close(
            call(Operands(a, weights[0])), expected, rtol=2**-6, atol=2**-6 * k**0.5
        )
        return lambda b: call(Operands(a, b))

    cublas, *times = _microseconds([a.mm, *map(checked, plans)], weights)
    tilings = [
        {"tiling": asdict(each.tiling), "staged": plan.is_staged(each), "microseconds": time}
        for each, time in zip(plans, times, strict=True)
    ]
    return {"shape": shape, "cublas": cublas, "tilings": tilings}


def _weights(memory: torch.Tensor, n: int, k: int) -> list[torch.Tensor]:
    count = min(32, len(memory) // (n * k))
    return list(memory[: count * n * k].view(count, n, k).mT)


@functools.cache
def _pool_owner() -> torch.cuda.CUDAGraph:
    """Keeps one pool of memory alive for all graphs."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        torch.zeros(1, device="cuda")
    return graph


def _graph(
    call: Callable[[torch.Tensor], object], weights: list[torch.Tensor]
) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool=_pool_owner().pool())
    for b in weights:
        call(b)
    graph.capture_end()
    return graph


def _microseconds(
    calls: list[Callable[[torch.Tensor], object]], weights: list[torch.Tensor]
) -> list[float]:
    """In turns, since the clock falls as the chip warms. It can fall by a tenth at once, so each
    is compared with the first call of its own round. The first round is not timed."""
    graphs = [_graph(call, weights) for call in calls]
    events = []
    for graph in graphs * (1 + _ROUNDS):
        graph.replay()
        events.append(torch.cuda.Event(enable_timing=True))
        events[-1].record()
    events[-1].synchronize()
    times = [start.elapsed_time(end) for start, end in pairwise(events[len(graphs) - 1 :])]
    rounds = [times[i :: len(graphs)] for i in range(len(graphs))]
    first = statistics.median(rounds[0]) * 1e3 / len(weights)
    return [first * statistics.median(map(operator.truediv, each, rounds[0])) for each in rounds]


if __name__ == "__main__":
    main()
