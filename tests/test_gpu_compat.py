"""Beside torch's symmetric memory: `compat` gives the same, and the two share NVSHMEM."""

from pathlib import Path

import pytest
import torch

import ranks

PROGRAMS = Path(__file__).with_name("programs")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_each_operation_agrees_with_torchs():
    finished = ranks.launch("torchrun", 2, PROGRAMS / "against_symm_mem.py")
    assert finished.status == 0, str(finished)
    assert "14 of 14 calls agree" in finished.output


def test_nvshmem_may_have_been_started_by_torch():
    variables = {"TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": 1, "NVSHMEM_REMOTE_TRANSPORT": "none"}
    arguments = PROGRAMS / "small_job.py", "nvshmem_started_by_torch"
    finished = ranks.launch("torchrun", 2, *arguments, **variables)
    assert finished.status == 0 and finished.output.count("is right") == 4, str(finished)
