"""A pretend GPU: torch's private-use device, with tensors that keep their data on the CPU.

Like CUDA it refuses mixed devices, a CPU generator and `.numpy()`, and has autocast. Like Apple's `mps` it refuses
float64. It runs the CPU's kernels on the CPU's random numbers, so in fp32 it gives the CPU's results.

`install()` cannot be undone, so call it in a process of its own.
"""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils import backend_registration

aten = torch.ops.aten

if not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"):
    pytest.skip("this torch cannot register a device from Python", allow_module_level=True)

NAME = "cuda_pretend"  # common.batches goes by the prefix, so its paths for CUDA run too
DEVICE = f"{NAME}:0"


class State:
    has_float64 = False
    free_memory = 2**30
    memory_queries = 0
    operations = 0


class PretendTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        if held.dtype == torch.float64 and not State.has_float64:
            raise TypeError("the pretend GPU has no float64, as mps has none")
        layout = dict(strides=held.stride(), storage_offset=held.storage_offset(), dtype=held.dtype)
        tensor = torch.Tensor._make_wrapper_subclass(cls, held.shape, device=DEVICE, **layout)
        tensor.held = held
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _run(operation, *args, **kwargs or {})

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(f"can't convert {DEVICE} device type tensor to numpy. Use Tensor.cpu() first.")
        return self.detach().cpu().numpy()

    def tolist(self):
        return self.held.tolist()

    def __format__(self, spec):
        return format(self.held, spec)

    def __repr__(self):
        return f"{self.held} on {DEVICE}"

    def __deepcopy__(self, memo):
        clone = self.detach().clone().requires_grad_(self.requires_grad)
        vars(clone).update({name: copy.copy(value) for name, value in vars(self).items() if name != "held"})
        return clone

    def __reduce_ex__(self, protocol):
        raise TypeError(f"a tensor on {DEVICE} was saved, and would not open on a machine without that device")

    # With these two, Module.to keeps each parameter's identity, as it does for a real GPU.

    def __tensor_flatten__(self):
        return ["held"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return PretendTensor(inner["held"])


# ---- Operations ------------------------------------------------------------------------------------------------------

_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


def _map(function, value):
    if isinstance(value, list | tuple):
        return type(value)(_map(function, item) for item in value)
    return function(value) if isinstance(value, torch.Tensor) else value


def _tensors(*values):
    found = []
    _map(found.append, values)
    return found


def _check_devices(operation, args, kwargs):
    """CUDA's rules. A CPU tensor may be copied, may index, or may be a single number that is only read."""
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{operation} expected a generator on {DEVICE}, but found one on the cpu")
    if operation is aten.copy_.default:
        return
    if operation.overloadpacket in _INDEXING:
        if not isinstance(args[0], PretendTensor):
            raise RuntimeError(f"{operation} expected the same device: {DEVICE} cannot index a tensor on the cpu")
        args = args[0], *args[2:]
    on_cpu = [tensor for tensor in _tensors(args, *kwargs.values()) if not isinstance(tensor, PretendTensor)]
    if not on_cpu:
        return
    written = _tensors(kwargs.get("out"), args[0] if operation.overloadpacket.__name__.endswith("_") else None)
    joins = operation.overloadpacket in (aten.stack, aten.cat)
    if joins or any(tensor.ndim for tensor in on_cpu) or not all(isinstance(t, PretendTensor) for t in written):
        raise RuntimeError(f"{operation} expected the same device, but found {DEVICE} and cpu")


def _run(operation, *args, **kwargs):
    """Run the CPU's kernel on the data that the tensors hold."""
    State.operations += 1
    _check_devices(operation, args, kwargs)
    given = {}

    def unwrap(tensor):
        held = getattr(tensor, "held", tensor)
        given[id(held)] = tensor
        return held

    def wrap(held):
        if not (operation._schema.is_mutable and id(held) in given):
            return PretendTensor(held)
        tensor = given[id(held)]
        if (tensor.shape, tensor.stride()) != (held.shape, held.stride()):  # resized or transposed in place
            _set_layout(tensor, held)
        return tensor

    target = kwargs.get("device")
    kwargs = {name: _map(unwrap, value) for name, value in kwargs.items()}
    if target is not None:
        kwargs["device"] = torch.device("cpu")
    result = operation(*_map(unwrap, args), **kwargs)
    return result if target is not None and target.type == "cpu" else _map(wrap, result)


def _set_layout(tensor, held):
    with torch.utils._mode_utils.no_dispatch():
        aten.set_.source_Storage_storage_offset.redispatch(
            torch._C.DispatchKeySet(torch._C.DispatchKey.Meta),
            tensor,
            PretendTensor(held).untyped_storage(),
            held.storage_offset(),
            held.shape,
            held.stride(),
        )


def _copy_from(source, target, non_blocking=False):
    getattr(target, "held", target).copy_(getattr(source, "held", source))
    return target


# ---- Autocast: the part of CUDA's lists that networks like ours meet -------------------------------------------------

_IN_16_BITS = "conv2d conv_transpose2d.input linear matmul mm bmm addmm baddbmm einsum".split()
_IN_32_BITS = """
exp log log1p pow.Tensor_Scalar softplus softmax.int log_softmax.int logsumexp sum sum.dim_IntList layer_norm
group_norm mse_loss l1_loss nll_loss binary_cross_entropy_with_logits cosine_similarity
""".split()


def _autocast(name, *args, **kwargs):
    dtype = torch.get_autocast_dtype(NAME) if name in _IN_16_BITS else torch.float32
    packet, _, overload = name.partition(".")

    def cast(tensor):
        return tensor.to(dtype) if tensor.is_floating_point() and tensor.dtype != torch.float64 else tensor

    with torch.autocast(NAME, enabled=False):
        return getattr(getattr(aten, packet), overload or "default")(*_map(cast, args), **kwargs)


# ---- Registration ----------------------------------------------------------------------------------------------------


class _Backend(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)


def _memory():
    State.memory_queries += 1
    return State.free_memory, 2**30


_LIBRARIES = []  # a library's kernels last only as long as it does


def install():
    backend_registration._setup_privateuseone_for_python_backend(NAME, _Backend())
    torch.autograd.set_multithreading_enabled(False)
    kernels, fallbacks = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _LIBRARIES.extend([kernels, fallbacks])

    # These get no tensor to dispatch on, or are called by torch.tensor with subclasses switched off.
    for factory in (aten.empty.memory_format, aten.empty_strided.default, aten.arange.start_step, aten.eye.m):
        kernels.impl(factory, partial(_run, factory), "PrivateUse1")
    kernels.impl("_copy_from", _copy_from, "PrivateUse1")

    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in (*_IN_16_BITS, *_IN_32_BITS):
        kernels.impl(name, partial(_autocast, name), "AutocastPrivateUse1")

    torch.Tensor.pin_memory = torch.Tensor.clone
    torch.cuda.mem_get_info = _memory

    # These use float64 inside torch, where the choice is torch's and not ours.
    with_float64 = mock.patch.object(State, "has_float64", True)
    torch.amp.GradScaler.unscale_ = with_float64(torch.amp.GradScaler.unscale_)
    torch.Tensor.quantile = with_float64(torch.Tensor.quantile)
