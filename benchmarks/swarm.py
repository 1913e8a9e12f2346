"""Swarms of separate processes on hosts that are network namespaces, each limited to 200 Mbit/s both ways."""

import argparse
import secrets
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks import simulation, swarm_roles
from benchmarks.plot import plot_swarm
from benchmarks.swarm_roles import NBYTES
from benchmarks.weights import print_machine, print_table, processes, verdict
from testbed.hosts import NoNamespaces, network

LINK = 25e6
SLOW_LINK = LINK / 4
"""At which two cores can play 17 hosts and their network."""
STORAGE_SECONDS = 2
_PATIENCE = 600


@dataclass
class Run:
    seconds: float
    """Until the last replica had its weights."""
    reports: list
    received: list
    cpu_percent: float
    """Of the whole machine, which plays every host and the network too."""

    @property
    def storage_reads(self):
        return sum(report.source == "storage" for report in self.reports)


def run(seed_rates, replica_rates, *, seed_settings=None, kill_seed_after=None, **settings):
    """With no seeds, the replicas are given each other's addresses, as a headless Service would."""
    with network([*seed_rates, *replica_rates]) as hosts, processes() as start:
        env = {"RFORK_TOKEN": secrets.token_hex(16), "RFORK_LISTEN_PORT": "7000"}
        seed_hosts, replica_hosts = hosts[: len(seed_rates)], hosts[len(seed_rates) :]
        seeds = [start(env) for _ in seed_hosts]
        for process, host in zip(seeds, seed_hosts, strict=True):
            process.call(swarm_roles.seed, host, transport=settings.get("transport"), **(seed_settings or {}))
        settings["seeds"] = [f"{host.address}:7000" for host in seed_hosts or replica_hosts]
        replicas = [start(env) for _ in replica_hosts]
        for process in replicas:
            process.call(swarm_roles.prepare)
        start_at = time.time() + 0.5
        loads = [
            process.start(swarm_roles.replica, host, start_at, STORAGE_SECONDS, **settings)
            for process, host in zip(replicas, replica_hosts, strict=True)
        ]
        time.sleep(max(0, start_at - time.time()))
        psutil.cpu_percent()
        if kill_seed_after:
            time.sleep(kill_seed_after)
            seeds[0].kill()
        seconds, reports = zip(*(load.result(_PATIENCE) for load in loads), strict=True)
        busy = psutil.cpu_percent()
        if not all(process.call(swarm_roles.is_right) for process in replicas):
            raise AssertionError("a replica has wrong weights")
        result = Run(max(seconds), list(reports), [host.traffic()[0] for host in replica_hosts], busy)
    if seed_rates and not kill_seed_after and result.storage_reads:
        raise AssertionError(f"a replica read storage: {[report.summary() for report in reports]}")
    return result


def scale_out(counts, transports, plot):
    methods = {f"rfork over {name}": ((1, *counts), {"transport": name}) for name in transports}
    if plot:
        # Every replica reads all of it from the one seed, at once.
        methods["single source"] = ((1, 8), {"seed_settings": {"max_readers": 8}, "serve": False})
    curves, rows = {}, []
    for title, (sizes, settings) in methods.items():
        runs = {count: run([LINK], [LINK] * count, **settings) for count in sizes}
        curve = curves[title] = {count: result.seconds / runs[1].seconds for count, result in runs.items()}
        for count, result in runs.items():
            most = None if title == "single source" else {8: 1.5}.get(count)
            target = f"at most {most}: {verdict(curve[count] <= most)}" if most else ""
            figures = f"{result.seconds:.1f}", f"{curve[count]:.2f}", f"{result.cpu_percent:.0f}%"
            rows.append([title, count, *figures, target])
    print_table(
        [
            "one seed, 256 MiB",
            "replicas",
            "seconds until the last",
            "times one replica",
            "CPU busy",
            "target",
        ],
        rows,
    )
    if plot:
        plot_swarm(curves, simulation.print_curve(), plot)


def crowd():
    one, many = (run([SLOW_LINK], [SLOW_LINK] * count, transport="stream") for count in (1, 16))
    ratio = many.seconds / one.seconds
    print_table(
        ["one seed, 256 MiB, 50 Mbit/s", "seconds until the last", "CPU busy"],
        [
            [title, f"{r.seconds:.1f}", f"{r.cpu_percent:.0f}%"]
            for title, r in (("1 replica", one), ("16", many))
        ],
    )
    print(f"16 replicas take {ratio:.2f} times as long as one, at most 1.25: {verdict(ratio <= 1.25)}\n")


def striping():
    cases = {
        "1 seed": [LINK],
        "4 seeds": [LINK] * 4,
        "3 seeds": [LINK] * 3,
        "4, one ten times slower": [LINK / 10] + [LINK] * 3,
    }
    times = {title: run(rates, [None]).seconds for title, rates in cases.items()}
    one, four, *_ = times.values()
    print_table(
        ["one replica with an unlimited link", "seconds", "times as fast as from one"],
        [[title, f"{seconds:.2f}", f"{one / seconds:.2f}"] for title, seconds in times.items()],
    )
    print(f"4 seeds at least 3.2 times as fast as one: {verdict(one / four >= 3.2)}\n")


def failures(transports):
    rows = []
    for transport in transports:
        whole = run([LINK] * 2, [None], transport=transport)
        cut = run([LINK] * 2, [None], transport=transport, kill_seed_after=whole.seconds / 2)
        extra = cut.received[0] / whole.received[0] - 1
        asked = cut.reports[0].wasted_bytes / NBYTES
        outcome = (
            f"{extra:.1%} more on the wire, {asked:.1%} asked for twice: {verdict(max(extra, asked) < 0.1)}"
        )
        rows.append(
            [f"one of 2 seeds killed halfway, {transport}", f"{cut.seconds:.1f}", cut.storage_reads, outcome]
        )
        orphans = run([LINK], [LINK] * 8, transport=transport, kill_seed_after=6)
        outcome = f"one storage read: {verdict(orphans.storage_reads == 1)}"
        rows.append(
            [
                f"the only seed of 8 replicas killed halfway, {transport}",
                f"{orphans.seconds:.1f}",
                orphans.storage_reads,
                outcome,
            ]
        )
    cold = run([], [LINK] * 8)
    rows.append(
        [
            "8 replicas from cold",
            f"{cold.seconds:.1f}",
            cold.storage_reads,
            f"one storage read: {verdict(cold.storage_reads == 1)}",
        ]
    )
    print_table(
        [f"storage takes {STORAGE_SECONDS} s", "seconds until the last", "storage reads", "target"], rows
    )


def main():
    parts = ["scale", "crowd", "striping", "failures"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--replicas", nargs="+", type=int, default=[2, 4, 8, 16])
    parser.add_argument("--transports", nargs="+", default=["stream", "mooncake"])
    parser.add_argument(
        "--plot", default="build/swarm.svg", help="empty: no plot, single source or simulation"
    )
    arguments = parser.parse_args()
    print_machine()
    try:
        if "scale" in arguments.parts:
            scale_out(arguments.replicas, arguments.transports, arguments.plot and Path(arguments.plot))
        if "crowd" in arguments.parts:
            crowd()
        if "striping" in arguments.parts:
            striping()
        if "failures" in arguments.parts:
            failures(arguments.transports)
    except NoNamespaces as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
