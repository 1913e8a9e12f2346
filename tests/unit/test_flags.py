"""Settings as command-line flags."""

import argparse
import re
import subprocess
import sys
from importlib.metadata import version

import pytest

from rfork.errors import SettingsError
from rfork.settings import Settings
from rfork.settings.flags import add_settings, resolve_settings


def parse(*typed):
    parser = argparse.ArgumentParser()
    add_settings(parser, *Settings.model_fields)
    return parser.parse_args(typed)


def test_flags_win_over_the_environment_and_absent_ones_do_not(monkeypatch):
    monkeypatch.setenv("RFORK_STALL_TIMEOUT", "7")
    monkeypatch.setenv("RFORK_MAX_READERS", "7")
    monkeypatch.setenv("RFORK_INSECURE", "yes")
    settings = resolve_settings(parse("--max-readers", "2", "--no-insecure"))
    assert (settings.stall_timeout, settings.max_readers, settings.insecure) == (7, 2, False)


def test_seeds_can_be_repeated_or_separated_by_commas():
    settings = resolve_settings(parse("--seeds", "a:1,b:2", "--seeds", "c:3"))
    assert settings.seeds == ("http://a:1", "http://b:2", "http://c:3")


def test_a_bad_value_names_its_setting():
    with pytest.raises(SettingsError, match="max_readers"):
        resolve_settings(parse("--max-readers", "many"))


@pytest.mark.parametrize("command", ["rfork.cli", "seed_server.seed.main", "seed_server.planner.main"])
def test_every_command_gives_its_version(command):
    printed = subprocess.check_output([sys.executable, "-m", command, "--version"], text=True)
    assert re.fullmatch(rf"rfork\S* {version('rfork')}\n", printed)
