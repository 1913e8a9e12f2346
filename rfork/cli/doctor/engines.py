"""What Mooncake and NIXL need of a host: wheels, libraries, devices, locked memory and the allocator."""

import ctypes
import os
import re
import resource
from collections.abc import Iterator
from importlib.metadata import distributions
from pathlib import Path

from rfork.cli.doctor.finding import Finding, Level, fails_if
from rfork.settings import Settings
from rfork.transfer.backends import ENGINES, is_installed
from rfork.transfer.hardware import gpu_count, has_peer_memory, rdma_device_faults, rdma_devices
from rfork.util.log import format_bytes

_WHEEL_PREFIXES = {"mooncake": "mooncake-transfer-engine", "nixl": "nixl-cu"}
_EXTRAS = {
    "mooncake": "`mooncake` (CUDA 12), `mooncake-cuda13` or `mooncake-cpu`",
    "nixl": "`nixl` (CUDA 13, or no GPU) or `nixl-cuda12`",
}
# With the Debian package of each.
_MOONCAKE_LIBRARIES = {
    "libibverbs.so.1": "libibverbs1",
    "libnuma.so.1": "libnuma1",
    "libcurl.so.4": "libcurl4",
}
# Which the CUDA wheels link to since 0.3.14.
_MLX5 = {"libmlx5.so.1": "ibverbs-providers"}
_CAP_IPC_LOCK = 14


def check(settings: Settings) -> Iterator[Finding]:
    """Return the findings about this host's fitness for each engine."""
    for engine in ENGINES:
        yield _check_wheel(engine, settings.transport)
    if is_installed("mooncake"):
        yield _check_libraries(settings.transport in ("auto", "mooncake"))
    devices = rdma_devices(settings.nics)
    uses_engine = settings.transport in ENGINES or (
        settings.transport == "auto" and bool(devices) and any(map(is_installed, ENGINES))
    )
    yield _check_rdma(devices, settings.nics)
    if devices and gpu_count():
        yield _check_gpu_direct()
    yield _check_memlock(uses_engine and bool(devices))
    yield _check_allocator()


def _check_wheel(engine: str, transport: str) -> Finding:
    if not is_installed(engine):
        asked = transport == engine
        fix = f"Install rfork's extra {_EXTRAS[engine]}, or set transport=stream." if asked else ""
        return Finding(fails_if(asked), engine, "not installed", fix)
    wheels = {
        name: wheel.version
        for wheel in distributions()
        if (name := (wheel.metadata["Name"] or "").replace("_", "-")).startswith(_WHEEL_PREFIXES[engine])
    }
    listed = ", ".join(f"{name} {version}" for name, version in sorted(wheels.items()))
    if engine == "mooncake" and len(wheels) > 1:
        return Finding(
            fails_if(transport in ("auto", engine)),
            engine,
            f"{listed} overwrite each other's files",
            "Uninstall them all, then install one.",
        )
    return Finding(Level.OK, engine, listed or "installed, but not from a wheel")


def _check_libraries(matters: bool) -> Finding:
    missing = []
    needed = _MOONCAKE_LIBRARIES | (_MLX5 if gpu_count() else {})
    for library, package in needed.items():
        try:
            ctypes.CDLL(library)
        except OSError:
            missing.append(package)
    if missing:
        return Finding(
            fails_if(matters),
            "libraries",
            f"Mooncake lacks {', '.join(missing)}",
            f"apt-get install --no-install-recommends {' '.join(missing)}",
        )
    return Finding(Level.OK, "libraries", ", ".join(needed))


def _check_rdma(devices: list[str], nics: tuple[str, ...]) -> Finding:
    if devices:
        return Finding(Level.OK, "RDMA", ", ".join(devices))
    faults = rdma_device_faults()
    listed = ", ".join(f"{name} {fault or 'is left out by `nics`'}" for name, fault in faults.items())
    if nics:
        fix = "Name devices of /sys/class/infiniband in `nics`, or leave it unset."
        return Finding(Level.FAIL, "RDMA", f"`nics` leaves no device: {listed or 'the host has none'}", fix)
    if faults:
        fix = "Bring a port up, and pass /dev/infiniband to the container, as an RDMA device plugin does."
        return Finding(Level.NOTE, "RDMA", f"{listed}, so bytes move over TCP", fix)
    return Finding(Level.NOTE, "RDMA", "no devices, so bytes move over TCP, and `auto` picks stream")


def _check_gpu_direct() -> Finding:
    if has_peer_memory():
        return Finding(Level.OK, "GPUDirect", "through a peer-memory module")
    text = "no nvidia_peermem, so through DMA-BUF, which needs NVIDIA's open kernel modules and Linux 5.12"
    return Finding(Level.NOTE, "GPUDirect", text)


def _may_lock_any_amount() -> bool:
    try:
        effective = re.search(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())
    except OSError:
        return False
    return effective is not None and bool(int(effective[1], 16) >> _CAP_IPC_LOCK & 1)


def _check_memlock(matters: bool) -> Finding:
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if limit == resource.RLIM_INFINITY or _may_lock_any_amount():
        return Finding(Level.OK, "memlock", "unlimited")
    if not matters:
        return Finding(Level.NOTE, "memlock", f"{format_bytes(limit)}, which limits only RDMA")
    return Finding(
        Level.FAIL,
        "memlock",
        f"{format_bytes(limit)}, and RDMA locks all the memory that it registers",
        "Run `ulimit -l unlimited`, or give the container the IPC_LOCK capability.",
    )


def _check_allocator() -> Finding:
    for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
        if re.search(r"expandable_segments\s*:\s*True", os.environ.get(name, "")):
            text = (
                f"{name} has expandable_segments:True. An engine registers such memory piece by piece, "
                "which is slower and may need DMA-BUF: the trial on a card shows whether it can"
            )
            return Finding(Level.NOTE, "allocator", text)
    return Finding(Level.OK, "allocator", "expandable_segments is off")
