import secrets

import pytest

from testbed.kubernetes.api_server import running_api_server


@pytest.fixture(scope="package")
def api_server(tmp_path_factory):
    with running_api_server(tmp_path_factory.mktemp("cluster")) as server:
        yield server


@pytest.fixture
def namespace(api_server):
    name = f"test-{secrets.token_hex(4)}"
    api_server.kubectl("create", "namespace", name)
    return name
