"""The sizes of a matmul, and those of public models' row-parallel layers."""

import re
from typing import NamedTuple

from dist_gemm.cli.errors import UsageError


class Shape(NamedTuple):
    m: int
    n: int
    k: int  # each rank's

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"

    @classmethod
    def parse(cls, text: str) -> "Shape":
        if not re.fullmatch(r"[1-9][0-9]*(x[1-9][0-9]*){2}", text):
            raise UsageError(
                f"a shape is MxNxK with sizes above 0, as in 8192x8192x3584, got {text!r}"
            )
        return cls(*map(int, text.split("x")))


class Model(NamedTuple):
    hidden: int
    layers: dict[str, int]  # each one's input features, before they are shared out


MODELS = {
    "llama3-8b": Model(4096, {"attention out": 4096, "MLP down": 14336}),
    "llama3-70b": Model(8192, {"attention out": 8192, "MLP down": 28672}),
    "llama3-405b": Model(16384, {"attention out": 16384, "MLP down": 53248}),
    "qwen2-72b": Model(8192, {"attention out": 8192, "MLP down": 29568}),
    "deepseek-v3": Model(
        7168, {"attention out": 16384, "dense MLP down": 18432, "shared expert down": 2048}
    ),
}


def model_shapes(name: str, tokens: list[int], degree: int) -> list[tuple[str, Shape]]:
    """Each layer's title and shape, for each count of tokens."""
    model = MODELS[name]
    for layer, features in model.layers.items():
        if features % degree:
            raise UsageError(
                f"{name}'s {layer} layer has {features} input features, which {degree} ranks "
                "cannot share evenly; give another degree with --tp"
            )
    return [
        (f"{name} {layer}", Shape(rows, model.hidden, features // degree))
        for layer, features in model.layers.items()
        for rows in tokens
    ]
