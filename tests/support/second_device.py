"""A stand-in for a GPU. It computes on the CPU, and like CUDA it refuses to mix its tensors with the CPU's.

Its tensors claim to be on the device "meta", the only other one that every build of PyTorch knows. It cannot show
missing kernels or a lack of memory.
"""

import contextlib
import threading
import warnings
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fssl_common.runtime import devices

DEVICE, CPU = torch.device("meta"), torch.device("cpu")
_INDEXING = {torch.ops.aten.index, torch.ops.aten.index_put, torch.ops.aten.index_put_}
_ATEN = torch.ops.aten
# Their result, or its shape, depends on values that the host must fetch.
_FETCHING = {_ATEN._local_scalar_dense, _ATEN.equal, _ATEN.nonzero, _ATEN.masked_select, _ATEN._unique2}

waits = []
"""Each operation so far for which a GPU's host would have waited."""


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        shell = cls._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=DEVICE
        )
        shell.values_on_cpu = values
        return shell

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _compute(operation, args, kwargs or {})

    def tolist(self):
        waits.append("tolist")
        return self.values_on_cpu.tolist()

    def __repr__(self):
        return f"OnDevice({self.values_on_cpu})"

    def __format__(self, spec):
        return format(self.values_on_cpu, spec)


class _Generator(torch.Generator):
    device = DEVICE


_generators = {}


def _generator(device, seed):
    if device != DEVICE:
        return torch.Generator().manual_seed(seed)
    made = _Generator()
    made.manual_seed(seed)
    _generators[made._cdata] = made  # An operation gets another Python object for the same generator.
    return made


def _waits_for(operation, args, target):
    kind = operation.overloadpacket
    if kind in (_ATEN._to_copy, _ATEN.copy_):
        return isinstance(source := args[kind is _ATEN.copy_], torch.Tensor) and source.device != target
    if kind in _INDEXING and isinstance(args[0], OnDevice):
        return any(index is not None and (index.dtype == torch.bool or index.device == CPU) for index in args[1])
    return kind in _FETCHING and isinstance(args[0], OnDevice)


def _compute(operation, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    ours = {id(tensor.values_on_cpu): tensor for tensor in tensors if isinstance(tensor, OnDevice)}
    target = kwargs.get("device") or (DEVICE if ours else CPU)
    if operation is torch.ops.aten.copy_.default:
        target = args[0].device
    elif ours:
        # CUDA takes numbers from the CPU, and indices into its own tensors.
        indices = args[1] if operation.overloadpacket in _INDEXING and isinstance(args[0], OnDevice) else ()
        if any(t.ndim and not isinstance(t, OnDevice) and all(t is not index for index in indices) for t in tensors):
            raise RuntimeError(f"{operation} got tensors on two devices")
    if (generator := kwargs.get("generator")) is not None and (generator._cdata in _generators) != (target == DEVICE):
        raise RuntimeError(f"{operation} got a generator of another device")
    if _waits_for(operation, args, target):
        waits.append(str(operation))
    kwargs = kwargs | {"device": CPU} if kwargs.get("device") else kwargs
    args, kwargs = tree_map_only(OnDevice, lambda tensor: tensor.values_on_cpu, (args, kwargs))
    result = operation(*args, **kwargs)
    if target != DEVICE:
        return result
    changed = ours if operation._schema.is_mutable else {}
    return tree_map_only(torch.Tensor, lambda t: changed[id(t)] if id(t) in changed else OnDevice(t), result)


class _Mode(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return _compute(operation, args, kwargs or {})


@contextlib.contextmanager
def second_device():
    """Within it, `auto` and `cuda` stand for the stand-in, in this thread and in those that it starts."""

    def run_in_mode(thread, run=threading.Thread.run):
        with _Mode():
            run(thread)

    with (
        mock.patch.object(devices, "usable_devices", lambda name: [CPU if name == "cpu" else DEVICE]),
        mock.patch.object(devices, "generator", _generator),
        mock.patch("torch.optim.optimizer._get_fused_kernels_supported_devices", lambda: ["cpu", "meta"]),
        mock.patch.object(threading.Thread, "run", run_in_mode),
        warnings.catch_warnings(),
        _Mode(),
    ):
        warnings.filterwarnings("ignore", ".*to a meta parameter")
        yield
