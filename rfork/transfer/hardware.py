"""What this host has that an engine can use, as the kernel shows it."""

import functools
import hashlib
import socket
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from rfork.errors import Reason
from rfork.transfer.types import TransferError

ROOT = Path("/")
_PEER_MEMORY_CLIENTS = (
    "sys/module/nvidia_peermem",
    "sys/module/nv_peer_mem",
    "sys/kernel/mm/memory_peers/nv_mem",
)


def rdma_device_faults() -> dict[str, str | None]:
    """Return each RDMA device of the host, and why this process cannot use it, if so."""
    nodes = {_read(name): name.parent.name for name in ROOT.glob("sys/class/infiniband_verbs/uverbs*/ibdev")}
    faults: dict[str, str | None] = {}
    for device in sorted(ROOT.glob("sys/class/infiniband/*")):
        # A container sees all the host's devices in /sys, and in /dev only those that it was given.
        if device.name not in nodes or not (ROOT / "dev/infiniband" / nodes[device.name]).exists():
            faults[device.name] = "is not in /dev/infiniband"
        elif not any(_read(state).endswith(" ACTIVE") for state in device.glob("ports/*/state")):
            faults[device.name] = "has no active port"
        else:
            faults[device.name] = None
    return faults


def rdma_devices(nics: Sequence[str] = ()) -> list[str]:
    """Return the usable devices that `nics` allows. It holds names or globs, with ^ before those to leave out."""
    wanted = [pattern for pattern in nics if not pattern.startswith("^")] or ["*"]
    unwanted = [pattern[1:] for pattern in nics if pattern.startswith("^")]
    return [
        name
        for name, fault in rdma_device_faults().items()
        if fault is None and _matches(name, wanted) and not _matches(name, unwanted)
    ]


def chosen_devices(nics: Sequence[str]) -> list[str]:
    """Return the devices to confine a transfer engine to.

    Without `nics` there are none. It raises TransferError if `nics` leaves none.
    """
    if nics and not (devices := rdma_devices(nics)):
        raise TransferError(
            f"`nics` is {','.join(nics)}, which leaves none of this host's usable RDMA devices "
            f"({', '.join(rdma_devices()) or 'it has none'})",
            Reason.TRANSPORT_UNAVAILABLE,
        )
    return devices if nics else []


def are_efa(devices: Sequence[str]) -> bool:
    """Return whether these are all AWS's Elastic Fabric Adapters, which have no reliable connections.

    It returns False for none.
    """
    drivers = {(ROOT / "sys/class/infiniband" / name / "device/driver").resolve().name for name in devices}
    return drivers == {"efa"}


def has_peer_memory() -> bool:
    """Return whether a kernel module lets NICs register GPU memory. Without one, they need DMA-BUF."""
    return any((ROOT / client).exists() for client in _PEER_MEMORY_CLIENTS)


def gpu_count() -> int:
    """Count the NVIDIA GPUs of this host or container, whichever of them this process uses."""
    return len(list(ROOT.glob("dev/nvidia[0-9]*")))


def numa_node_of(cpu: int) -> int:
    """Return a device's NUMA node, or 0 if the kernel does not say."""
    nodes = ROOT.glob(f"sys/devices/system/cpu/cpu{cpu}/node[0-9]*")
    return next((int(node.name.removeprefix("node")) for node in nodes), 0)


@functools.cache
def machine_id() -> str:
    """Return a name that is equal for all processes under one kernel, whatever their containers."""
    boot = _read(ROOT / "proc/sys/kernel/random/boot_id") or socket.gethostname()
    return hashlib.sha256(boot.encode()).hexdigest()[:32]


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _read(file: Path) -> str:
    with suppress(OSError):
        return file.read_text().strip()
    return ""
