"""The plugin is inert unless it is chosen, refuses bad settings at once, and knows the tested release."""

import re
import sys

import pytest

from rfork.sglang import versions
from testbed import cli
from testbed.real_sglang.servers import ENVIRONMENT, SGLANG


def print_what_a_scheduler_has_imported():
    from sglang.srt.managers.scheduler import Scheduler

    run = Scheduler.run_event_loop

    def printing(self):
        print("imported", *sorted(name for name in sys.modules if name.startswith("rfork")), flush=True)
        run(self)

    Scheduler.run_event_loop = printing


def test_without_the_flag_the_plugin_does_nothing(checkpoint, start):
    server = start(checkpoint("llama"), prepare=print_what_a_scheduler_has_imported).wait_ready()
    by_this_file = {"rfork.sglang.versions", "rfork.util.signatures"}
    imported = set(server.wait_for("imported (rfork.*)")[1].split()) - by_this_file
    assert imported <= {
        "rfork",
        "rfork.errors",
        "rfork.sglang",
        "rfork.sglang.choice",
        "rfork.util",
        "rfork.util.log",
    }
    assert "rfork:" not in server.output


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"sedes": "a"}, "sedes"),
        ({"storage_format": "tensorizer"}, "`storage_format`: SGLang has auto"),
        ("[1]", "must be a JSON object"),
        ("{seeds: a}", "must be a JSON object"),
    ],
)
def test_bad_settings_stop_the_launcher_with_their_cause(config, message, checkpoint, start):
    server = start(checkpoint("llama"), load_format="rfork", model_loader_extra_config=config)
    assert server.wait_exit(60) != 0
    assert re.search(f"SettingsError: .*{message}", server.output)


def test_every_model_that_may_open_weight_files_is_listed():
    reads = re.compile(
        r"safe_open|load_file\(|torch\.load\(|loaded_checkpoint_files|_download\(|_prepare_weights"
    )
    models = SGLANG / "sglang/srt/models"
    found = {
        f"sglang.srt.models.{path.stem}" for path in models.glob("*.py") if reads.search(path.read_text())
    }
    assert found == versions.MODELS_THAT_READ_FILES
    assert (SGLANG / f"sglang-{versions.TESTED_VERSION}.dist-info").is_dir()


@pytest.mark.parametrize(
    ("allowed", "finding"), [("", "registered with SGLang"), ("other", "hides rfork from SGLang")]
)
def test_the_doctor_checks_the_plugin(allowed, finding):
    done = cli.run("doctor", env=ENVIRONMENT | {"SGLANG_PLUGINS": allowed})
    assert cli.lines_with(done, "SGLang", versions.TESTED_VERSION)
    assert cli.lines_with(done, finding)
    assert done.returncode == bool(allowed)
