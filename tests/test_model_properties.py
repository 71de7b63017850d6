"""Drawn shapes, rank counts, tilings and sequences of calls, on the CPU model.

Each new combination of options is a compile, so the usual run draws only what needs none.
DIST_GEMM_MODEL_EXAMPLES=500 draws that many of each, with every option and configuration.
"""

import os

from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from cases import BF16, FP16, FP32, Case
from dist_gemm.comm.workspace import Room
from dist_gemm.writers import ReduceScatterWriter
from model.job import ModelJob

EXAMPLES = int(os.environ.get("DIST_GEMM_MODEL_EXAMPLES", 0))
SEEDS = st.integers(0, 2**32)
# Sizes on, beside and between the edges of tiles and cells.
NEAR_EDGES = st.builds(lambda steps, off: 16 * steps + off, st.integers(1, 20), st.integers(-1, 1))
SIZES = st.integers(1, 20) | st.integers(1, 300) | NEAR_EDGES
LAYOUTS = st.sampled_from(["row", "column", "padded", "column_padded", "odd", "offset"])
TERMS = st.sampled_from([None, BF16, FP32])
RARE_OPTIONS = {
    "dtype": st.sampled_from([BF16, FP16]),
    "a_layout": LAYOUTS,
    "b_layout": LAYOUTS,
    "out_layout": LAYOUTS,
    "out_dtype": st.sampled_from([BF16, FP32]),
    "wire_dtype": st.sampled_from([BF16, FP32]),
    "bias": TERMS,
    "residual": TERMS,
}


def repeatably(examples):
    return settings(
        max_examples=EXAMPLES or examples,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],  # a report names its source line; shrinking would take minutes
        suppress_health_check=list(HealthCheck),
    )


@st.composite
def cases(draw):
    rows = draw(st.tuples(SIZES) | st.tuples(st.integers(1, 3), SIZES))
    return Case(
        f"drawn {draw(SEEDS)}",
        rows=rows,
        n=draw(SIZES),
        k=tuple(draw(st.lists(SIZES | st.sampled_from([0, 520]), min_size=1, max_size=3))),
        batched=len(rows) == 2 and draw(st.booleans()),
        scatter_dim=draw(st.integers(0, len(rows))),
        reduce_op=draw(st.sampled_from(["sum", "avg"])),
        alpha=draw(st.sampled_from([1.0, 0.3])),
        **{"b_layout": "column"}
        | draw(st.fixed_dictionaries({}, optional=RARE_OPTIONS if EXAMPLES else {})),
    )


def queue(job, data, writer=None):
    pick = data.draw(SEEDS)
    job.queue(
        data.draw(cases()),
        writer,
        config=(lambda plans: plans[pick % len(plans)]) if EXAMPLES else None,
        overlap=data.draw(st.booleans()),
    )


@repeatably(40)
@given(st.data(), st.integers(1, 8), SEEDS)
def test_any_local_product_is_exact(data, sms, seed):
    job = ModelJob(sms=sms)
    queue(job, data)
    job.check(seed)


@repeatably(15)
@given(
    data=st.data(),
    world_size=st.integers(2, 8) if EXAMPLES else st.sampled_from([3, 4]),
    syncs=st.lists(st.sampled_from(["signal", "signal", "barrier"]), min_size=1, max_size=4),
    equipment=st.fixed_dictionaries(
        {
            "sms": st.integers(1, 4),
            "resident_clusters": st.sampled_from([None, 1]),
            "nvshmem_barrier": st.booleans(),
            "first_epoch": st.sampled_from([0, 1, 2**32 - 2]),
            "room": st.sampled_from([Room(1024, 1024), Room(64 << 10, 2 << 20)]),
        }
    ),
    seed=SEEDS,
)
def test_any_sequence_of_calls_is_exact(data, world_size, syncs, equipment, seed):
    job = ModelJob(world_size, **equipment)
    for sync in syncs:
        queue(job, data, ReduceScatterWriter(sync=sync))
    job.check(seed)
