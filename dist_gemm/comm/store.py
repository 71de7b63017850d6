"""Bounded waits on torch.distributed's key-value store."""

import time
from collections.abc import Sequence

import torch.distributed as dist

_LONGEST_NAP = 0.02


def wait_for_keys(store: dist.Store, keys: Sequence[str], seconds: float) -> list[int]:
    """Waits until all `keys` are set, and returns the indices of those that never were.

    It polls: Store.wait cannot say which key is missing, shuts other threads out of the
    store, and ignores Ctrl-C.
    """
    start = time.monotonic()
    while not store.check(list(keys)):
        waited = time.monotonic() - start
        if waited > seconds:
            return [index for index, key in enumerate(keys) if not store.check([key])]
        time.sleep(min(waited / 4, _LONGEST_NAP))
    return []
