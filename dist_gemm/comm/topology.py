"""Where a group's ranks are, and whether the kernels can join them."""

import os
import socket
from pathlib import Path
from typing import NamedTuple

import torch

from dist_gemm.backends import cuda
from dist_gemm.comm import memory
from dist_gemm.comm.group import Group
from dist_gemm.comm.workspace import MAX_PEERS


class Place(NamedTuple):
    """What one rank tells the others."""

    obstacle: str | None
    machine: str
    gpu: str = ""
    unreachable_gpus: tuple[str, ...] = ()
    nvshmem: str = ""
    under_mps: bool = False

    @staticmethod
    def here(group: Group, device: torch.device) -> "Place":
        if reason := own_obstacle(group, device):
            return Place(reason, _machine())
        others = (i for i in range(torch.cuda.device_count()) if i != device.index)
        unreachable = (i for i in others if not torch.cuda.can_device_access_peer(device.index, i))
        return Place(
            None,
            _machine(),
            _uuid(device.index),
            tuple(map(_uuid, unreachable)),
            memory.nvshmem_state(group),
            cuda.gpu(device.index).under_mps,
        )


def own_obstacle(group: Group, device: torch.device) -> str | None:
    """What this rank can tell without asking the others."""
    if reason := cuda.obstacle(device):
        return reason
    if group.size > MAX_PEERS:
        return f"the group has {group.size} ranks, and the kernels take at most {MAX_PEERS}"
    return memory.nvshmem_obstacle()


def obstacle(group: Group, places: list[Place]) -> str | None:
    """The same on every rank."""
    for rank, place in enumerate(places):
        if place.obstacle:
            return f"on {group.name_ranks([rank])}, {place.obstacle}"
    if len({place.machine for place in places}) > 1:
        return "the group spans several machines"
    for rank, place in enumerate(places):
        if cut_off := [r for r, other in enumerate(places) if other.gpu in place.unreachable_gpus]:
            return f"{group.name_ranks([rank])} has no peer access to {group.name_ranks(cut_off)}"
    return None


def share_one_gpu_under_mps(places: list[Place]) -> bool:
    return len({place.gpu for place in places}) == 1 and all(place.under_mps for place in places)


def gpu_shares(group: Group, places: list[Place]) -> int:
    """Into how many parts we must divide the SMs that we see, so that no peer is starved."""
    sharing = sum(place.gpu == places[group.rank].gpu for place in places)
    try:
        percentage = float(os.environ.get("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", 100))
    except ValueError:
        percentage = 100
    return 1 if percentage * sharing <= 100 else sharing


def _uuid(index: int) -> str:
    return str(torch.cuda.get_device_properties(index).uuid)


def _machine() -> str:
    boot_id = Path("/proc/sys/kernel/random/boot_id")
    return socket.gethostname() + (boot_id.read_text() if boot_id.exists() else "")
