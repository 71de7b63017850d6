"""Puts the torch operations of a rank's host code on its stream in the model."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class OnStream(TorchDispatchMode):
    """On a GPU, a copy that follows a kernel sees its result. Here kernels run only later, so the
    copy must too. Each new tensor becomes a buffer of the rank, and holds NaN until its turn."""

    def __init__(self, machine, rank):
        super().__init__()
        self.machine, self.rank = machine, rank

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        def run():
            return operation(*arguments, **keywords or {})

        if operation._schema.is_mutable:
            self.machine.on_host(self.rank, run)
            return (keywords or {}).get("out", arguments[0])
        result = run()
        if not isinstance(result, torch.Tensor) or _is_view(result, arguments):
            return result
        result.untyped_storage().fill_(0xFF)
        self.machine.add_buffer(f"{operation.__name__}{list(result.shape)}", result, self.rank)
        if "empty" not in operation.__name__:
            self.machine.on_host(self.rank, lambda: result.copy_(run()))
        return result


def _is_view(result, arguments):
    tensors = (leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor))
    return any(tensor.untyped_storage() is result.untyped_storage() for tensor in tensors)
