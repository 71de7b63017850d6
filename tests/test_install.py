"""The package as users get it: imported with only torch, and installed away from the checkout."""

import shutil
import sys

import pytest

import dist_gemm
import ranks

PACKAGED = ["pyproject.toml", "README.md", ".gitignore", "dist_gemm", "csrc"]
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--no-cache-dir"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]

WITH_ONLY_TORCH = """
import sys
import torch

for name in [*sys.modules, "cuda", "nvshmem", "mpi4py", "rich", "matplotlib"]:
    if name.split(".")[0] in ("cuda", "nvshmem", "mpi4py", "rich", "matplotlib"):
        sys.modules[name] = None  # importing it now raises ImportError
import dist_gemm

dist_gemm.init()
print(dist_gemm.matmul_reduce_scatter(torch.ones(1, 3), torch.ones(3, 1)).item())
"""

COMPILE = """
import dist_gemm
from dist_gemm.catalogue import representative_kernels
from dist_gemm.jit.compiler import compile_kernel

compile_kernel(next(iter(representative_kernels())))
print(dist_gemm.__file__)
"""


def succeed(command, **options):
    finished = ranks.run(command, **options)
    assert finished.status == 0, str(finished)
    return finished.output


def test_runs_without_cuda_nvshmem_or_mpi():
    command = [sys.executable, "-c", WITH_ONLY_TORCH]
    assert succeed(command, CUDA_VISIBLE_DEVICES="", DIST_GEMM_BACKEND=None).endswith("3.0\n")


def as_wheel(source):
    succeed([*PIP, "wheel", *OFFLINE, "--wheel-dir", source.parent, source])
    (wheel,) = source.parent.glob("dist_gemm-*.whl")
    return wheel


def as_git_url(source):
    if not shutil.which("git"):
        pytest.skip("needs git")
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in ["init"], ["add", "."], ["commit", "--no-gpg-sign", "--no-verify", "-m", "test"]:
        succeed([*git, *step])
    return f"git+{source.as_uri()}"


def install(package, tmp_path):
    pytest.importorskip("hatchling")
    source, site = tmp_path / "source", tmp_path / "site"
    source.mkdir()
    for name in PACKAGED:
        (shutil.copytree if (ranks.ROOT / name).is_dir() else shutil.copy)(
            ranks.ROOT / name, source / name
        )
    succeed([*PIP, "install", *OFFLINE, "--target", site, package(source)])
    shutil.rmtree(source)

    def files(folder):
        return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}

    assert files(site / "dist_gemm" / "csrc") == files(ranks.ROOT / "csrc")
    assert (site / "dist_gemm" / "py.typed").exists()
    away = {"cwd": tmp_path, "PYTHONPATH": site, "DIST_GEMM_CACHE_DIR": tmp_path / "cache"}
    assert "bench" in succeed([site / "bin" / "dist-gemm", "--help"], **away)
    return site, away


def test_a_git_url_installs(tmp_path):
    site, _ = install(as_git_url, tmp_path)
    assert (site / f"dist_gemm-{dist_gemm.__version__}.dist-info").is_dir()
    modules = {path.relative_to(site) for path in (site / "dist_gemm").rglob("*.py")}
    assert modules == {
        path.relative_to(ranks.ROOT) for path in ranks.ROOT.glob("dist_gemm/**/*.py")
    }


def test_an_installed_wheel_runs_the_main_job_and_compiles(tmp_path):
    site, away = install(as_wheel, tmp_path)
    assert str(site) in succeed([sys.executable, "-c", COMPILE], **away)
    example = shutil.copy(ranks.ROOT / "examples" / "tensor_parallel_mlp.py", tmp_path)
    finished = ranks.launch("torchrun", 2, example, **away)
    assert finished.status == 0 and "result: ok" in finished.output, str(finished)
