"""Writers from outside the package, and the examples of the pages on lambdas and writers."""

import re
import runpy
from pathlib import Path

import pytest
import torch

import dist_gemm
from cases import assert_exact
from dist_gemm import catalogue
from dist_gemm.custom import customise
from dist_gemm.jit.compiler import compile_kernel
from dist_gemm.problem import Operands, Options
from dist_gemm.tiles import CONFIGS
from dist_gemm.validate import describe
from dist_gemm.writers import OutputWriter
from lambdas import integers
from model.job import on_model
from scaled_cases import BY_NAME

ROOT = Path(__file__).parent.parent
EXAMPLE = ROOT / "examples" / "all_to_all.py"
A, B = integers(70, 8), integers(8, 48)


def check_all_to_all(run, device="cpu"):
    a, b, bias = A.to(device), B.to(device), integers(48, device=device)
    inboxes = [a.new_zeros(140, 24) for _ in range(2)]
    writer = runpy.run_path(str(EXAMPLE))["AllToAllWriter"](inboxes, 1)
    assert run(a, b, writer=writer, bias=bias, epilogue=lambda v, row, col: v.relu()) is None
    expected = (a.float() @ b.float() + bias).relu().bfloat16()
    assert_exact(torch.cat(inboxes, 1), torch.cat([torch.zeros_like(expected), expected]))


def writer_of(header, text, *fields):
    header.write_text(text)
    return type("Mine", (OutputWriter,), {"header": header, "arguments": lambda _: fields})()


def kernel_of(writer):
    operands, options, writer = customise(Operands(A, B), (), writer, [None] * 3)
    return catalogue.kernels_of(describe(operands, Options(*options)), writer, CONFIGS[:1])[0]


@pytest.mark.parametrize("run", [dist_gemm.matmul, on_model()], ids=["portable", "model"])
def test_both_halves_of_the_example_are_exact(run):
    check_all_to_all(run)


@pytest.mark.parametrize("run", [dist_gemm.matmul, on_model()], ids=["portable", "model"])
def test_a_users_writer_gets_scaled_experts(run):
    call = BY_NAME["experts_blockwise"].call()
    inboxes = [torch.full((230, 68), torch.nan, dtype=torch.bfloat16) for _ in range(2)]
    writer = runpy.run_path(str(EXAMPLE))["AllToAllWriter"](inboxes, 0)
    run(call.a, call.b, writer=writer, **call.options)
    assert_exact(torch.cat(inboxes, 1), call.expected)


def test_the_headers_text_decides_the_kernel(tmp_path):
    first, same, other = (kernel_of(writer_of(tmp_path / "a.cuh", text)) for text in "xxy")
    assert first == same != other


def test_a_compile_error_names_the_users_file_and_line(tmp_path):
    writer = writer_of(tmp_path / "mine.cuh", "#pragma once\nstruct Mine {\n  oops x;\n};\n")
    with pytest.raises(RuntimeError, match=re.escape(f"{tmp_path}/mine.cuh(3): error")):
        compile_kernel(kernel_of(writer))


def test_fields_that_differ_from_the_arguments_do_not_compile(tmp_path):
    writer = writer_of(tmp_path / "mine.cuh", "struct Mine { float x; };", 1.0, 2.0)
    with pytest.raises(RuntimeError, match="the fields of Mine must be those of its arguments"):
        compile_kernel(kernel_of(writer))


def test_an_incomplete_writer_is_refused(tmp_path):
    with pytest.raises(NotImplementedError, match=r"Mine has no write\(\)"):
        dist_gemm.matmul(A, B, writer=writer_of(tmp_path / "mine.cuh", ""))
    with pytest.raises(TypeError, match="may hold tensors.*got str"):
        dist_gemm.matmul(A, B, writer=writer_of(tmp_path / "mine.cuh", "", "text"))
    with pytest.raises(TypeError, match="OutputWriter.header must be"):
        dist_gemm.matmul(A, B, writer=OutputWriter())


@pytest.mark.parametrize(
    "page", ["lambdas.md", "writers.md", "fp8.md", "experts.md", "blackwell.md"]
)
def test_a_pages_examples_run(page, tmp_path, monkeypatch):
    text = (ROOT / "docs" / page).read_text()
    monkeypatch.chdir(tmp_path)
    for header, name in re.findall(r"```cpp\n(// (\S+)\n.*?)```", text, re.S):
        Path(name).write_text(header)
    code = "".join(re.findall(r"```python\n(.*?)```", text, re.S))
    assert "assert" in code
    exec(code, names := {})
    if "writer" in names and not torch.cuda.is_available():  # its C++ half has not run yet
        assert "0 bytes spill stores" in compile_kernel(kernel_of(names["writer"])).log
        monkeypatch.setattr(dist_gemm, "matmul", on_model())
        exec(code, {})
