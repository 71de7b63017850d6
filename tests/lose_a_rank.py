"""Kills or stops one rank in mid-run, and checks how the others end.

    PYTHONPATH=. python tests/lose_a_rank.py --trials 20
    PYTHONPATH=. launch/one_gpu.sh 4 python tests/lose_a_rank.py --trials 3 --gpu

The ranks are forked, which spares each trial the import of torch. As under srun, no launcher ends
the survivors: each must name the lost rank and exit by itself.
"""

import argparse
import importlib
import itertools
import os
import random
import re
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path

import torch

import dist_gemm
from dist_gemm.comm.group import resolve

SIGNALS = {"kill": signal.SIGKILL, "stop": signal.SIGSTOP}
NAMES = r"PeerTimeoutError: .* (?:waiting for ranks? ([\d, ]+) while|hosts it \(rank (0))"
GRACE = 20  # seconds past the timeout in which a survivor must have exited


def reduce_scatter(x, w):
    return dist_gemm.matmul_reduce_scatter(x, w)


def all_gather(x, w):
    return dist_gemm.all_gather_matmul(x, w)


def all_reduce(x, w):
    return dist_gemm.matmul_all_reduce(x, w)


def backward(x, w, graphs={}):  # noqa: B006
    """The forward pass runs once, so a later fault falls in the backward pass."""
    if not graphs:
        x, w = x.requires_grad_(), w.requires_grad_()
        graphs["loss"] = reduce_scatter(all_gather(x, w), w).sum()
    return torch.autograd.grad(graphs["loss"], x, retain_graph=True)[0]


def checked(x, w):
    """The ranks meet in the store, as they do for `check` or a larger workspace."""
    resolve(None).agree({"the operation": "a test"})
    return reduce_scatter(x, w)


WORKLOADS = backward, checked, all_gather, all_reduce, reduce_scatter


def rank_main(workload, timeout, running, last_words):
    """Ends only by an exception, or by `last_words()`."""
    dist_gemm.init()
    kind = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu",)
    x = torch.full((50, 64), 1.0 + torch.distributed.get_rank()).to(*kind)
    w = torch.ones(64, 64).to(*kind)
    first = workload(x, w)
    assert torch.equal(first, first), "a first result with NaN"
    torch.distributed.all_reduce(torch.zeros(1))  # all have loaded their kernels
    dist_gemm.configure(timeout=timeout)
    running.touch()
    while True:
        results = [workload(x, w) for _ in range(3)]
        dist_gemm.synchronize()
        assert all(torch.equal(result, first) for result in results), "a wrong result"
        last_words()


def start(rank, size, port, folder, workload, timeout):
    """The rank's process id."""
    sys.stdout.flush()
    if process := os.fork():
        return process
    log = os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    place = {"RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in place.items()})
    order = folder / f"{rank}.signal"

    def obey():
        if order.exists():
            torch.cuda.synchronize()
            os.kill(os.getpid(), int(order.read_text()))

    rank_main(workload, timeout, folder / f"{rank}.running", obey)


def wait_until(done, seconds):
    deadline = time.monotonic() + seconds
    while not done() and time.monotonic() < deadline:
        time.sleep(0.01)
    return done()


def trial(sign, workload, size, victim, timeout, on_gpu):
    """What went wrong, if anything, and whether each survivor named the victim alone."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    # A rank unwinds through this frame, so nothing here may clean up on an exception.
    folder = Path(tempfile.mkdtemp())
    ids = [start(rank, size, port, folder, workload, timeout) for rank in range(size)]
    survivors, statuses = [rank for rank in range(size) if rank != victim], {}

    def exited():
        for rank in set(survivors) - set(statuses):
            process, status = os.waitpid(ids[rank], os.WNOHANG)
            if process:
                statuses[rank] = os.waitstatus_to_exitcode(status)
        return len(statuses)

    problems, alone = [], True
    wait_until(lambda: exited() or len(list(folder.glob("*.running"))) == size, 120)
    if exited():
        problems.append("a rank ended before any was lost")
    time.sleep(random.uniform(0, 0.1))
    if on_gpu:  # MPS does not survive the loss of a client whose kernels are running
        (folder / "draft").write_text(str(int(sign)))
        (folder / "draft").rename(folder / f"{victim}.signal")
    else:
        os.kill(ids[victim], sign)
    wait_until(lambda: exited() == len(survivors), timeout + GRACE)
    for rank in set(range(size)) - set(statuses):
        os.kill(ids[rank], signal.SIGKILL)
        os.waitpid(ids[rank], 0)
    for rank in survivors:
        log = (folder / f"{rank}.log").read_text()
        found = re.search(NAMES, log)
        named = (found[1] or found[2]).split(", ") if found else []
        alone &= named == [str(victim)]
        if statuses.get(rank) != 1 or str(victim) not in named:
            problems.append(f"rank {rank} ended with {statuses.get(rank)}:\n{log[-1500:]}")
    for file in folder.iterdir():
        file.unlink()
    folder.rmdir()
    return problems, alone


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=20, help="of each signal")
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--timeout", type=float, default=2, help="seconds to wait for a peer")
    parser.add_argument("--signal", choices=SIGNALS, nargs="+", default=list(SIGNALS))
    parser.add_argument("--gpu", action="store_true", help="on the kernels, not on the CPU")
    arguments = parser.parse_args()
    if arguments.gpu:  # nothing here may start CUDA, which would not survive the fork
        os.environ.update(DIST_GEMM_BACKEND="kernel")
        sys.modules["cupy"] = None
        importlib.import_module("nvshmem.core")
    else:
        os.environ.update(CUDA_VISIBLE_DEVICES="", DIST_GEMM_BACKEND="portable")
    torch.set_num_threads(1)
    torch.compiler.disable(print)  # a custom op's first call would import the compiler in each rank
    plans, failed = enumerate(itertools.cycle(WORKLOADS)), 0
    for name in arguments.signal:
        right, exact, began = 0, 0, time.monotonic()
        for index, workload in itertools.islice(plans, arguments.trials):
            # The second victim is rank 0, whose store the second workload needs.
            size, victim = arguments.ranks, (1 - index) % arguments.ranks
            how = arguments.timeout, arguments.gpu
            problems, alone = trial(SIGNALS[name], workload, size, victim, *how)
            right, exact = right + (not problems), exact + alone
            for problem in problems:
                print(f"{name} rank {victim} in {workload.__name__}: {problem}")
        failed += arguments.trials - right
        print(f"{name}: {right} of {arguments.trials} right; {exact} named no other rank", end="")
        print(f" ({time.monotonic() - began:.0f} s)")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
