"""Memory that every rank of a group can address. Each method is collective."""

import contextlib
import ctypes
import importlib.util
import os
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from dist_gemm.backends.cuda import CudaGpu, checked
from dist_gemm.comm.group import Group

# nvshmem_init_status's values.
_INITIALISED = 2
_SHARED_GPU_WITHOUT_MPS = 3

# For the runtime that we start: the kernels need peers on one machine, and nothing else of it.
_NVSHMEM_DEFAULTS = {
    "NVSHMEM_REMOTE_TRANSPORT": "none",
    "NVSHMEM_DISABLE_NVLS": "1",
    "NVSHMEM_DISABLE_NCCL": "1",
    "NVSHMEM_DISABLE_LOCAL_ONLY_PROXY": "1",  # that thread polls, and so takes a whole core
}


class PeerMemory(Protocol):
    barrier: Callable[[int], None] | None  # on a stream

    def allocate(self, size: int) -> tuple[int, ...]:
        """Each rank's new block, as this GPU addresses it; 0 for one that it cannot."""

    def free(self, bases: tuple[int, ...]) -> None:
        """No rank may be using the blocks."""

    def close(self) -> None: ...


def nvshmem_obstacle() -> str | None:
    remedy = "pip install 'nvshmem4py-cu13>=0.4.1'"
    if importlib.util.find_spec("nvshmem") is None:
        return f"nvshmem4py is not installed: {remedy}"
    try:
        _nvshmem().core.get_version()
    except Exception as error:  # whatever its own dependencies raise
        return f"nvshmem4py does not load ({error}): {remedy}"
    return None


def nvshmem_state(group: Group) -> str:
    """Whether the process's one runtime is "unstarted", "ours" to use for `group`, or "other"."""
    bindings = _nvshmem().bindings
    if int(bindings.init_status()) < _INITIALISED:
        # A runtime that is started a second time runs its exit handlers twice, and crashes.
        return "other" if NvshmemHeap.ended else "unstarted"
    same_ranks = (bindings.my_pe(), bindings.n_pes()) == (group.rank, group.size)
    return "ours" if same_ranks else "other"


class NvshmemHeap:
    """For a group of all the job's ranks: NVSHMEM allocates on all of them at once."""

    ended = False

    def __init__(self, group: Group, gpu: CudaGpu, start: bool) -> None:
        self._group, self._gpu, self._started = group, gpu, start
        self._bindings = _nvshmem().bindings
        if start:
            self._start()
        can_wait = int(self._bindings.init_status()) != _SHARED_GPU_WITHOUT_MPS
        self.barrier: Callable[[int], None] | None = self._barrier if can_wait else None

    def allocate(self, size: int) -> tuple[int, ...]:
        with self._gpu:
            own = self._bindings.malloc(size)
        peers = range(self._group.size)
        return tuple(self._bindings.ptr(own, peer) if own else 0 for peer in peers)

    def free(self, bases: tuple[int, ...]) -> None:
        with self._gpu:
            self._bindings.free(bases[self._group.rank])

    def close(self) -> None:
        if self._started:
            with self._gpu:
                _nvshmem().core.finalize()
            NvshmemHeap.ended = True

    def _start(self) -> None:
        from cuda.core import Device

        core, group = _nvshmem().core, self._group
        with _environment_defaults(_NVSHMEM_DEFAULTS), self._gpu:
            unique_id = core.get_unique_id(empty=group.rank != 0)
            id_bytes = unique_id._data.view("uint8")
            first = group.exchange("starting NVSHMEM", id_bytes.tobytes().hex())[0]
            id_bytes[...] = list(bytes.fromhex(first))
            core.init(
                device=Device(self._gpu.index),
                uid=unique_id,
                rank=group.rank,
                nranks=group.size,
                initializer_method="uid",
            )

    def _barrier(self, stream: int) -> None:
        self._bindings.barrier_on_stream(int(self._bindings.Team_id.TEAM_WORLD), stream)


class SharedHandles:
    """For any other group: its ranks swap CUDA memory handles, and need nothing of the rest."""

    barrier: Callable[[int], None] | None = None

    def __init__(self, group: Group, gpu: CudaGpu) -> None:
        self._group, self._gpu = group, gpu

    def allocate(self, size: int) -> tuple[int, ...]:
        with self._gpu as cu:
            failed, own = cu.cuMemAlloc(size)
            if not failed:
                failed, handle = cu.cuIpcGetMemHandle(own)
            text = None if failed else _handle_bytes(handle).hex()
            handles = self._group.exchange("sharing a workspace", text)
            return tuple(
                int(own or 0) if peer == self._group.rank else _open(cu, theirs)
                for peer, theirs in enumerate(handles)
            )

    def free(self, bases: tuple[int, ...]) -> None:
        with self._gpu as cu:
            for peer, base in enumerate(bases):
                if base and peer != self._group.rank:
                    checked(cu.cuIpcCloseMemHandle(base))
            self._group.exchange("freeing a workspace", None)  # all close before any frees
            if own := bases[self._group.rank]:
                checked(cu.cuMemFree(own))

    def close(self) -> None:
        """It holds nothing but its blocks."""


def _handle_bytes(handle: Any) -> memoryview:
    return memoryview((ctypes.c_ubyte * 64).from_address(handle.getPtr())).cast("B")


def _open(cu: Any, text: str | None) -> int:
    if text is None:
        return 0
    handle = cu.CUipcMemHandle()
    _handle_bytes(handle)[:] = bytes.fromhex(text)
    flags = int(cu.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
    failed, address = cu.cuIpcOpenMemHandle(handle, flags)
    return 0 if failed else int(address)


def _nvshmem() -> Any:
    import nvshmem.bindings
    import nvshmem.core

    return nvshmem


@contextlib.contextmanager
def _environment_defaults(defaults: dict[str, str]) -> Iterator[None]:
    added = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]
