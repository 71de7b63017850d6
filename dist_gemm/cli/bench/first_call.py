"""What a new process spends on compiling and loading, with an empty cache and with a full one."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

import torch

import dist_gemm
from dist_gemm.cli.bench.job import Job
from dist_gemm.cli.bench.results import OURS, Result
from dist_gemm.cli.bench.shapes import Shape
from dist_gemm.jit import compiler

_TIMEOUT_SECONDS = 300


def cold_and_warm(job: Job, shape: Shape, cold: float, warm: float) -> Iterator[Result]:
    """`cold` and `warm` are the targets, in seconds."""
    program = f"import {__name__} as module; module.child({str(shape)!r}, {job.device.type!r})"
    with contextlib.ExitStack() as stack:
        cache = stack.enter_context(tempfile.TemporaryDirectory())
        # The driver keeps NVRTC's results in a cache of its own.
        environment = os.environ | {"DIST_GEMM_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}
        # Both start now, because importing torch takes longer than what is measured.
        children = {}
        for case, target in ("first call, cold", cold), ("first call, warm", warm):
            process = subprocess.Popen(
                [sys.executable, "-c", program],
                env=environment,
                text=True,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            children[case, target] = process
        for (case, target), process in children.items():
            yield _hear(process, Result(case, str(shape), "s", {}, target=target))


def _hear(process: subprocess.Popen[str], result: Result) -> Result:
    try:
        output, complaint = process.communicate("go\n", _TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        result.failures[OURS] = f"the process did not finish in {_TIMEOUT_SECONDS} s"
        return result
    if process.returncode:
        result.failures[OURS] = f"exit status {process.returncode}: {complaint.strip()[-1000:]}"
    else:
        result.backend, result.figures = json.loads(output.splitlines()[-1])
    return result


def child(shape: str, device: str) -> None:
    m, n, k = Shape.parse(shape)
    a = torch.randn(m, k, device=device, dtype=torch.bfloat16)
    b = torch.randn(n, k, device=device, dtype=torch.bfloat16).t()
    a[0, 0].item()
    input()  # until the parent says that it is this one's turn
    start = time.perf_counter()
    dist_gemm.matmul(a, b)[0, 0].item()
    figures = {OURS: compiler.seconds_spent(), "whole call": time.perf_counter() - start}
    print(json.dumps([dist_gemm.explain(a, b).backend, figures]))
