"""Under real SGLang, on slow storage: the time to load the weights, for rfork and for the default loader."""

import argparse
import functools
import itertools
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.shared import FAST_LINK, SEED_LINK, Cluster
from benchmarks.vllm_load import ratio
from benchmarks.vllm_runs import source_of, through_rfork
from benchmarks.weights import print_machine, print_table, spread
from testbed.hub import MODEL, at_the_hub, running_hub
from testbed.real_sglang.servers import ForkedServer
from testbed.real_vllm.checkpoints import llama_135m
from testbed.warm_seed.processes import running_seed


def _prepare(host, use_the_hub):
    """The stopwatch goes around the scheduler's whole load, and so around rfork's publishing too."""
    from sglang.srt.managers.scheduler import Scheduler

    start, loaded = Scheduler.init_model_execution_configs, Scheduler.maybe_init_draft_worker

    def starting(self):
        start(self)
        self.load_began = time.perf_counter()

    def stopping(self):
        print(f"\nloading took {time.perf_counter() - self.load_began}", flush=True)
        loaded(self)

    Scheduler.init_model_execution_configs, Scheduler.maybe_init_draft_worker = starting, stopping
    use_the_hub()
    host.enter()


def measure(folder, rounds):
    """Each server is a new pod, with an empty Hugging Face cache."""
    with ExitStack() as stack:
        cluster = Cluster(stack, 2, FAST_LINK, SEED_LINK)
        with cluster.source.inside():
            hub = stack.enter_context(running_hub(folder, cluster.source.address))
        homes = (cluster.scratch / str(number) for number in itertools.count())
        ours, theirs = cluster.hosts

        def start(host, **options):
            there = at_the_hub(hub.env(next(homes)))
            prepare = functools.partial(_prepare, host, there["prepare"])
            return ForkedServer(MODEL, env=there["env"] | cluster.env_of(host), prepare=prepare, **options)

        def load(source, **options):
            with start(ours, **options) as server:
                seconds = float(server.wait_for(r"loading took (\S+)\n", 300)[1])
            if source_of(server) != source:
                raise AssertionError(f"expected the source {source}:\n{server.output}")
            return seconds

        rfork = through_rfork(**cluster.settings)
        results = {
            "SGLang's default loader": [load(None) for _ in range(rounds)],
            "rfork, first replica": [load("storage", **rfork) for _ in range(rounds)],
        }
        with start(theirs, **rfork) as seed:
            seed.wait_output("loading took", 300)
            results["rfork, from a running replica"] = [load("peer", **rfork) for _ in range(rounds)]
        env = hub.env(next(homes)) | cluster.env_of(theirs) | {"TMPDIR": str(cluster.scratch)}
        with running_seed(MODEL, env=env, prefix=theirs.command()):
            results["rfork, from rfork-seed"] = [load("peer", **rfork) for _ in range(rounds)]
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print_machine()
    with tempfile.TemporaryDirectory() as folder:
        results = measure(llama_135m(Path(folder)), arguments.rounds)
    first = next(iter(results.values()))
    print_table(
        [
            f"the Hub at {8 * SEED_LINK / 1e6:.0f} Mbit/s",
            "load, s: median (range)",
            "relative to the first row",
        ],
        [[title, spread(loads), ratio(loads, first)] for title, loads in results.items()],
    )


if __name__ == "__main__":
    main()
