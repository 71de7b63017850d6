"""A Llama-style MLP, sharded over the ranks and checked against the unsharded layer.

    launch/torchrun.sh 4 examples/tensor_parallel_mlp.py

Each rank holds a slice of the hidden features, so its down projection is only one term of the
result. `matmul_reduce_scatter` sums the terms, and leaves each rank its share of the tokens.
"""

import argparse
import sys
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F

import dist_gemm

# Against fp32. Each of bf16's roundings, of which a value meets six, costs about 0.002.
TOLERANCE = 0.01
CALLS = 10


def parse_arguments(on_gpu: bool) -> argparse.Namespace:
    tokens, width, hidden = (4096, 4096, 14336) if on_gpu else (250, 256, 896)
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=tokens)
    parser.add_argument("--width", type=int, default=width)
    parser.add_argument("--hidden", type=int, default=hidden)
    arguments = parser.parse_args()
    if min(vars(arguments).values()) < 1:
        parser.error("sizes must be at least 1")
    return arguments


def my_share(size: int) -> slice:
    shard = dist_gemm.shard_range(size, dist.get_rank(), dist.get_world_size())
    return slice(shard.start, shard.stop)


def activate(x: torch.Tensor, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


def over_ranks(value: float, op: dist.ReduceOp.RedOpType) -> float:
    total = torch.tensor(value)
    dist.all_reduce(total, op)
    return total.item()


def main() -> int:
    dist_gemm.init()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    sizes = parse_arguments(device.type == "cuda")

    def random(rows: int, columns: int, scale: float = 1.0) -> torch.Tensor:
        return (torch.randn(rows, columns, device=device) * scale).bfloat16()

    torch.manual_seed(0)  # the same layer and input on every rank
    x = random(sizes.tokens, sizes.width)
    gate = random(sizes.hidden, sizes.width, sizes.width**-0.5)
    up = random(sizes.hidden, sizes.width, sizes.width**-0.5)
    down = random(sizes.width, sizes.hidden, sizes.hidden**-0.5)
    features, tokens = my_share(sizes.hidden), my_share(sizes.tokens)
    my_gate, my_up, my_down = gate[features], up[features], down[:, features].contiguous()

    def sharded_mlp() -> torch.Tensor:
        return dist_gemm.matmul_reduce_scatter(activate(x, my_gate, my_up), my_down.t())

    result = sharded_mlp()  # the first call compiles the kernel and allocates the workspace
    dist_gemm.synchronize()
    expected = F.linear(activate(x[tokens].float(), gate.float(), up.float()), down.float())
    wrong = over_ranks((result - expected).square().sum().item(), dist.ReduceOp.SUM)
    error = (wrong / over_ranks(expected.square().sum().item(), dist.ReduceOp.SUM)) ** 0.5

    start = time.perf_counter()
    for _ in range(CALLS):
        sharded_mlp()
    dist_gemm.synchronize()
    seconds = over_ranks((time.perf_counter() - start) / CALLS, dist.ReduceOp.MAX)

    plan = dist_gemm.explain(activate(x, my_gate, my_up), my_down.t())
    passed = error < TOLERANCE
    if dist.get_rank() == 0:
        chip = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
        print(f"MLP      {sizes.tokens} tokens, width {sizes.width}, hidden {sizes.hidden}, bf16")
        print(f"ranks    {dist.get_world_size()} ({chip})")
        print(f"backend  {plan.backend} ({plan.reason})")
        print(f"error    {error:.4f} of the unsharded fp32 result: {'ok' if passed else 'WRONG'}")
        print(f"time     {seconds * 1e3:.2f} ms per forward pass")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
