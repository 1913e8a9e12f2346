"""Methods of Mooncake's C++ engine that its library exports, and its Python module leaves out.

They are called through ctypes, and so without the GIL. A build may lack any of them.
"""

import ctypes
from typing import Any

_STRING = "RKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"
_GET_TRANSPORT = f"_ZN8mooncake14TransferEngine12getTransportE{_STRING}"
_SYNC_SEGMENT_CACHE = f"_ZN8mooncake14TransferEngine16syncSegmentCacheE{_STRING}"
_FREE_ENGINE = "_ZN8mooncake14TransferEngine10freeEngineEv"


class _String(ctypes.Structure):
    """The std::string that the symbols name, for a callee that only reads it."""

    _fields_ = (("data", ctypes.c_char_p), ("size", ctypes.c_size_t), ("unused", ctypes.c_char * 16))


class Exports:
    """`Exports` calls the methods of one started Mooncake engine that its Python module lacks."""

    def __init__(self, module: Any, native: Any) -> None:
        self._library = ctypes.CDLL(module.__file__)
        self._engine = ctypes.c_void_p(native.get_engine_ptr())

    def has_transport(self, protocol: str) -> bool | None:
        """Return whether the engine installed it. It returns None if this build does not say."""
        found = self._call(_GET_TRANSPORT, protocol)
        return None if found is None else bool(found)

    def refresh(self, session: str) -> None:
        """Fetch a peer's regions and keys again: the engine keeps those of its first contact."""
        self._call(_SYNC_SEGMENT_CACHE, session)

    def free(self) -> bool:
        """Do all that the destructor would, and say whether that was possible. No other call may follow."""
        return self._call(_FREE_ENGINE) is not None

    def _call(self, symbol: str, *texts: str) -> int | None:
        if (method := getattr(self._library, symbol, None)) is None:
            return None
        method.restype = ctypes.c_size_t
        strings = [_String(raw, len(raw)) for raw in map(str.encode, texts)]
        return int(method(self._engine, *map(ctypes.byref, strings)))
