"""The ranks that run the benchmark together."""

import os
from collections.abc import Collection
from typing import Any

import torch
import torch.distributed as dist

import dist_gemm
from dist_gemm.cli.bench.results import Machine

_TIMEOUT_SECONDS = 60  # ranks meet before every step, so only a compiler keeps one waiting


class Job:
    def __init__(self, rounds: int, without: Collection[str] = ()) -> None:
        self.rounds, self.without = rounds, without
        dist_gemm.init()
        if not os.environ.get("DIST_GEMM_TIMEOUT"):
            dist_gemm.configure(timeout=_TIMEOUT_SECONDS)
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        # The benchmark's own traffic stays off the GPU, and off the group that it measures.
        self._control = dist.new_group(backend="gloo") if self.size > 1 else None
        self.on_gpu = torch.cuda.is_available()
        self.device = torch.device("cuda" if self.on_gpu else "cpu")
        torch.manual_seed(self.rank)
        if self.on_gpu:
            # On a shared GPU, making a stream can block while a peer's kernel spins: do it first.
            torch.cuda.Stream()
            torch.zeros(1, device=self.device)
        self.machine = self._describe()
        self.meet()

    def synchronize(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()

    def meet(self) -> None:
        self.synchronize()
        if self._control is not None:
            dist.barrier(self._control)

    def largest(self, value: float) -> float:
        values = torch.tensor([value], dtype=torch.float64)
        if self._control is not None:
            dist.all_reduce(values, dist.ReduceOp.MAX, self._control)
        return values.item()

    def total(self, small: torch.Tensor) -> torch.Tensor:
        """The sum over the ranks, on the host."""
        total = small.to("cpu", copy=True)
        if self._control is not None:
            dist.all_reduce(total, group=self._control)
        return total

    def gather(self, value: Any) -> list[Any]:
        values = [value] * self.size
        if self._control is not None:
            dist.all_gather_object(values, value, self._control)
        return values

    def _describe(self) -> Machine:
        versions = {"torch": str(torch.__version__)}
        if not self.on_gpu:
            return Machine("CPU", self.size, 0, versions)
        gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
        gpus = len(set(self.gather(str(gpu.uuid))))
        return Machine(gpu.name, self.size, gpus, versions | {"cuda": str(torch.version.cuda)})
