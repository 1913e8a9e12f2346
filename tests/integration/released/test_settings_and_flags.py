import subprocess

import pytest


@pytest.fixture
def samples(tmp_path):
    """Among these, each setting takes one that is not its default."""
    files = {name: str(tmp_path / name) for name in ("token_file", "tls_cert")}
    (tmp_path / "token_file").write_text("a-token")
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test"
    pem = subprocess.run([*command.split(), "-keyout", "-"], capture_output=True, check=True, timeout=60)
    (tmp_path / "tls_cert").write_bytes(pem.stdout)
    return ["safetensors", "7", "true", "false", "500MB", "127.0.0.1:7", '{"a": 1}', *files.values()]


def assert_same_settings(old, new, given, variables):
    was, now = (tree.call("surface:resolve", given, variables) for tree in (old, new))
    assert isinstance(was, dict) and isinstance(now, dict), (given, variables, was, now)
    assert {key: now.get(key, "gone") for key in was} == was, (given, variables)


def test_defaults_are_kept(old, new):
    assert_same_settings(old, new, {}, {})


def test_each_key_and_variable_means_what_it_did(old, new, samples):
    for key, variable, setting, choices in old.call("release_internals:setting_keys"):
        needed = {"tls_cert": samples[-1]} if key == "tls_key" else {}
        default = old.call("surface:resolve", needed, {}).get(setting)

        def takes(value, key=key, setting=setting, needed=needed, default=default):
            result = old.call("surface:resolve", needed | {key: value}, {})
            return isinstance(result, dict) and (setting is None or result[setting] != default)

        for value in choices or [next(filter(takes, samples))]:
            assert_same_settings(old, new, needed | {key: value}, {})
            assert_same_settings(old, new, needed, {variable: value})


@pytest.mark.parametrize("command", ["rfork", "rfork-seed", "rfork-planner"])
def test_flags_and_sub_commands_are_kept(old, new, command):
    def compare(*words):
        was, now = (
            tree.call("surface:usage", tree.project["scripts"][command], *words) for tree in (old, new)
        )
        assert len(was["flags"]) > 1 or was["commands"], "the release's help was not understood"
        assert was["flags"].items() - now["flags"].items() == set(), words
        assert set(was["commands"]) <= set(now["commands"])
        for name in was["commands"]:
            compare(*words, name)

    compare()


@pytest.mark.slow
def test_variables_still_stand_for_the_seeds_own_flags(old, new, tmp_path):
    variables = old.call("release_internals:flag_variables", old.project["scripts"]["rfork-seed"])
    assert variables
    for variable in variables:
        output = new.run("rfork-seed", tmp_path, env={variable: "nonsense"}, status=2)
        assert variable.removeprefix("RFORK_").lower() in output.lower().replace("-", "_")
