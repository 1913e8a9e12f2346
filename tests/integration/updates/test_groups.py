"""An update reaches the replicas that it is aimed at, lasts, and can be undone."""

import json
import shutil

import httpx
import psutil
import pytest
import torch

import rfork
from testbed import cli, updates
from testbed.planner.processes import running_planner, running_redis
from testbed.processes import eventually
from testbed.updates import OVERFLOWS, digest, running, tensors, write
from testbed.warm_seed.fixtures import seed  # noqa: F401

pytestmark = pytest.mark.full


@pytest.fixture
def planner():
    with running_planner(env={"RFORK_TOKEN": updates.TOKEN}) as started:
        yield started


@pytest.fixture
def tuned(tmp_path):
    return write(tmp_path / "tuned", tensors(1))


def states(results, peers):
    by_url = {result.url: result.state for result in results}
    return [by_url.get(peer.url) for peer in peers]


def variants(peers):
    """Which of `tensors(0)`, `tensors(1)` and so on each runs."""
    known = {digest(tensors(variant)): variant for variant in range(4)}
    return [known.get(peer.call(running)) for peer in peers]


def state_of(peer):
    return cli.get(f"{peer.url}/rfork/v1/status", updates.TOKEN).json()["replica"]


def test_an_update_with_seeds_reaches_only_those_replicas_and_sets_no_target(
    replicas, planner, tuned, monkeypatch
):
    monkeypatch.setenv("RFORK_PLANNER", planner.url)
    peers = replicas(2)
    assert cli.run("update", tuned, "--seeds", peers[1].url).returncode == 0
    assert variants([*peers, *replicas(1)]) == [0, 1, 0]
    doctor = cli.run("doctor", "--no-transfers")
    assert doctor.returncode == 1 and cli.lines_with(doctor, "toy is a mix of versions", tuned)
    assert states(rfork.rollback(), peers) == ["skipped", "updated"]
    assert variants(peers) == [0, 0]


def test_a_canary_grows_and_a_dry_run_changes_nothing(replicas, tuned):
    peers = replicas(3)
    assert states(rfork.update(tuned, count=2, dry_run=True), peers) == ["planned", "planned", "skipped"]
    assert [(state_of(peer)["ticket"], state_of(peer)["failed_updates"]) for peer in peers] == [(None, 0)] * 3
    assert states(rfork.update(tuned, count=1), peers) == ["updated", "skipped", "skipped"]
    assert states(rfork.update(tuned, count=2), peers) == ["current", "updated", "skipped"]
    assert states(rfork.update(tuned, dry_run=True), peers) == ["current", "current", "planned"]
    assert variants([*peers, *replicas(1)]) == [1, 1, 0, 0]
    rfork.rollback()
    assert variants(peers) == [0, 0, 0]


def test_a_version_that_two_served_models_could_take_needs_a_name(replicas, tuned):
    peers = [*replicas(1, served_name="chat"), *replicas(1, served_name="legal")]
    refused = cli.run("update", tuned)
    assert refused.returncode == 1 and "`chat`, `legal`" in refused.stderr
    with pytest.raises(rfork.ForkError, match="They serve `chat`, `legal`"):
        rfork.update(tuned, served_name="other")
    done = cli.run("update", tuned, "--served-name=legal", "--json")
    assert {each["served_name"]: each["state"] for each in json.loads(done.stdout)["replicas"]} == {
        "chat": "skipped",
        "legal": "updated",
    }
    assert (variants(peers), state_of(peers[0])["ticket"]) == ([0, 1], None)
    rfork.update(tuned, served_name="chat")
    with pytest.raises(rfork.ForkError, match="several served models have been updated"):
        rfork.rollback()
    assert cli.run("rollback", "--served-name=chat").returncode == 0
    assert variants(peers) == [0, 1]


def test_a_new_replica_loads_the_target_unless_it_starts_another_group(replicas, folder, tuned, tmp_path):
    [first] = replicas(1)
    rfork.update(tuned)
    copy, other = shutil.copytree(folder, tmp_path / "copy"), write(tmp_path / "other", tensors(2))
    later = [*replicas(1), *replicas(1, copy), *replicas(1, other), *replicas(1, served_name="legal")]
    assert variants([first, *later]) == [1, 1, 1, 2, 0]
    write(folder, tensors(3))
    assert variants(replicas(1)) == [3]


def test_replicas_that_list_a_seed_which_lists_nobody_are_one_group(replicas, tuned, tmp_path):
    [first] = replicas(1, seeds="127.0.0.1:1")
    [second] = replicas(1, seeds=first.url)
    rfork.update(tuned, seeds=first.url)
    assert (variants([first, second]), state_of(first)["target"]) == ([1, 0], None)
    rfork.update(tuned, seeds=[first.url, second.url])
    assert variants(replicas(1, seeds=second.url)) == [1]


@pytest.mark.parametrize("store", ["memory", "redis"])
def test_the_planner_remembers_a_target_that_no_replica_is_left_to_tell(replicas, tuned, store):
    with (
        running_redis() as redis,
        running_planner(
            *(["--store", redis.url] if store == "redis" else []), env={"RFORK_TOKEN": updates.TOKEN}
        ) as planner,
    ):
        [first] = replicas(1, planner=planner.url)
        rfork.update(tuned, planner=planner.url)
        first.kill()
        [second] = replicas(1, planner=planner.url)
        assert variants([second]) == [1]
        second.kill()
        write(tuned, tensors(2))
        with pytest.raises(Exception, match="no longer has the tensors that replicas ran"):
            replicas(1, planner=planner.url)


def test_a_published_version_is_a_target_only_while_somebody_holds_it(replicas, planner):
    [first] = replicas(1, planner=planner.url)
    with rfork.publish(tensors(1), "policy", 1, planner=planner.url) as version:
        rfork.update(version, planner=planner.url)
    [second] = replicas(1, planner=planner.url)
    assert variants([second]) == [1]
    for peer in (first, second):
        peer.kill()
    [third] = replicas(1, planner=planner.url)
    assert variants([third]) == [0] and "nobody holds the group's target" in third.output


def test_an_update_finds_drained_replicas_just_after_the_planner_has_restarted(replicas, planner, tuned):
    peers = replicas(3, planner=planner.url, heartbeat_interval=600)
    peers[1].call(updates.drain)
    planner.restart()
    assert states(rfork.update(tuned, planner=planner.url), peers) == ["updated"] * 3
    planner.restart()
    assert variants([*peers, *replicas(1, planner=planner.url)]) == [1] * 4


def test_a_replica_that_was_frozen_fails_the_command_and_catches_up(replicas, tuned):
    peers = replicas(2, stall_timeout=1)
    peers[0].freeze()
    assert states(rfork.update(tuned, stall_timeout=1), peers) == ["failed", "updated"]
    peers[0].resume()
    eventually(lambda: variants(peers) == [1, 1], 60)


def test_one_at_a_time_stops_at_a_replica_that_cannot_stage(replicas, tuned):
    peers = replicas(2)
    peers[0].call(updates.lose_storage)
    results = rfork.update(tuned, at_a_time=1)
    assert "not tried" in results[1].detail and variants(peers) == [0, 0]


def test_a_name_that_was_used_before_is_not_taken_for_the_new_bytes(replicas):
    peers = replicas(1)
    with rfork.publish(tensors(1), "policy", 1) as version:
        rfork.update(version)
    with rfork.publish(tensors(2), "policy", 1) as version:
        pass
    assert [result.reason for result in rfork.update(version, wait_timeout=0.5)] == ["no_version"]
    assert variants(peers) == [1]


@pytest.mark.parametrize("retain", ["auto", "never"])
def test_values_that_are_not_finite_are_refused_unless_they_were_there(replicas, tmp_path, retain):
    masked = tensors(0) | {"mask": torch.tensor([0, -torch.inf])}
    peers = replicas(2, write(tmp_path / "masked", masked), retain=retain)
    for number, value in enumerate((torch.nan, torch.inf)):
        bad = masked | tensors(1)
        bad["layers.9.weight"][-1] = value
        with rfork.publish(bad, "policy", number) as version:
            results = rfork.update(version)
        assert "layers.9.weight has values that are not finite" in results[0].detail
        assert [peer.call(running) for peer in peers] == [digest(masked)] * 2
    assert states(rfork.update(write(tmp_path / "fine", masked | tensors(1))), peers) == ["updated"] * 2


def test_a_version_that_fails_its_probe_reaches_one_replica_and_leaves_it(replicas):
    peers, bad = replicas(3), tensors(2)
    bad["layers.0.weight"][0] = OVERFLOWS
    for number, weights in enumerate((tensors(1), bad)):
        with rfork.publish(weights, "policy", number) as version:
            results = rfork.update(version)
    assert ["not tried" in result.detail for result in results] == [False, True, True]
    assert variants([*peers, *replicas(1)]) == [1] * 4


def test_a_rollback_needs_neither_the_trainer_nor_an_overwritten_folder(replicas, folder):
    peers = replicas(2)
    with pytest.raises(rfork.ForkError, match="no replica has been updated"):
        rfork.rollback()
    rfork.update(write(folder, tensors(3)))
    rfork.rollback()
    assert variants(peers) == [0, 0]
    for step in (1, 2):
        with rfork.publish(tensors(step), "policy", step) as version:
            rfork.update(version)
    peers += replicas(1, served_name="toy", model=write(folder.with_name("again"), tensors(0)))
    assert states(rfork.rollback(), peers) == ["updated"] * 3
    assert variants(peers) == [1, 1, 1]


def test_steps_that_each_change_another_tensor_do_not_use_up_descriptors(replicas, base):
    [peer], weights = replicas(1), dict(base)
    for step, name in enumerate(list(base)[:20]):
        weights[name] = -weights[name]
        with rfork.publish(weights, "policy", step) as version:
            [result] = rfork.update(version)
        assert result.peer_bytes <= version.nbytes / 50 or not step
    assert peer.call(running) == digest(weights)
    assert max(peer.call(updates.open_regions), updates.open_regions()) <= 12


def test_a_huge_order_is_refused_before_it_is_read(replicas):
    [peer] = replicas(1)
    before = psutil.Process(peer.pid).memory_info().rss
    pieces = (b" " * (1 << 20) for _ in range(300))
    with pytest.raises(httpx.HTTPError):
        headers = {"Authorization": f"Bearer {updates.TOKEN}"}
        httpx.post(
            f"{peer.url}/rfork/v1/update", content=pieces, headers=headers, trust_env=False
        ).raise_for_status()
    assert psutil.Process(peer.pid).memory_info().rss - before < 40 << 20


def test_a_mirror_keeps_one_copy_of_the_target_and_nothing_of_a_trainer(replicas, seed):  # noqa: F811
    def mirrored():
        return [
            offer["model"]
            for offer in cli.get(f"{mirror.url}/rfork/v1/status", updates.TOKEN).json()["offers"]
        ]

    replicas(1)
    mirror = seed("--mirror", env={"RFORK_TOKEN": updates.TOKEN}, ready=False)
    with rfork.publish(tensors(3), "unused", 1):
        for step in (1, 2):
            with rfork.publish(tensors(step), "policy", step) as version:
                rfork.update(version)
            eventually(lambda: mirrored() == [version.model], 60)
