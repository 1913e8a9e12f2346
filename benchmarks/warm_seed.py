"""rfork-seed: its rate beside a live seed's, its memory, and four replicas with storage behind a slow link."""

import argparse
import logging
import secrets
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from itertools import groupby
from pathlib import Path

from safetensors.torch import load_file, save_file

from benchmarks import weights
from benchmarks.transfer import Seed, speedup
from benchmarks.vllm_runs import instances, load_seconds, source_of, through_rfork
from benchmarks.weights import GIB, MIB, print_machine, print_table, processes, spread, verdict
from testbed.hosts import NoNamespaces, network
from testbed.real_vllm.checkpoints import llama_135m, without_weights
from testbed.real_vllm.object_store import ObjectStore
from testbed.warm_seed import checkpoints
from testbed.warm_seed.processes import running_seed
from testbed.warm_seed.staging import reset_peak

TENSORS = 300
REPLICAS = 4
STORAGE_LINK = 25e6


def stream(identity, url):
    """Seconds until every tensor has been handed over verified, and the peak memory."""
    weights.reclaim_from_hypervisor(GIB)
    before, started = reset_peak(), time.perf_counter()
    with checkpoints.streaming(identity, seeds=url) as (tensors, _):
        for _ in tensors:
            pass
    return time.perf_counter() - started, weights.process_memory("VmHWM") - before


def rate_and_memory(scratch, rounds):
    folder = checkpoints.write(scratch / "synthetic", {})
    save_file(weights.fill(weights.empty_model(GIB, TENSORS)).state_dict(), folder / "model.safetensors")
    with processes() as start, running_seed(folder, env={"TMPDIR": str(scratch)}) as daemon:
        live_seed, live, held = Seed(start, GIB, TENSORS, "stream"), [], []
        for _ in range(rounds):
            live.append(live_seed.read("stream", resident=False)[0])
            held.append(start().call(stream, checkpoints.identity_of(folder), daemon.url))
        beyond = daemon.memory("VmHWM") - GIB
    seconds, staged = zip(*held, strict=True)
    print_table(
        [f"1 GiB as {TENSORS} tensors, over stream", "GiB/s, median (range)"],
        [["live seed", spread([1 / s for s in live])], ["rfork-seed", spread([1 / s for s in seconds])]],
    )
    ratio = speedup(seconds, live)
    print(f"rfork-seed / live seed: {ratio:.2f}, at least 0.7: {verdict(ratio >= 0.7)}")
    print(
        f"seed's peak beyond the checkpoint: {beyond // MIB} MiB, at most 400: {verdict(beyond <= 400 * MIB)}"
    )
    print(f"replica's staging: {max(staged) // MIB} MiB, at most 512: {verdict(max(staged) <= 512 * MIB)}\n")


def in_small_shards(model, folder):
    """The S3 server reads a whole object for each range that it is asked for."""
    without_weights(model, folder)
    tensors = load_file(model / "model.safetensors")
    for number, (_, names) in enumerate(groupby(sorted(tensors), lambda name: name.split(".")[:3])):
        save_file({name: tensors[name] for name in names}, folder / f"model-{number}.safetensors")
    return folder


def slow_storage(scratch):
    folder, rows = in_small_shards(llama_135m(scratch / "llama"), scratch / "model"), []
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    with network([STORAGE_LINK, None, *[None] * REPLICAS]) as (storage, warm, *hosts), ExitStack() as stack:
        with storage.inside():
            store = stack.enter_context(closing(ObjectStore(scratch / "assets", storage.address)))
            uri = store.upload(folder)
        env = {"RFORK_TOKEN": secrets.token_hex(16), "RFORK_LISTEN_PORT": "7000", "TMPDIR": str(scratch)}

        def scale_out(title, model, options):
            sent_before = storage.traffic()[1]
            with instances() as start:
                replicas = [
                    start(
                        model,
                        host=host,
                        env=store.env
                        | env
                        | {"RFORK_HOST": host.address, "VLLM_ASSETS_CACHE": scratch / host.address},
                        **options,
                    )
                    for host in hosts
                ]
                seconds = [load_seconds(replica) for replica in replicas]
                forks = sum(source_of(replica) == "peer" for replica in replicas)
            sent = (storage.traffic()[1] - sent_before) // MIB
            rows.append([title, f"{statistics.median(seconds):.1f}", f"{max(seconds):.1f}", forks, sent])

        scale_out("vLLM's default for S3 (Run:ai)", uri, {})
        scale_out("rfork from cold", uri, through_rfork(seeds=[f"{host.address}:7000" for host in hosts]))
        with running_seed(
            folder, "--weights-version=v1", "--host", warm.address, env=env, prefix=warm.command()
        ):
            options = through_rfork(seeds=f"{warm.address}:7000", weights_version="v1")
            scale_out("rfork with a warm seed", without_weights(folder, scratch / "empty"), options)
    title = f"{REPLICAS} replicas, S3 at {8 * STORAGE_LINK / 1e6:.0f} Mbit/s"
    print_table([title, "load, s: median", "slowest", "forked", "MiB from storage"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--parts", nargs="+", choices=["rate", "storage"], default=["rate", "storage"])
    arguments = parser.parse_args()
    print_machine()
    with tempfile.TemporaryDirectory() as scratch:
        if "rate" in arguments.parts:
            rate_and_memory(Path(scratch), arguments.rounds)
        if "storage" in arguments.parts:
            try:
                slow_storage(Path(scratch))
            except NoNamespaces as error:
                sys.exit(str(error))


if __name__ == "__main__":
    # Under its own name, so that the other processes can import what they are told to run.
    from benchmarks import warm_seed

    warm_seed.main()
