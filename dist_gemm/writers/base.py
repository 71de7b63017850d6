"""The output-writer policy: the host half of csrc/writers/output_writer.cuh."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from dist_gemm.backends.gpu import KernelLaunch
from dist_gemm.comm.workspace import Workspace
from dist_gemm.jit.arguments import Struct
from dist_gemm.matrices import Matrices
from dist_gemm.problem import Problem
from dist_gemm.tiles import TileConfig, Tiling

# A kernel, or a host function that puts work of its own on the stream that it is given.
Step = KernelLaunch | Callable[[int], None]


@dataclass(frozen=True)
class Site:
    """The launch that a writer is injected into."""

    problem: Problem
    matrices: Matrices
    tiling: Tiling
    timeout: float
    workspace: Workspace | None  # for a writer that needs_sync


class OutputWriter(ABC):
    """Decides where the kernel's tiles go. Writers that are equal share their kernels and plans."""

    header: ClassVar[str]  # defines the C++ half

    @property
    def needs_sync(self) -> bool:
        """Whether other ranks wait for its tiles."""
        return False

    @property
    def num_peers(self) -> int:
        """How many destinations it has a TMA descriptor for."""
        return 1

    def adapt(self, matrices: Matrices) -> Matrices:
        """Puts buffers in place of the tensors that it cannot write."""
        return matrices

    def accepts(self, problem: Problem, matrices: Matrices, config: TileConfig) -> bool:
        """Whether it can write these tiles."""
        return True

    @abstractmethod
    def device_type(self, site: Site) -> str:
        """The C++ half, as a type that may name `Config`."""

    @abstractmethod
    def params(self, site: Site) -> Struct:
        """That type's `Params`."""

    def steps(self, site: Site, gemm: KernelLaunch) -> list[Step]:
        """All that one call puts on the stream."""
        return [gemm]
