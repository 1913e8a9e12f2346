"""Adding, listing and dropping models while rfork-seed runs."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest

import rfork
from rfork import ForkError
from rfork.net.security import Security
from rfork.protocol.models import MODELS_ROUTE
from rfork.settings import Settings
from rfork.swarm.node import SwarmNode
from seed_server.seed.cache import MemoryCache
from seed_server.seed.mirror import Mirror
from seed_server.seed.poller import Poller
from seed_server.seed.routes import add_model_routes
from seed_server.seed.store import ModelStore
from testbed import cli
from testbed.processes import eventually
from testbed.swarm import models
from testbed.warm_seed import checkpoints
from testbed.warm_seed.checkpoints import MIB, identity_of, served, stored

TOKEN = {"Authorization": f"Bearer {cli.TOKEN}"}


class Stepped:
    """A store behind its routes, which loads only when it is told to."""

    def __init__(self, stack, mib, **settings):
        self.memory = MemoryCache(mib * MIB)
        self.store = ModelStore(self.memory)
        self.node = stack.enter_context(
            SwarmNode(
                Settings.resolve(settings),
                listen=True,
                more_routes=lambda app, seeder: add_model_routes(app, seeder, self.store),
            )
        )
        self.url = self.node.seeder.url

    def ask(self, method, name=None, headers=TOKEN, **query):
        query |= {} if name is None else {"name": str(name)}
        url = self.url + MODELS_ROUTE
        return httpx.request(method, url, params=query, headers=headers, trust_env=False, timeout=60)

    def add(self, name, **query):
        return self.ask("POST", name, **query).raise_for_status().json()

    def drop(self, name, **query):
        return self.ask("DELETE", name, **query).raise_for_status().json()

    def states(self):
        return [model["state"] for model in self.ask("GET").json()["models"]]

    def settle(self):
        while self.store.load_next(self.node):
            pass
        return self.states()


@pytest.fixture
def store(monkeypatch):
    monkeypatch.setenv("RFORK_TOKEN", cli.TOKEN)
    with ExitStack() as stack:
        yield lambda mib=64, **settings: Stepped(stack, mib, **settings)


@pytest.fixture
def other(tmp_path):
    return checkpoints.sharded(tmp_path / "other", 2)


@pytest.mark.full
def test_a_rollout_keeps_its_rollback_copy(seed, folder, other, monkeypatch):
    monkeypatch.setenv("RFORK_TOKEN", cli.TOKEN)
    access = {"env": {"RFORK_TOKEN": cli.TOKEN}, "security": Security(cli.TOKEN)}
    first, second = seed(folder, ready=False, **access), seed("--empty", **access)
    first.wait_until_ready()
    old = identity_of(folder), stored(folder)
    for file in other.glob("*.safetensors"):
        shutil.copy(file, folder)
    new = identity_of(folder), stored(folder)

    added = cli.run("models", "add", folder)
    assert (added.returncode, len(cli.lines_with(added, folder, "is ready"))) == (0, 2), added.output
    for identity, tensors in (old, new):
        assert served(identity, seeds=[first.url]) == tensors
    assert second.get("/readyz").status == first.get("/readyz").status == 200

    ambiguous = cli.run("models", "drop", f"{folder}/")
    before, after = json.loads(cli.run("models", "--json").stdout)["seeds"][first.url]["models"]
    assert ambiguous.returncode == 1
    assert f"oldest first: {before['id']}, {after['id']}" in ambiguous.stderr
    assert (len(first.offers()), len(second.offers())) == (2, 1)

    assert cli.run("models", "drop", before["id"]).returncode == 0
    with pytest.raises(ForkError):
        served(old[0])
    assert len(cli.lines_with(cli.run("models"), after["id"], "ready", "4.00 MiB", folder)) == 2


def test_the_command_says_what_went_wrong(store, folder):
    assert "found no rfork-seed" in cli.run("models").stderr
    store(mib=3)
    for arguments, words in (
        (["add", folder], "--max-memory leaves 3.00 MiB"),
        (["drop", "acme/typo"], "no seed holds it"),
    ):
        done = cli.run("models", *arguments)
        assert (done.returncode, words in done.stderr) == (1, True), done.output


def test_many_requests_for_one_model_hold_it_once(store, folder):
    ours = store()
    with ThreadPoolExecutor(8) as pool:
        assert len({model["id"] for model in pool.map(ours.add, [folder, f"{folder}/"] * 4)}) == 1
        assert (ours.settle(), ours.memory.used) == (["ready"], 4 * MIB)
        answers = list(pool.map(lambda _: ours.ask("DELETE", folder), range(8)))
    assert {answer.status_code for answer in answers} <= {200, 404}
    assert (ours.states(), ours.memory.used, ours.node.seeder.offered()) == ([], 0, [])


def test_what_is_queued_counts_against_the_budget(store, folder, other):
    ours = store(mib=6)
    ours.add(folder)
    refusal = ours.ask("POST", other)
    assert (refusal.status_code, "leaves 2.00 MiB" in refusal.text) == (409, True)
    assert ours.drop(folder)["model"]["state"] == "dropped"
    ours.add(other)
    assert ours.settle() == ["ready"]
    assert served(identity_of(other)) == stored(other)


def test_memory_that_two_names_share_is_freed_with_the_last_name(store, folder, tmp_path):
    (link := tmp_path / "current").symlink_to(folder)
    ours = store(mib=4)
    ours.add(folder)
    ours.settle()
    assert ours.add(link)["state"] == "ready"
    ours.drop(folder)
    assert served(identity_of(link)) == stored(folder)
    ours.drop(link)
    assert ours.memory.used == 0


def test_a_failed_load_is_listed_harms_no_other_and_can_be_tried_again(store, folder, other):
    ours = store()
    for name in (folder, other):
        ours.add(name)
    checkpoints.edit(folder / "model-2.safetensors")
    assert (ours.settle(), ours.memory.used) == (["failed", "ready"], 4 * MIB)
    assert "changed while it was being read" in ours.ask("GET").json()["models"][0]["error"]
    ours.add(folder)
    assert ours.settle() == ["ready", "ready"]
    assert served(identity_of(folder)) == stored(folder)


@pytest.mark.parametrize(("rate", "timeout", "finishes"), [("4MB", 60, True), ("100KB", 0, False)])
def test_a_drop_waits_for_readers_until_its_deadline(store, folder, rate, timeout, finishes):
    ours = store(max_rate=rate)
    ours.add(folder)
    ours.settle()
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(served, identity_of(folder), seeds=[ours.url])
        eventually(lambda: ours.node.seeder.offered()[0].readers.admitted)
        assert ours.drop(folder, timeout=timeout)["readers_finished"] is finishes
        assert (
            reading.result(60) == stored(folder) if finishes else isinstance(reading.exception(60), ForkError)
        )
    assert ours.memory.used == 0


@pytest.mark.parametrize("added_again", [False, True])
def test_a_model_dropped_while_it_loads_is_freed_unless_it_is_added_again(store, folder, added_again):
    source, ours = store(max_rate="2MB"), store()
    source.add(folder)
    source.settle()
    ours.add(folder)
    with ThreadPoolExecutor() as pool:
        loading = pool.submit(ours.settle)
        eventually(lambda: ours.memory.used)
        assert ours.drop(folder)["model"]["state"] in ("dropping", "dropped")
        if added_again:
            ours.add(folder)
        loading.result(60)
    assert (ours.settle(), ours.memory.used) == ((["ready"], 4 * MIB) if added_again else ([], 0))
    assert len(ours.node.seeder.offered()) == added_again


def test_each_model_may_bring_its_own_version(store, folder, other):
    ours = store(weights_version="v1")
    ours.add(folder)
    assert "a version of its own" in ours.ask("POST", other).json()["detail"]
    ours.add(other, weights_version="v2")
    ours.settle()
    for path, version in ((folder, "v1"), (other, "v2")):
        assert served(identity_of(path, weights_version=version).named(None)) == stored(path)


def test_a_mirrors_copies_are_evicted_for_a_requested_model(store, folder):
    ours = store(mib=5)
    ours.store.mirror = Mirror(ours.node, ours.node.seeder, ours.memory, Poller(ours.node.peers), ())
    with rfork.serve(models.weights(2), "live"):
        assert ours.store.mirror.step()
        ours.add(folder)
        assert ours.settle() == ["ready"]
        assert not ours.store.mirror.step()
    assert [publication.model for publication in ours.node.seeder.offered()] == [str(folder)]


def test_the_token_guards_every_route(store, folder):
    ours = store()
    assert {ours.ask(method, folder, headers={}).status_code for method in ("GET", "POST", "DELETE")} == {401}


def test_without_a_token_only_the_seeds_own_user_changes_anything(store, folder, monkeypatch):
    monkeypatch.delenv("RFORK_TOKEN")
    ours = store()
    assert {ours.ask(method, folder).status_code for method in ("POST", "DELETE")} == {403}
    assert ours.states() == []
    assert cli.run("models", "add", folder, "--no-wait").returncode == 0
    assert ours.states() == ["queued"]


def test_bad_names_are_refused_at_once(store, folder):
    ours = store()
    for name, status, words in (
        ("", 422, ""),
        ("/a\nb", 422, "printable"),
        ("/a\0b", 422, "printable"),
        ("/" + "a" * 3000, 422, "2048"),
        ("/" + "a" * 1000, 400, "too long"),
        (folder / "absent", 400, "there is no folder"),
        (folder / "config.json", 400, "is a file"),
        ("ftp://127.0.0.1/model", 400, "a MODEL is"),
    ):
        answer = ours.ask("POST", name)
        assert (answer.status_code, words in answer.text) == (status, True), answer.text
    assert ours.ask("DELETE", folder).status_code == 404
    ours.node.seeder.drain(0)
    assert ours.ask("POST", folder).status_code == 503
    assert ours.states() == []
