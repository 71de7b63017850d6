"""Spin searches every state of spin/signal.pml, the model of the signal protocol."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

MODEL = Path(__file__).parent / "spin" / "signal.pml"

pytestmark = pytest.mark.skipif(
    not shutil.which("spin") and not os.environ.get("CI"),
    reason="the Spin model checker is not installed: apt-get install spin",
)

# Values are masks of ranks. Rank 2 has the empty shard, unless the shards move.
SYSTEMS = {
    "spare warps on every rank": {"SPARE_WARPS": 0b111},
    "two blocks at once on an owner": {"SPARE_WARPS": 0b010, "TWO_SMS": 0b001},
    "two blocks at once on the empty shard": {"SPARE_WARPS": 0b001, "TWO_SMS": 0b100},
    "another empty shard in each call": {"SPARE_WARPS": 0b011, "SHARDS_MOVE": 1},
    "any rank times out": {"SPARE_WARPS": 0, "TIMEOUTS": 0b111},
    "one warp times out beside another": {"SPARE_WARPS": 0b001, "TIMEOUTS": 0b001},
}

STALE_READ = "assertion violated read_is_fresh"
OVERWRITTEN_INBOX = "assertion violated inbox_slot_is_free"
DEADLOCK = "invalid end state"

# Each goes into a system that passes without it.
FAULTS = [
    ("SIGNAL_BEFORE_STORE_LANDS", "spare warps on every rank", STALE_READ),
    ("FLAGS_NOT_CLEARED", "spare warps on every rank", STALE_READ),
    ("EPOCH_NOT_ADVANCED", "spare warps on every rank", OVERWRITTEN_INBOX),
    ("EMPTY_SHARD_SKIPS_GREETINGS", "spare warps on every rank", OVERWRITTEN_INBOX),
    ("ONE_INBOX_HALF", "spare warps on every rank", OVERWRITTEN_INBOX),
    ("FIXED_SCHEDULE", "spare warps on every rank", DEADLOCK),
    ("FAILED_RANK_STILL_SENDS", "any rank times out", OVERWRITTEN_INBOX),
]


def search(directory, switches, optimisation):
    """The verifier's report. It exits with 0 whatever it finds."""
    defines = [f"-D{name}={value}" for name, value in switches.items()]
    for command in (
        ["spin", "-a", *defines, MODEL],
        ["gcc", optimisation, "-w", "-DSAFETY", "-DNOREDUCE", "-DMEMLIM=2000", "-opan", "pan.c"],
        ["./pan", "-n", "-w22"],
    ):
        done = subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("system", SYSTEMS)
def test_no_deadlock_stale_read_or_overwritten_inbox(system, tmp_path):
    report = search(tmp_path, SYSTEMS[system], "-O1")
    assert "errors: 0" in report, report
    assert "Full statespace search" in report, report
    assert not re.search("not completed|depth too small|out of memory|MEMLIM", report), report
    # A model that stops early passes too, but with few states.
    assert int(re.search(r"(\d+) states, stored", report)[1]) > 100_000, report


@pytest.mark.parametrize(("fault", "system", "error"), FAULTS, ids=[each[0] for each in FAULTS])
def test_fault_is_found(fault, system, error, tmp_path):
    report = search(tmp_path, SYSTEMS[system] | {"FAULT": fault}, "-O0")
    assert f"pan:1: {error}" in report, report
