"""What a run measured, and its JSON form."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from dist_gemm.cli.errors import UsageError

OURS = "dist_gemm"
CUBLAS, CPU_MATMUL = "cuBLAS", "CPU matmul"
PYTORCH, NCCL = "PyTorch fused", "matmul + NCCL"
IN_GRAPH = ", graph"  # ends the name of a case that is timed in a CUDA graph


@dataclass
class Result:
    case: str
    shape: str
    unit: str
    figures: dict[str, float]  # by contender
    against: str | None = None  # the figure that ours is divided by
    target: float | None = None  # the most that `score` should be
    backend: str = ""
    plan: str = ""
    errors: dict[str, float] = field(default_factory=dict)  # of the results that were checked
    failures: dict[str, str] = field(default_factory=dict)  # why a contender has no figure

    @property
    def score(self) -> float | None:
        """Our ratio, or our figure where it stands against nothing."""
        if OURS not in self.figures or self.against not in (None, *self.figures):
            return None
        return self.figures[OURS] / (self.figures[self.against] if self.against else 1)

    @property
    def failed(self) -> bool:
        """A peer's failure leaves a gap in the row. This one leaves no score."""
        return self.score is None


@dataclass(frozen=True)
class Machine:
    device: str
    ranks: int
    gpus: int
    versions: dict[str, str]

    @property
    def shares_gpus(self) -> bool:
        return 0 < self.gpus < self.ranks

    @property
    def matmul(self) -> str:
        """What `torch.mm` is here."""
        return CUBLAS if self.gpus else CPU_MATMUL

    def __str__(self) -> str:
        ranks = f"{self.ranks} rank{'s' * (self.ranks > 1)}"
        if not self.gpus:
            return f"{ranks} on the CPU"
        return f"{ranks} {'sharing' if self.shares_gpus else 'on'} {self.gpus} x {self.device}"

    @property
    def caveat(self) -> str:
        if not self.gpus:
            return "CPU figures say nothing about the kernels, and no target applies."
        if self.shares_gpus:
            return (
                "Ranks share a GPU: this measures the protocol and its memory traffic, not NVLink."
            )
        return ""


@dataclass
class Run:
    machine: Machine
    rounds: int
    results: list[Result] = field(default_factory=list)

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=2) + "\n")

    @classmethod
    def load(cls, path: Path) -> "Run":
        try:
            saved = json.loads(path.read_text())
            results = [Result(**result) for result in saved["results"]]
            return cls(Machine(**saved["machine"]), saved["rounds"], results)
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}") from None
        except (ValueError, KeyError, TypeError):
            raise UsageError(f"{path} is not a JSON file that `dist-gemm bench` wrote") from None
