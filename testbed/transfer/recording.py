"""What rfork asks of a real engine in this process, and hardware for it to believe in."""

from dataclasses import dataclass, field
from pathlib import Path

from rfork.swarm import transports
from rfork.transfer import hardware
from rfork.transfer.mooncake import engine as mooncake
from rfork.transfer.nixl import engine as nixl
from rfork.transfer.types import TransferPath


@dataclass
class Recorded:
    starts: int = 0
    devices: str | None = None
    """Those that the last engine was confined to."""
    regions: list = field(default_factory=list)
    """Address and length, each time that one was registered."""
    locations: set = field(default_factory=set)

    @property
    def nbytes(self):
        return sum(length for _, length in self.regions)


_recorded = Recorded()


def so_far():
    return _recorded


def _before(owner, name, note):
    original = getattr(owner, name)

    def noting(self, *arguments):
        note(*arguments)
        return original(self, *arguments)

    setattr(owner, name, noting)


def _started(devices):
    _recorded.starts += 1
    _recorded.devices = devices


def record(engine):
    """For the rest of this process's life."""

    def registered(addresses, lengths, location):
        _recorded.regions += zip(addresses, lengths, strict=True)
        _recorded.locations.add(location)

    def registered_list(regions):
        _recorded.regions += [regions[index][:2] for index in range(regions.descCount())]

    if engine == "mooncake":
        native = mooncake.import_engine().TransferEngine
        _before(native, "initialize", lambda _host, _server, _protocol, devices: _started(devices))
        _before(native, "batch_register_memory", registered)
    else:
        native = nixl.import_engine().nixlAgent
        _before(native, "createBackend", lambda _, parameters: _started(parameters.get("device_list", "")))
        _before(native, "registerMem", registered_list)


def write_host(root, nics=(), *, down=(), withheld=(), gpus=0, peer_memory=False, driver="mlx5_core"):
    """The /sys and /dev of such a host, under `root`. `withheld` NICs were not passed to the container."""
    files = {f"dev/nvidia{index}": "" for index in range(gpus)}
    if peer_memory:
        files["sys/module/nvidia_peermem/version"] = "580"
    for index, name in enumerate((*nics, *down, *withheld)):
        files[f"sys/class/infiniband/{name}/ports/1/state"] = "1: DOWN\n" if name in down else "4: ACTIVE\n"
        files[f"sys/class/infiniband_verbs/uverbs{index}/ibdev"] = f"{name}\n"
        if name not in withheld:
            files[f"dev/infiniband/uverbs{index}"] = ""
    for name, text in files.items():
        (file := Path(root, name)).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    for device in Path(root).glob("sys/class/infiniband/*"):
        (device / "device").mkdir(exist_ok=True)
        (device / "device/driver").unlink(missing_ok=True)
        (device / "device/driver").symlink_to(Path(root, "sys/bus/pci/drivers", driver))
    return Path(root)


def pretend_host(root, *arguments, **keywords):
    """Only rfork believes it. The engines go on finding nothing."""
    hardware.ROOT = write_host(root, *arguments, **keywords)


def pretend_rdma_between_hosts(engine, root, *, engine_too=True):
    """`auto` picks an engine only there. Each address 127.0.0.x stands for a host."""
    pretend_host(root, ["mlx5_0"])
    transports.is_loopback = lambda _: False
    transports.ENGINES = (engine,)
    if engine_too:
        mooncake.MooncakeEngine._find_path = lambda *_, **__: TransferPath.RDMA
