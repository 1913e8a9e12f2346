"""Reading memory that its owner may free at any moment, as `Tensor.share_memory_` does.

The kernel answers a bad address with an error. So a plain socket is safe, but OpenSSL would crash the process.
"""

import ctypes
import errno
import os

import numpy as np

_Range = ctypes.c_size_t * 2
_read_process = ctypes.CDLL(None, use_errno=True).process_vm_readv
_read_process.argtypes = (ctypes.c_int, _Range, ctypes.c_ulong, _Range, ctypes.c_ulong, ctypes.c_ulong)
_read_process.restype = ctypes.c_ssize_t


def guarded_copy(view: memoryview) -> memoryview:
    """A copy, which the kernel makes, of as many of the first bytes as are mapped. Raises OSError if none is."""
    copy = memoryview(bytearray(len(view)))
    count = _read_process(os.getpid(), _range_of(copy), 1, _range_of(view), 1, 0)
    if count >= 0:
        return copy[:count]
    if ctypes.get_errno() == errno.EFAULT:
        raise OSError(errno.EFAULT, "the memory has been freed")
    return _copy_through_file(view)  # A sandbox forbids that call.


def _range_of(view: memoryview) -> ctypes.Array[ctypes.c_size_t]:
    return _Range(np.frombuffer(view, np.uint8).ctypes.data, len(view))


def _copy_through_file(view: memoryview) -> memoryview:
    file = os.memfd_create("rfork-copy")
    try:
        return memoryview(os.pread(file, os.write(file, view), 0))
    finally:
        os.close(file)
