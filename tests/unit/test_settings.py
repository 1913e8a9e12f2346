"""Settings as people type them."""

import pytest

import rfork
from rfork import Settings, SettingsError
from testbed.swarm import models


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("seed", "seeds"),
        ("planer", "planner"),
        ("stall-timeout", "stall_timeout"),
        ("Transport", "transport"),
        ("tokenfile", "token_file"),
        ("rfork_schedular_url", "rfork_scheduler_url"),
    ],
)
def test_a_misspelt_key_names_the_right_one(typed, meant):
    with pytest.raises(SettingsError, match=f"`{typed}`: did you mean `{meant}`"):
        Settings.resolve({typed: "x"})


def test_a_bad_setting_stops_a_load_before_storage_is_read():
    with pytest.raises(SettingsError, match="`fallback`"):
        rfork.load(models.weights(), "m", pytest.fail, fall_back=True)


@pytest.mark.parametrize(
    ("key", "typed", "meant"),
    [
        ("seeds", "a:1", ("http://a:1",)),
        ("seeds", "http://a:1/", ("http://a:1",)),
        ("seeds", "HTTP://A", ("http://a:80",)),
        ("seeds", " a:1, b:2,a:1, ", ("http://a:1", "http://b:2")),
        ("seeds", '["a:1", "https://b:2"]', ("http://a:1", "https://b:2")),
        ("seeds", '[\n  "a:1"\n]', ("http://a:1",)),
        ("seeds", "[::1]:80,[::1]:81", ("http://[::1]:80", "http://[::1]:81")),
        ("seeds", "dns://seeds.default.svc:9000/", ("dns://seeds.default.svc:9000",)),
        ("planner", "planner", "http://planner:1223"),
        ("planner", "::1", "http://[::1]:1223"),
        ("planner", "http://a:1/behind/proxy/", "http://a:1/behind/proxy"),
        ("host", "[::1]", "::1"),
        ("insecure", "True", True),
        ("insecure", "1", True),
        ("insecure", "yes", True),
        ("fallback", "False", False),
        ("serve", "no", False),
        ("transport", "Stream", "stream"),
        ("stall_timeout", " 2.5 ", 2.5),
        ("listen_port", "9000", 9000),
        ("max_rate", "500MB", 500e6),
        ("max_rate", "200Mbit/s", 25e6),
        ("storage_config", '{"a": 1}', {"a": 1}),
        ("stall_timeout", "", 10),
        ("seeds", " ", ()),
    ],
)
def test_text_means_the_same_as_a_key_and_as_a_variable(monkeypatch, key, typed, meant):
    assert getattr(Settings.resolve({key: typed}), key) == meant
    monkeypatch.setenv(f"RFORK_{key.upper()}", typed)
    assert getattr(Settings.resolve(), key) == meant


def test_json_values_are_taken_too():
    settings = Settings.resolve(
        {"seeds": ["a:1", "b:2,c:3"], "insecure": 1, "weights_version": 7, "host": None}
    )
    assert settings.seeds == ("http://a:1", "http://b:2", "http://c:3")
    assert (settings.insecure, settings.weights_version, settings.host) == (True, "7", None)


@pytest.mark.parametrize(
    ("key", "typed"),
    [
        ("seeds", "a"),
        ("seeds", "a:99999"),
        ("seeds", "ftp://a:1"),
        ("seeds", "dns://a"),
        ("seeds", [1]),
        ("seeds", '["a:1"'),
        ("planner", "dns://a:1"),
        ("host", "a:1"),
        ("transport", "rdma"),
        ("fallback", "maybe"),
        ("stall_timeout", 0),
        ("stall_timeout", "nan"),
        ("stall_timeout", True),
        ("max_readers", 0),
        ("max_rate", "5Mb"),
        ("listen_port", 65536),
        ("weights_version", 1.10),
        ("storage_format", "rfork"),
        ("token_file", "/absent"),
        ("tls_ca", "/absent"),
        ("tls_cert", "/absent"),
        ("tls_key", "/absent"),
        ("report_dir", "~nobody-of-that-name/reports"),
    ],
)
def test_a_bad_value_names_its_key(key, typed):
    with pytest.raises(SettingsError, match=key):
        Settings.resolve({key: typed})


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("RFORK_MAX_READERS", "many")
    with pytest.raises(SettingsError, match="RFORK_MAX_READERS"):
        Settings.resolve()


def test_a_key_beats_a_variable_and_what_kubernetes_injects_is_ignored(monkeypatch):
    monkeypatch.setenv("RFORK_MAX_READERS", "2")
    monkeypatch.setenv("RFORK_PORT", "tcp://127.0.0.1:80")
    monkeypatch.setenv("RFORK_PLANNER_SERVICE_HOST", "127.0.0.1")
    assert Settings.resolve({"max_readers": 3}) == Settings(max_readers=3)


@pytest.mark.parametrize(
    "content",
    [b"s3cret", b"s3cret\n", b"s3cret\r\n", b"\xef\xbb\xbfs3cret\r\n"],
)
def test_a_token_file_as_editors_write_it(tmp_path, content):
    (tmp_path / "token").write_bytes(content)
    assert Settings.resolve({"token_file": tmp_path / "token"}).security.token == "s3cret"


def test_a_token_file_in_utf_16_is_refused_by_name(tmp_path):
    (tmp_path / "token").write_text("s3cret\r\n", "utf-16")
    with pytest.raises(SettingsError, match="not UTF-16"):
        _ = Settings.resolve({"token_file": tmp_path / "token"}).security


@pytest.mark.parametrize(
    "content", [b"", b"\n", b"# the token\ns3cret", b"s3cret1\n2\n3\n4\n5", b"s3cret" * 1000]
)
def test_a_token_file_that_holds_no_token_stops_the_start(tmp_path, content):
    (tmp_path / "token").write_bytes(content)
    with pytest.raises(SettingsError, match="token_file") as caught:
        Settings.resolve({"token_file": tmp_path / "token"})
    assert "s3cret" not in str(caught.value)


@pytest.mark.parametrize("given", [{"token": "s3cret"}, {"seeds": "http://me:s3cret@a:1"}])
def test_a_secret_given_inline_is_refused_and_not_repeated(given):
    with pytest.raises(SettingsError) as caught:
        Settings.resolve(given)
    assert "s3cret" not in str(caught.value)


@pytest.mark.parametrize(
    ("theirs", "typed", "ours", "meant"),
    [
        ("rfork_scheduler_url", "http://a:1223", "planner", "http://a:1223"),
        ("model_url", "s3://m", "model_url", "s3://m"),
        ("model_deploy_strategy_name", "tp2", "model_deploy_strategy_name", "tp2"),
        ("rfork_seed_advertise_host", "a", "host", "a"),
        ("rfork_seed_bind_host", "b", "bind_host", "b"),
        ("rfork_seed_port_base", "9000", "listen_port", 9000),
        ("rfork_request_timeout_sec", "3", "stall_timeout", 3),
        ("rfork_heartbeat_interval_sec", "30", "heartbeat_interval", 30),
    ],
)
def test_the_setting_names_of_vllm_ascend_are_accepted(monkeypatch, theirs, typed, ours, meant):
    assert getattr(Settings.resolve({theirs: typed}), ours) == meant
    monkeypatch.setenv(theirs.upper(), typed)
    assert getattr(Settings.resolve(), ours) == meant


@pytest.mark.parametrize(
    "key",
    [
        "rfork_seed_timeout_sec",
        "rfork_seed_key_separator",
        "rfork_model_identity_headers",
        "rfork_seed_removal_supported",
        "rfork_lease_release_max_attempts",
        "rfork_lease_release_retry_interval_sec",
    ],
)
def test_unused_settings_of_vllm_ascend_are_accepted_with_a_note(monkeypatch, caplog, key):
    monkeypatch.setattr("rfork.settings._warned", set())
    assert Settings.resolve({key: "1"}) == Settings.resolve()
    assert key in caplog.text


def test_only_rforks_planner_key_with_no_token_implies_insecure(monkeypatch, caplog):
    monkeypatch.setattr("rfork.settings._warned", set())
    assert all(Settings.resolve({"rfork_scheduler_url": "a"}).insecure for _ in range(2))
    assert caplog.text.count("implies `insecure`") == 1
    assert not Settings.resolve({"planner": "a"}).insecure
    assert not Settings.resolve({"rfork_scheduler_url": "a", "insecure": False}).insecure
    monkeypatch.setenv("RFORK_TOKEN", "s3cret")
    assert not Settings.resolve({"rfork_scheduler_url": "a"}).insecure
