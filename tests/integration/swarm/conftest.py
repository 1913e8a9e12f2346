import pytest

from testbed.peer import TRANSPORTS, Peer


@pytest.fixture
def spawn():
    """`spawn(**variables)`: a Peer that is killed when the test ends."""
    peers = []

    def start(**env):
        peers.append(Peer(env))
        return peers[-1]

    yield start
    for peer in peers:
        peer.kill()
        # pytest shows this only for a test that failed.
        print(f"--- peer {peer.pid} ---\n{peer.output}")


@pytest.fixture(
    params=[pytest.param(name, marks=[] if name == "stream" else pytest.mark.full) for name in TRANSPORTS]
)
def transport(request, monkeypatch):
    """Every peer of the test uses it. The engines' turns are left to `make test-full`."""
    for name, value in TRANSPORTS[request.param].items():
        monkeypatch.setenv(name, value)
    return TRANSPORTS[request.param]["RFORK_TRANSPORT"]
