"""The host half of csrc/writers/external.cuh, which runs a user's subclass of OutputWriter."""

import ctypes
import json
import re
from dataclasses import dataclass, field
from typing import Any

import torch

from dist_gemm.jit.arguments import Captured, Struct, Value, Wide, pack
from dist_gemm.lazy import check_holds_its_values
from dist_gemm.validate import check_plain
from dist_gemm.writers.base import OutputWriter, Site


@dataclass(frozen=True)
class ExternalWriter(OutputWriter):
    """All that a user's writer contributes to a kernel. Its instances share one, and so a plan."""

    header = "writers/external.cuh"

    name: str
    path: str
    text: str = field(repr=False)
    size: int = field(repr=False)
    is_portable: bool = field(repr=False)

    @staticmethod
    def of(writer: OutputWriter) -> tuple["ExternalWriter", bytes]:
        """With the bytes of the C++ struct for this call."""
        name = type(writer).__name__
        fields = writer.arguments()
        if not isinstance(fields, tuple | list):
            raise TypeError(f"{name}.arguments() must return a tuple, got {type(fields).__name__}")
        data = pack(_field(f"{name}.arguments()", fields)).data
        is_portable = type(writer).write is not OutputWriter.write
        external = ExternalWriter(name, *writer._header_file, len(data), is_portable)
        return external, data + bytes(-len(data) % 8)

    def _definitions(self, site: Site) -> str:
        # The text itself is compiled, so it is part of the cache's key.
        text = re.sub(r"(?m)^[ \t]*#[ \t]*pragma[ \t]+once.*$", "", self.text)
        start = f"#line 1 {json.dumps(self.path, ensure_ascii=False)}\n"
        return (
            f"{start}{text}\n{start}static_assert(sizeof(::{self.name}) == {self.size}, "
            f'"the fields of {self.name} must be those of its arguments() in Python");\n'
            '#line 1 "dist_gemm.cu"\n'
        )

    def _device_type(self, site: Site) -> str:
        return f"ExternalWriter<Config, ::{self.name}>"

    def _params(self, site: Site) -> Struct:
        return {"shape": [site.problem.m, site.problem.n], "user": Captured("writer", self.size)}


def _field(source: str, value: Any) -> Value:
    if isinstance(value, torch.Tensor):
        check_plain(f"a tensor in {source}", value)
        check_holds_its_values(f"a tensor in {source}", value)
        return Wide(value.data_ptr())
    if isinstance(value, tuple | list):
        return [_field(source, each) for each in value]
    if isinstance(value, float):
        return ctypes.c_float(value).value
    if not isinstance(value, int):
        raise TypeError(
            f"{source} may hold tensors, ints, floats and lists of them, got {type(value).__name__}"
        )
    if not -(1 << 63) <= value < 1 << 63:
        raise ValueError(f"an int in {source} must fit 64 bits, got {value}")
    return Wide(value)
