"""The chart's schema against rfork's settings. It needs no Helm."""

import json
import tomllib

import jsonschema
import pytest
import yaml

from rfork import Settings
from rfork.errors import SettingsError
from testbed import ROOT
from testbed.kubernetes.chart import CHART

SCHEMA = json.loads((CHART / "values.schema.json").read_text())
SETTINGS = SCHEMA["properties"]["settings"]["properties"]
NOT_FOR_USERS = (
    "seeds planner host bind_host listen_port report_dir token_file cache_key_file insecure "
    "tls_cert tls_key tls_ca"
)


def test_each_setting_can_be_given_unless_the_chart_decides_it():
    assert set(SETTINGS) == set(Settings.model_fields) - set(NOT_FOR_USERS.split())


def test_the_charts_choices_equal_those_of_rforks_settings():
    for name, described in Settings.model_json_schema()["properties"].items():
        if "enum" in described:
            assert set(SETTINGS[name]["enum"]) - {False} == set(described["enum"]), name


@pytest.mark.parametrize("rate", ["500MB", "1.5 GiB", "2Gi", "10Gbit/s", "10Gbps", "10Gb", "fast", 2048, 1])
def test_the_schema_takes_the_rates_that_rfork_takes(rate):
    try:
        valid = bool(Settings.resolve({"max_rate": rate}))
    except SettingsError:
        valid = False
    assert jsonschema.Draft7Validator(SETTINGS["max_rate"]).is_valid(rate) == valid


def test_the_default_image_is_this_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version
