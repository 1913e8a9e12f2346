"""One seed to one replica on loopback: rfork beside the published method, plain NIXL and the machine's limits."""

import argparse
import statistics

from benchmarks import methods
from benchmarks.weights import GIB, MIB, print_machine, print_table, processes, spread, verdict
from rfork.util.memory import available_memory

TCP = {"UCX_TLS": "tcp", "RFORK_INSECURE": "true"}
# Mooncake's own default, which rfork raises. The published method gets it on both sides.
STOCK = {"MC_TCP_SLICE_SIZE": "65536"}
MEMORIES = {"resident": True, "fresh": False}
# Title, method, the seed's transport, environment.
ROWS = [
    ("published RFork method (Mooncake, unverified)", "published", "mooncake", STOCK),
    ("rfork over Mooncake", "mooncake", "mooncake", {}),
    ("rfork over stream", "stream", "mooncake", {}),
    ("bare sockets (unverified)", "sockets", "mooncake", {}),
    ("memcpy", "memcpy", "mooncake", {}),
    ("plain NIXL, same host (unverified)", "plain nixl", "nixl", {}),
    ("rfork over NIXL, same host", "nixl", "nixl", {}),
    ("plain NIXL, TCP (unverified)", "plain nixl", "nixl", TCP),
    ("rfork over NIXL, TCP", "nixl", "nixl", TCP),
]
# Rows to compare, and the least ratio.
TARGETS = [(1, 0, 1.3), (2, 0, 2.2), (2, 3, 0.9), (6, 5, 1), (8, 7, 1)]


class Seed:
    def __init__(self, start, nbytes, tensors, transport, env=None):
        self._start, self._size, self._env = start, (nbytes, tensors), env
        self._process = start(env)
        self._address = self._process.start(methods.start_seed, nbytes, tensors, transport).result(600)

    def read(self, method, resident):
        """Seconds and extra memory of a new replica."""
        plain = self._process.call(methods.start_plain_nixl) if method == "plain nixl" else {}
        replica = self._start(self._env)
        result = replica.start(methods.measure, method, *self._size, self._address | plain, resident).result(
            600
        )
        if plain:
            self._process.call(methods.stop_plain_nixl)
        replica.kill()
        return result


def interleaved(runs, rounds, memory):
    """Each run's seconds, and its extra memory. The order turns, and a first round warms up."""
    results = [[] for _ in runs]
    for turn in range(rounds + 1):
        for offset in range(len(runs)):
            index = (turn + offset) % len(runs)
            seed, method = runs[index]
            results[index].append(seed.read(method, MEMORIES[memory]))
    return [tuple(zip(*result[1:], strict=True)) for result in results]


def speedup(ours, theirs):
    return statistics.median(theirs_s / ours_s for ours_s, theirs_s in zip(ours, theirs, strict=True))


def compare_methods(memories, rounds, only):
    rows = [row for row in ROWS if not only or row[1] in only]
    with processes() as start:
        kinds = {(transport, str(env)): env for _, _, transport, env in rows}
        seeds = {kind: Seed(start, GIB, 300, kind[0], env) for kind, env in kinds.items()}
        runs = [(seeds[transport, str(env)], method) for _, method, transport, env in rows]
        for memory in memories:
            titles = (row[0] for row in rows)
            print_methods(memory, dict(zip(titles, interleaved(runs, rounds, memory), strict=True)))


def print_methods(memory, results):
    first, _ = next(iter(results.values()))
    print_table(
        [
            f"1 GiB as 300 tensors, into {memory} memory",
            "GiB/s, median (range)",
            "times the first row",
            "peak MiB beyond the weights",
        ],
        [
            [title, spread([1 / s for s in times]), f"{speedup(times, first):.2f}", max(*extra, 0) // MIB]
            for title, (times, extra) in results.items()
        ],
    )
    for one, other, target in TARGETS:
        if (ours := ROWS[one][0]) in results and (theirs := ROWS[other][0]) in results:
            ratio = speedup(results[ours][0], results[theirs][0])
            print(f"{ours} / {theirs}: {ratio:.2f}, at least {target}: {verdict(ratio >= target)}")
    peak = max((max(extra) for title, (_, extra) in results.items() if title.startswith("rfork")), default=0)
    print(f"peak beyond the weights: {peak // MIB} MiB, at most 128: {verdict(peak <= 128 * MIB)}\n")


def compare_sizes(title, small, large, memories, rounds, most):
    rows, transports = [], ("mooncake", "stream")
    with processes() as start:
        seeds = [Seed(start, *size, "mooncake") for size in (small, large)]
        for memory in memories:
            results = interleaved(
                [(seed, transport) for transport in transports for seed in seeds], rounds, memory
            )
            for transport, (few, _), (many, extra) in zip(
                transports, results[::2], results[1::2], strict=True
            ):
                ratio = speedup(few, many)
                figures = [
                    spread(few),
                    spread(many),
                    f"{ratio:.2f}",
                    verdict(ratio <= most),
                    max(extra) // MIB,
                ]
                rows.append([f"{transport}, {memory}", *figures])
    sizes = [f"{nbytes // GIB} GiB as {tensors:,}, s" for nbytes, tensors in (small, large)]
    print_table([title, *sizes, "ratio", f"at most {most:g}", "peak MiB beyond the weights"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument(
        "--parts", nargs="+", choices=["methods", "tensors", "size"], default=["methods", "tensors", "size"]
    )
    parser.add_argument("--methods", nargs="+", choices=sorted({row[1] for row in ROWS}))
    parser.add_argument("--memory", nargs="+", choices=list(MEMORIES), default=list(MEMORIES))
    arguments = parser.parse_args()
    memories, rounds = arguments.memory, arguments.rounds
    print_machine()
    if "methods" in arguments.parts:
        compare_methods(memories, rounds, arguments.methods)
    if "tensors" in arguments.parts:
        compare_sizes("many tensors", (GIB, 2_000), (GIB, 20_000), memories, rounds, 1.5)
    if "size" in arguments.parts:
        # Two seeds must fit beside a replica, which first touches twice its size.
        scale = 10 if available_memory() > 36 * GIB else 5
        large = scale * GIB, scale * 300
        compare_sizes("linear in size", (GIB, 300), large, memories, min(rounds, 3), 1.25 * scale)


if __name__ == "__main__":
    main()
