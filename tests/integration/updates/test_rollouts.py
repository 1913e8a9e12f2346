"""What an update moves, and what replicas are afterwards."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import rfork
from testbed import cli, updates
from testbed.planner.processes import running_planner
from testbed.processes import eventually
from testbed.updates import digest, running, stepped, write

pytestmark = pytest.mark.slow


def assert_updated(results, peers, weights, state="updated"):
    assert [(result.url, result.state) for result in results] == [(p.url, state) for p in peers], results
    assert [peer.call(running) for peer in peers] == [digest(weights)] * len(peers)


def test_a_fine_tune_is_read_once_and_only_its_changes_travel(replicas, base, folder, tmp_path):
    peers, tuned = replicas(3), base | {"layers.7.weight": -base["layers.7.weight"]}
    results = rfork.update(write(tmp_path / "tuned", tuned))
    assert_updated(results, peers, tuned)
    size = results[0].total_bytes
    assert [(r.storage_bytes, r.peer_bytes) for r in results] == [(size, 0), (0, size // 50), (0, size // 50)]

    later = rfork.read_checkpoint(tmp_path / "tuned", fallback=False)
    assert digest(dict(later)) == digest(tuned) and later.report.source == "peer"
    eventually(lambda: [peer.call(updates.held_bytes) for peer in peers] == [size] * 3, 60)

    assert_updated(rfork.update(tmp_path / "tuned"), peers, tuned, "current")
    assert_updated(rfork.update(folder, at_a_time=1), peers, base)


def test_steps_of_training_travel_as_differences(replicas, base, tmp_path):
    peers, weights = replicas(2), base
    for step in range(4):
        trained = {name: tensor.clone() for name, tensor in weights.items()}
        with rfork.publish(trained, "steps", step) as version:
            for tensor in trained.values():
                tensor.zero_()  # Training goes on.
            results = rfork.update(version)
        assert_updated(results, peers, weights, "updated" if step else "current")
        assert all(r.peer_bytes <= 0.06 * version.nbytes for r in results)
        latest, weights = weights, stepped(weights, seed=step)
    # This version, and the one before for a rollback.
    eventually(lambda: max(peer.call(updates.held_bytes) for peer in peers) < 2.1 * version.nbytes, 60)

    # The publisher has gone, and a newcomer is on another base.
    everyone = [*peers, *replicas(1, write(tmp_path / "other", updates.tensors(9)))]
    assert sorted(result.state for result in rfork.update("steps@3")) == ["current", "current", "updated"]
    assert {peer.call(running) for peer in everyone} == {digest(latest)}


def test_versions_that_came_with_no_difference_do_not_pile_up(replicas):
    (peer,) = replicas(1)
    for run in (1, 2, 3):
        with rfork.publish(weights := updates.tensors(run), f"unrelated-{run}", 1) as version:
            assert_updated(rfork.update(version), [peer], weights)
        assert peer.call(updates.held_bytes) == min(run, 2) * version.nbytes


def test_an_early_update_waits_and_a_planner_finds_everyone(replicas, spawn):
    weights = updates.tensors(1)
    with running_planner(env={"RFORK_TOKEN": updates.TOKEN}) as planner, ThreadPoolExecutor() as pool:
        peers = replicas(2, planner=planner.url)
        early = pool.submit(rfork.update, "policy@1", planner=planner.url)
        eventually(
            lambda: cli.get(f"{peers[1].url}/rfork/v1/status", updates.TOKEN).json()["replica"]["ticket"]
        )
        spawn().call(updates.publish, weights, "policy", "1", planner=planner.url)
        assert_updated(early.result(120), peers, weights)


def test_what_does_not_fit_streams_during_the_pause(replicas, base, tmp_path):
    peers, tuned = replicas(2, retain="never"), updates.tensors(1)
    results = rfork.update(write(tmp_path / "tuned", tuned))
    assert_updated(results, peers, tuned)
    assert all(result.streamed and "`retain` is never" in result.detail for result in results)
    peers[0].call(updates.fail, 1)
    with rfork.publish(base, "streamed", 1) as version:
        assert [result.reason for result in rfork.update(version)] == ["apply_failed", "cannot_update"]
        assert [peer.call(running) for peer in peers] == [digest(tuned)] * 2
        assert_updated(rfork.update(version), peers, base)
    # Nobody has that version any more, so a switch from it could not be undone.
    with rfork.publish(tuned, "streamed", 2) as version:
        assert all("could not return to its present weights" in r.detail for r in rfork.update(version))
    assert [peer.call(running) for peer in peers] == [digest(base)] * 2
    assert [peer.call(updates.held_bytes) for peer in peers] == [0, 0]


def test_a_label_never_names_the_new_weights(replicas, base, folder, tmp_path, monkeypatch):
    def by_label(label):
        return digest(dict(rfork.read_checkpoint(empty, weights_version=label, fallback=False)))

    empty = shutil.copytree(folder, tmp_path / "empty", ignore=shutil.ignore_patterns("*.safetensors"))
    monkeypatch.setenv("RFORK_WEIGHTS_VERSION", "v1")
    (peer,), tuned = replicas(1), updates.tensors(1)
    rfork.update(write(tmp_path / "tuned", tuned))
    peer.call(updates.held_bytes)
    with pytest.raises(rfork.ForkError):
        by_label("v1")
    rfork.update(tmp_path / "tuned", weights_version="v2")
    assert by_label("v2") == digest(tuned)
    rfork.update(folder)
    assert by_label("v1") == digest(base)


def test_a_folder_that_was_overwritten_is_read_again(replicas, folder):
    peers, tuned = replicas(2), updates.tensors(1)
    assert_updated(rfork.update(write(folder, tuned)), peers, tuned)


def test_the_update_command_updates_replicas_and_reports_failures(replicas, base, tmp_path):
    ours = replicas(2)
    other = write(tmp_path / "other", {"w": torch.ones(4)}, {"model_type": "other"})
    (stranger,), tuned = replicas(1, other, served_name="other"), write(tmp_path / "tuned", stepped(base))
    done = cli.run("update", tuned)
    assert done.returncode == 0 and "2 updated" in done.stderr, done.output
    assert cli.lines_with(done, stranger.url, "skipped") and cli.lines_with(
        done, ours[1].url, "updated 6.25 MiB"
    )
    assert len(cli.lines_with(cli.run("status"), tuned, " 1 0")) == 2
    samples = cli.scrape(ours[0].url, updates.TOKEN)
    assert cli.value(samples, "rfork_version", version=str(tuned)) == 1
    assert cli.value(samples, "rfork_updates_total", result="updated") == 1

    named = cli.run("update", tuned, "--json", "--seeds", f"{ours[0].url},{stranger.url}")
    states = {result["url"]: result["state"] for result in json.loads(named.stdout)["replicas"]}
    assert (named.returncode, states) == (1, {ours[0].url: "current", stranger.url: "failed"})
    refused = cli.run("update", tuned, env={"RFORK_TOKEN": "another"})
    assert refused.returncode == 1 and len(cli.lines_with(refused, "the token was refused")) == 3
    assert cli.run("update", tuned, env={"RFORK_TOKEN": ""}).returncode == 2
