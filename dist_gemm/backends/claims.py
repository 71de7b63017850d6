"""The memory in which a grid's blocks claim their SMs: `Claims` of csrc/sm90/seats.cuh."""

import threading
from collections.abc import Callable

from dist_gemm.jit.source import KernelSource
from dist_gemm.seats import CLAIMS_BYTES

_IN_A_BLOCK = 1024
# A module's variable is zeroed, and can be had even while a graph is captured.
BLOCK = KernelSource("claims", f"__device__ long long claims[{_IN_A_BLOCK * CLAIMS_BYTES // 8}];")


class Claims:
    """Only grids that follow each other may share them. So each stream has its own, and others for
    each graph that is captured on it. They are never freed, since the graph may still live."""

    def __init__(self, new_block: Callable[[], int]) -> None:
        self._new_block, self._lock = new_block, threading.Lock()
        self._spare: list[int] = []
        self._eager: dict[int, int] = {}
        self._captured: dict[int, tuple[int, int]] = {}  # a stream's last capture, and its address

    def of_stream(self, stream_id: int) -> int:
        return self._eager.get(stream_id) or self._eager.setdefault(stream_id, self._take())

    def of_capture(self, stream: int, capture: int) -> int:
        known = self._captured.get(stream)
        if known is None or known[0] != capture:
            known = self._captured[stream] = capture, self._take()
        return known[1]

    def _take(self) -> int:
        with self._lock:
            if not self._spare:
                start = self._new_block()
                self._spare += range(start, start + _IN_A_BLOCK * CLAIMS_BYTES, CLAIMS_BYTES)
            return self._spare.pop()
