"""Loads among real processes, while seeds, fellow readers and storage fail at random.

Every load must end within a deadline, with the right bytes, and still have them after frozen peers have resumed.
The readers that a fault spares must use the origin no more than it forces them to. The processes that live through
the run must end with the descriptors that they began with.
"""

import argparse
import multiprocessing
import random
import sys
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.chaos.arena import Arena, Plan
from benchmarks.weights import print_table, processes
from testbed.peer import TRANSPORTS
from testbed.stores import running_store

_AMISS = ["wrong", "hung", "failed", "stampedes"]
_PRELOADED = [
    "rfork.api",
    "rfork.checkpoint.buckets",
    "benchmarks.chaos.members",
    *(f"seed_server.seed.{name}" for name in ("file_keeper", "mirror", "routes", "store")),
]


class Tally:
    """Of all arenas."""

    def __init__(self, logs):
        self.counts, self.total, self.most_reads = defaultdict(Counter), Counter(), Counter()
        self._logs, self._lock, self._started = logs, threading.Lock(), time.monotonic()

    def add(self, transport, plan, result):
        with self._lock:
            result.counts["rounds"] = 1
            self.counts[plan.title] += result.counts
            self.total += result.counts + Counter({transport: result.counts["loads"]})
            if plan.fault != "replace file":
                self.most_reads[plan.title] = max(self.most_reads[plan.title], result.reads)
            line = f"{transport:9} {plan.title:23} {plan.fault:16} {result.reads:.2f} reads"
            if result.notes:
                self._logs.mkdir(parents=True, exist_ok=True)
                path = self._logs / f"round-{self.total['rounds']}.log"
                path.write_text("\n".join([f"{transport} {plan}", *result.notes]))
                line += f"  {result.notes[0][:100]}: see {path}"
            print(f"{time.monotonic() - self._started:4.0f} s {self.total['loads']:5} {line}", flush=True)


def run_arena(number, transport, arguments, tally):
    """Gives the descriptors that leaked."""
    dice = random.Random(f"{arguments.seed} {number}")
    with running_store() as store, processes() as start:
        arena = Arena(number, start, store, TRANSPORTS[transport], dice)
        arena.warm_up()
        while tally.total["loads"] < arguments.loads:
            plan = Plan.random(dice)
            if arguments.only in f"{plan.title} {plan.fault}":
                tally.add(transport, plan, arena.play(plan))
        return arena.leaked_descriptors()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loads", type=int, default=2000, help="that are under way when a fault strikes")
    parser.add_argument("--seed", type=int, default=0, help="of the dice")
    parser.add_argument("--only", default="", help="the rounds whose description has this text")
    parser.add_argument(
        "--transports",
        nargs="+",
        choices=list(TRANSPORTS),
        default=["stream"] * 3 + list(TRANSPORTS),
        help="each gets processes of its own, and all play at once",
    )
    parser.add_argument("--logs", type=Path, default=Path("build/chaos"), help="of rounds that go amiss")
    arguments = parser.parse_args()
    multiprocessing.set_forkserver_preload(_PRELOADED)
    tally = Tally(arguments.logs)
    with ThreadPoolExecutor(len(arguments.transports)) as pool:
        runs = [pool.submit(run_arena, *each, arguments, tally) for each in enumerate(arguments.transports)]
        leaked = [run.result() for run in runs]
    columns, total = ["rounds", "loads", "refused", *_AMISS], tally.total
    print()
    print_table(
        ["", *columns, "most reads in a round"],
        [
            [title, *(counts[column] for column in columns), f"{tally.most_reads[title]:.2f}"]
            for title, counts in sorted(tally.counts.items())
        ],
    )
    print(f"{total['loads']} faulted loads:", *(f"{total[what]} {what}," for what in _AMISS), end=" ")
    print(f"{sum(leaked)} leaked descriptors {leaked}")
    print(", ".join(f"{total[name]} over {name}" for name in dict.fromkeys(arguments.transports)))
    sys.exit(1 if any(leaked) or any(total[what] for what in _AMISS) else 0)


if __name__ == "__main__":
    main()
