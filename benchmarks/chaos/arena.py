"""A few lasting processes that play one round after another: some seed, some load, and one fault strikes."""

import itertools
import time
from collections import Counter
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import dataclass, field

import rfork
from benchmarks.chaos import members
from benchmarks.chaos.members import Caches, CheckpointReader, CheckpointSeed, Weights, do
from benchmarks.chaos.storage import URI, Storage
from testbed.peer import PeerDied
from testbed.processes import free_port

STALL_SECONDS = 3
HUNG_SECONDS = 60
SLACK = 1 / 8
"""Of a checkpoint. When the turns change, readers hear of it a moment apart, and may both take one."""

PAYLOADS = {"weights": Weights, "caches": Caches, "checkpoint": CheckpointSeed}
_MIB = {Weights: members.WEIGHTS_MIB, Caches: members.CACHES_MIB, CheckpointSeed: members.CHECKPOINT_MIB}
_SEED_FAULTS = ["kill seed", "freeze seed", "pause seed", "corrupt seed", "close seed", "replace seed"]
_READER_FAULTS = ["kill reader", "freeze reader", "pause reader"]
_ORIGIN_FAULTS = {
    "weights": ["origin raises"],
    "caches": [],
    "checkpoint": ["storage denies", "storage hangs", "storage is busy", "replace file", "truncate file"],
}
_READ_SECONDS = 1
"""What a seed takes to send one copy, so that a fault lands in the middle."""
_PAUSE_SECONDS = 0.5
_LATE_BYTES_SECONDS = 0.2


@dataclass(frozen=True)
class Plan:
    payload: str
    fault: str | None
    readers: int
    seeds: int = 0
    """That the fault strikes, if it is one of a seed."""
    has_sound_seed: bool = False
    daemons: int = 0
    """Of the readers of a checkpoint, so many are rfork-seed."""
    fixed_addresses: bool = True

    @classmethod
    def random(cls, dice):
        payload, is_cold = dice.choice(list(PAYLOADS)), dice.random() < 0.4
        fault = dice.choice(_READER_FAULTS + (_ORIGIN_FAULTS[payload] if is_cold else 2 * _SEED_FAULTS))
        seeds = dice.randint(1, 2) if fault in _SEED_FAULTS else 0
        has_sound_seed = not is_cold and (not seeds or dice.random() < 0.3)
        daemons = dice.choice([0, 0, 1, 2]) if payload == "checkpoint" else 0
        return cls(payload, fault, dice.randint(3, 4), seeds, has_sound_seed, daemons, dice.random() < 0.5)

    @property
    def title(self):
        return f"{self.payload}, {'from seeds' if self.seeds or self.has_sound_seed else 'from cold'}"

    @property
    def forced(self):
        """The reads of the origin that the readers which the fault spares may make between them."""
        if self.has_sound_seed or self.fault == "pause seed":
            return 0
        versions = 2 if self.fault == "replace file" else 1
        return versions + SLACK * (self.payload == "checkpoint")


@dataclass
class Result:
    counts: Counter = field(default_factory=Counter)
    """Of loads that were under way when the fault struck, and of all that went amiss."""
    reads: float = 0
    notes: list = field(default_factory=list)

    def amiss(self, what, note):
        self.counts[what] += 1
        self.notes.append(f"{what}: {note}")


class Arena:
    """No fault touches its first reader or its sound seed, whose descriptors are counted."""

    def __init__(self, number, start, store, environment, dice):
        self._dice, self._storage, self._port = dice, Storage(store), free_port()
        self._number, self._start, self._environment = number, start, environment
        self._names = (f"p{count}" for count in itertools.count())
        self._idle = []
        self._reader, self._seed = self._process(), self._process()
        self._descriptors = {}

    def warm_up(self):
        """First loads open what a process keeps for good, such as an engine's libraries."""
        for payload in PAYLOADS:
            self.play(Plan(payload, None, 2, has_sound_seed=True, daemons=payload == "checkpoint"))
        self.play(Plan("checkpoint", None, 2))
        self._descriptors = self._settled_descriptors()

    def leaked_descriptors(self):
        now = self._settled_descriptors()
        return sum(max(0, now[peer] - then) for peer, then in self._descriptors.items() if peer in now)

    def play(self, plan):
        """Gives the result, with every process's log among its notes if anything went amiss."""
        self._cast, result = {}, Result()
        self._storage.restore()
        try:
            self._play(plan, result)
        except (TimeoutError, PeerDied) as error:
            result.amiss("hung" if isinstance(error, TimeoutError) else "failed", type(error).__name__)
            for peer in self._cast:
                with suppress(PeerDied):
                    wait([peer.start(members.print_stacks)], 1)
                peer.kill()
        if result.notes:
            result.notes += [
                f"--- {p.name} at {p.host}\n{p.output[start:]}" for p, start in self._cast.items()
            ]
        self._reader, self._seed = (p if p.alive else self._process() for p in (self._reader, self._seed))
        self._idle += [peer for peer in self._cast if peer.alive and peer not in (self._reader, self._seed)]
        return result

    def _play(self, plan, result):
        kind, dice = PAYLOADS[plan.payload], self._dice
        seeds = [self._process() for _ in range(plan.seeds)]
        readers = [self._reader, *(self._process() for _ in range(plan.readers - 1))]
        everyone = [*readers, *seeds, *[self._seed] * plan.has_sound_seed]
        for place, peer in enumerate(everyone):
            # The second and the third share a host, as ranks do.
            host = f"127.{self._number + 1}.0.{1 + place - (place == 2)}"
            self._place(peer, host, self._port + 2 * (place == 2))
        for serving in [self._serve(peer, kind) for peer in everyone[plan.readers :]]:
            serving.result(HUNG_SECONDS)
        addresses = [f"{peer.host}:{peer.port}" for peer in everyone] if plan.fixed_addresses else []
        daemons = dice.sample(readers, plan.daemons)
        for peer in readers:
            role = CheckpointReader if kind is CheckpointSeed and peer not in daemons else kind
            self._become(peer, role, seeds=addresses)
        self._storage.slow_down(peer.name for peer in readers)
        loads = {peer: peer.start(do, "load", URI) for peer in readers}
        time.sleep(dice.uniform(0.1, _READ_SECONDS))

        # Whoever is using the origin matters most.
        victim = max(readers[1:], key=lambda peer: (peer.call(do, "origin_uses"), dice.random()))
        under_way = [peer for peer, load in loads.items() if not load.done()]
        frozen, struck = self._strike(plan, seeds, victim, kind)
        spared = [peer for peer in readers if peer is not struck]
        self._await(loads[peer] for peer in spared)
        uses = [self._storage.copies[peer.name] + peer.call(do, "origin_uses") for peer in spared]
        self._storage.end_hang()
        for peer in frozen:
            peer.resume()
            time.sleep(_LATE_BYTES_SECONDS)
        self._await(loads.values())

        result.reads = sum(uses)
        if result.reads > plan.forced:
            result.amiss("stampedes", f"{uses} reads, of {[peer.name for peer in spared]}")
        for peer in readers:
            if not (peer is struck and plan.fault == "kill reader"):
                result.counts["loads"] += peer in under_way
                self._judge(plan, peer, loads[peer].exception(), peer is struck, result)
        for leaving in [peer.start(do, "leave") for peer in self._cast if peer.alive]:
            leaving.result(HUNG_SECONDS)

    def _strike(self, plan, seeds, reader, kind):
        """Gives the processes that stay frozen, and the reader that was struck, if any."""
        storage, (verb, _, noun) = self._storage, (plan.fault or "").partition(" ")
        victims = {"seed": seeds, "reader": [reader]}.get(noun, [])
        for victim in victims:
            if verb in ("kill", "replace"):
                victim.kill()
            if verb == "replace":  # At the same address, with other bytes.
                self._place(successor := self._process(), victim.host, victim.port)
                self._serve(successor, kind, other=True).result(HUNG_SECONDS)
            elif verb in ("freeze", "pause"):
                victim.freeze()
            elif verb in ("corrupt", "close"):
                victim.call(do, verb)
        if verb == "pause":
            time.sleep(_PAUSE_SECONDS)
            for victim in victims:
                victim.resume()
        {
            "origin raises": lambda: reader.call(do, "break_origin"),
            "storage denies": lambda: storage.deny(reader.name),
            "storage hangs": lambda: storage.hang(reader.name),
            "storage is busy": storage.fail_twice,
            "replace file": storage.replace_a_file,
            "truncate file": storage.truncate_a_file,
        }.get(plan.fault, lambda: None)()
        if plan.fault in ("kill reader", "freeze reader", "origin raises", "storage denies", "storage hangs"):
            storage.expect_no_more_of(reader.name)
        else:
            reader = None
        return victims if verb == "freeze" else [], reader

    def _judge(self, plan, peer, error, was_struck, result):
        """An error is right only where the fault took the bytes away, and only after tensors of one version."""
        kind = PAYLOADS[plan.payload]
        versions = self._storage.versions if kind is CheckpointSeed else [kind.expected()]
        held = peer.call(do, "held")
        if error is None:
            is_right = held in versions
        else:
            is_right = kind is not CheckpointSeed or any(held == v[: len(held)] for v in versions)
            is_excused = {
                "origin raises": was_struck and isinstance(error, OSError),
                "storage denies": was_struck and "denied" in str(error),
                "storage hangs": was_struck and isinstance(error, rfork.RforkError),
                "replace file": "changed" in str(error),
                "truncate file": "truncated" in str(error) or "changed" in str(error),
            }.get(plan.fault)
            if is_excused:
                result.counts["refused"] += 1
            else:
                result.amiss("failed", f"{peer.name}: {error!r} {getattr(error, '__notes__', '')}")
        if not is_right:
            result.amiss("wrong", f"{peer.name} holds {held}")

    def _await(self, loads):
        if wait(list(loads), HUNG_SECONDS).not_done:
            raise TimeoutError

    def _process(self):
        if self._idle:
            return self._idle.pop()
        name = next(self._names)
        peer = self._start(self._environment | self._storage.env(name))
        peer.name = name
        return peer

    def _place(self, peer, host, port):
        peer.host, peer.port = host, port
        self._cast[peer] = len(peer.output)

    def _become(self, peer, kind, **settings):
        settings |= {"host": peer.host, "listen_port": peer.port, "stall_timeout": STALL_SECONDS}
        peer.call(members.become, kind, settings)

    def _serve(self, peer, kind, other=False):
        self._become(
            peer, kind, seeds=f"{peer.host}:{peer.port}", max_rate=(_MIB[kind] << 20) / _READ_SECONDS
        )
        return peer.start(do, "serve", URI, other)

    def _settled_descriptors(self):
        """A seed closes a dead reader's connections when they time out."""
        time.sleep(2 * STALL_SECONDS)
        return {peer: peer.descriptors for peer in (self._reader, self._seed)}
