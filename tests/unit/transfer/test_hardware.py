import pytest

from rfork.errors import SettingsError
from rfork.settings import Settings
from rfork.swarm import transports
from rfork.transfer import hardware
from rfork.transfer.types import TransferError
from testbed.transfer.recording import write_host

NICS = ["mlx5_0", "mlx5_1", "mlx5_10", "mlx5_bond_0"]


@pytest.fixture
def host(tmp_path, monkeypatch):
    return lambda *nics, **more: monkeypatch.setattr(hardware, "ROOT", write_host(tmp_path, nics, **more))


def test_a_device_counts_if_the_container_has_it_and_a_port_is_up(host):
    host("mlx5_0", down=["mlx5_1"], withheld=["mlx5_2"])
    assert hardware.rdma_devices() == ["mlx5_0"]
    assert hardware.rdma_device_faults() == {
        "mlx5_0": None,
        "mlx5_1": "has no active port",
        "mlx5_2": "is not in /dev/infiniband",
    }


@pytest.mark.parametrize(
    ("typed", "chosen"),
    [
        ("mlx5_1", ["mlx5_1"]),
        ("mlx5_0:1, mlx5_1:1", ["mlx5_0", "mlx5_1"]),
        ("=mlx5_0,mlx5_7", ["mlx5_0"]),
        ('["mlx5_1*"]', ["mlx5_1", "mlx5_10"]),
        ("^mlx5_bond*,mlx5_0", ["mlx5_1", "mlx5_10"]),
        (["mlx5_?", "^mlx5_0"], ["mlx5_1"]),
        ("", []),
    ],
)
def test_nics_as_people_write_them(host, typed, chosen):
    host(*NICS)
    assert hardware.chosen_devices(Settings.resolve({"nics": typed}).nics) == chosen


@pytest.mark.parametrize("typed", ["mlx5_0:2", "../mlx5_0", 3, "^"])
def test_what_names_no_device_is_refused(typed):
    with pytest.raises(SettingsError, match="device names"):
        Settings.resolve({"nics": typed})


def test_nics_that_leave_no_device_name_those_that_there_are(host):
    host("mlx5_0")
    with pytest.raises(TransferError, match=r"`nics` is eth0, .* \(mlx5_0\)"):
        hardware.chosen_devices(["eth0"])


@pytest.mark.parametrize(
    ("nics", "gpus", "seed", "on_gpus", "served", "chosen"),
    [
        (NICS, 8, "192.0.2.2", True, "nixl mooncake stream", "mooncake"),
        ([], 8, "192.0.2.2", True, "nixl stream", "stream"),
        ([], 8, "192.0.2.1", True, "nixl stream", "nixl"),
        ([], 8, "127.0.0.1", True, "nixl stream", "nixl"),
        ([], 1, "127.0.0.1", True, "nixl stream", "stream"),
        ([], 8, "127.0.0.1", False, "nixl stream", "stream"),
        (NICS, 8, "192.0.2.1", True, "mooncake nixl stream", "nixl"),
        (NICS, 8, "192.0.2.1", True, "mooncake stream", "mooncake"),
        (NICS, 8, "192.0.2.1", False, "mooncake stream", "stream"),
    ],
)
def test_auto_chooses_a_transport_by_the_hardware_and_the_seeds_host(
    host, monkeypatch, nics, gpus, seed, on_gpus, served, chosen
):
    host(*nics, gpus=gpus)
    monkeypatch.setattr(transports, "is_installed", lambda _: True)
    monkeypatch.setattr(transports, "detect_host", lambda *_: "192.0.2.1")
    choose = transports.Transports(Settings.resolve()).choose
    assert choose(f"http://{seed}:7700", served.split(), on_gpus=on_gpus) == chosen
