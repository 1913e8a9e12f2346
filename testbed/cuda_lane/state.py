"""All that a model holds, as a tree of text, and where two such trees differ. It uses nothing of rfork's."""

import collections
import enum
import functools
import hashlib
import math
import re
import types
import weakref

import numpy
import torch
from torch import nn

_VALUES = (type(None), int, float, str, bytes, range, slice, enum.Enum, re.Pattern, torch.dtype, torch.device)
_NAMED = (type, types.BuiltinFunctionType, types.ModuleType)
# These describe the process or its options, which differ on purpose.
_NOT_THE_MODEL = (
    "vllm.config",
    "vllm.distributed",
    "transformers",
    "logging",
    "torch._",
    "torch.distributed",
)
_TORCH_BOOKKEEPING = set(vars(nn.Module())) - {"training"}
# It differs between any two loads.
_STOPWATCH = "online_quantization_time"
# What a reload notes for itself, or rebuilds alike.
BOOKKEEPING = ("weight_loader", "loaded_shard_ids", "do_torchao_reload", "name_or_path", "<memory>")


def state_of(model):
    """Each module's attributes and all that they lead to: quant methods, kernels, tensors and theirs."""
    describer = _Describer(model)
    return {name: describer.contents(module, name, ()) for module, name in describer.modules.items()}


def differences(expected, found, path=""):
    """Yields (path, expected, found). What only one side has counts once, whatever it holds."""
    if isinstance(expected, dict) and isinstance(found, dict):
        for name in sorted(expected.keys() | found.keys()):
            sides = expected.get(name, "missing"), found.get(name, "missing")
            yield from differences(*sides, f"{path}.{name}" if path else name)
    elif expected != found:
        yield path, *(side["<class>"] if isinstance(side, dict) else side for side in (expected, found))


class _Describer:
    def __init__(self, model):
        self.modules = {module: name or "<model>" for name, module in model.named_modules()}
        # A storage is named after the first tensor seen in it. Holding it keeps its address from being reused.
        self._storages = {}
        for name, tensor in sorted([*model.named_parameters(), *model.named_buffers()], key=lambda p: p[0]):
            self._storage_name(tensor, name)

    def describe(self, value, path, holders):
        if isinstance(value, _VALUES):
            return repr(value)
        if isinstance(value, _NAMED):
            return getattr(value, "__qualname__", value.__name__)
        if isinstance(value, nn.Module) and value in self.modules:
            return f"the module {self.modules[value]}"
        if id(value) in holders or type(value).__module__.startswith(_NOT_THE_MODEL):
            return type(value).__name__
        return self.contents(value, path, holders)

    def contents(self, value, path, holders):
        tree = {"<class>": type(value).__name__}
        if isinstance(value, torch.Tensor):
            tree |= _tensor(value) | {"<memory>": self._storage_name(value, path)}
        elif isinstance(value, numpy.ndarray):
            tree |= {"<shape>": f"{value.dtype} {value.shape}", "<values>": _digest(value.tobytes())}
        for name, member in sorted(_members(value).items(), key=lambda pair: str(pair[0])):
            tree[str(name)] = self.describe(member, f"{path}.{name}", (*holders, id(value)))
        return tree

    def _storage_name(self, tensor, path):
        storage = tensor.untyped_storage()
        return self._storages.setdefault(storage._cdata, (path, storage))[0]


def _members(value):
    if isinstance(value, dict | weakref.WeakValueDictionary):
        return value
    if isinstance(value, list | tuple | collections.deque):
        return dict(enumerate(value))
    if isinstance(value, set | frozenset):
        return dict(enumerate(sorted(value, key=str)))
    if isinstance(value, weakref.ref):
        return {"<target>": value()}
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if isinstance(value, types.MethodType):
        return {"<name>": value.__qualname__, "<self>": value.__self__}
    if isinstance(value, types.FunctionType):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        return {"<name>": value.__qualname__} | {name: cell.cell_contents for name, cell in cells}
    slots = [name for base in type(value).__mro__ for name in vars(base).get("__slots__", ())]
    members = {name: getattr(value, name, None) for name in slots} | getattr(value, "__dict__", {})
    members.pop(_STOPWATCH, None)
    if "_ckpt" in members:
        # Direct reload notes a tensor's owner, layout, loader attributes and address. It needs that much room.
        *note, _ = members["_ckpt"]
        shape, _, dtype, _ = note[1]
        members["_ckpt"] = (*note, value.untyped_storage().nbytes() >= math.prod(shape) * dtype.itemsize)
    if isinstance(value, nn.Module):
        members = {name: member for name, member in members.items() if name not in _TORCH_BOOKKEEPING}
        members |= value._parameters | value._buffers | value._modules
    return members


def _tensor(tensor):
    values = "on the meta device"
    if not tensor.is_meta:
        dense = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.data.flatten())
        values = _digest(dense.view(torch.uint8).numpy())
    # The stride of a dimension of one element addresses nothing.
    strides = [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]
    shape = f"{tensor.dtype} {list(tensor.shape)} by {strides} from {tensor.storage_offset()}"
    return {"<shape>": shape, "<values>": values}


def _digest(data):
    return hashlib.sha256(data).hexdigest()[:12]
