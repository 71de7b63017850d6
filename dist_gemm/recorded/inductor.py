"""Makes Inductor run every collective of a graph, and in the program's order.

It takes a custom op for a pure function: it drops one whose result is empty, and moves others
about to save memory. Both depend on a rank's own shard, so ranks would pair up different calls.
torch's ordered effects would say this too, but they fail under activation checkpointing.
"""

import functools
import itertools
import sys
from collections.abc import Callable
from typing import Any

from torch._library.utils import get_layout_constraint_tag

_collectives: set[Any] = set()


def keep_in_order(operation: Any) -> None:
    """Call it from the fake kernel: Inductor takes seconds to import, and has been by then."""
    passes: Any = sys.modules.get("torch._inductor.fx_passes.post_grad")
    if passes is None or operation in _collectives:
        return
    from torch._inductor import lowering

    if not _collectives:
        passes.reorder_for_locality = _undone_if_it_swaps(passes.reorder_for_locality)
    _collectives.add(operation)
    strides = lowering.tag_to_layout_constraint(get_layout_constraint_tag(operation))
    lowering.make_fallback(operation, strides, warn=False)
    lowering.lowerings[operation] = _after_the_last(operation, lowering.lowerings[operation])


def _undone_if_it_swaps(reorder: Callable[[Any], None]) -> Callable[[Any], None]:
    def collectives(nodes: Any) -> list[Any]:
        return [node for node in nodes if node.target in _collectives]

    @functools.wraps(reorder)
    def carefully(graph: Any) -> None:
        before = list(graph.nodes)
        reorder(graph)
        if collectives(graph.nodes) != collectives(before):
            for earlier, later in itertools.pairwise(before):
                earlier.append(later)

    return carefully


def _after_the_last(operation: Any, fallback: Callable[..., Any]) -> Callable[..., Any]:
    from torch._inductor.virtualized import V

    @functools.wraps(fallback)
    def lower(*arguments: Any, **keywords: Any) -> Any:
        graph: Any = V.graph
        result = fallback(*arguments, **keywords)
        steps = reversed(graph.operations)
        call = next(step for step in steps if getattr(step, "op_overload", None) is operation)
        call.has_side_effects = lambda: True
        if last := getattr(graph, "dist_gemm_last_collective", None):
            graph.additional_buffer_deps[call.get_operation_name()].add(last)
        graph.dist_gemm_last_collective = call.get_name()
        return result

    return lower
