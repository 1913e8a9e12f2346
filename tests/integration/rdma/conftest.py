import os
import shutil

import pytest

from testbed.hosts import NoNamespaces
from testbed.rdma_lane.fabric import MOONCAKES, Fabric, build_library


@pytest.fixture(scope="session")
def _library():
    if os.geteuid() != 0 or not shutil.which("apt-get"):
        pytest.skip("the RDMA lane needs root, and Debian's libibverbs headers")
    build_library()


@pytest.fixture(params=MOONCAKES)
def fabric(request, _library, tmp_path):
    try:
        fabric = Fabric(tmp_path, request.param)
    except NoNamespaces as error:
        pytest.skip(str(error))
    with fabric:
        # The default of six would keep each stranger waiting for two minutes.
        for host in fabric.hosts:
            host.run("sh", "-c", "echo 1 >/proc/sys/net/ipv4/tcp_syn_retries")
        fabric.mooncake = request.param
        yield fabric
