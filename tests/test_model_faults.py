"""A fault put into the real source fails a workload that the real source passes."""

import re

import pytest

from faults import FAULTS, SEEDS
from model.build import CSRC


@pytest.mark.parametrize("workload", dict.fromkeys(fault.workload for fault in FAULTS))
def test_the_real_source_passes(workload):
    for seed in SEEDS:
        workload(CSRC, seed)


@pytest.mark.parametrize("fault", FAULTS, ids=str)
def test_a_fault_is_caught(fault):
    failure = fault.failure()
    assert failure is not None, "the workload passed"
    assert re.search(fault.symptom, failure), failure
