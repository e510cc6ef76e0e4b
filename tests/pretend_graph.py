"""A CUDA graph's rules on a CPU. A step's tensor operations are noted once, and repeated with none of its Python.

torch's default generator plays the GPU's. The CPU has one of its own here, which serves the draws that name no device.
As in torch 2.14, a recording's first random draw waits for the GPU. With `older_torch`, as in 2.11, a spoilt recording
ends all drawing on the GPU.
"""

import sys
import warnings
from contextlib import ExitStack, contextmanager, nullcontext
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import common

aten = torch.ops.aten
WAITED = "called a synchronizing CUDA operation"  # torch's words


def needs_the_host(operation, args):
    """A capture allows no value to be read back, no shape that depends on values, and no copy of a Python list."""
    if operation is aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if operation is aten.lift_fresh.default:
        return args[0].ndim > 0
    return torch.Tag.data_dependent_output in operation.tags or torch.Tag.dynamic_output_shape in operation.tags


def storages(*values):
    return [each.untyped_storage() for each in tree_leaves(values) if torch.is_tensor(each)]


class Graph(TorchDispatchMode):
    """As on a GPU, recording changes no tensor and draws no number: what it had to compute is undone at its end."""

    def __init__(self, waits):
        super().__init__()
        self.waits, self.has_drawn, self.spoilt = waits, False, False

    def __enter__(self):
        self.tape, self.known, self.before, self.generator = [], set(), [], torch.default_generator.get_state()
        return super().__enter__()

    def __exit__(self, *error):
        super().__exit__(*error)
        for storage, content in self.before:
            storage.copy_(content)
        torch.default_generator.set_state(self.generator)
        if self.spoilt:
            self.waits.has_spoilt_a_recording = True
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture\nMore advice")

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if needs_the_host(operation, args):
            self.spoilt = True
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing\nMore advice")
        if torch.Tag.nondeterministic_seeded in operation.tags and not self.has_drawn:
            self.has_drawn = True
            self.waits.react()  # the graph's random state is set up on the default stream
        for storage in storages(args, kwargs):
            if storage.data_ptr() not in self.known:
                self.known.add(storage.data_ptr())
                self.before.append((storage, storage.clone()))
        result = operation(*args, **kwargs or {})
        self.known.update(storage.data_ptr() for storage in storages(result))
        if not operation.is_view and torch.Tag.inplace_view not in operation.tags:
            self.tape.append((operation, *tree_map_only(torch.Tensor, torch.detach, (args, kwargs or {}, result))))
        return result

    @torch.no_grad()
    def replay(self):
        for operation, args, kwargs, result in self.tape:
            again = operation(*args, **kwargs)
            for place, value in zip(tree_leaves(result), tree_leaves(again), strict=True):
                if torch.is_tensor(place) and place.data_ptr() != value.data_ptr():
                    place.copy_(value)


class Waits(TorchDispatchMode):
    """torch.cuda.set_sync_debug_mode."""

    reaction, has_spoilt_a_recording = "default", False

    def set(self, reaction):
        self.reaction = reaction
        self.__exit__(None, None, None) if reaction == "default" else self.__enter__()

    def react(self):
        if self.reaction == "error":
            raise RuntimeError(WAITED)
        if self.reaction == "warn":
            caller = sys._getframe(2)
            while caller.f_code.co_filename.startswith(torch.__path__[0]):
                caller = caller.f_back
            warnings.warn_explicit(WAITED, UserWarning, caller.f_code.co_filename, caller.f_lineno)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if needs_the_host(operation, args):
            self.react()
        return operation(*args, **kwargs or {})


def two_generators(is_broken):
    gpu, cpu = torch.default_generator, torch.Generator()

    def drawing(function):
        def draw(*args, **options):
            if "device" in options and is_broken():
                raise RuntimeError("Offset increment outside graph capture encountered unexpectedly.")
            return function(*args, **options if "device" in options else {"generator": cpu} | options)

        return draw

    on_cpu = {name: drawing(getattr(torch, name)) for name in ("rand", "randn", "randint", "randperm")}
    on_cpu |= dict(get_rng_state=cpu.get_state, set_rng_state=cpu.set_state)
    on_cpu["manual_seed"] = lambda seed: [generator.manual_seed(seed) for generator in (cpu, gpu)]
    on_gpu = dict(get_rng_state=lambda _: gpu.get_state(), set_rng_state=lambda state, _: gpu.set_state(state))
    return mock.patch.multiple(torch, **on_cpu), mock.patch.multiple(torch.cuda, **on_gpu)


@contextmanager
def pretend_graphs(older_torch=False, free=99, reserved=1, allocated=1):
    """Inside, --replay works on a CPU. It gives a list, to which each run's `Replay` is added."""
    replays, replay, decide, waits = [], common.Replay, common._replays, Waits()
    idle = {name: mock.Mock() for name in ("current_stream", "current_device", "reset_peak_memory_stats")}
    memory = dict(
        max_memory_allocated=lambda: allocated, memory_reserved=lambda: reserved, mem_get_info=lambda: (free, 100)
    )
    capture = dict(CUDAGraph=lambda: Graph(waits), graph=lambda graph, **_: graph, stream=lambda _: nullcontext())
    ours = dict(
        Replay=lambda *given: replays.append(replay(*given)) or replays[-1],
        _replays=lambda args: decide(common.with_flags(args, device="cuda")),
        _recording_stream=mock.Mock(),
    )
    with ExitStack() as stack:
        for patch in two_generators(lambda: older_torch and waits.has_spoilt_a_recording):
            stack.enter_context(patch)
        stack.enter_context(mock.patch.multiple(torch.cuda, **idle, **memory, **capture, set_sync_debug_mode=waits.set))
        stack.enter_context(mock.patch.multiple(common, **ours))
        yield replays
