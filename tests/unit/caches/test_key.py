import pytest

from rfork.caches.key import CacheKey
from rfork.errors import SettingsError
from rfork.settings import Settings
from rfork.util.files import private_folder


def key(**settings):
    return CacheKey.of(Settings.resolve(settings))


def test_one_user_on_one_host_gets_one_private_key(monkeypatch, tmp_path):
    here = key()
    assert here == key()
    assert [path.stat().st_mode & 0o777 for path in private_folder().iterdir()] == [0o600]
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert key().id != here.id


@pytest.mark.parametrize("saved", [b"k3y\n", "k3y\r\n".encode("utf-8-sig")])
def test_a_file_as_people_save_it_equals_the_variable(monkeypatch, tmp_path, saved):
    (tmp_path / "key").write_bytes(saved)
    from_file = key(cache_key_file=tmp_path / "key")
    monkeypatch.setenv("RFORK_CACHE_KEY", "k3y")
    assert from_file == key()
    assert "k3y" not in repr(from_file) + repr(Settings.resolve())


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"cache_key": "k"}, "never given inline"),
        ({"cache_key_file": "/not/there"}, "cannot read `cache_key_file`"),
        ({}, "must differ from the token"),
    ],
)
def test_a_key_that_is_no_secret_stops_the_start(monkeypatch, settings, words):
    monkeypatch.setenv("RFORK_TOKEN", "same")
    monkeypatch.setenv("RFORK_CACHE_KEY", "same")
    with pytest.raises(SettingsError, match=words):
        Settings.resolve(settings)
