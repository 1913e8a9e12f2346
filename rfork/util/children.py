"""Keeping a seed's descriptors from the children that `os.fork` makes, such as a data loader's workers.

A child that held them would keep the seed's ports and its record alive after the seed. Close-on-exec does not help,
since such a child runs no other program.
"""

import os
from contextlib import suppress

_withheld: dict[int, tuple[int, int]] = {}


def withhold(descriptor: int) -> None:
    """Keep a descriptor from the children that `os.fork` makes.

    There it will be /dev/null. So whatever owns it there can still close it, to no effect.
    """
    _withheld[descriptor] = _file_behind(descriptor)


def forget(descriptor: int) -> None:
    """Undo `withhold` before a file is closed, since another may get its inode. A socket needs no such care."""
    _withheld.pop(descriptor, None)


def _file_behind(descriptor: int) -> tuple[int, int]:
    info = os.fstat(descriptor)
    return info.st_dev, info.st_ino


def _let_go() -> None:
    if not _withheld:
        return
    with suppress(OSError):  # Out of descriptors.
        nothing = os.open(os.devnull, os.O_RDWR)
        while _withheld:
            descriptor, file = _withheld.popitem()
            with suppress(OSError):  # Closed since.
                if _file_behind(descriptor) == file:
                    os.dup2(nothing, descriptor, inheritable=False)
        os.close(nothing)


os.register_at_fork(after_in_child=_let_go)
