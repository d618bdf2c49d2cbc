"""An accelerator made of CPU tensors. It cannot be unregistered, so use it in a process of its own.

Like a real one it has its own generator and autograd thread, and refuses tensors of another device.
It records each operation that would make the host wait.
"""

import traceback
from contextlib import contextmanager, nullcontext

import torch
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

import torchdrop

aten = torch.ops.aten
_MIXES_DEVICES = {aten.copy_, aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_SIZE_OR_VALUE = {aten._local_scalar_dense, aten.is_nonzero, aten.equal, aten.allclose}
_SIZE_OR_VALUE |= {aten.nonzero, aten.masked_select, aten._unique2, aten.bincount}
_generator = torch.Generator()
waits = []
"""The lines of torchdrop that have read from the device."""
copies = []
"""For each copy to the device, whether the host could go on meanwhile."""


class _Backend(backend_registration._DummyBackendModule):
    _initialized = True
    get_rng_state = staticmethod(lambda device=None: _generator.get_state())
    set_rng_state = staticmethod(lambda state, device=None: _generator.set_state(state))
    manual_seed_all = staticmethod(_generator.manual_seed)
    get_amp_supported_dtype = staticmethod(lambda: [torch.bfloat16])
    device = staticmethod(nullcontext)


backend_registration._setup_privateuseone_for_python_backend("sim", backend_module=_Backend())
DEVICE = torch.device("sim", 0)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host):
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset()}
        self = cls._make_wrapper_subclass(
            cls, host.shape, dtype=host.dtype, device=DEVICE, **layout
        )
        self.host = host
        return self

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _perform(operation, args, kwargs or {})

    def tolist(self):
        return self.cpu().tolist()


class Factories(TorchDispatchMode):
    """Catches the operations that name the device, and have no tensor on it yet."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return _perform(operation, args, kwargs or {})


@contextmanager
def _own_generator():
    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(_generator.get_state())
        yield
        _generator.set_state(torch.get_rng_state())


def _record_wait():
    frames = (f for f in reversed(traceback.extract_stack()) if f.filename != __file__)
    caller = next((frame for frame in frames if "/torch/" not in frame.filename), None)
    if caller and caller.filename.startswith(torchdrop.__path__[0]):
        waits.append(f"{caller.name}: {caller.line}")


def _perform(operation, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    kind, target = operation.overloadpacket, kwargs.get("device")
    starts_here = any(isinstance(tensor, OnDevice) for tensor in tensors)
    ends_here = starts_here if target is None else target.type == DEVICE.type
    if not (starts_here or ends_here):
        return operation(*args, **kwargs)
    strangers = [tensor for tensor in tensors if not isinstance(tensor, OnDevice) and tensor.ndim]
    if starts_here and strangers and kind not in _MIXES_DEVICES:
        raise RuntimeError(f"{operation} was given tensors on two devices")
    selects = kind is aten.index and any(tensor.dtype == torch.bool for tensor in tensors[1:])
    if kind in _SIZE_OR_VALUE or selects or not ends_here:
        _record_wait()
    if kind is aten._to_copy and not starts_here:
        copies.append(bool(kwargs.get("non_blocking")))
    host_args, host_kwargs = tree_map_only(OnDevice, lambda x: x.host, (args, kwargs))
    host_kwargs = host_kwargs | ({} if target is None else {"device": torch.device("cpu")})
    with _own_generator() if torch.Tag.nondeterministic_seeded in operation.tags else nullcontext():
        result = operation(*host_args, **host_kwargs)
    if kind is aten.copy_:
        return args[0]
    if not ends_here:
        return result
    result = tree_map_only(torch.Tensor, OnDevice, result)
    return return_and_correct_aliasing(operation, args, kwargs, result) if starts_here else result


def _allocate(size, *_, dtype=None, **__):
    return OnDevice(torch.empty(size, dtype=dtype))


def _copy(source, destination, non_blocking=False):
    getattr(destination, "host", destination).copy_(getattr(source, "host", source))
    return destination


# torch.tensor(..., device=) calls these kernels past any mode.
_kernels = torch.library.Library("aten", "IMPL", "PrivateUse1")
_kernels.impl("empty_strided", _allocate)
_kernels.impl("empty.memory_format", _allocate)
_kernels.impl("_copy_from", _copy)


def move(module):
    """As ``module.to(DEVICE)``, which cannot give a parameter another class."""
    moved = {}
    for part in module.modules():
        for name, value in part.named_parameters(recurse=False):
            if value not in moved:
                moved[value] = torch.nn.Parameter(value.detach().to(DEVICE), value.requires_grad)
            setattr(part, name, moved[value])
        for name, value in part.named_buffers(recurse=False):
            setattr(part, name, value.to(DEVICE))
    return module
