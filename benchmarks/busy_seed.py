"""`stream` from device memory while a Python thread in the seed is busy: python -m benchmarks.busy_seed

It runs on a CUDA card if there is one, and otherwise on the stand-in driver, whose copies are a thread's memcpy.
"""

import argparse
import statistics
import tempfile

import torch

from benchmarks import device_roles as roles
from benchmarks.weights import GIB, MIB, print_machine, print_table, processes, spread, verdict
from rfork.util.threads import worker_count
from testbed.transfer import stand_in_cuda

TARGET = 0.7


def measure(reader, busy, *arguments):
    if busy:
        busy.call(roles.get_busy)
    seconds = reader.call(roles.read, *arguments)
    if busy:
        busy.call(roles.rest)
    return seconds


def compare(nbytes, rounds):
    on_a_card, lanes, rows = torch.cuda.is_available(), worker_count() + 1, []
    with tempfile.TemporaryDirectory() as folder, processes() as start:
        env = {} if on_a_card else stand_in_cuda.build(folder)
        seed, reader, neighbour = (start(env, prefix=()) for _ in range(3))
        offer = seed.call(roles.start_seed, nbytes, on_a_card)
        for title, shape in (
            (f"{lanes} requests of 128 MiB at a time, as a fetch makes", (lanes, 128 * MIB)),
            ("one request on one connection", (1, nbytes)),
        ):
            turns = [
                [measure(reader, busy, offer, nbytes, *shape) for busy in (None, seed, neighbour)]
                for _ in range(rounds + 1)
            ][1:]
            thread, process = (statistics.median(turn[0] / turn[case] for turn in turns) for case in (1, 2))
            alone = spread([nbytes / GIB / turn[0] for turn in turns])
            rows.append([title, alone, f"{thread:.0%}", verdict(thread >= TARGET), f"{process:.0%}"])
    source = torch.cuda.get_device_name() if on_a_card else "the stand-in device"
    header = ["GiB/s", "kept with a busy thread", f"at least {TARGET:.0%}", "kept with a busy process"]
    print_table([f"{nbytes // MIB} MiB from {source}", *header], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    print_machine()
    compare(arguments.mib * MIB, arguments.rounds)


if __name__ == "__main__":
    main()
