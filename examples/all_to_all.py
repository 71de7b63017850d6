"""A matmul fused with an all-to-all, by a writer of our own.

As in Ulysses sequence parallelism, each rank projects its own tokens, and ends up with all tokens
for its own heads. For up to 8 ranks on one machine:

    launch/torchrun.sh 2 examples/all_to_all.py
"""

from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import torch
import torch.distributed as dist

import dist_gemm


class AllToAllWriter(dist_gemm.writers.OutputWriter):
    header = Path(__file__).with_name("all_to_all.cuh")

    def __init__(self, inboxes: list[torch.Tensor], rank: int) -> None:
        self.inboxes, self.width = inboxes, inboxes[0].shape[1]
        self.first_row = rank * len(inboxes[0]) // len(inboxes)

    def arguments(self) -> tuple:
        """The fields of the C++ struct."""
        return self.inboxes + [0] * (8 - len(self.inboxes)), self.first_row, self.width

    def write(self, result: torch.Tensor) -> None:
        """The same in torch, for the portable backend."""
        for inbox, columns in zip(self.inboxes, result.split(self.width, dim=1), strict=True):
            inbox[self.first_row : self.first_row + len(result)] = columns


def share(inbox: torch.Tensor, control: dist.ProcessGroup) -> list[torch.Tensor]:
    """Every rank's inbox, mapped into this process."""
    torch.multiprocessing.set_sharing_strategy("file_system")
    size, inboxes = dist.get_world_size(), []
    handles = [None] * size
    own = [None if rank == dist.get_rank() else _handle(inbox) for rank in range(size)]
    dist.all_gather_object(handles, own, control)
    for handle in (each[dist.get_rank()] for each in handles):
        inboxes.append(inbox if handle is None else ForkingPickler.loads(handle))
        inboxes[-1][0].copy_(inbox[1])  # a copy between GPUs makes torch enable peer access
    return inboxes


def _handle(tensor: torch.Tensor) -> bytes:
    return bytes(ForkingPickler.dumps(tensor))


def meet(control: dist.ProcessGroup) -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    dist.barrier(control)


def main() -> None:
    dist_gemm.init()
    rank, size, control = dist.get_rank(), dist.get_world_size(), dist.new_group(backend="gloo")
    if size > 8:
        raise SystemExit(f"this example takes up to 8 ranks, got {size}")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokens, hidden, width = 512, 256, 128
    torch.manual_seed(0)  # every rank makes all inputs, to check its result
    x = torch.randint(-2, 3, (size * tokens, hidden)).to(device, torch.bfloat16)
    weight = torch.randint(-2, 3, (size * width, hidden)).to(device, torch.bfloat16)

    inbox = x.new_zeros(size * tokens, width)
    writer = AllToAllWriter(share(inbox, control), rank)
    own = x.chunk(size)[rank]
    meet(control)  # the inboxes are free
    dist_gemm.matmul(own, weight.t(), writer=writer)
    meet(control)  # all tiles have landed

    expected = (x.float() @ weight.chunk(size)[rank].float().t()).bfloat16()
    torch.testing.assert_close(inbox, expected, rtol=0, atol=0)
    backend = dist_gemm.explain(own, weight.t(), writer=writer).backend
    print(f"rank {rank}: {list(inbox.shape)} is exact, on the {backend} backend")
    del writer
    meet(control)  # no rank still maps an inbox


if __name__ == "__main__":
    main()
