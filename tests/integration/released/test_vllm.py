"""The release knew a checkpoint by less than today's code does, so their vLLM replicas share no weights."""

import sys
from contextlib import ExitStack
from functools import partial

import pytest

from testbed.real_vllm import checkpoints
from testbed.real_vllm.forks import Forks
from testbed.real_vllm.instances import Instance

pytestmark = [pytest.mark.vllm, pytest.mark.full]


@pytest.fixture
def forks(tmp_path, tmp_path_factory):
    host = {"TMPDIR": tmp_path_factory.mktemp("host")}
    with ExitStack() as stack:
        yield Forks(
            lambda *args, **options: stack.enter_context(Instance(*args, env=host, **options)), tmp_path
        )


def test_old_and_new_replicas_read_storage_and_the_new_one_says_why(forks, release_root, tmp_path):
    def select_the_release(root):
        assert "rfork" not in sys.modules
        sys.path.insert(0, root)

    def rfork_files(llm):
        return [module.__file__ for name, module in list(sys.modules.items()) if name.startswith("rfork.")]

    (tmp_path / "model").mkdir()
    model = checkpoints.llama(tmp_path / "model")
    with Instance(model) as plain:
        expected = plain.answers()
    start_old = partial(forks, model, prepare=partial(select_the_release, str(release_root)))

    def outcome(instance, is_old):
        (report,) = instance.reports()
        assert {file.startswith(f"{release_root}/") for file in instance.call(rfork_files)} == {is_old}
        assert (report["source"], report["not_seeding"]) == ("storage", None), report
        assert instance.answers() == expected
        return report

    first = start_old()
    assert outcome(first, is_old=True)["reason"] == "no_seed"
    report = outcome(forks(model), is_old=False)
    assert report["reason"] == "identity_mismatch" and "older rfork release" in report["detail"], report
    first.close()
    assert outcome(start_old(), is_old=True)["reason"] == "identity_mismatch"
