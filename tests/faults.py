"""Puts faults into a copy of csrc/, and shows how the CPU model catches each.

PYTHONPATH=. python tests/faults.py [name ...]
"""

import shutil
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

from cases import BF16, Case
from collective_cases import AllReduceCase, GatherCase
from dist_gemm import plan_shifting
from dist_gemm.comm.workspace import Room
from dist_gemm.plan_sm100 import PAIR, WIDE_PAIR
from dist_gemm.tiles import TileConfig
from model.build import CSRC
from model.gather_job import GatherJob
from model.job import ModelJob
from scaled_cases import ScaledCase
from sm100_cases import case_of
from tile_cases import rows_of, seated_with_tail, shifted

SEEDS = range(3)
_WIDE = TileConfig(128, 256, cluster_m=2)
_SPLIT = TileConfig(64, 16, swap_ab=True, max_split=2)
_NARROW = TileConfig(64, 64, swap_ab=True)
_MANY_TILES = Case("", rows=(264,), n=520, k=200, b_layout="column")
_TWO_ROWS = Case("", rows=(2,), n=264, k=200, b_layout="column")
_SMALL_EXPERTS = ScaledCase("", rows=(40,), n=64, k=16, dtype=BF16, offsets=(3, 11, 29))


def _calls(csrc, seed, world_size, case, config, count):
    job = ModelJob(world_size, room=Room(), csrc=csrc)
    for call in range(count):
        job.queue(replace(case, name=f"call {call}"), config=config)
    job.check(seed)


def many_tiles(csrc, seed):
    """Multicast, with more tiles than blocks and more chunks than staging buffers."""
    _calls(csrc, seed, 2, _MANY_TILES, _WIDE, count=3)


def an_empty_shard(csrc, seed):
    """A split of K, and a rank that waits for no cell."""
    _calls(csrc, seed, 3, _TWO_ROWS, _SPLIT, count=4)


def a_tail(csrc, seed):
    """Two tiles, each with its K in two parts."""
    job = ModelJob(csrc=csrc)
    job.queue(Case("", rows=(30,), n=128, k=200), config=replace(_NARROW, splits_tail=True))
    job.check(seed)


def tails_before_other_work(csrc, seed):
    """Spare blocks take several short parts in turn, so their stages are not idle after one."""
    job = ModelJob(sms=8, resident_clusters=1, csrc=csrc)
    job.chip = replace(job.chip, configs_for=lambda _: (replace(_NARROW, splits_tail=True),))
    for call in range(2):
        job.queue(rows_of(125, f"call {call}", n=184, k=57 * 64 - 8), config=seated_with_tail)
    job.check(seed)


def addends(csrc, seed):
    """Several tiles for each block, whose residuals take turns in one buffer."""
    case = replace(_MANY_TILES, alpha=0.5, bias=BF16, residual=BF16)
    _calls(csrc, seed, 1, case, _WIDE, count=1)


def unaligned_weights(csrc, seed):
    case = Case("", rows=(9,), n=128, k=131, b_layout="column")
    _calls(csrc, seed, 1, case, shifted(plan_shifting.CONFIGS[0], index=0), count=1)


def experts_in_one_cell(csrc, seed):
    """Several blocks each send a few of a cell's rows."""
    _calls(csrc, seed, 2, _SMALL_EXPERTS, TileConfig(64, 64), count=3)


def blackwell_pairs(csrc, seed):
    """More tiles for each pair of blocks than it has accumulators."""
    _calls(csrc, seed, 1, _MANY_TILES, PAIR, count=1)


def blackwell_scales(csrc, seed):
    """NVFP4 on wide tiles, whose accumulators overlap."""
    _calls(csrc, seed, 1, case_of("nvfp4", n=520), WIDE_PAIR, count=1)


def gathers(csrc, seed):
    """Each parcel has several pieces, and each half is used twice."""
    job = GatherJob(2, room=Room(), csrc=csrc)
    for call in range(3):
        job.queue(GatherCase(f"call {call}", rows=(192,), n=72, k=520), config=_NARROW)
    job.check(seed)


def relays(csrc, seed):
    job = ModelJob(3, room=Room(), csrc=csrc)
    with mock.patch("dist_gemm.problem.BYTES_PER_HOP", 0):
        job.queue(AllReduceCase("", rows=(72,), n=328, k=72), config=_NARROW)
    job.check(seed)


@dataclass(frozen=True)
class Fault:
    name: str
    file: str
    right: str
    wrong: str
    symptom: str  # a pattern that the failure must match
    workload: object = many_tiles

    def __str__(self):
        return self.name

    def failure(self):
        """What the workload says with this fault in the source; None if it passes."""
        with tempfile.TemporaryDirectory() as scratch:
            csrc = Path(shutil.copytree(CSRC, Path(scratch, "csrc")))
            text = (csrc / self.file).read_text()
            if text.count(self.right) != 1:
                raise LookupError(f"{self.file} must hold {self.right!r} once: update {__file__}")
            (csrc / self.file).write_text(text.replace(self.right, self.wrong))
            try:
                for seed in SEEDS:
                    self.workload(csrc, seed)
            except AssertionError as error:
                return str(error)
        return None


_RACE = "data race on .* "
FAULTS = [
    Fault(
        "parcel_flagged_at_its_first_piece",
        "gather/transfer.cuh",
        "is_last(sent, size,",
        "is_last(sent, 1,",
        _RACE + "workspace",
        gathers,
    ),
    Fault(
        "tile_awaits_only_its_first_parcel",
        "gather/source.cuh",
        "divide(at + count - 1)",
        "divide(at)",
        _RACE + "workspace",
        gathers,
    ),
    Fault(
        "relayed_cell_not_awaited",
        "scatter/reduce.cuh",
        "u32 left = theirs; left && sound;",
        "u32 left = 0; left && sound;",
        _RACE + "workspace",
        relays,
    ),
    Fault(
        "wrong_barrier_phase",
        "pipeline.cuh",
        "lap ^= 1;",
        "",
        "data race|deadlock|more arrivals",
    ),
    Fault(
        "parts_copied_into_busy_stages",
        "sm90/gemm.cuh",
        "scheduler.is_done() ? int(sizeof(shared.stage)) : 0",
        "int(sizeof(shared.stage))",
        _RACE + "shared memory",
        tails_before_other_work,
    ),
    Fault(
        "wrong_swizzle",
        "sm90/mma.cuh",
        "swizzle_128_bytes = 1",
        "swizzle_128_bytes = 2",
        "elements are wrong",
    ),
    Fault(
        "staging_buffer_reused_unread",
        "writers/staging.cuh",
        "ptx::wait_until_stores_read<0>();",
        "",
        _RACE + "shared memory",
    ),
    Fault(
        "residual_read_before_it_lands",
        "writers/deferred.cuh",
        "if (turn == 0) await_residual();",
        "if (turn == 1) await_residual();",
        _RACE + "shared memory",
        addends,
    ),
    Fault(
        "signal_before_the_store_lands",
        "scatter/signal.cuh",
        "wait_until_stores_land<0>",
        "wait_until_stores_read<0>",
        _RACE + "workspace",
    ),
    Fault(
        "epoch_not_advanced",
        "scatter/signal.cuh",
        "u32(epoch() + 1)",
        "epoch()",
        _RACE + "workspace|deadlock",
    ),
    Fault(
        "inbox_reused_without_a_greeting",
        "scatter/reduce.cuh",
        "call.await_greetings(exchange.signature)",
        "true",
        _RACE + "workspace|deadlock",
        an_empty_shard,
    ),
    Fault(
        "inbox_has_one_half",
        "scatter/workspace.cuh",
        " + half * inbox_bytes",
        "",
        _RACE + "workspace",
        an_empty_shard,
    ),
    Fault(
        "signal_without_a_release",
        "scatter/signal.cuh",
        "await_own_stores();\n    ptx::fence_system();",
        "await_own_stores();",
        _RACE + "workspace",
    ),
    Fault(
        "flag_left_set",
        "scatter/signal.cuh",
        "u8(0))",
        "u8(1))",
        _RACE + "workspace",
    ),
    Fault(
        "no_proxy_fence",
        "writers/staging.cuh",
        "ptx::fence_async_shared();",
        "",
        "no fence_async_shared",
    ),
    Fault(
        "stage_released_under_a_wgmma",
        "sm90/plain_loop.cuh",
        "ptx::mma_wait<1>();",
        "ptx::mma_wait<2>();",
        _RACE + "shared memory",
    ),
    Fault(
        "stage_shifted_before_all_have_read_it",
        "sm90/shifting.cuh",
        "arrive();\n    drop_lead(word);\n    waiter.wait(meeting, 0);",
        "drop_lead(word);",
        _RACE + "shared memory",
        unaligned_weights,
    ),
    Fault(
        "split_part_overwritten",
        "split_k.cuh",
        "ring.wait_emptied();",
        "",
        _RACE + "shared memory",
        an_empty_shard,
    ),
    Fault(
        "shared_cell_counted_before_its_rows_land",
        "writers/reduce_scatter.cuh",
        "if (ptx::ballot(shared)) call.release_to_this_gpu();",
        "",
        _RACE + "workspace",
        experts_in_one_cell,
    ),
    Fault(
        "shared_cells_count_not_cleared",
        "scatter/signal.cuh",
        "ptx::store_relaxed(count, 0u);",
        "",
        "deadlock|a kernel reported a fault",
        experts_in_one_cell,
    ),
    Fault(
        "tail_part_not_released",
        "split_tail.cuh",
        "ptx::fence_gpu();",
        "",
        _RACE,
        a_tail,
    ),
    Fault(
        "registers_not_given_up",
        "sm90/gemm.cuh",
        "ptx::shrink_registers<helper_registers>();",
        ";",
        "deadlock(.|\n)* waits for setmaxnreg",
    ),
    Fault(
        "prior_grid_not_awaited",
        "sm90/gemm.cuh",
        "ptx::wait_for_prior_grid();",
        "",
        "before wait_for_prior_grid",
    ),
]


def _blackwell(name, file, right, wrong, symptom, workload=blackwell_pairs):
    return Fault(name, f"sm100/{file}.cuh", right, wrong, symptom, workload)


_WRONG, _TENSOR_RACE = "elements are wrong", _RACE + "tensor memory"
FAULTS += [
    _blackwell("tensor_column_offset", "accumulators", "address + 2 * i", "address + i", _WRONG),
    _blackwell(
        "accumulators_overlap",
        "accumulators",
        "ring.slot * Config::mma_n",
        "ring.slot * Config::mma_n / 2",
        _TENSOR_RACE,
    ),
    _blackwell(
        "another_warps_lanes", "descriptors", "warp % 4 * 2 + warp / 4", "warp", "cannot reach lane"
    ),
    _blackwell("hoppers_descriptor", "descriptors", "version = 1", "version = 0", "illegal descr"),
    _blackwell("wrong_stride", "descriptors", "8 * line, true", "4 * line, true", _WRONG),
    _blackwell("wrong_order", "descriptors", "u32(!n_k_major) << 16", "1 << 16", f"{_WRONG}|race"),
    _blackwell(
        "accumulator_refilled_unread", "gemm", "if (starts) sums.wait_emptied();", "", _TENSOR_RACE
    ),
    _blackwell(
        "accumulator_read_unfinished",
        "accumulators",
        "ptx::arrive_when_multiplied<Config::group>(ring.filled());",
        "ptx::arrive(ring.filled());\nptx::arrive_at(1, ring.filled());",
        _TENSOR_RACE,
    ),
    _blackwell(
        "no_tensor_fence",
        "accumulators",
        "ptx::pin(values);\n    ptx::fence_tensor_before_sync();",
        "",
        _TENSOR_RACE,
    ),
    _blackwell(
        "other_blocks_stage_not_awaited",
        "gemm",
        "ring.wait_filled();",
        "if (Config::block() == 0) ring.wait_filled();",
        _RACE + "shared memory|more arrivals|deadlock",
    ),
    _blackwell(
        "tensor_memory_freed_in_use",
        "accumulators",
        "waiter.wait(&shared.unused, 0);",
        "",
        _TENSOR_RACE + "|out of bounds.*tensor memory",
    ),
    _blackwell(
        "tensor_load_not_awaited",
        "accumulators",
        "ptx::wait_for_tensor_loads();",
        "",
        f"{_WRONG}|{_TENSOR_RACE}",
    ),
    _blackwell("tensor_memory_kept", "gemm", "sums.free();", "", "without freeing|has exited"),
    _blackwell(
        "shared_slice_taken_last",
        "accumulators",
        "overlap && !odd ? 1 - turn : turn",
        "turn",
        _TENSOR_RACE,
        blackwell_scales,
    ),
    _blackwell(
        "scales_of_n_over_those_of_m",
        "microscales",
        "copy(stage.n, scales + M::columns);",
        "copy(stage.n, scales);",
        _WRONG,
        blackwell_scales,
    ),
]


def main(names):
    by_name = {fault.name: fault for fault in FAULTS}
    if unknown := set(names) - set(by_name):
        sys.exit(f"no fault {', '.join(unknown)}; the faults are {', '.join(by_name)}")
    missed = 0
    for name in names or by_name:
        failure = by_name[name].failure()
        missed += failure is None
        print(f"{name}:", "\n".join((failure or "NOT CAUGHT").splitlines()[:4]), end="\n\n")
    return missed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
