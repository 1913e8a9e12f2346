"""Fixtures for the tests that start real vLLM."""

import contextlib
import functools
import json
from pathlib import Path

import pytest
from huggingface_hub import list_repo_tree, model_info
from huggingface_hub.errors import HfHubHTTPError

from testbed.real_vllm.forks import Forks
from testbed.real_vllm.instances import Instance
from testbed.real_vllm.official_wheel import OfficialInstance
from testbed.real_vllm.servers import Server


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Each costs seconds, so `make test` runs only those marked `smoke`. The CUDA lane marks its own."""
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.vllm)
            if not item.get_closest_marker("smoke"):
                item.add_marker(pytest.mark.full)


@pytest.fixture(scope="session")
def public_model():
    """`public_model(name)` gives the name, or skips where the hub cannot serve that model, as a mirror may not."""

    def check(name):
        try:
            list(list_repo_tree(name, revision=model_info(name).sha, recursive=True))
        except HfHubHTTPError as error:
            pytest.skip(f"the hub does not serve {name}: {error.response.status_code}")
        return name

    return check


@pytest.fixture
def start(_launch):
    """`start(model, **options)`: an `Instance` that is killed when the test ends."""
    return functools.partial(_launch, Instance)


@pytest.fixture
def start_server(_launch):
    return functools.partial(_launch, Server)


@pytest.fixture
def start_official(_launch):
    return functools.partial(_launch, OfficialInstance)


@pytest.fixture
def forks(start, tmp_path):
    return Forks(start, tmp_path)


@pytest.fixture(scope="session")
def expected():
    return Expected()


@pytest.fixture
def object_store(tmp_path):
    # moto takes a second to import, and most runs do not need it.
    from testbed.real_vllm.object_store import ObjectStore

    with contextlib.closing(ObjectStore(tmp_path / "vllm-assets")) as store:
        yield store


class Expected:
    """What vLLM's default loader gives for a model and options, worked out once for each."""

    def __init__(self):
        self._results = {}

    def answers(self, model, *, lora=None, **options):
        return self._get(Instance, model, options, "answers", lora=lora)

    def embed(self, model, **options):
        return self._get(Instance, model, options, "embed")

    def digests(self, model, *, draft=False, **options):
        return self._get(Instance, model, options, "digests", draft=draft)

    def official_digests(self, model, **options):
        return self._get(OfficialInstance, model, options, "digests")

    def _get(self, kind, model, options, method, **arguments):
        # The key holds the model's path, not its content: a changed checkpoint needs a new folder.
        key = kind, json.dumps([model, options, method, arguments], default=repr, sort_keys=True)
        if key not in self._results:
            with kind(model, **options) as instance:
                self._results[key] = getattr(instance, method)(**arguments)
        return self._results[key]
