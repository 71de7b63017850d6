"""Keeps a GPU's collective calls in one order, whatever streams and threads make them.

Two at once would share a workspace, or each hold SMs that the other's peers wait for.
"""

import functools
import threading

import torch


class CallOrder:
    def __init__(self, index: int) -> None:
        self.lock = threading.Lock()
        self.last_handle: int | None = None
        self._index = index
        self._last: torch.cuda.Stream | None = None

    def move_to_current_stream(self) -> None:
        """Under `lock`, and not while capturing."""
        stream = torch.cuda.current_stream(self._index)
        if self._last is not None:
            stream.wait_stream(self._last)
        self._last, self.last_handle = stream, stream.cuda_stream


@functools.cache
def call_order(index: int) -> CallOrder:
    return CallOrder(index)
