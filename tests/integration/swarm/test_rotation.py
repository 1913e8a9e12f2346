"""Tokens, cache keys and certificates change in their files, at a different moment in each pod."""

import itertools
import shutil
import ssl
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

import pytest
import trustme

import rfork
from rfork.caches.key import CacheKey
from rfork.discovery.local import drain_seeds, local_records
from rfork.net import rotation
from rfork.net.addresses import split_url
from rfork.net.client import Client
from rfork.net.security import Security
from rfork.protocol.messages import STATUS_ROUTE, Drained
from rfork.protocol.planner import HELLO_ROUTE
from rfork.settings import Settings
from rfork.swarm.node import SwarmNode
from rfork.swarm.offering import upkeep
from rfork.swarm.offering.upkeep import Signatures
from rfork.util import threads
from rfork.util.files import private_folder
from seed_server.seed.file_keeper import FileKeeper
from seed_server.seed.poller import Poller
from testbed.mounted_secret import MountedSecret, certificate
from testbed.planner.processes import running_planner
from testbed.processes import PATIENCE, eventually, free_port
from testbed.swarm import models
from testbed.swarm.checks import refusal
from testbed.swarm.file_sets import fetched, packed

WEIGHTS = models.digest(models.weights())
STEPS = [{"secret": "old"}, {"secret": "new", "secret.previous": "old"}, {"secret": "new"}]


@pytest.fixture
def pod(tmp_path):
    folders = (tmp_path / f"pod-{number}" for number in itertools.count())
    return lambda files: MountedSecret(next(folders), files)


@pytest.fixture
def node(monkeypatch):
    monkeypatch.setattr(upkeep, "_INTERVAL_SECONDS", 0.02)
    with ExitStack() as stack:
        yield lambda listen=True, **given: stack.enter_context(
            SwarmNode(Settings.resolve(given), listen=listen)
        )


def forks(**settings):
    module = models.weights(variant=0)
    return rfork.fork(module, "m", **settings).source == "peer" and models.digest(module) == WEIGHTS


def test_a_replica_forks_whichever_side_has_the_next_token_first(serve, pod):
    mount = pod(STEPS[0])
    seed = serve(token_file=mount / "secret")
    for at_seed, files in enumerate(STEPS):
        mount.update(files)
        for at_replica in STEPS[max(0, at_seed - 1) : at_seed + 2]:
            assert forks(seeds=seed.url, token_file=pod(at_replica) / "secret")
    assert refusal(seeds=seed.url, token_file=pod(STEPS[0]) / "secret").reason == "unauthorized"


def test_a_token_that_is_simply_replaced_overlaps_with_the_new_one(serve, pod):
    mount, lagging = pod(STEPS[0]), pod(STEPS[0])
    seed, other = serve(token_file=mount / "secret"), serve(token_file=lagging / "secret")
    running = Settings.resolve({"token_file": mount / "secret"}).security
    mount.update(STEPS[2])
    assert forks(seeds=seed.url, token_file=mount / "secret")
    assert forks(seeds=seed.url, token_file=lagging / "secret")
    assert Client(running, PATIENCE).request("GET", other.url, STATUS_ROUTE).status == 200

    command = Settings.resolve({"token_file": mount / "secret"}).security
    (answer,) = drain_seeds([r for r in local_records() if r.url == seed.url], command, 1).values()
    assert answer == Drained(readers_finished=True)


def served_certificate(port):
    return ssl.get_server_certificate(("127.0.0.1", port), timeout=PATIENCE).encode()


def test_an_expired_certificate_is_named_and_its_renewal_is_served(serve, pod):
    authority, port, now = trustme.CA(), free_port(), datetime.now(UTC)
    ca = {"ca.crt": authority.cert_pem.bytes()}
    mount = pod(ca | certificate(authority, not_before=now - timedelta(2), not_after=now - timedelta(1)))
    url = serve(listen_port=port, tls_cert=mount / "tls.crt", tls_key=mount / "tls.key").url
    detail = refusal(seeds=url, tls_ca=mount / "ca.crt").detail
    assert "expired" in detail and "renew it" in detail and "tls_ca" not in detail

    mount.update(ca | (renewed := certificate(authority)))
    assert forks(seeds=url, tls_ca=mount / "ca.crt")
    mount.update(ca | renewed | {"tls.crt": certificate(authority)["tls.crt"]})  # Its key has yet to come.
    assert served_certificate(port) == served_certificate(port + 1) == renewed["tls.crt"]


def test_a_running_client_follows_its_authorities(serve, pod):
    old, new = trustme.CA(), trustme.CA()
    server, client = pod(certificate(new)), pod({"ca.crt": old.cert_pem.bytes()})
    url = serve(tls_cert=server / "tls.crt", tls_key=server / "tls.key").url
    running = Client(Settings.resolve({"tls_ca": client / "ca.crt"}).security, PATIENCE)
    with pytest.raises(rfork.ForkError, match="tls_ca"):
        running.request("GET", url, STATUS_ROUTE)
    client.update({"ca.crt": old.cert_pem.bytes() + new.cert_pem.bytes()})
    assert running.request("GET", url, STATUS_ROUTE).status == 200


def test_a_planner_follows_its_token_and_its_certificate(serve, pod):
    authority = trustme.CA()
    ca = {"ca.crt": authority.cert_pem.bytes()}
    mount = pod(STEPS[0] | certificate(authority))
    flags = "--token-file", mount / "secret", "--tls-cert", mount / "tls.crt", "--tls-key", mount / "tls.key"
    with running_planner(*flags) as planner:
        replica = pod(STEPS[1] | ca)
        access = {"planner": planner.url, "token_file": replica / "secret", "tls_ca": replica / "ca.crt"}
        serve(**access)
        for files in STEPS[1:]:
            assert forks(**access)
            mount.update(files | (renewed := certificate(authority)))
            assert served_certificate(split_url(planner.url)[1]) == renewed["tls.crt"]
        replica.update(STEPS[2] | ca)
        assert forks(**access)
        outdated = Client(Security("old", tls_ca=replica / "ca.crt"), PATIENCE)
        assert outdated.request("GET", planner.url, HELLO_ROUTE).status == 401


def gets_caches(node, seed, files, pod):
    reader = node(listen=False, seeds=seed.seeder.url, cache_key_file=pod(files) / "secret")
    found = fetched(reader, CacheKey.of(reader.settings))[0]
    return bool(found and found.contents)


def key_ids(seed):
    return sorted(offer.identity.traits["cache_key"] for offer in seed.seeder.status().file_offers)


def test_caches_are_forked_whichever_side_has_the_next_key_first(node, pod, tmp_path):
    mount = pod(STEPS[0])
    seed = node(cache_key_file=mount / "secret")
    original = seed.seeder.publish(packed(tmp_path / "set", CacheKey("old")).payload(), "caches")
    assert not gets_caches(node, seed, STEPS[2], pod)
    for at_seed, files in enumerate(STEPS):
        mount.update(files)
        eventually(lambda: len(key_ids(seed)) == min(2, at_seed + 1), PATIENCE)  # noqa: B023
        for at_replica in STEPS[max(0, at_seed - 1) : at_seed + 2]:
            assert gets_caches(node, seed, at_replica, pod)
    original.withdraw()
    eventually(lambda: not key_ids(seed), PATIENCE)


def test_many_rotations_leave_no_offers_behind(node, pod, tmp_path, monkeypatch):
    monkeypatch.setattr(rotation, "OVERLAP_SECONDS", 0.5)
    mount = pod(STEPS[0])
    seed = node(cache_key_file=mount / "secret")
    seed.seeder.publish(packed(tmp_path / "set", CacheKey("old")).payload(), "caches")
    for key in map(CacheKey, "abcdef"):
        mount.update({"secret": key.secret})
        eventually(lambda: key.id in key_ids(seed), PATIENCE)  # noqa: B023
    eventually(lambda: key_ids(seed) == sorted([CacheKey("old").id, key.id]), PATIENCE)


def test_a_set_that_no_key_of_ours_signed_is_never_signed_again(node, pod, tmp_path):
    seeder = node(cache_key_file=pod(STEPS[1]) / "secret").seeder
    forged = packed(tmp_path / "forged", CacheKey("old"))
    forged.manifest = forged.manifest.signed(CacheKey("a stranger's"))
    for files in (forged, packed(tmp_path / "other", CacheKey("a stranger's"))):
        seeder.publish(files.payload(), "caches")
    Signatures(seeder).refresh()
    assert len(seeder.offered(files=True)) == 2


def test_a_warm_seed_keeps_one_copy_of_a_set_through_a_rotation(node, pod, tmp_path, caplog):
    mount = pod(STEPS[1])
    replica, warm = node(cache_key_file=pod(STEPS[1]) / "secret"), node(cache_key_file=mount / "secret")
    replica.seeder.publish(packed(tmp_path / "set", CacheKey("old")).payload(), "caches")
    eventually(lambda: len(key_ids(replica)) == 2, PATIENCE)
    threads.start("test", FileKeeper(warm, warm.seeder, Poller(warm.peers), 64 << 20).run, 0.05)
    eventually(lambda: len(key_ids(warm)) == 2, PATIENCE)
    replica.close()
    mount.update(STEPS[2])
    assert gets_caches(node, warm, STEPS[2], pod)
    assert len({publication.segments[0].address for publication in warm.seeder.offered(files=True)}) == 1

    later = node(cache_key_file=pod(STEPS[2]) / "secret")
    later.seeder.publish(packed(tmp_path / "later", CacheKey("new"), cpu="other").payload(), "caches")
    eventually(lambda: len(key_ids(warm)) > 2, PATIENCE)
    assert "another cache key" not in caplog.text


def test_caches_outlive_a_cleaner_that_removes_this_hosts_key(node, tmp_path):
    seed = node()
    first = CacheKey.of(seed.settings)
    seed.seeder.publish(packed(tmp_path / "set", first).payload(), "caches")
    for _ in range(2):  # The second turn of its upkeep has seen the set.
        (record,) = private_folder().glob("*.json")
        record.unlink()
        eventually(local_records, PATIENCE)
    shutil.rmtree(private_folder(), ignore_errors=True)
    second = CacheKey.of(seed.settings)
    assert second != first
    eventually(lambda: fetched(node(listen=False), second)[0], PATIENCE)
