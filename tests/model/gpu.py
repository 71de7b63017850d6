"""One rank's GPU in the model, behind the interface that the kernel backend launches through."""

import ctypes
import functools

import torch

from dist_gemm.backends.gpu import Status
from dist_gemm.seats import CLAIMS_BYTES

from . import tensor_map
from .machine import Kernel

_load = functools.cache(Kernel)


class ModelGpu:
    def __init__(self, machine, rank, csrc, resident_clusters=None):
        self.machine, self.rank, self.csrc = machine, rank, csrc
        self.resident_clusters = resident_clusters
        memory = torch.zeros(ctypes.sizeof(Status), dtype=torch.uint8)
        machine.add_buffer(f"the status of rank {rank}", memory, None)
        self.status = Status.from_address(memory.data_ptr())
        self.claimed = torch.zeros(CLAIMS_BYTES // 4, dtype=torch.int32)
        machine.add_buffer("claims", self.claimed, rank, open_early=True)

    def claims(self, _stream):
        return self.claimed.data_ptr()

    def encode(self, spec, address):
        layout = spec.dtype.itemsize, spec.extents, spec.strides, spec.box
        return tensor_map.encode(address + spec.offset, *layout, 128 * spec.swizzled)

    def launcher(self, source, geometry):
        kernel = _load(source.name, source.text, self.csrc)

        def launch(arguments, _stream):
            address = ctypes.c_void_p.from_address(arguments).value
            self.machine.launch(
                self.rank,
                kernel,
                ctypes.string_at(address, kernel.argument_bytes),
                blocks=geometry.blocks,
                threads=geometry.threads,
                cluster=geometry.cluster_size,
                shared_bytes=geometry.shared_bytes,
                overlap=geometry.overlaps_prior_grid,
                resident_clusters=self.resident_clusters,
            )

        return launch
