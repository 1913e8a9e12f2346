"""Observing which files a model's own code reads while it is built or loaded.

Python's audit events show each file that is opened from Python. Native code raises no such event, so the
paths that the model's code holds or passes on, and the files that its native calls map, count as well.
"""

import functools
import os
import stat
import sys
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath
from types import CodeType, FrameType
from typing import Any

from torch import Tensor

from rfork.checkpoint.selection import WEIGHT_SUFFIXES
from rfork.weights.model_code import is_engine_model_code, package_of

# What these open is their own: modules, the checkpoint, and the Hub client's tokens, locks and records.
_OTHER_READERS = (
    "importlib.",
    "linecache",
    "rfork.",
    "huggingface_hub.",
    "vllm.model_executor.model_loader.",
    "sglang.srt.model_loader.",
)
_NOT_DATA = ("/proc/", "/sys/", "/dev/null", "/usr/lib/", "/usr/share/zoneinfo/", "/etc/ssl/")
_LIBRARIES = ("site-packages", "dist-packages")
_LONGEST_PATH = 4096
# Listing the mappings takes milliseconds, which is too long for each tensor of a large model.
_LOOKS_AT_MAPPINGS = 2

_watching: list["_Watcher"] = []


class FileReads:
    """This class collects the files that model code reads while it is being watched."""

    def __init__(self) -> None:
        self.paths: list[Path] = []
        """In order. Source code and the files of installed libraries are left out."""
        self.weight_files: list[str] = []
        """The names of files of weights that it has read or looked for, whether or not they exist."""

    @contextmanager
    def watching(self, packages: Collection[str]) -> Iterator[None]:
        """Watch the code of the engine's models, and all that is in `packages`."""
        _add_audit_hook()
        watcher, profiler = _Watcher(packages), sys.getprofile()
        _watching.append(watcher)
        sys.setprofile(watcher.on_call)
        try:
            yield
        finally:
            sys.setprofile(profiler if callable(profiler) else None)
            _watching.remove(watcher)
        paths = dict.fromkeys(Path(name).resolve() for name in watcher.names if _is_regular(name))
        self.paths += filter(_is_data, paths)
        self.weight_files += (name for name in watcher.names if name.endswith(WEIGHT_SUFFIXES))


class _Watcher:
    """Collects the names of what may be files. It runs at every call, so it does little."""

    def __init__(self, packages: Collection[str]) -> None:
        self.names: dict[str, None] = {}
        self._is_watched = functools.cache(
            lambda module: is_engine_model_code(module) or package_of(module) in packages
        )
        self._mapped = _mapped_files()
        self._fruitless = Counter[tuple[CodeType, int]]()
        """For each native call in the model's code, how often in a row it has mapped no file."""

    def on_call(self, frame: FrameType, event: str, function: object) -> None:
        if event == "call":
            if (caller := frame.f_back) and self._is_watched(_module_of(caller)):
                self._note_paths_held_by(frame)
        elif event == "c_return" and self._is_watched(_module_of(frame)) and _may_read_files(function):
            self._note_paths_held_by(frame)
            if self._fruitless[site := (frame.f_code, frame.f_lasti)] < _LOOKS_AT_MAPPINGS:
                before, self._mapped = self._mapped, _mapped_files()
                self.names.update(dict.fromkeys(new := sorted(self._mapped - before)))
                self._fruitless[site] = 0 if new else self._fruitless[site] + 1

    def on_open(self, path: object, flags: int) -> None:
        if not isinstance(path, str | bytes | PurePath) or flags & (os.O_WRONLY | os.O_TRUNC):
            return
        frame: FrameType | None = sys._getframe(2)
        while frame and not _module_of(frame).startswith(_OTHER_READERS):
            if self._is_watched(_module_of(frame)):
                self.names[os.fsdecode(path)] = None
                return
            frame = frame.f_back

    def _note_paths_held_by(self, frame: FrameType) -> None:
        for held in list(frame.f_locals.values()):
            is_list_of_paths = type(held) is list and held and isinstance(held[0], str | PurePath)
            for value in held if is_list_of_paths else (held,):
                if isinstance(value, PurePath) or (type(value) is str and _may_be_a_path(value)):
                    self.names[str(value)] = None


@functools.cache
def _add_audit_hook() -> None:
    """Python cannot remove it, so only a process that has something to watch gets one."""

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            for watcher in _watching:
                watcher.on_open(arguments[0], arguments[2])

    sys.addaudithook(on_event)


def _may_be_a_path(text: str) -> bool:
    return "/" in text[:_LONGEST_PATH] or text.endswith(WEIGHT_SUFFIXES)


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _may_read_files(function: object) -> bool:
    """Python's own functions raise audit events, and a tensor's methods take no path."""
    owner = getattr(function, "__self__", None)
    module = (
        getattr(function, "__module__", None)
        or (owner if isinstance(owner, type) else type(owner)).__module__
    )
    is_static = owner is None and not getattr(function, "__module__", None)
    return is_static or not (isinstance(owner, Tensor) or package_of(module) in sys.stdlib_module_names)


def _mapped_files() -> set[str]:
    with Path("/proc/self/maps").open("rb") as maps:
        return {os.fsdecode(line[line.index(b" /") + 1 : -1]) for line in maps if b" /" in line}


def _is_regular(name: str) -> bool:
    with suppress(OSError, ValueError):
        return stat.S_ISREG(Path(name).stat().st_mode)
    return False


def _is_data(path: Path) -> bool:
    is_installed = any(part in _LIBRARIES for part in path.parts) or path.is_relative_to(
        Path(os.__file__).parent
    )
    return not (
        is_installed or str(path).startswith(_NOT_DATA) or {".so", ".py", ".pyc"} & set(path.suffixes)
    )
