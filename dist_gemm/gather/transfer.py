"""How a gather is cut into pieces and parcels: the host half of csrc/gather/transfer.cuh."""

import math
from typing import NamedTuple

from dist_gemm.backends.gpu import Geometry, KernelLaunch
from dist_gemm.comm.workspace import Workspace, signature_of
from dist_gemm.jit.arguments import Pointer, Struct, Wide, divisor, pack
from dist_gemm.jit.source import instantiate, template
from dist_gemm.matrices import ceil_div, round_up
from dist_gemm.problem import Gather

_PARCELS = 8  # `max_parcels`
_BURST_ROWS, _BURST_WIDTH = 8, 512  # what a warp loads at once
_LARGEST_PIECE, _ENOUGH_PIECES = 32 << 10, 256  # each piece costs a fence, and gives a warp work
_KERNEL_WARPS = 16


class Transfer(NamedTuple):
    """Follows from what the ranks agree on, and from nothing else. The gather is not empty."""

    gather: Gather
    period: int  # as in `Shards`
    run: int
    rows: int
    pitch: int
    strip_rows: int
    chunk_bytes: int

    @staticmethod
    def of(gather: Gather) -> "Transfer":
        shape, dim = gather.shape, gather.dim
        inner, rows = math.prod(shape[dim + 1 : -1]), math.prod(shape[:-1])
        period, run = shape[dim] * inner, ceil_div(shape[dim], gather.world_size) * inner
        pitch = round_up(shape[-1] * gather.dtype.itemsize, 16)
        piece = min(_LARGEST_PIECE, rows // period * run * pitch // _ENOUGH_PIECES)
        widest = ceil_div(pitch, _PARCELS) if gather.operand == "b" else pitch
        chunk = round_up(max(1, min(widest, piece // _BURST_ROWS)), _BURST_WIDTH)
        strip_rows = max(1, piece // chunk // _BURST_ROWS) * _BURST_ROWS
        return Transfer(gather, period, run, rows, pitch, strip_rows, chunk)

    @property
    def inbox_bytes(self) -> int:
        return self.rows * self.pitch

    @property
    def flags_bytes(self) -> int:
        return self.gather.world_size * _PARCELS

    @property
    def strips(self) -> int:
        return self.rows // self.period * ceil_div(self.run, self.strip_rows)

    @property
    def chunks(self) -> int:
        return ceil_div(self.pitch, self.chunk_bytes)

    @property
    def own_rows(self) -> range:
        """This rank's, within a period."""
        first = self.gather.rank * self.run
        return range(min(first, self.period), min(first + self.run, self.period))

    def struct(self, workspace: Workspace, timeout: float, batches: int, to_self: bool) -> Struct:
        """With `to_self`, this rank's shard goes into its own inbox too."""
        gather, by_column = self.gather, self.gather.operand == "b"
        majors, minors = (self.chunks, self.strips) if by_column else (self.strips, self.chunks)
        majors_per_parcel = ceil_div(majors, _PARCELS)
        parcels = (1 << ceil_div(majors, majors_per_parcel)) - 1
        senders = [rank for rank in range(gather.world_size) if to_self or rank != gather.rank]
        return {
            "workspace": workspace.struct(timeout),
            "shards": {
                "period": divisor(self.period),
                "run": divisor(self.run),
                "by_column": False,
                "shape": [self.rows // batches, gather.shape[-1]],
            },
            "shard": Pointer(gather.operand),
            "gathered": Pointer("gathered"),
            "shard_pitch": Wide(gather.shard_pitch or self.pitch),
            "expected": Wide(sum(parcels << _PARCELS * rank for rank in senders)),
            "signature": signature_of(gather.agreed_fields()),
            "rows": self.rows,
            "pitch": self.pitch,
            "chunk_bytes": self.chunk_bytes,
            "by_column": by_column,
            "first_way": int(not to_self),
            "ways": divisor(len(senders)),
            "pieces": divisor(majors * minors),
            "pieces_per_parcel": divisor(majors_per_parcel * minors),
            "strips_per_run": divisor(ceil_div(self.run, self.strip_rows)),
            "strip_rows": divisor(self.strip_rows),
            "minors": divisor(minors),
        }

    def launch_alone(self, workspace: Workspace, timeout: float, sms: int) -> KernelLaunch:
        """With no matmul."""
        ranks = self.gather.world_size
        arguments = self.struct(workspace, timeout, batches=1, to_self=False)
        kernel, size = template("GatherKernel", ranks), len(pack(arguments).data)
        source = instantiate("dist_gemm_gather", kernel, ["gather/transfer.cuh"], size)
        blocks = min(sms, ceil_div(self.strips * self.chunks * ranks, _KERNEL_WARPS))
        return KernelLaunch(source, Geometry(blocks, 32 * _KERNEL_WARPS), arguments)
