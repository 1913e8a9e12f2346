"""Live updates: how they scale with receivers, what they move, and how long vLLM pauses."""

import argparse
import multiprocessing.util
import os
import random
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
from safetensors.torch import load_file

import rfork
from benchmarks.vllm_runs import OPTIONS, download, through_rfork
from benchmarks.weights import print_machine, print_table, spread, verdict
from testbed import updates
from testbed.hosts import network
from testbed.peer import Peer
from testbed.real_vllm.instances import Instance
from testbed.real_vllm.servers import ForkedServer
from testbed.real_vllm.traffic import Traffic

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
LINK = 25e6
RECEIVERS = 8


def replica_on(host, folder):
    host.enter()
    return updates.be_replica(folder, scribbles=False, host=host.address)


def updated(version, **settings):
    results = rfork.update(version, **settings)
    if {result.state for result in results} != {"updated"}:
        raise AssertionError(results)
    return results


def scaling(scratch, rounds, mebibytes, link):
    """Every version is new in every byte, so nothing is spared."""

    def weights(seed):
        return updates.tensors(seed, mebibytes // 2, 1 << 20)

    folder, seconds, copies = updates.write(scratch / "toy", weights(0)), {1: [], RECEIVERS: []}, []
    busy = []
    with network([link] * (1 + RECEIVERS)) as (trainer, *hosts), ExitStack() as stack:
        peers = [Peer() for _ in hosts]
        for peer in peers:
            stack.callback(peer.close)
        started = [peer.start(replica_on, host, folder) for peer, host in zip(peers, hosts, strict=True)]
        urls = [future.result(300) for future in started]
        stack.enter_context(trainer.inside())
        for seed, count in enumerate([1, RECEIVERS] * rounds, 1):
            with rfork.publish(new := weights(seed), "toy", seed, host=trainer.address) as version:
                began, _ = time.perf_counter(), psutil.cpu_percent()
                updated(version, seeds=urls[:count])
                busy += [psutil.cpu_percent()] * (count > 1)
                seconds[count].append(time.perf_counter() - began)
                copies += [version.sent_bytes / version.nbytes] * (count > 1)
            if {peer.call(updates.running) for peer in peers[:count]} != {updates.digest(new)}:
                raise AssertionError("a replica has other weights")
    ratio = statistics.median(seconds[RECEIVERS]) / statistics.median(seconds[1])
    print_table(
        [f"{mebibytes} MiB, {link / 1e6:g} MB/s links", "median (range)"],
        [
            ["1 receiver, s", spread(seconds[1])],
            [f"{RECEIVERS} receivers, s", spread(seconds[RECEIVERS])],
            ["ratio, at most 1.5", f"{ratio:.2f}: {verdict(ratio <= 1.5)}"],
            [f"copies that the trainer sent to {RECEIVERS}", spread(copies)],
            ["% of the CPU that was busy then", spread(busy, 0)],
        ],
    )


def fine_tuned(weights, seed):
    names = random.Random(seed).sample(sorted(weights), max(1, round(0.02 * len(weights))))
    return weights | {name: weights[name] * 1.1 for name in names}


def timed_reload(worker):
    began = time.perf_counter()
    worker.reload_weights()
    return time.perf_counter() - began


def under_vllm(folder, rounds):
    weights = {name: t for file in folder.glob("*.safetensors") for name, t in load_file(file).items()}
    changes = {"2% of the tensors": (fine_tuned, 5), "2% of all values": (updates.stepped, 15)}
    shares, pauses, reloads = {title: [] for title in changes}, [], []
    env = {name: os.environ[name] for name in ("RFORK_TOKEN", "TMPDIR")}
    with (
        ForkedServer(folder, env=env, **OPTIONS, **through_rfork(updates=True)) as server,
        Instance(folder, **OPTIONS) as default,
    ):
        default.rpc(timed_reload)
        rfork.publish(weights, "policy", 0).close()
        for number in range(rounds):
            for step, (title, (change, _)) in enumerate(changes.items(), 2 * number + 1):
                weights = change(weights, seed=step)
                with (
                    Traffic(server, [1, 2, 3], 4) as traffic,
                    rfork.publish(weights, "policy", step) as version,
                ):
                    (result,) = updated(version)
                    traffic.next()
                shares[title].append(100 * result.peer_bytes / result.total_bytes)
                pauses.append(result.pause_seconds)
                reloads += default.rpc(timed_reload)
    ratio = statistics.median(pauses) / statistics.median(reloads)
    print_table(
        ["under vLLM", "median (range)"],
        [
            *(
                [
                    f"% of the bytes moved for {title}, at most {most}",
                    f"{spread(found)}: {verdict(max(found) <= most)}",
                ]
                for (title, (_, most)), found in zip(changes.items(), shares.values(), strict=True)
            ),
            ["the pause, s", spread(pauses)],
            ["vLLM's reload from a warm page cache, s", spread(reloads)],
            ["ratio, at most 1.5", f"{ratio:.2f}: {verdict(ratio <= 1.5)}"],
        ],
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--mebibytes", type=int, default=128)
    parser.add_argument("--model", default=MODEL, help="a hub id or a folder, in bfloat16")
    parser.add_argument("--slower", type=float, default=1, help="divides the links' rate")
    parser.add_argument("--only", choices=["scaling", "vllm"])
    arguments = parser.parse_args()
    print_machine()
    multiprocessing.util.get_temp_dir()  # Now, or it would be made in the scratch folder, and outlive it.
    with tempfile.TemporaryDirectory(prefix="host-") as scratch:
        os.environ.update(RFORK_TOKEN=updates.TOKEN, TMPDIR=scratch)
        tempfile.tempdir = None
        if arguments.only != "vllm":
            scaling(Path(scratch), arguments.rounds, arguments.mebibytes, LINK / arguments.slower)
        if arguments.only != "scaling":
            is_folder = Path(arguments.model).is_dir()
            under_vllm(Path(arguments.model) if is_folder else download(arguments.model), arguments.rounds)


if __name__ == "__main__":
    main()
