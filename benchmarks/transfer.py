"""One seed to one replica on loopback: rfork beside the published method, plain NIXL and the machine's limits."""

import argparse
import statistics

from benchmarks import methods
from benchmarks.weights import GIB, MIB, print_machine, print_table, processes, spread, verdict
from rfork.memory import available_memory

TCP = {"UCX_TLS": "tcp"}
# Title, method, the seed's transport, environment.
ROWS = [
    ("published RFork method (Mooncake, unverified)", "published", "mooncake", {}),
    ("rfork over Mooncake", "mooncake", "mooncake", {}),
    ("rfork over stream", "stream", "mooncake", {}),
    ("bare sockets (unverified)", "sockets", "mooncake", {}),
    ("memcpy", "memcpy", "mooncake", {}),
    ("plain NIXL, same host (unverified)", "plain nixl", "nixl", {}),
    ("rfork over NIXL, same host", "nixl", "nixl", {}),
    ("plain NIXL, TCP (unverified)", "plain nixl", "nixl", TCP),
    ("rfork over NIXL, TCP", "nixl", "nixl", TCP),
]


class Seed:
    def __init__(self, start, nbytes, tensors, transport, env=None):
        self._start, self._size, self._env = start, (nbytes, tensors), env
        self._process = start(env)
        self._address = self._process.start(methods.start_seed, nbytes, tensors, transport).result(600)

    def read(self, method):
        """Seconds and extra memory of a new replica."""
        plain = self._process.call(methods.start_plain_nixl) if method == "plain nixl" else {}
        replica = self._start(self._env)
        result = replica.start(methods.measure, method, *self._size, self._address | plain).result(600)
        if plain:
            self._process.call(methods.stop_plain_nixl)
        replica.kill()
        return result


def interleaved(runs, rounds):
    """Each run's seconds, and its extra memory. The order turns, and a first round warms up."""
    results = [[] for _ in runs]
    for turn in range(rounds + 1):
        for offset in range(len(runs)):
            index = (turn + offset) % len(runs)
            seed, method = runs[index]
            results[index].append(seed.read(method))
    return [tuple(zip(*result[1:], strict=True)) for result in results]


def speedup(ours, theirs):
    return statistics.median(theirs_s / ours_s for ours_s, theirs_s in zip(ours, theirs, strict=True))


def compare_methods(rounds, only):
    rows = [row for row in ROWS if not only or row[1] in only]
    with processes() as start:
        kinds = {(transport, str(env)): env for _, _, transport, env in rows}
        seeds = {kind: Seed(start, GIB, 300, kind[0], env) for kind, env in kinds.items()}
        results = interleaved(
            [(seeds[transport, str(env)], method) for _, method, transport, env in rows], rounds
        )
    seconds = [result[0] for result in results]
    print_table(
        [
            "1 GiB as 300 tensors",
            "GiB/s, median (range)",
            "times the first row",
            "peak MiB beyond the weights",
        ],
        [
            [
                row[0],
                spread([1 / s for s in times]),
                f"{speedup(times, seconds[0]):.2f}",
                max(max(extra), 0) // MIB,
            ]
            for row, (times, extra) in zip(rows, results, strict=True)
        ],
    )
    if only:
        return
    for claim, ours, theirs, target in (
        ("Mooncake / published method", 1, 0, 1.3),
        ("stream / published method", 2, 0, 1.8),
        ("stream / bare sockets (a goal)", 2, 3, 0.9),
        ("NIXL / plain NIXL, same host", 6, 5, 1),
        ("NIXL / plain NIXL, TCP", 8, 7, 1),
    ):
        ratio = speedup(seconds[ours], seconds[theirs])
        print(f"{claim}: {ratio:.2f}, at least {target}: {verdict(ratio >= target)}")
    peak = max(
        max(extra) for row, (_, extra) in zip(rows, results, strict=True) if row[0].startswith("rfork")
    )
    print(f"peak beyond the weights: {peak // MIB} MiB, at most 128: {verdict(peak <= 128 * MIB)}\n")


def compare_sizes(title, small, large, rounds, most):
    with processes() as start:
        seeds = [Seed(start, *size, "mooncake") for size in (small, large)]
        transports = ("mooncake", "stream")
        results = interleaved([(seed, transport) for transport in transports for seed in seeds], rounds)
    rows = []
    for transport, (few, _), (many, extra) in zip(transports, results[::2], results[1::2], strict=True):
        ratio = speedup(few, many)
        rows.append(
            [transport, spread(few), spread(many), f"{ratio:.2f}", verdict(ratio <= most), max(extra) // MIB]
        )
    sizes = [f"{nbytes // GIB} GiB as {tensors:,}, s" for nbytes, tensors in (small, large)]
    print_table([title, *sizes, "ratio", f"at most {most:g}", "peak MiB beyond the weights"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument(
        "--parts", nargs="+", choices=["methods", "tensors", "size"], default=["methods", "tensors", "size"]
    )
    parser.add_argument("--methods", nargs="+", choices=sorted({row[1] for row in ROWS}))
    arguments = parser.parse_args()
    print_machine()
    if "methods" in arguments.parts:
        compare_methods(arguments.rounds, arguments.methods)
    if "tensors" in arguments.parts:
        compare_sizes("many tensors", (GIB, 2_000), (GIB, 20_000), min(arguments.rounds, 5), 3)
    if "size" in arguments.parts:
        # Two seeds must fit beside a replica, which first touches twice its size.
        scale = 10 if available_memory() > 36 * GIB else 5
        compare_sizes(
            "linear in size", (GIB, 300), (scale * GIB, scale * 300), min(arguments.rounds, 3), 1.25 * scale
        )


if __name__ == "__main__":
    main()
