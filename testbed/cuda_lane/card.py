"""A stand-in card: torch and vLLM see a CUDA device, whose memory is the host's. rfork is not patched."""

import contextlib
import importlib.machinery
import re
import sys
import types
from pathlib import Path
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext

from testbed.cuda_lane import ops

NAMES = {80: "NVIDIA A100-SXM4-80GB", 90: "NVIDIA H100 80GB HBM3", 100: "NVIDIA B200"}
MEMORY = 80 << 30
EXTENSIONS = (
    "vllm._C",
    "vllm._C_stable_libtorch",
    "vllm._flashmla_C",
    "vllm._flashmla_extension_C",
    "vllm.vllm_flash_attn._vllm_fa2_C",
    "vllm.vllm_flash_attn._vllm_fa3_C",
)
SCHEMA = re.compile(rb"\0(([\w.]+)\([ -~]*\) *-> *[ -~]+)(?=\0)")
# Its ops last as long as it does.
_LIBRARY = torch.library.Library("_C", "FRAGMENT")


def plug_in(wheel: Path, capability: int):
    """Call before vLLM is imported: it asks about the card on import, and keeps the answers."""
    major, minor = divmod(capability, 10)
    _show_to_torch(NAMES[capability], major, minor)
    _declare_ops(wheel)
    for name in EXTENSIONS:
        _add_module(name, {})
    _add_module("deep_gemm", ops.deep_gemm(capability))
    _show_to_vllm(NAMES[capability], major, minor)


def _add_module(name, contents):
    sys.modules[name] = types.ModuleType(name)
    vars(sys.modules[name]).update(contents, __spec__=importlib.machinery.ModuleSpec(name, None))


def _host_for_cuda(value):
    if isinstance(value, str | torch.device) and str(value).startswith("cuda"):
        return torch.device("cpu")
    return value


class _HostForCuda(TorchFunctionMode):
    def __torch_function__(self, function, _types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function is torch.Tensor.cuda:
            return args[0]
        if function is torch.Tensor.to:
            # Leaving a card always makes a copy.
            if "cpu" in [value for value in (*args, *kwargs.values()) if isinstance(value, str)]:
                kwargs["copy"] = True
            args = [_host_for_cuda(value) for value in args]
        return function(*args, **{name: _host_for_cuda(value) for name, value in kwargs.items()})


class _Unused:
    """A stream or an event. Models make them when they are built, and use them only when they run."""

    def __init__(self, *args, **kwargs):
        pass


def _show_to_torch(name, major, minor):
    _HostForCuda().__enter__()
    set_default_device = DeviceContext.__init__
    DeviceContext.__init__ = lambda self, device: set_default_device(self, _host_for_cuda(device))
    # This makes `torch.empty` fill its memory, so what nothing writes is equal in all processes.
    torch.use_deterministic_algorithms(True, warn_only=True)
    properties = types.SimpleNamespace(
        name=name,
        major=major,
        minor=minor,
        total_memory=MEMORY,
        multi_processor_count=ops.MULTIPROCESSORS,
        is_integrated=0,
    )
    torch.cuda.get_device_properties = lambda device=None: properties
    torch.cuda.get_device_capability = lambda device=None: (major, minor)
    torch.cuda.current_device = lambda: torch.device("cpu")
    torch.cuda.Stream = torch.cuda.Event = _Unused
    torch.accelerator.empty_cache = torch.accelerator.synchronize = lambda: None
    torch.accelerator.max_memory_allocated = lambda device=None: 0


def _declare_ops(wheel):
    """The wheel's library needs a driver to load, but the schemas of its ops are in it as text."""
    for library in wheel.glob("vllm/_C*.so"):
        for schema, name in SCHEMA.findall(library.read_bytes()):
            _LIBRARY.define(schema.decode())
            if name.decode() in ops.COMPILED:
                _LIBRARY.impl(name.decode(), ops.COMPILED[name.decode()], "CompositeExplicitAutograd")


def _show_to_vllm(name, major, minor):
    import vllm.platforms
    from vllm.platforms.cuda import CudaPlatformBase
    from vllm.platforms.interface import DeviceCapability

    class Platform(CudaPlatformBase):
        dispatch_key, dist_backend = "CPU", "gloo"
        device_count = classmethod(lambda cls: 1)
        get_device_capability = classmethod(lambda cls, device_id=0: DeviceCapability(major, minor))
        get_device_name = classmethod(lambda cls, device_id=0: name)
        get_device_total_memory = classmethod(lambda cls, device_id=0: MEMORY)
        is_pin_memory_available = classmethod(lambda cls: False)

    vllm.platforms._current_platform = Platform()

    from vllm.model_executor.model_loader import utils

    # It would take every parameter for an offloaded one and copy it. On a card it finds none.
    mock.patch.object(
        utils, "device_loading_context", lambda module, _: contextlib.nullcontext(module)
    ).start()
