"""Redis fails over behind one address, as a managed service or a Kubernetes Service does."""

import select
import socket
import socketserver
import threading
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest
from redis import Redis

from testbed.planner.processes import running_planner, running_redis
from testbed.planner.samples import new_identity, new_url

pytestmark = pytest.mark.slow


class Forward(socketserver.BaseRequestHandler):
    """A connection stays with the server that was the primary when it was made."""

    def handle(self):
        with socket.create_connection(("127.0.0.1", self.server.primary)) as redis:
            other = {self.request: redis, redis: self.request}
            while (ready := select.select(other, [], [], 60)[0]) and (data := ready[0].recv(1 << 16)):
                other[ready[0]].sendall(data)


@contextmanager
def service():
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Forward) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def test_the_planner_follows_the_new_primary(connect):
    with running_redis() as old, running_redis() as new, service() as address:
        address.primary = urlsplit(old.url).port
        with running_planner("--store", f"redis://127.0.0.1:{address.server_address[1]}") as planner:
            assert connect(planner).elect(new_identity(), url := new_url()).holder == url
            address.primary = urlsplit(new.url).port
            with Redis.from_url(old.url) as demoted:
                demoted.replicaof("127.0.0.1", address.primary)
            assert connect(planner).elect(new_identity(), url).holder == url
