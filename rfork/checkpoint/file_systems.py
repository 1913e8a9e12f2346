"""Making sure that a file system will record the next write to a file.

A write through a memory map changes a file's times only when it makes a clean page dirty. Later writes to that
page go unrecorded until the kernel has written it back. A file system in memory never writes back.
"""

import ctypes
import errno
import fcntl
import os
import signal
import struct
from contextlib import suppress
from typing import BinaryIO

# The values of f_type in statfs(2).
_IN_MEMORY = (0x01021994, 0x858458F6, 0x958458F6)  # tmpfs, ramfs, hugetlbfs
_ON_LOCAL_DISK = (0xEF53, 0x58465342, 0x9123683E)  # ext4, XFS, Btrfs
_OVERLAY = 0x794C7630
_FS_IOC_FIEMAP = 0xC020660B
_SYNC_AND_MAP_ONE_BYTE = struct.pack("QQIIII", 0, 1, 1, 0, 0, 0)


def track_writes(file: BinaryIO) -> bool:
    """Make any later write to the file change its ctime. Returns False where that cannot be done."""
    descriptor = file.fileno()
    kind = _file_system(descriptor)
    if kind in _IN_MEMORY:
        return False
    if kind in _ON_LOCAL_DISK and _has_no_writer(descriptor):
        return True  # This spares a file that was just copied the wait for its write-back.
    with suppress(OSError):
        os.lseek(descriptor, 0, os.SEEK_DATA)  # Waits for a long write(), which set the times when it began.
        file.seek(0)
    try:
        if kind == _OVERLAY:
            # An overlay hides its layers' types, may ignore fsync, and grants a lease beside a mapping. This
            # request reaches the real file, writes it back, and fails unless the file is on a disk.
            fcntl.ioctl(descriptor, _FS_IOC_FIEMAP, _SYNC_AND_MAP_ONE_BYTE)
        else:
            os.fdatasync(descriptor)
    except OSError as error:
        return kind != _OVERLAY and error.errno in (errno.EINVAL, errno.EROFS)  # A read-only image.
    return True


def _file_system(descriptor: int) -> int:
    info = (ctypes.c_ulong * 32)()
    if ctypes.CDLL(None, use_errno=True).fstatfs(descriptor, info):
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return int(info[0]) & 0xFFFFFFFF


def _has_no_writer(descriptor: int) -> bool:
    """The kernel grants a read lease only to the file's owner, and only if nobody has it open for writing."""
    try:
        # A writer that comes meanwhile causes a signal. SIGIO would end the process, and SIGURG is ignored.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError:
        return False
    return True
