"""An engine that does not import or cannot register memory: the model still loads."""

import pytest

from rfork.transfer.backends import ENGINES
from testbed.peer import TRANSPORTS
from testbed.processes import PATIENCE
from testbed.swarm import roles
from testbed.swarm.checks import holds
from testbed.transfer import recording

pytestmark = pytest.mark.slow

PACKAGES = {"mooncake": ["mooncake"], "nixl": ["nixl_cu12", "nixl_cu13"]}
REMEDIES = {
    ("mooncake", "import"): "libibverbs1",
    ("nixl", "import"): "install rfork's extra",
    ("mooncake", "registration"): "ulimit -l",
    ("nixl", "registration"): "ulimit -l",
}


def refuse_registration(engine):
    """Without RDMA nothing is pinned, so no real limit can make it fail."""
    if engine == "mooncake":
        from rfork.transfer.mooncake.engine import import_engine

        import_engine().TransferEngine.batch_register_memory = lambda *_: -1
    else:
        from rfork.transfer.nixl.engine import import_engine

        def fail(*_):
            raise RuntimeError("NIXL_ERR_BACKEND")

        import_engine().nixlAgent.registerMem = fail


@pytest.fixture(params=[engine for engine in ENGINES if engine in TRANSPORTS])
def engine(request):
    return request.param


@pytest.fixture(params=["import", "registration"])
def broken(request, engine, spawn, tmp_path):
    """A peer with that fault, and the words that its log should come to hold."""
    if request.param == "import":
        for package in PACKAGES[engine]:
            (tmp_path / package).mkdir()
            (tmp_path / package / "__init__.py").write_text("import ctypes; ctypes.CDLL('libabsent.so.1')")
        peer = spawn(PYTHONPATH=str(tmp_path))
    else:
        peer = spawn()
        peer.call(refuse_registration, engine)
    peer.remedy = REMEDIES[engine, request.param]
    return peer


def test_a_replica_with_a_broken_engine_reads_storage_and_logs_the_remedy(spawn, engine, broken):
    url = spawn().call(roles.serve, 2, transport=engine)
    report = broken.call(roles.load, 2, stored=2, seeds=url, transport=engine)
    assert (report.source, report.reason) == ("storage", "transport_unavailable")
    assert report.not_seeding.reason == "transport_unavailable"
    assert holds(broken, 2, variant=2)
    assert broken.remedy in broken.output


def test_auto_drops_to_stream_whichever_side_is_broken(spawn, engine, broken, tmp_path):
    seed, last = spawn(), spawn()
    for peer in (seed, broken, last):
        peer.call(recording.pretend_rdma_between_hosts, engine, tmp_path)
    url = seed.call(roles.serve, 2, host="127.0.0.2")
    assert last.call(roles.fork, 2, seeds=url).transport == engine

    assert broken.call(roles.load, 2, stored=2, seeds=url, host="127.0.0.3").transport == "stream"
    assert broken.remedy in broken.output
    assert last.call(roles.fork, 2, seeds=broken.call(roles.url)).transport == "stream"
    assert holds(last, 2)


def test_a_strict_transport_is_not_swapped_for_another(spawn, engine):
    url = spawn().call(roles.serve, 2, transport="stream")
    error = spawn().start(roles.fork, 2, seeds=url, transport=engine).exception(PATIENCE)
    assert error.reason == "transport_unavailable"
    assert f"serves stream, not {engine}" in error.detail
