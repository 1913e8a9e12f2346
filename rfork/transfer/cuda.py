"""Device memory by address, through the CUDA driver.

Readers arrive while vLLM captures CUDA graphs. So a copy runs in relaxed capture mode, on a non-blocking
stream, through pinned buffers made beforehand, and allocates nothing.
"""

import ctypes
import functools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p

from rfork.errors import Reason
from rfork.transfer.types import TransferError

_CAPTURE_MODE_RELAXED = 2
_STREAM_NON_BLOCKING = 1
_HOST_ALLOC_PORTABLE = 1
_EVENT_BLOCKING_SYNC = 1
_EVENT_DISABLE_TIMING = 2

_SIGNATURES = {
    "cuInit": (c_uint,),
    "cuGetErrorName": (c_int, POINTER(c_char_p)),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDevicePrimaryCtxRetain": (POINTER(c_void_p), c_int),
    "cuCtxPushCurrent_v2": (c_void_p,),
    "cuCtxPopCurrent_v2": (POINTER(c_void_p),),
    "cuThreadExchangeStreamCaptureMode": (POINTER(c_int),),
    "cuStreamCreate": (POINTER(c_void_p), c_uint),
    "cuEventCreate": (POINTER(c_void_p), c_uint),
    "cuEventRecord": (c_void_p, c_void_p),
    "cuEventQuery": (c_void_p,),
    "cuEventSynchronize": (c_void_p,),
    "cuMemHostAlloc": (POINTER(c_void_p), c_size_t, c_uint),
    "cuMemGetAddressRange_v2": (POINTER(c_uint64), POINTER(c_size_t), c_uint64),
    "cuMemcpyDtoHAsync_v2": (c_void_p, c_uint64, c_size_t, c_void_p),
    "cuMemcpyHtoDAsync_v2": (c_uint64, c_void_p, c_size_t, c_void_p),
}
# These do not wait for the device, so they keep the GIL: a busy thread gives it back only after 5 ms.
_QUICK_CALLS = frozenset(
    {
        "cuCtxPushCurrent_v2",
        "cuCtxPopCurrent_v2",
        "cuThreadExchangeStreamCaptureMode",
        "cuEventRecord",
        "cuEventQuery",
        "cuMemcpyDtoHAsync_v2",
        "cuMemcpyHtoDAsync_v2",
    }
)


@functools.cache
def _driver(keeps_gil: bool = False) -> ctypes.CDLL:
    try:
        driver = (ctypes.PyDLL if keeps_gil else ctypes.CDLL)("libcuda.so.1")
    except OSError as error:
        raise TransferError(f"VRAM needs the CUDA driver: {error}", Reason.TRANSPORT_UNAVAILABLE) from error
    for name, arguments in _SIGNATURES.items():
        getattr(driver, name).argtypes = arguments
    return driver


def _call(name: str, *arguments: object) -> None:
    if code := getattr(_driver(name in _QUICK_CALLS), name)(*arguments):
        text = c_char_p()
        _driver().cuGetErrorName(code, byref(text))
        raise TransferError(f"{name} failed: {(text.value or b'').decode() or code}")


@functools.cache
def _primary_context(device: int) -> c_void_p:
    """The context that torch uses, so no second one takes device memory."""
    handle, context = c_int(), c_void_p()
    _call("cuInit", 0)
    _call("cuDeviceGet", byref(handle), device)
    _call("cuDevicePrimaryCtxRetain", byref(context), handle)
    return context


@contextmanager
def on_device(device: int) -> Iterator[None]:
    """Make the device's primary context current on this thread, with a relaxed stream-capture mode."""
    _call("cuCtxPushCurrent_v2", _primary_context(device))
    mode = c_int(_CAPTURE_MODE_RELAXED)
    _call("cuThreadExchangeStreamCaptureMode", byref(mode))
    try:
        yield
    finally:
        _call("cuThreadExchangeStreamCaptureMode", byref(mode))
        _call("cuCtxPopCurrent_v2", byref(c_void_p()))


def allocation_at(address: int) -> tuple[int, int]:
    """Return the start and size of the driver's allocation that holds `address`. Call it inside `on_device`."""
    base, size = c_uint64(), c_size_t()
    _call("cuMemGetAddressRange_v2", byref(base), byref(size), address)
    return base.value, size.value


def allocate_pinned(nbytes: int, device: int) -> int:
    """Allocate page-locked host memory, and return its address.

    It lasts as long as the process: freeing it stalls the device.
    """
    block = c_void_p()
    with on_device(device):
        _call("cuMemHostAlloc", byref(block), nbytes, _HOST_ALLOC_PORTABLE)
    return block.value or 0


class CudaEvent:
    """`CudaEvent` marks the end of some copies."""

    def __init__(self, device: int) -> None:
        self._device = device
        self.handle = c_void_p()
        with on_device(device):
            _call("cuEventCreate", byref(self.handle), _EVENT_BLOCKING_SYNC | _EVENT_DISABLE_TIMING)

    def wait(self) -> None:
        """Sleep until they have ended. If they have already, this thread keeps the GIL."""
        with on_device(self._device):
            if _driver(True).cuEventQuery(self.handle):
                _call("cuEventSynchronize", self.handle)


class CopyStream:
    """`CopyStream` is a queue of copies in one direction between a device and pinned memory."""

    def __init__(self, device: int, *, to_device: bool) -> None:
        self._device = device
        self._function = "cuMemcpyHtoDAsync_v2" if to_device else "cuMemcpyDtoHAsync_v2"
        self._handle = c_void_p()
        with on_device(device):
            _call("cuStreamCreate", byref(self._handle), _STREAM_NON_BLOCKING)

    def enqueue(self, copies: Iterable[tuple[int, int, int]], done: CudaEvent) -> None:
        """Start each (target, source, length). Wait for `done` even if this raises: some may have begun."""
        with on_device(self._device):
            try:
                for target, source, length in copies:
                    _call(self._function, target, source, length, self._handle)
            finally:
                _call("cuEventRecord", done.handle, self._handle)
