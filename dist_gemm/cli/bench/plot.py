"""Draws each contender's time over the matmul's alone, in a panel for each run."""

from pathlib import Path
from typing import Any

from dist_gemm.cli.bench.results import IN_GRAPH, NCCL, OURS, PYTORCH, Result, Run

_COLOURS = {OURS: "#0072b2", PYTORCH: "#e69f00", NCCL: "#999999"}
_INCHES_PER_BAR, _INCHES_PER_PANEL = 0.24, 1.4


class NoPlotError(Exception):
    pass


def draw(runs: list[Run], path: Path) -> None:
    runs = [run for run in runs if _rows(run)]
    if not runs:
        raise NoPlotError("no result stands against the matmul alone, so there is nothing to plot")
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise NoPlotError("the plot needs matplotlib: pip install matplotlib") from None

    heights = [
        _INCHES_PER_PANEL + _INCHES_PER_BAR * len(_rows(run)) * len(_names(run)) for run in runs
    ]
    figure = Figure(figsize=(10, sum(heights)), layout="constrained")
    panels = figure.subplots(len(runs), squeeze=False, height_ratios=heights)
    for run, (axes,) in zip(runs, panels, strict=True):
        _draw_run(axes, run)
    figure.savefig(path, dpi=130)


def _rows(run: Run) -> list[Result]:
    """A graph's row stands for the eager one too, where a peer's host time can dwarf all else."""
    rows = [result for result in run.results if run.machine.matmul in result.figures]
    present = {(row.case, row.shape) for row in rows}
    return [row for row in rows if (row.case + IN_GRAPH, row.shape) not in present]


def _names(run: Run) -> list[str]:
    rows = _rows(run)
    return [name for name in _COLOURS if name == OURS or any(name in row.figures for row in rows)]


def _draw_run(axes: Any, run: Run) -> None:
    rows, names, matmul = _rows(run), _names(run), run.machine.matmul
    height = 0.8 / len(names)
    for place, name in enumerate(names):
        ratios = {
            index - 0.4 + (place + 0.5) * height: row.figures[name] / row.figures[matmul]
            for index, row in enumerate(rows)
            if name in row.figures
        }
        bars = axes.barh(
            list(ratios), list(ratios.values()), height, color=_COLOURS[name], label=name
        )
        axes.bar_label(bars, fmt="%.2f", label_type="center", fontsize=8, color="white")
    targets = {index - 0.4: row.target for index, row in enumerate(rows) if row.target}
    if targets and run.machine.gpus:
        ends = [top + height for top in targets]
        axes.vlines(list(targets.values()), list(targets), ends, color="#d55e00", label="target")
    axes.axvline(1, color="black", linewidth=0.8, linestyle=":")
    axes.set_yticks(range(len(rows)), [f"{row.case}  {row.shape}" for row in rows], fontsize=9)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.set_xlabel(f"time over {matmul} alone (lower is better)")
    axes.set_title(f"{run.machine}\n{run.machine.caveat}".strip(), fontsize=9)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=9)
    axes.spines[["top", "right"]].set_visible(False)
