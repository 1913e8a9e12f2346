"""A replica runs the old version or the new one, whatever fails."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import rfork
from testbed import cli, updates
from testbed.processes import eventually
from testbed.updates import CONFIG, digest, running, write

pytestmark = pytest.mark.full


def status(url):
    return cli.get(f"{url}/rfork/v1/status", updates.TOKEN).json()


def is_fetching(url):
    return any(not offer["complete"] for offer in status(url)["offers"])


def test_a_version_that_does_not_fit_the_model_is_refused_by_name(replicas, base, tmp_path):
    peers, first = replicas(2), "layers.0.weight"
    versions = {
        f"missing tensors: {first}": {name: tensor for name, tensor in base.items() if name != first},
        "extra tensors: more": base | {"more": torch.ones(2)},
        f"misshapen tensors: {first} (bfloat16[256, 256]": base | {first: base[first].view(256, 256)},
        f"misshapen tensors: {first} (int16": base | {first: base[first].view(torch.int16)},
    }
    for number, (words, weights) in enumerate(versions.items()):
        with rfork.publish(weights, "bad", number) as version:
            results = rfork.update(version) + rfork.update(write(tmp_path / str(number), weights))
        assert len(results) == 4
        assert all(
            (r.state, r.reason) == ("failed", "version_mismatch") and words in r.detail for r in results
        )
        assert {r.peer_bytes + r.storage_bytes for r in results} == {0}
    other_rope = write(tmp_path / "rope", updates.tensors(1), CONFIG | {"rope_theta": 5e5})
    assert "rope_theta in config.json is 500000, not 10000" in rfork.update(other_rope)[1].detail
    assert {r.reason for r in rfork.update(tmp_path / "nowhere")} == {"storage_failed"}
    assert {r.reason for r in rfork.update("never@1", wait_timeout=0.3)} == {"no_version"}
    assert {peer.call(running) for peer in peers} == {digest(base)}
    saved_again = write(tmp_path / "fine", base, CONFIG | {"rope_theta": 1e4, "transformers_version": "9"})
    assert all(result.ok for result in rfork.update(saved_again))


def test_the_publisher_dies_while_staging(replicas, spawn, base):
    peers, publisher = replicas(2), spawn()
    publisher.call(updates.publish, updates.tensors(1), "policy", "1", max_rate="200kB")
    with ThreadPoolExecutor() as pool:
        update = pool.submit(rfork.update, "policy@1")
        eventually(lambda: all(is_fetching(peer.url) for peer in peers), 60)
        publisher.kill()
        assert [result.state for result in update.result(120)] == ["failed"] * 2
    size = sum(tensor.nbytes for tensor in base.values())
    eventually(lambda: [peer.call(updates.held_bytes) for peer in peers] == [size] * 2, 60)
    assert {peer.call(running) for peer in peers} == {digest(base)}


def test_an_update_that_failed_does_not_pin_the_tensors_that_it_shared(replicas, spawn, base, tmp_path):
    (peer,), publisher = replicas(1), spawn()
    publisher.call(updates.publish, base | updates.tensors(1, count=25), "policy", "1", max_rate="200kB")
    with ThreadPoolExecutor() as pool:
        update = pool.submit(rfork.update, "policy@1")
        eventually(lambda: is_fetching(peer.url), 60)
        publisher.kill()
        assert [result.state for result in update.result(120)] == ["failed"]
    (result,) = rfork.update(write(tmp_path / "next", updates.tensors(2)))
    assert result.ok and peer.call(updates.held_bytes) < 1.1 * result.total_bytes


def test_a_replica_dies_while_staging(replicas, spawn):
    peers, weights = replicas(3), updates.tensors(1)
    spawn().call(updates.publish, weights, "policy", "1", max_rate="2MB")
    with ThreadPoolExecutor() as pool:
        update = pool.submit(rfork.update, "policy@1")
        eventually(lambda: is_fetching(peers[0].url), 60)
        peers[0].kill()
        assert [result.state for result in update.result(120)] == ["failed", "updated", "updated"]
    assert {peer.call(running) for peer in peers[1:]} == {digest(weights)}


def test_a_failure_to_apply_restores_or_stops_and_ends_a_rollout(replicas, base, tmp_path):
    peers, tuned = replicas(2), write(tmp_path / "tuned", updates.tensors(1))
    peers[0].call(updates.fail, 1)
    first, second = rfork.update(tuned, at_a_time=1)
    assert first.reason == "apply_failed" and "the old version was restored" in first.detail
    assert "not tried" in second.detail
    assert [peer.call(running) for peer in peers] == [digest(base)] * 2
    peers[0].call(updates.fail, 2)
    assert "the replica stops" in rfork.update(tuned)[0].detail
    assert [peer.call(running) for peer in peers] == [None, digest(base)]


def test_of_two_updates_at_once_one_wins_everywhere(replicas):
    peers, versions = replicas(3), [updates.tensors(seed) for seed in (1, 2)]
    with (
        rfork.publish(versions[0], "one", 1),
        rfork.publish(versions[1], "two", 1),
        ThreadPoolExecutor() as pool,
    ):
        for at_a_time in (None, 1):
            both = [pool.submit(rfork.update, name, at_a_time=at_a_time) for name in ("one@1", "two@1")]
            won = [all(result.ok for result in update.result(120)) for update in both]
            (weights,) = {peer.call(running) for peer in peers}
            assert weights in [digest(version) for version, ok in zip(versions, won, strict=True) if ok]

        # The earlier one is already switching on one replica.
        peers[0].call(updates.allow_switch, False)
        ticket = status(peers[0].url)["replica"]["ticket"]
        earlier = pool.submit(rfork.update, "one@1", at_a_time=1)
        ticket = eventually(lambda: (now := status(peers[0].url)["replica"]["ticket"]) != ticket and now, 60)
        later = pool.submit(rfork.update, "two@1")
        eventually(lambda: all(status(peer.url)["replica"]["ticket"] > ticket for peer in peers), 60)
        peers[0].call(updates.allow_switch, True)
        assert all(result.ok for result in later.result(120))
        assert "superseded" in {result.reason for result in earlier.result(120)}
        assert {peer.call(running) for peer in peers} == {digest(versions[1])}


def test_a_replica_frees_what_it_staged_for_a_command_that_died(replicas, spawn, base):
    (peer,), command = replicas(1, stall_timeout=1), spawn()
    spawn().call(updates.publish, updates.tensors(1), "policy", "1", max_rate="3MB")
    command.start(rfork.update, "policy@1")
    eventually(lambda: is_fetching(peer.url), 60)
    command.kill()
    eventually(lambda: status(peer.url)["replica"]["failed_updates"], 60)
    assert peer.call(updates.held_bytes) == sum(tensor.nbytes for tensor in base.values())
    assert peer.call(running) == digest(base)
