"""The real kernels, plans and launch arguments, on the CPU model."""

import itertools
import zlib
from dataclasses import replace

import pytest

from cases import BF16, BY_NAME, CASES, FP16, FP32, SHAPES
from dist_gemm.comm.workspace import operation_of
from dist_gemm.shards import CELL_COLS, cell_rows
from dist_gemm.tiles import ANY_CLUSTER_CONFIGS, CONFIGS, TileConfig
from dist_gemm.writers import ReduceScatterWriter, RegisterToGMemWriter, StandardOutputWriter
from model.job import ModelJob
from model.machine import ModelError
from tile_cases import many_tiles, rows_of, two_clusters

SIGNAL, BARRIER = ReduceScatterWriter(sync="signal"), ReduceScatterWriter(sync="barrier")
SWAPPED = [config for config in CONFIGS if config.swap_ab and config.tile_n % 64 == 0][-1]
# One kernel, in each shape of cluster. test_gpu_tiles.py runs all.
FURTHER_CLUSTERS = [c for c in ANY_CLUSTER_CONFIGS if (c.tile, c.swap_ab) == ((64, 64), False)]
WHOLE_CELLS_ACROSS = [c for c in CONFIGS if c.tile[1] % CELL_COLS == 0 and not c.is_oversized]
SMALL_CASES = [case for case in CASES if not case.large]
SMALL_SHAPES = [case for case in SHAPES if not case.large]
PEER_MISSING, PEER_DISAGREES = 2, 3  # `Fault` of csrc/deadline.cuh


@pytest.fixture
def seed(request):
    return zlib.crc32(request.node.name.encode())


def fault_of(gpu):
    """Its kind, and the ranks that it names."""
    return gpu.status.fault & 0xFF, [rank for rank in range(8) if gpu.status.fault >> 8 + rank & 1]


@pytest.mark.parametrize("world_size", [1, 4])
@pytest.mark.parametrize("case", SMALL_CASES, ids=str)
def test_a_case_is_exact(case, world_size, seed):
    job = ModelJob(world_size)
    job.queue(case)
    job.check(seed)


@pytest.mark.parametrize("case", SMALL_SHAPES, ids=str)
def test_a_shape_is_exact_between_barriers(case, seed):
    job = ModelJob(3, sms=2, nvshmem_barrier=seed % 2)
    job.queue(case, BARRIER)
    job.check(seed)


@pytest.mark.parametrize("config", [*CONFIGS, *FURTHER_CLUSTERS], ids=str)
def test_a_configuration_is_exact_with_its_local_writer(config, seed):
    job = ModelJob(sms=two_clusters(config))
    for _ in range(2):  # the second may start while the first runs
        job.queue(many_tiles(config), config=config)
    job.check(seed)


@pytest.mark.parametrize("config", WHOLE_CELLS_ACROSS, ids=str)
def test_a_configuration_is_exact_in_a_reduce_scatter(config, seed):
    sizes = [size for size in (2, 3, 5) if config.tile[0] % cell_rows(size) == 0]
    job = ModelJob(min(sizes, default=2), sms=two_clusters(config))
    job.queue(many_tiles(config) if sizes else rows_of(config.tile[0] - 1), config=config)
    job.check(seed)


@pytest.mark.parametrize("writer", [StandardOutputWriter(), RegisterToGMemWriter()], ids=str)
@pytest.mark.parametrize("config", [CONFIGS[0], SWAPPED], ids=str)
@pytest.mark.parametrize(
    "fields",
    [
        {"out_layout": "row", "bias": BF16, "residual": BF16, "alpha": 0.5},
        {"out_layout": "column", "dtype": FP16},
        {"out_layout": "padded", "out_dtype": FP32, "residual": FP32, "residual_layout": "out"},
        {"out_layout": "column_padded", "out_dtype": FP32},
    ],
    ids=lambda fields: fields["out_layout"],
)
def test_a_local_writer_is_exact_in_each_layout(writer, config, fields, seed):
    job = ModelJob(sms=two_clusters(config))
    job.queue(many_tiles(config, **fields), writer, config=config)
    job.check(seed)


@pytest.mark.parametrize("config", [*CONFIGS[:2], *FURTHER_CLUSTERS[1::3]], ids=str)
def test_transposed_operands_are_multicast(config, seed):
    job = ModelJob(sms=two_clusters(config))
    job.queue(many_tiles(config, a_layout="column", b_layout="row"), config=config)
    job.check(seed)


def test_a_swapped_tile_takes_its_cluster_from_the_launch(seed):
    for shape in (1, 2), (4, 2):
        config = TileConfig(64, 96, True, *shape, any_cluster=True)
        job = ModelJob(sms=two_clusters(config))
        job.queue(many_tiles(config), config=config)
        job.check(seed)


@pytest.mark.parametrize("rows", [1, 32, 33, 96, 97, 111, 112, 113, 217])
def test_the_product_may_end_anywhere_in_uneven_parts(rows, seed):
    """They have 32, 32, 32 and 16 lines."""
    config = TileConfig(64, 112, True, cluster_m=4, any_cluster=True)
    job = ModelJob(sms=two_clusters(config))
    job.queue(rows_of(rows, n=328), config=config)
    job.check(seed)


@pytest.mark.parametrize("steps", [1, 2])
def test_two_loading_threads_take_turns_across_tiles(steps, seed):
    in_pairs = [each for each in CONFIGS if each.cluster_m * each.cluster_n == 2]
    config = min(in_pairs, key=lambda each: each.tile_m * each.tile_n)
    assert config.tile_m * config.tile_n < 64 * 128  # `multicasts_often` of csrc/sm90/gemm.cuh
    job = ModelJob(sms=two_clusters(config) // 2)
    job.queue(rows_of(136, n=1288, k=64 * steps), config=config)
    job.check(seed)


@pytest.mark.parametrize(
    ("world_size", "swap_ab", "fields"),
    [
        (2, False, {"rows": (2, 264), "batched": True}),
        (5, False, {"bias": BF16, "wire_dtype": FP32}),
        (3, True, {"scatter_dim": -1}),
    ],
)
def test_tiles_may_share_cells(world_size, swap_ab, fields, seed):
    config = TileConfig(128, 240, swap_ab, cluster_m=2)
    job = ModelJob(world_size, sms=two_clusters(config))
    for call, writer in enumerate([SIGNAL, BARRIER, SIGNAL]):  # the counts must be left at zero
        job.queue(replace(rows_of(504, call, n=520), **fields), writer, config=config)
    job.check(seed)


@pytest.mark.parametrize("n", [192, 200], ids=["whole lines", "shared lines"])
def test_summed_partials_are_discarded_only_with_their_whole_lines(n, seed):
    job = ModelJob(2, sms=2)
    job.queue(rows_of(256, n=n))
    job.check(seed)
    inbox = job.memories[0][job.room.inbox_offset :][: 256 * n * 2]
    assert bool((inbox == 0xFF).all()) == (n == 192)  # what the model's discard leaves


def test_each_rank_may_choose_its_own_tiles(seed):
    configs = [config for config in WHOLE_CELLS_ACROSS if config.tile[0] % cell_rows(3) == 0]
    job = ModelJob(3)
    job.queue(rows_of(300, n=264), config=[configs[0], configs[len(configs) // 2], configs[-1]])
    job.check(seed)


@pytest.mark.parametrize("writer", [SIGNAL, BARRIER], ids=str)
@pytest.mark.parametrize("world_size", [2, 8])
def test_one_running_cluster_finishes_a_whole_grid(world_size, writer, seed):
    job = ModelJob(world_size, resident_clusters=1)
    job.queue(rows_of(520), writer)
    job.check(seed)


@pytest.mark.parametrize("first_epoch", [0, 2**32 - 3])
@pytest.mark.parametrize("attempt", range(3))
def test_a_rank_that_owns_nothing_does_not_run_ahead(first_epoch, attempt, seed):
    job = ModelJob(3, sms=2, first_epoch=first_epoch)
    for call in range(6):
        job.queue(rows_of(2, call))
    job.check(seed)


def test_ranks_need_not_agree_on_meeting_first(seed):
    job = ModelJob(3, sms=2)
    job.queue(rows_of(136))
    for call in range(3):
        for rank in range(3):
            job.queue(rows_of(136, call), ranks=[rank], meets=rank <= call)
    job.check(seed)


HOLDING = {"meets": True, "holds_gpc": True}


@pytest.mark.parametrize("writer", [SIGNAL, BARRIER], ids=str)
def test_ranks_that_hold_a_gpc_meet_those_that_do_not(writer, seed):
    job = ModelJob(3, sms=2)
    job.queue(rows_of(136), writer, **HOLDING)
    for call, rank in itertools.product(range(3), repeat=2):
        job.queue(rows_of(136, call), writer, ranks=[rank], meets=True, holds_gpc=rank < call)
    job.check(seed)


@pytest.mark.parametrize(
    ("writer", "start"),
    [(SIGNAL, {}), (SIGNAL, {"meets": True}), (SIGNAL, HOLDING), (BARRIER, {}), (BARRIER, HOLDING)],
    ids=str,
)
def test_a_rank_that_skips_a_call_is_named_and_the_result_is_nan(writer, start, seed):
    job = ModelJob(3, sms=2)
    job.queue(rows_of(136), writer)
    job.check(seed)
    results = job.queue(rows_of(136, "skipped"), writer, ranks=[0, 2], **start)
    job.run(seed, let_deadlines_expire=True)
    assert [fault_of(gpu) for gpu in job.gpus] == [
        (PEER_MISSING, [1]),
        (0, []),
        (PEER_MISSING, [1]),
    ]
    assert operation_of(job.gpus[0].status.fault >> 32) == "matmul_reduce_scatter"
    assert all(result.isnan().all() for result in results)


def test_after_a_timeout_a_call_gives_nan_at_once_and_writes_to_no_peer(seed):
    job = ModelJob(2, sms=2)
    job.queue(rows_of(136), ranks=[0])
    job.run(seed, let_deadlines_expire=True)
    before = job.memories[1].clone()
    (result,) = job.queue(rows_of(136, "next"), ranks=[0])
    job.run(seed)
    assert result.isnan().all()
    assert job.memories[1].equal(before)


@pytest.mark.parametrize("start", [{}, {"meets": True}, HOLDING], ids=str)
def test_ranks_that_disagree_on_the_shape_name_each_other(start, seed):
    job = ModelJob(2, sms=2)
    results = job.queue(rows_of(264), ranks=[0], **start) + job.queue(rows_of(136), ranks=[1])
    job.run(seed, check_races=False)  # each lays the inbox out in its own way
    assert [fault_of(gpu) for gpu in job.gpus] == [(PEER_DISAGREES, [1]), (PEER_DISAGREES, [0])]
    assert all(result.isnan().all() for result in results)


def test_ranks_that_disagree_on_sync_name_each_other_before_any_timeout(seed):
    job = ModelJob(2, sms=2)
    results = job.queue(rows_of(136), SIGNAL, ranks=[0])
    results += job.queue(rows_of(136), BARRIER, ranks=[1])
    job.run(seed, check_races=False)
    assert [fault_of(gpu) for gpu in job.gpus] == [(PEER_DISAGREES, [1]), (PEER_DISAGREES, [0])]
    assert all(result.isnan().all() for result in results)


def test_a_missing_rank_is_a_deadlock_while_no_deadline_may_expire(seed):
    job = ModelJob(2, sms=1)
    job.queue(BY_NAME["m10"], ranks=[0])
    with pytest.raises(ModelError, match=r"deadlock\n.* waits for .* workspace.* signal.cuh:\d+"):
        job.run(seed)
