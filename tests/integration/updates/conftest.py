import pytest

from testbed import updates
from testbed.peer import Peer


@pytest.fixture(autouse=True)
def _token(_a_host_of_its_own, monkeypatch):
    monkeypatch.setenv("RFORK_TOKEN", updates.TOKEN)


@pytest.fixture
def base():
    return updates.tensors()


@pytest.fixture
def folder(base, tmp_path):
    return updates.write(tmp_path / "base", base)


@pytest.fixture
def spawn():
    peers = []
    yield lambda: peers.append(Peer()) or peers[-1]
    for peer in peers:
        print(f"--- peer {peer.pid} ---\n{peer.output}")
        peer.close()


@pytest.fixture
def replicas(spawn, folder):
    """`replicas(count, **settings)`: peers that have a `url`, sorted by it."""

    def start(count, model=folder, **settings):
        peers = [spawn() for _ in range(count)]
        for peer, started in [(peer, peer.start(updates.be_replica, model, **settings)) for peer in peers]:
            peer.url = started.result(120)
        return sorted(peers, key=lambda peer: peer.url)

    return start
