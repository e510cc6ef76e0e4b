"""A CUDA graph's rules on a CPU. A step's tensor operations are noted once, and repeated with none of its Python."""

from contextlib import nullcontext
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten


def needs_the_host(operation, args):
    """A capture allows no value to be read back, no shape that depends on values, and no copy of a Python list."""
    if operation is aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if operation is aten.lift_fresh.default:
        return args[0].ndim > 0
    return torch.Tag.data_dependent_output in operation.tags or torch.Tag.dynamic_output_shape in operation.tags


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.tape, self.replays = [], 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if needs_the_host(operation, args):
            raise RuntimeError(f"{operation} cannot be recorded")
        result = operation(*args, **kwargs or {})
        if not operation.is_view and torch.Tag.inplace_view not in operation.tags:
            self.tape.append((operation, *tree_map_only(torch.Tensor, torch.detach, (args, kwargs or {}, result))))
        return result

    @torch.no_grad()
    def replay(self):
        self.replays += 1
        for operation, args, kwargs, result in self.tape if self.replays > 1 else ():  # taping ran the first step
            again = operation(*args, **kwargs)
            for place, value in zip(tree_leaves(result), tree_leaves(again), strict=True):
                if torch.is_tensor(place) and place.data_ptr() != value.data_ptr():
                    place.copy_(value)


def pretend_graphs():
    """Inside, benchmarks.replay works on a CPU."""
    idle = {name: mock.Mock() for name in ("Stream", "current_stream", "graph_pool_handle")}
    capture = dict(CUDAGraph=Graph, graph=lambda graph, *_, **__: graph, stream=lambda _: nullcontext())
    return mock.patch.multiple(torch.cuda, **idle, **capture)
