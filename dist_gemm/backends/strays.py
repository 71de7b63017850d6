"""Finds the GPCs of a Hopper's stray pairs of SMs, which take no large cluster: see seats.py.

The driver does not tell, and it differs between chips of one model. But each GPC has a clock of
its own, and their counts of cycles soon lie far apart.
"""

import time
from collections.abc import Callable, MutableSequence

from dist_gemm import seats
from dist_gemm.jit.source import KernelSource
from dist_gemm.tiles import Capacity

# It stays for some 20 microseconds, so that each SM gets one block.
PROBE = KernelSource(
    "probe",
    """#include <ptx/ptx.cuh>
extern "C" __global__ void probe(dg::u64* clocks) {
  const dg::u64 time = dg::ptx::now_ns(), cycles = clock64();
  const int sm = dg::ptx::sm_index();
  if (sm < gridDim.x) clocks[2 * sm] = time, clocks[2 * sm + 1] = cycles;
  while (clock64() - cycles < 40000) dg::ptx::sleep_ns(500);
}""",
)
CLOCKS = 2 * seats.MOST_SMS
_PATIENCE_SECONDS = 0.002
_AT_ONCE_NS = 10_000
_CYCLES_PER_NS = 1.5  # roughly


class Strays:
    """`clocks` is host memory, and `launch` puts the probe on the current stream, if it can."""

    def __init__(self, clocks: MutableSequence[int], launch: Callable[[], bool]) -> None:
        self._clocks, self._launch, self._launched = clocks, launch, False

    def placed(self, chip: Capacity) -> Capacity:
        """`chip` with its strays, once they are known. A stream that is busy is not waited for."""
        if sum(chip.gpcs) == chip.sms:
            return chip
        if not self._launched and self._launch():
            self._launched, deadline = True, time.perf_counter() + _PATIENCE_SECONDS
            while not all(self._clocks[: 2 * chip.sms]) and time.perf_counter() < deadline:
                pass
        return chip._replace(strays=_homes(chip, list(self._clocks[: 2 * chip.sms])))


def _homes(chip: Capacity, clocks: list[int]) -> tuple[int, ...]:
    times, first_stray = clocks[::2], sum(chip.gpcs)
    if not all(clocks) or max(times) - min(times) > _AT_ONCE_NS:
        return ()
    counts = [
        cycles - (at - times[0]) * _CYCLES_PER_NS
        for at, cycles in zip(times, clocks[1::2], strict=True)
    ]
    gpc_of = seats.gpc_of_each_sm(chip)

    def home(stray: int) -> int:
        return gpc_of[min(range(first_stray), key=lambda sm: abs(counts[sm] - counts[stray]))]

    return tuple(map(home, range(first_stray, chip.sms, 2)))
