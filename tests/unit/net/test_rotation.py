import logging

import pytest

from rfork.caches.key import CacheKey
from rfork.errors import ForkError
from rfork.net import rotation
from rfork.net.rotation import SecretFile
from rfork.settings import Settings
from testbed.mounted_secret import MountedSecret
from testbed.processes import eventually


@pytest.fixture
def mount(tmp_path):
    return MountedSecret(tmp_path / "pod", {"token": "old\n", "key": "k"})


@pytest.mark.parametrize(
    "both",
    [
        {"token": "new\nold\n"},
        {"token": "new\r\n\r\nold".encode("utf-8-sig")},
        {"token": "new", "token.previous": "old\n"},
    ],
)
def test_a_listed_secret_counts_until_it_is_removed(mount, both):
    file = SecretFile(mount / "token", "token_file")
    mount.update(both)
    assert file.listed() == file.valid() == ["new", "old"]
    mount.update({"token": "new", "token.previous": ""})
    assert file.valid() == ["new"]


def test_a_replaced_secret_counts_for_the_overlap(mount, monkeypatch):
    file = SecretFile(mount / "token", "token_file")
    mount.update({"token": "new"})
    assert (file.listed(), file.valid()) == (["new"], ["new", "old"])
    monkeypatch.setattr(rotation, "OVERLAP_SECONDS", 0.05)
    mount.update({"token": "end"})
    eventually(lambda: "new" not in file.valid())


def test_each_write_in_place_is_seen(tmp_path):
    (path := tmp_path / "token").write_text("000")
    file = SecretFile(path, "token_file")
    for number in range(100):
        path.write_text(f"{number:03}")
        assert file.listed() == [f"{number:03}"]
    assert len(file.valid()) <= 1 + rotation.MAX_SECRETS


@pytest.mark.parametrize("damaged", [{}, {"token": ""}, {"token": "# mine\ns3cret"}, {"token": b"\xe9" * 9}])
def test_a_damaged_file_changes_nothing_and_is_reported_once(mount, caplog, damaged):
    file = SecretFile(mount / "token", "token_file")
    mount.update(damaged)
    eventually(lambda: file.valid() != ["old"] or caplog.records)
    assert file.valid() == file.valid() == ["old"]
    assert [record.levelno for record in caplog.records] == [logging.WARNING]
    assert "token_file" in caplog.text and "s3cret" not in caplog.text
    mount.update({"token": "new"})
    assert file.listed() == ["new"]


def test_a_cache_key_that_is_rotated_to_the_token_is_not_used(mount):
    settings = Settings.resolve({"token_file": mount / "token", "cache_key_file": mount / "key"})
    assert CacheKey.of(settings) == CacheKey("k")
    mount.update({"token": "new", "key": "old"})
    with pytest.raises(ForkError, match="equals the token"):
        CacheKey.of(settings)
