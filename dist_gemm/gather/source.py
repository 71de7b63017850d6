"""Makes a matmul's launch gather one operand: the host half of csrc/gather/source.cuh."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from dist_gemm.backends.gpu import KernelLaunch
from dist_gemm.comm.workspace import signature_of
from dist_gemm.gather.spoil import spoiler
from dist_gemm.gather.transfer import Transfer
from dist_gemm.jit.arguments import Pointer, Struct, TensorMap, Value, divisor
from dist_gemm.jit.source import template
from dist_gemm.matrices import Matrices, ceil_div, round_up
from dist_gemm.writers.base import Site, Step, WrappingWriter


class WithGather(WrappingWriter):
    """The writer of such a launch."""

    header = "gather/source.cuh"

    def _device_type(self, site: Site) -> str:
        result, _ = spoiler(site.problem, site.matrices)
        peers = _transfer(site).gather.world_size
        return template("WithGather", "Config", self.inner._device_type(site), peers, result)

    def _params(self, site: Site) -> Struct:
        return {
            "inner": self.inner._params(site),
            "transfer": _transfer_params(site),
            "spoiler": spoiler(site.problem, site.matrices)[1],
        }

    def _steps(self, site: Site, gemm: KernelLaunch) -> list[Step]:
        signature = signature_of(_transfer(site).gather.agreed_fields())
        return [*site.meeting(signature), *self.inner._steps(site, gemm)]


def gathered_source(
    site: Site, inner_type: str, inner_params: Callable[[Matrices], Struct]
) -> tuple[str, Struct]:
    """The C++ type and the `Params` of a source that gathers for the one of `inner_type`."""
    transfer, matrices, workspace = _transfer(site), site.matrices, site.workspace
    assert workspace
    gather, room = transfer.gather, workspace.room
    inbox = workspace.bases[gather.rank] + room.inbox_offset
    halves = [
        _moved(inner_params(matrices), Pointer(gather.operand), inbox + half * room.inbox)
        for half in (0, 1)
    ]
    own = halves[0]
    if _reads_own(site):
        rows = transfer.rows // transfer.period * len(transfer.own_rows)
        pitch = (gather.shard_pitch or transfer.pitch) // gather.dtype.itemsize
        shard = matrices.a._replace(shape=(1, rows, gather.shape[-1]), strides=(0, pitch, 1))
        own = inner_params(replace(matrices, a=shard))
    return template("Gathered", "Config", inner_type, gather.world_size), {
        "halves": halves,
        "own": own,
        "transfer": _transfer_params(site),
        "rotation": _rotation(site),
        "chunk_cols": divisor(transfer.chunk_bytes // gather.dtype.itemsize),
        "reads_own": _reads_own(site),
    }


def _transfer(site: Site) -> Transfer:
    assert site.problem.gather
    return Transfer.of(site.problem.gather)


def _reads_own(site: Site) -> bool:
    """Whether tiles that lie within this rank's shard load it from where it is."""
    transfer = _transfer(site)
    is_one_matrix_of_a = transfer.gather.operand == "a" and site.problem.batches == 1
    return is_one_matrix_of_a and len(transfer.own_rows) >= site.tiling.config.tile[0]


def _transfer_params(site: Site) -> Struct:
    assert site.workspace
    transfer, height = _transfer(site), site.tiling.config.tile[0]
    own = transfer.own_rows
    edges = own.start, own.stop, transfer.period % transfer.rows
    in_whole_tiles = _reads_own(site) and not any(edge % height for edge in edges)
    return transfer.struct(site.workspace, site.timeout, site.problem.batches, not in_whole_tiles)


def _rotation(site: Site) -> Struct:
    transfer, step = _transfer(site), site.tiling.config.cluster_tile[0]
    periods, span = transfer.rows // transfer.period, round_up(site.problem.m, step)
    run, shard, first = 1, 1, 0  # which leaves the order as it is
    if transfer.gather.operand == "a" and site.problem.batches == 1:
        is_even = transfer.run * transfer.gather.world_size == transfer.period
        if periods == 1:
            first = ceil_div(transfer.own_rows.start, step) * step % span
        elif is_even and transfer.run % step == 0:
            run, shard = transfer.run, periods * transfer.run
            span, first = transfer.period, transfer.own_rows.start
    return {"run": divisor(run), "shard": divisor(shard), "span": span, "first": first}


def _moved(value: Value, tensor: Pointer, address: int) -> Value:
    """`value`, with the maps of that tensor starting at `address` instead."""
    if isinstance(value, TensorMap) and value.start == tensor:
        return replace(value, start=address)
    if isinstance(value, Mapping):
        return {name: _moved(member, tensor, address) for name, member in value.items()}
    return value
