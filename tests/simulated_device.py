"""A second device with no GPU: torch's PrivateUse1 backend, whose memory and kernels are the CPU's.

Its tensors are plain `torch.Tensor`s. As on a GPU, an operator raises if it is also given a CPU tensor.
`register()` cannot be undone, so call it in a process of its own.
"""

import functools
import sys
import traceback
from dataclasses import dataclass, field
from pathlib import Path

import torch
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.utils import backend_registration

NAME = "simulated"
OUTSIDE = "no line of the library"
IS_POSSIBLE = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")

aten = torch.ops.aten
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
#: These only describe memory, so the CPU's kernels serve any device.
_VIEWS = {"view", "as_strided", "_reshape_alias", "unfold", "set_.source_Storage_storage_offset"}
#: These are composites, but each backend must bring its own.
_ALSO_KERNELS = {"convolution", "convolution_backward", "copy_"}
#: The host needs a value, or a size that depends on values, or an error flag.
_READS = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "repeat_interleave"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive", "_linalg_svd", "_linalg_eigh"),
}
_INDEXING = {"index", "_index_put_impl_"}


@dataclass
class Log:
    """Each entry says which line of the library, if any, was running."""

    reads: list[str] = field(default_factory=list)
    #: Copies from the host without `non_blocking`, for which CUDA waits too.
    uploads: list[str] = field(default_factory=list)
    #: These two leave out what `portable` wraps, which MPS would hand to the CPU.
    operators: dict[str, str] = field(default_factory=dict)
    float64: set[str] = field(default_factory=set)


log = Log()
_generator = torch.Generator()


class _Backend:
    """What `torch.cuda` is to CUDA. It has a generator of its own, which seeding the CPU's does not reach."""

    is_available = is_initialized = staticmethod(lambda: True)
    _is_in_bad_fork = staticmethod(lambda: False)
    current_device = staticmethod(lambda: 0)
    device_count = staticmethod(lambda: 1)
    manual_seed = manual_seed_all = staticmethod(lambda seed: _generator.manual_seed(seed))
    get_rng_state = staticmethod(lambda device=None: _generator.get_state())
    set_rng_state = staticmethod(lambda state, device=None: _generator.set_state(state))
    get_amp_supported_dtype = staticmethod(lambda: [torch.float16, torch.bfloat16])


class SimulatedAccelerator(Accelerator):
    name = staticmethod(lambda: NAME)
    is_available = staticmethod(lambda: True)
    auto_device_count = staticmethod(lambda: 1)
    parse_devices = staticmethod(lambda devices: 1)
    get_parallel_devices = staticmethod(lambda devices: [torch.device(NAME, 0)])

    def setup_device(self, device):
        pass

    def teardown(self):
        pass


def trainer_options():
    return {"accelerator": SimulatedAccelerator(), "strategy": SingleDeviceStrategy(torch.device(NAME, 0))}


@functools.cache
def register():
    """Gives the device a kernel wherever the CPU has one of its own. Composites split up as on any accelerator."""
    backend_registration._setup_privateuseone_for_python_backend(NAME, _Backend())
    # Handing each backward pass to a thread of the device's would only be slower.
    torch.autograd.set_multithreading_enabled(False)
    _teach_storages()
    library = torch.library.Library("aten", "IMPL")
    for qualified in torch._C._dispatch_get_all_op_names():
        space, _, name = qualified.partition("::")
        if space == "aten" and (
            name in _ALSO_KERNELS or torch._C._dispatch_has_kernel_for_dispatch_key(qualified, "CPU")
        ):
            library.impl(name, functools.partial(_view if name in _VIEWS else _kernel, name), "PrivateUse1")
    # Autocast can be switched on, but casts nothing.
    autocast = torch.library.Library("_", "IMPL")
    autocast.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    return library, autocast


def _teach_storages():
    """`torch.save` and `deepcopy` copy whole storages, for which a backend in Python has no allocator."""
    storage, cpu, clone = torch.UntypedStorage, torch.UntypedStorage.cpu, torch.UntypedStorage.clone
    storage.cpu = lambda self: clone(self.memory) if self.device.type == NAME else cpu(self)
    storage.clone = lambda self: _lend(clone(self.memory)) if self.device.type == NAME else clone(self)


@functools.cache
def _operator(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def _view(name, *args, **kwargs):
    return _operator(name).redispatch(_CPU, *args, **kwargs)


def _kernel(name, *args, **kwargs):
    family, twins, strangers = name.partition(".")[0], {}, []

    def on_host(value):
        if isinstance(value, list | tuple):
            return [on_host(item) for item in value]
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if isinstance(value, torch.Tensor) and not value.is_cpu:
            memory, layout = value.untyped_storage().memory, (value.storage_offset(), value.shape, value.stride())
            twin = torch.empty(0, dtype=value.dtype).set_(memory, *layout)
            twins[id(twin)] = twin, value
            return twin
        if isinstance(value, torch.Tensor) and value.ndim:
            strangers.append(value)
        return value

    def on_device(value):
        if isinstance(value, list | tuple):
            return type(value)([on_device(item) for item in value])
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) in twins:
            return twins[id(value)][1]
        if family == "copy_":
            return value
        return _adopt(torch._C._acc.create_empty_tensor((0,), value.dtype), value)

    host_args, host_kwargs = on_host(args), {key: on_host(value) for key, value in kwargs.items()}
    _check_devices(family, args, strangers)
    if name not in log.operators and not _is_in_a_detour():
        log.operators[name] = _where()
    if _reads(family, args):
        log.reads.append(f"{family} at {_where()}")
    elif family == "copy_" and args[1].is_cpu and not any(args[2:]):
        log.uploads.append(_where())
    operator = _operator(name)
    if any(argument.name == "generator" for argument in operator._schema.arguments):
        host_kwargs["generator"] = _generator
    try:
        result = operator(*host_args, **host_kwargs)
    except RuntimeError as error:
        if "Expected a value of type 'Tensor'" not in str(error):
            raise
        # The dispatcher has unwrapped a number, which only another overload takes.
        result = operator.overloadpacket(*host_args, **host_kwargs)
    if isinstance(result, torch.Tensor) and result.dtype == torch.float64 and not _is_in_a_detour():
        log.float64.add(_where())
    if operator._schema.is_mutable:
        for twin, tensor in twins.values():
            if twin.shape != tensor.shape or twin.data_ptr() != tensor.data_ptr():
                _adopt(tensor, twin)
    return on_device(result)


def _check_devices(family, args, strangers):
    """As on CUDA, a CPU tensor may be a scalar, an index, or one end of a copy; but not what is written or indexed."""
    if family == "copy_":
        return
    is_first = bool(args) and isinstance(args[0], torch.Tensor) and args[0].is_cpu
    if family in _INDEXING:
        strangers = [x for x in strangers if not any(x is index for index in args[1])]
    if family in ("cat", "stack"):
        strangers = [x for x in args[0] if x.is_cpu]
    if strangers or (is_first and family.endswith("_")):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {family} got {NAME} and cpu.")


def _reads(family, args):
    if family == "copy_":
        return args[0].is_cpu
    if family in _INDEXING:
        return any(x is not None and not x.is_cpu and x.dtype == torch.bool for x in args[1])
    return family in _READS


def _adopt(tensor, host):
    layout = host.storage_offset(), host.shape, host.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(_CPU, tensor, _lend(host.untyped_storage()), *layout)


def _lend(memory):
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), torch.device(NAME, 0), memory.nbytes())
    storage.memory = memory
    return storage


def _is_in_a_detour():
    """Inside a function that `portable` wraps, while that takes this device for one which needs no detour."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name == "anywhere")
    return any(NAME not in frame.f_globals["LIMITED"] for frame in frames)


def _where():
    for frame, line in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__", "").startswith("lightning_ctc."):
            return f"{Path(frame.f_code.co_filename).name}:{line}"
    return OUTSIDE
