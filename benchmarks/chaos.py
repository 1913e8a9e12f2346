"""Forks among real processes, while their seeds are killed, frozen, corrupted and restarted at random.

Every replica must end with the right weights, from peers or from storage, within a deadline. It must still have
them after frozen seeds have resumed. The processes that live through the run must end with the descriptors that
they began with.
"""

import argparse
import random
import sys
import time
from collections import Counter

from benchmarks.weights import print_table, processes
from rfork.net.addresses import split_url
from testbed.peer import TRANSPORTS, PeerDied
from testbed.processes import free_port
from testbed.swarm import roles
from testbed.swarm.checks import holds

MIB = 24
STALL_SECONDS = 1
# Slow enough for a fault to land in the middle of a read.
SEED_SETTINGS = {"max_rate": "60MiB", "stall_timeout": STALL_SECONDS}
READ_SECONDS = 0.4
HUNG_SECONDS = 30
FAULTS = ("kill", "freeze", "corrupt", "restart", "close", "kill a fellow reader", "none")


class Arena:
    """One transport's lasting processes: a replica that loads again and again, and a seed that no fault touches."""

    def __init__(self, start, environment, dice):
        self._start = lambda: start(environment)
        self._dice = dice
        self._replica, self._witness = self._start(), self._start()
        self._witness_url = self._witness.call(roles.serve, MIB, **SEED_SETTINGS)
        # A first fork opens what a process keeps for good, such as an engine's libraries.
        self._replica.call(roles.load, MIB, seeds=[self._witness_url])
        self._replica.call(roles.close)
        self._descriptors = self._settled_descriptors()

    def fork(self, fault):
        """Returns the source, or `wrong`. A hang ends the run."""
        dice = self._dice
        victims = [self._start() for _ in range(dice.randint(1, 2))]
        urls = [victim.call(roles.serve, MIB, listen_port=free_port(), **SEED_SETTINGS) for victim in victims]
        others = []
        if fault == "kill a fellow reader" or dice.random() < 0.5:
            urls.append(self._witness_url)
        settings = {"seeds": urls, "stall_timeout": STALL_SECONDS}
        if fault == "kill a fellow reader":
            others.append(self._start())
            others[0].start(roles.load, MIB, **settings)
        try:
            load = self._replica.start(roles.load, MIB, **settings)
            for victim, url in zip(victims, urls, strict=False):
                time.sleep(dice.uniform(0, READ_SECONDS / len(urls)))
                self._strike(fault, victim, url, others)
            source = load.result(HUNG_SECONDS).source
            for victim in victims if fault == "freeze" else ():
                victim.resume()
                time.sleep(READ_SECONDS / 2)  # For late bytes to land.
            right = holds(self._replica, MIB)
            self._replica.call(roles.close)
        except (TimeoutError, PeerDied) as error:
            print(f"{error!r}\n{self._replica.log[-4000:]}")
            sys.exit(f"a fork hung or crashed after the fault `{fault}`")
        finally:
            for process in victims + others:
                process.discard()
        return source if right else "wrong"

    def leaked_descriptors(self):
        return sum(
            max(0, now - then)
            for now, then in zip(self._settled_descriptors(), self._descriptors, strict=True)
        )

    def _strike(self, fault, victim, url, others):
        if fault in ("kill", "restart"):
            victim.kill()
        if fault == "restart":  # At the same address, with other weights.
            others.append(self._start())
            others[-1].call(roles.serve, MIB, 2, name="other", listen_port=split_url(url)[1], **SEED_SETTINGS)
        elif fault == "freeze":
            victim.freeze()
        elif fault == "corrupt":
            victim.call(roles.corrupt)
        elif fault == "close":
            victim.call(roles.close)
        elif fault == "kill a fellow reader":
            others[0].kill()

    def _settled_descriptors(self):
        """A seed closes a dead reader's connections when they time out."""
        time.sleep(3 * STALL_SECONDS)
        return self._replica.descriptors, self._witness.descriptors


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--forks", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0, help="of the dice")
    parser.add_argument("--transports", nargs="+", choices=list(TRANSPORTS), default=list(TRANSPORTS))
    arguments = parser.parse_args()
    dice, outcomes = random.Random(arguments.seed), {fault: Counter() for fault in FAULTS}
    with processes() as start:
        arenas = {name: Arena(start, TRANSPORTS[name], dice) for name in arguments.transports}
        for number in range(arguments.forks):
            transport, fault = dice.choice(arguments.transports), dice.choice(FAULTS)
            outcome = arenas[transport].fork(fault)
            outcomes[fault][outcome] += 1
            print(f"{number + 1:4} {transport:9} {fault:21} {outcome}", flush=True)
        leaked = {name: arena.leaked_descriptors() for name, arena in arenas.items()}
    columns = ["peer", "storage", "wrong"]
    print()
    print_table(
        ["fault", *columns], [[fault, *(seen[c] for c in columns)] for fault, seen in outcomes.items()]
    )
    wrong = sum(seen["wrong"] for seen in outcomes.values())
    print(
        f"{arguments.forks} forks: {wrong} wrong, 0 hung, {sum(leaked.values())} leaked descriptors {leaked}"
    )
    sys.exit(1 if wrong or any(leaked.values()) else 0)


if __name__ == "__main__":
    main()
