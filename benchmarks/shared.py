"""Shared reading, on hosts that are network namespaces: from cold, from one checkpoint seed, and alone."""

import argparse
import re
import secrets
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import psutil
from safetensors.torch import save_file

from benchmarks import weights
from benchmarks.vllm_load import set_page_cache
from benchmarks.vllm_runs import instances, load_seconds, source_of, through_rfork
from benchmarks.weights import GIB, MIB, print_machine, print_table, processes, verdict
from testbed.hosts import NoNamespaces, network
from testbed.hub import MODEL, at_the_hub, running_hub
from testbed.real_vllm.checkpoints import llama_135m, without_weights
from testbed.stores import running_store
from testbed.warm_seed import checkpoints, readers
from testbed.warm_seed.processes import running_seed

TENSORS = 64
WINDOW = 64 * MIB
"""64 chunks, as a large model's window has."""
STORAGE_RATE, FAST_LINK = 12.5e6, 125e6
"""From cold: what storage gives each host, and the links between them."""
SEED_LINK = 25e6
LONE_RATE = 50e6
PORT = 7000
_PATIENCE = 300


def size_of(folder):
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


class Cluster:
    """Hosts for replicas, and one more that stores a folder or seeds it."""

    def __init__(self, stack, count, link, source_link):
        self.source, *self.hosts = stack.enter_context(network([source_link, *[link] * count]))
        self.scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.env = {"RFORK_TOKEN": secrets.token_hex(16), "RFORK_LISTEN_PORT": str(PORT)}
        self.settings = {"seeds": [f"{host.address}:{PORT}" for host in self.hosts]}
        self.model = None
        self.sent = lambda: self.source.traffic()[1]
        """Bytes that the source has sent."""

    def env_of(self, host):
        name = host.address.replace(".", "_")
        own = {"RFORK_HOST": host.address, "VLLM_ASSETS_CACHE": str(self.scratch / name)}
        return self.env | own | {"AWS_ACCESS_KEY_ID": name}


@contextmanager
def from_storage(folder, count, rate):
    with ExitStack() as stack:
        cluster = Cluster(stack, count, FAST_LINK, None)
        with cluster.source.inside():
            store = stack.enter_context(running_store(cluster.source.address))
        store.limit_each_reader(rate)
        cluster.model, cluster.env = store.upload(folder), cluster.env | store.env
        yield cluster


@contextmanager
def from_a_seed(folder, count, rate):
    """The replicas have no weight files, and know only the seed."""
    with ExitStack() as stack:
        cluster = Cluster(stack, count, rate, rate)
        env, source = cluster.env | {"TMPDIR": str(cluster.scratch)}, cluster.source
        arguments = folder, "--weights-version=v1", "--host", source.address
        stack.enter_context(running_seed(*arguments, env=env, prefix=source.command()))
        cluster.model = without_weights(folder, cluster.scratch / "model")
        cluster.settings = {"seeds": f"{source.address}:{PORT}", "weights_version": "v1"}
        yield cluster


def prepare_reader(scheme):
    readers.shrink_window(WINDOW)
    if scheme == "s3":
        import boto3  # noqa: F401 - vLLM has imported it by the time it loads


def read(host, model, start_at, settings):
    """Seconds until this reader has been given its last tensor, and has let the others finish."""
    host.enter()
    digests, _ = readers.read(model, start_at=start_at, **settings)
    return time.time() - start_at, digests


def read_together(cluster, folder, count):
    """Seconds until the last has finished, the copies that the source sent, and how busy the machine was."""
    with processes() as start:
        peers = {host: start(cluster.env_of(host)) for host in cluster.hosts[:count]}
        for peer in peers.values():
            peer.call(prepare_reader, str(cluster.model).partition("://")[0])
        start_at, sent_before = time.time() + 0.3, cluster.sent()
        reads = [
            peer.start(read, host, cluster.model, start_at, cluster.settings) for host, peer in peers.items()
        ]
        psutil.cpu_percent()
        seconds, digests = zip(*(each.result(_PATIENCE) for each in reads), strict=True)
        figures = max(seconds), (cluster.sent() - sent_before) / size_of(folder), psutil.cpu_percent()
    if any(given != readers.stored_digests(folder) for given in digests):
        raise AssertionError("a reader was given wrong tensors")
    return figures


def load_together(cluster, folder, count):
    """As `read_together`, for vLLM replicas. Each has a stopwatch of its own, around `load_model`."""
    sent_before, options = cluster.sent(), through_rfork(**cluster.settings)
    with instances() as start:
        replicas = [
            start(cluster.model, host=host, env=cluster.env_of(host), **options)
            for host in cluster.hosts[:count]
        ]
        psutil.cpu_percent()
        seconds = max(load_seconds(replica) for replica in replicas)
        figures = seconds, (cluster.sent() - sent_before) / size_of(folder), psutil.cpu_percent()
        if len({str(replica.digests()) for replica in replicas}) > 1:
            raise AssertionError("the replicas' weights differ")
    return figures


def scale_out(title, opening, measure, folder, limits):
    """`limits` gives, for each number of replicas, the most times one replica's time and the most copies."""
    with opening(folder, max(limits)) as cluster:
        runs = {count: measure(cluster, folder, count) for count in (1, *limits)}
    rows = []
    for count, (seconds, copies, busy) in runs.items():
        figures = seconds / runs[1][0], copies
        judged = [
            f"{figure:.2f}" + (f", at most {most}: {verdict(figure <= most)}" if most else "")
            for figure, most in zip(figures, limits.get(count, (None, None)), strict=True)
        ]
        rows.append([count, f"{seconds:.1f}", *judged, f"{busy:.0f}%"])
    print_table([title, "seconds until the last", "times one", "copies sent", "CPU busy"], rows)


def time_load_weights():
    """Every loader reads storage lazily, while the model's `load_weights` runs."""
    from vllm.model_executor.models.llama import LlamaForCausalLM

    load_weights = LlamaForCausalLM.load_weights

    def timed(*arguments):
        started, loaded = time.perf_counter(), load_weights(*arguments)
        print(f"\nload_weights took {time.perf_counter() - started}", flush=True)
        return loaded

    LlamaForCausalLM.load_weights = timed


def load_alone(model, uses_rfork, also=(), **options):
    """Seconds in `load_weights`, and in the whole `load_model`."""
    with instances() as start:
        replica = start(
            model,
            touch=GIB,
            also=[*also, time_load_weights],
            **options,
            **through_rfork() if uses_rfork else {},
        )
        whole = load_seconds(replica)
        if source_of(replica) != ("storage" if uses_rfork else None):
            raise AssertionError(replica.output)
        return sum(map(float, re.findall(r"^load_weights took (.*)", replica.output, re.MULTILINE))), whole


def alone_from_s3(folder, uses_rfork):
    with from_storage(folder, 1, LONE_RATE) as cluster:
        [host] = cluster.hosts
        return load_alone(cluster.model, uses_rfork, host=host, env=cluster.env_of(host))


def alone_from_the_hub(folder, uses_rfork):
    with ExitStack() as stack:
        cluster = Cluster(stack, 1, None, LONE_RATE)
        with cluster.source.inside():
            hub = stack.enter_context(running_hub(folder, cluster.source.address))
        options = at_the_hub(hub.env(cluster.scratch))
        return load_alone(MODEL, uses_rfork, [options["prepare"]], host=cluster.hosts[0], env=options["env"])


def alone_from_disk(folder, uses_rfork):
    set_page_cache(folder, warm=False)
    return load_alone(folder, uses_rfork)


def alone(folder, rounds):
    rows = []
    for title, measure in {
        f"S3 at {8 * LONE_RATE / 1e6:.0f} Mbit/s": alone_from_s3,
        f"the hub at {8 * LONE_RATE / 1e6:.0f} Mbit/s": alone_from_the_hub,
        "a folder, cold page cache": alone_from_disk,
    }.items():
        runs = [(*measure(folder, False), *measure(folder, True)) for _ in range(rounds)]
        rows.append([title, *(f"{statistics.median(seconds):.2f}" for seconds in zip(*runs, strict=True))])
    columns = [
        f"{loader}: {what}, s" for loader in ("vLLM", "rfork") for what in ("load_weights", "load_model")
    ]
    print_table(["one replica alone", *columns], rows)


def main():
    parts = ["cold", "seed", "vllm", "alone"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--mib", type=int, default=256, help="of the checkpoint that `read_checkpoint` reads")
    parser.add_argument("--rounds", type=int, default=3, help="of one replica alone")
    parser.add_argument(
        "--slower", type=float, default=1, help="divides the limited rates, for when the CPU is the limit"
    )
    arguments = parser.parse_args()
    cold = partial(from_storage, rate=STORAGE_RATE / arguments.slower)
    seeded = partial(from_a_seed, rate=SEED_LINK / arguments.slower)
    print_machine()
    with tempfile.TemporaryDirectory() as scratch:
        folder, model = checkpoints.write(Path(scratch, "tensors"), {}), llama_135m(Path(scratch, "llama"))
        tensors = weights.fill(weights.empty_model(arguments.mib * MIB, TENSORS)).state_dict()
        save_file(tensors, folder / "model.safetensors")
        try:
            if "cold" in arguments.parts:
                scale_out(
                    "readers from cold",
                    cold,
                    read_together,
                    folder,
                    {4: (0.5, 1.15), 8: (None, None)},
                )
            if "seed" in arguments.parts:
                scale_out("readers of a seed", seeded, read_together, folder, {8: (1.5, None)})
            if "vllm" in arguments.parts:
                scale_out("vLLM replicas from cold", cold, load_together, model, {4: (0.5, 1.15)})
                scale_out("vLLM replicas of a seed", seeded, load_together, model, {4: (None, 1.3)})
            if "alone" in arguments.parts:
                alone(model, arguments.rounds)
        except NoNamespaces as error:
            sys.exit(str(error))


if __name__ == "__main__":
    # Under its own name, so that the other processes can import what they are told to run.
    from benchmarks import shared

    shared.main()
