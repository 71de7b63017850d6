"""`dist_gemm.compat` beside torch's own fused operations, on two ranks with a GPU."""

import os
import sys
from pathlib import Path

os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
sys.path.insert(0, str(Path(__file__).parents[1]))

import torch
import torch.distributed as dist

import dist_gemm
from job import Job
from tensor_parallel import drop_in

dist_gemm.init()
dist_gemm.configure(backend="kernel", timeout=30)
job = Job(torch.device("cuda", torch.cuda.current_device()), dist.new_group(backend="gloo"))
calls = list(drop_in.calls(job))
ours = [getattr(dist_gemm.compat, name)(*arguments) for name, arguments, _ in calls]
job.synchronize()
agreed = compared = 0
for index, (name, arguments, expected) in enumerate(calls):
    drop_in.compare(result := ours[index], expected)
    if name == "fused_scaled_matmul_reduce_scatter" and arguments[5] != arguments[6]:
        continue  # torch's then scatters the flattened rows, which is right only for a batch of one
    job.meet()
    compared += 1
    try:
        drop_in.compare(result, getattr(torch.ops.symm_mem, name)(*arguments))
        agreed += 1
    except (AssertionError, RuntimeError, ValueError) as error:
        print(f"call {index}, of {name}, differs on rank {job.rank}: {error}")
print(f"{agreed} of {compared} calls agree")
job.meet()
sys.exit(agreed < compared)
