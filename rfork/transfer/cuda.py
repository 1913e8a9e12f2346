"""Device memory by address, through the CUDA driver.

Readers arrive while vLLM captures CUDA graphs. So a copy runs in relaxed capture mode, on a non-blocking
stream, through pinned buffers made beforehand, and allocates nothing.
"""

import ctypes
import functools
import queue
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p

from rfork.errors import Reason
from rfork.transfer.types import TransferError

BUFFER_BYTES = 1 << 20
_BUFFERS = 64
_CAPTURE_MODE_RELAXED = 2
_STREAM_NON_BLOCKING = 1
_HOST_ALLOC_PORTABLE = 1

_SIGNATURES = {
    "cuInit": (c_uint,),
    "cuGetErrorName": (c_int, POINTER(c_char_p)),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDevicePrimaryCtxRetain": (POINTER(c_void_p), c_int),
    "cuCtxPushCurrent_v2": (c_void_p,),
    "cuCtxPopCurrent_v2": (POINTER(c_void_p),),
    "cuThreadExchangeStreamCaptureMode": (POINTER(c_int),),
    "cuStreamCreate": (POINTER(c_void_p), c_uint),
    "cuStreamSynchronize": (c_void_p,),
    "cuMemHostAlloc": (POINTER(c_void_p), c_size_t, c_uint),
    "cuMemGetAddressRange_v2": (POINTER(c_uint64), POINTER(c_size_t), c_uint64),
    "cuMemcpyDtoHAsync_v2": (c_void_p, c_uint64, c_size_t, c_void_p),
    "cuMemcpyHtoDAsync_v2": (c_uint64, c_void_p, c_size_t, c_void_p),
}


@functools.cache
def _driver() -> ctypes.CDLL:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise TransferError(f"VRAM needs the CUDA driver: {error}", Reason.TRANSPORT_UNAVAILABLE) from error
    for name, arguments in _SIGNATURES.items():
        getattr(driver, name).argtypes = arguments
    return driver


def _call(name: str, *arguments: object) -> None:
    if code := getattr(_driver(), name)(*arguments):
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


def allocation_base(address: int, device: int) -> int:
    """Where the driver's allocation that holds `address` starts."""
    base = c_uint64()
    with on_device(device):
        _call("cuMemGetAddressRange_v2", byref(base), byref(c_size_t()), address)
    return base.value


class Staging:
    """One device's pinned buffers. They last as long as the process: freeing them would stall the device."""

    def __init__(self, device: int) -> None:
        self._device = device
        self._stream = c_void_p()
        block = c_void_p()
        with on_device(device):
            _call("cuStreamCreate", byref(self._stream), _STREAM_NON_BLOCKING)
            _call("cuMemHostAlloc", byref(block), _BUFFERS * BUFFER_BYTES, _HOST_ALLOC_PORTABLE)
        self._free: queue.SimpleQueue[int] = queue.SimpleQueue()
        for index in range(_BUFFERS):
            self._free.put((block.value or 0) + index * BUFFER_BYTES)

    @contextmanager
    def buffer(self, timeout: float) -> Iterator[int]:
        """Borrow the address of BUFFER_BYTES of pinned memory."""
        try:
            address = self._free.get(timeout=timeout)
        except queue.Empty:
            raise TransferError(f"no pinned buffer came free within {timeout:g} s", Reason.STALLED) from None
        try:
            yield address
        finally:
            self._free.put(address)

    def download(self, host_address: int, device_address: int, length: int) -> None:
        """Copy from the device into a pinned buffer."""
        self._copy("cuMemcpyDtoHAsync_v2", host_address, device_address, length)

    def upload(self, device_address: int, host_address: int, length: int) -> None:
        """Copy from a pinned buffer to the device."""
        self._copy("cuMemcpyHtoDAsync_v2", device_address, host_address, length)

    def _copy(self, function: str, target: int, source: int, length: int) -> None:
        with on_device(self._device):
            _call(function, target, source, length, self._stream)
            _call("cuStreamSynchronize", self._stream)


_stagings: dict[int, Staging] = {}
_stagings_lock = threading.Lock()


def prepare_staging(device: int) -> None:
    """Allocate the device's pinned buffers, unless it has them."""
    with _stagings_lock:
        if device not in _stagings:
            _stagings[device] = Staging(device)


def staging(device: int) -> Staging:
    """The pinned buffers that `prepare_staging` made for the device."""
    if device not in _stagings:
        raise TransferError(f"no memory is registered on CUDA device {device}")
    return _stagings[device]
