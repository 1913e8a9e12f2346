import os
import tempfile

import pytest

pytest.register_assert_rewrite("tests.transfer.cases", "tests.transfer.harness", "tests.under_vllm.forks")


@pytest.fixture(autouse=True)
def _a_host_of_its_own(monkeypatch, tmp_path_factory):
    """Same-host discovery lives in TMPDIR, so no test meets another's seeds, or the user's."""
    # A short name, since sockets are made in it.
    monkeypatch.setenv("TMPDIR", str(tmp_path_factory.mktemp("host")))
    monkeypatch.setattr(tempfile, "tempdir", None)
    for name in [name for name in os.environ if name.startswith("RFORK_")]:
        monkeypatch.delenv(name)
