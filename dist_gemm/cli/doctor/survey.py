"""The findings that need no kernel: settings, versions, GPUs and how the ranks are placed."""

import glob
import os
import platform
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import asdict, fields
from importlib import metadata

import torch

from dist_gemm import __version__, settings
from dist_gemm.backends import cuda
from dist_gemm.cli.doctor.findings import Finding, failure, warning
from dist_gemm.comm import topology
from dist_gemm.comm.group import Group
from dist_gemm.jit import compiler

_PACKAGES = ("cuda-bindings", "nvshmem4py-cu13", "mpi4py")


def environment() -> Iterator[Finding]:
    try:
        with warnings.catch_warnings(action="ignore"):  # a mistyped name is reported below
            current = settings.current()
    except (TypeError, ValueError) as error:
        yield failure("settings", str(error), "correct that variable, or unset it")
        return
    yield Finding("settings", ", ".join(f"{k}={v}" for k, v in asdict(current).items()))
    known = ", ".join(f"DIST_GEMM_{field.name.upper()}" for field in fields(current))
    for variable, meant in settings.unknown_variables():
        remedy = f"rename it, if you meant {meant}" if meant else f"the settings are {known}"
        yield warning("settings", f"{variable} is no setting, and has no effect", remedy)


def versions() -> Iterator[Finding]:
    found = {"Python": platform.python_version(), "torch": str(torch.__version__)}
    found["dist-gemm"] = __version__
    for package in _PACKAGES:
        try:
            found[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            found[package] = "not installed"
    found["NVRTC"] = "unusable" if compiler.obstacle() else "{}.{}".format(*compiler.version())
    yield Finding("versions", ", ".join(f"{name} {version}" for name, version in found.items()))


def kernel_cache() -> Iterator[Finding]:
    directory = settings.current().cache_dir
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=directory, buffering=0) as file:
            file.write(bytes(1 << 16))
    except OSError as error:
        yield warning(
            "cache",
            f"{directory} cannot be written ({error.strerror}), so each process compiles anew",
            "set DIST_GEMM_CACHE_DIR to a directory that can",
        )
    else:
        yield Finding("cache", f"{directory} holds {len(list(directory.glob('*.kernel')))} kernels")


def gpus(device: torch.device) -> Iterator[Finding]:
    if device.type != "cuda":
        yield _without_gpu()
        return
    gpu = torch.cuda.get_device_properties(device)
    yield Finding(
        "GPU",
        f"{device} of {torch.cuda.device_count()}: {gpu.name}, compute capability {gpu.major}."
        f"{gpu.minor}, {gpu.multi_processor_count} SMs, {gpu.total_memory >> 30} GiB",
    )
    if reason := cuda.unfit(device):
        yield _obstacle("GPU", reason, "nothing, if the portable backend is fast enough")
    else:
        yield Finding("driver", cuda.kind(device))
    count = torch.cuda.device_count()
    pairs = [(i, j) for i in range(count) for j in range(count) if i != j]
    if cut := [f"{i} to {j}" for i, j in pairs if not torch.cuda.can_device_access_peer(i, j)]:
        yield warning(
            "peer access",
            f"there is none from GPU {', '.join(cut)}; a group across those is portable",
            "put each group on GPUs that `nvidia-smi topo -p2p r` shows as OK",
        )
    else:
        yield Finding("peer access", "between all visible GPUs" if pairs else "one GPU is visible")


def placement(group: Group, device: torch.device) -> Iterator[Finding]:
    """Collective."""
    transports = ", ".join(f"{name} for {kind}" for kind, name in group.transports.items())
    yield Finding("ranks", f"{group.size}, with {transports}")
    here = topology.Place.here(group, device)
    places = [topology.Place(*place) for place in group.exchange("dist-gemm doctor", here)]
    if device.type != "cuda" or cuda.obstacle(device):
        return
    if reason := topology.obstacle(group, places):
        remedy = "keep each tensor-parallel group on at most 8 connected GPUs of one machine"
        yield _obstacle("ranks", reason, remedy)
    sharing = sum(place.gpu == here.gpu for place in places) if here.gpu else 1
    if cuda.gpu(device.index).under_mps:
        yield Finding("MPS", f"on; this process has {cuda.gpu(device.index).capacity.sms} SMs")
    elif sharing > 1:
        yield warning(
            "MPS",
            f"off, so the {sharing} ranks on this GPU take turns, and a call takes milliseconds",
            "give each rank a GPU, or start the job with launch/one_gpu.sh",
        )
    else:
        yield Finding("MPS", "off")


def _without_gpu() -> Finding:
    if not glob.glob("/dev/nvidia[0-9]*"):
        return Finding("GPU", "none")
    if torch.version.cuda is None:
        remedy = "install a CUDA 13 build of torch"
    elif "CUDA_VISIBLE_DEVICES" in os.environ:
        remedy = f"check CUDA_VISIBLE_DEVICES, which is {os.environ['CUDA_VISIBLE_DEVICES']!r}"
    else:
        remedy = f"check that `nvidia-smi` runs, and shows CUDA {torch.version.cuda} or later"
    return warning("GPU", "this machine has one, but torch cannot use it", remedy)


def _obstacle(topic: str, reason: str, otherwise: str) -> Finding:
    """An obstacle that has a remedy of its own ends with it, after a colon."""
    cause, colon, remedy = reason.rpartition(": ")
    return warning(topic, cause, remedy) if colon else warning(topic, reason, otherwise)
