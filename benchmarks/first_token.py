"""From `vllm serve` or `wake_up` to the first token, in vLLM's default mode. Each server is a new pod."""

import argparse
import itertools
import secrets
import statistics
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks import waking
from benchmarks.plot import plot_first_token
from benchmarks.pod import Pod
from benchmarks.vllm_runs import download
from benchmarks.weights import print_machine, print_table, spread, verdict
from testbed import ROOT
from testbed import hub as stand_in
from testbed.planner.processes import running_planner
from testbed.processes import eventually
from testbed.warm_seed.processes import running_seed

FRESH, RESTARTED = "vLLM's default loader, new pod", "vLLM's default loader, restart with warm caches"
FIRST, FORKED = "rfork, first replica", "rfork, new pod beside a running replica"
WARM = "rfork, restart with warm caches"
WOKEN = "rfork, woken with only its embeddings wiped"
WOKEN_IN_PLACE = "rfork, woken from a level-2 sleep"

SOONER_THAN_FRESH, WITHIN_A_RESTART, WAKES_SOONER = 6, 1.1, 30
BURST = 3
RFORK = {"load_format": "rfork"}
WITHOUT_PLUGINS = {"VLLM_PLUGINS": ""}


@contextmanager
def cluster(touch=False):
    """Gives a function that makes a pod, and the variables with which pods find and trust each other."""
    # Not in TMPDIR, which may be too long for the names of sockets.
    with tempfile.TemporaryDirectory(prefix="pods-", dir="/tmp") as folder, running_planner() as planner:
        pods = (Pod(Path(folder, str(number)), touch) for number in itertools.count())
        yield pods.__next__, {"RFORK_PLANNER": planner.url, "RFORK_CACHE_KEY": secrets.token_hex(32)}


def log_probabilities(pod):
    return pod.server.complete(timeout=300)


def sources(report):
    caches = (f"{name}: {outcome.source}" for name, outcome in report.caches.items())
    phases = ", ".join(f"{name} {seconds:.1f}" for name, seconds in report.phases.items())
    return ", ".join((f"weights: {report.source} ({phases})", *caches))


class Starts:
    """The seconds of each start, by row, and the report of each that has one."""

    def __init__(self):
        self.seconds, self.reports, self.wakes = defaultdict(list), defaultdict(list), {}

    def measure(self, row, pod):
        self.seconds[row].append(seconds := pod.first_token())
        self.reports[row] += pod.reports()
        told = [f"{sources(report)}; ready {report.timeline.summary()}" for report in pod.reports()]
        print(f"{row}: {seconds:.1f} s", *told, sep="\n    ", flush=True)

    def add_wakes(self, row, wakes):
        self.seconds[row], self.wakes[row] = wakes.seconds, wakes

    def median(self, row):
        return statistics.median(self.seconds[row])

    def stages(self, row):
        """Of the median start. What is left of its seconds is the request's."""
        seconds = statistics.median_low(self.seconds[row])
        if wakes := self.wakes.get(row):
            waking = wakes.waking[wakes.seconds.index(seconds)]
            return {"weights": waking, "request": seconds - waking}
        if not self.reports[row]:
            return {"all stages": seconds}
        timeline = self.reports[row][self.seconds[row].index(seconds)].timeline
        return timeline.stages | {"request": max(seconds - timeline.seconds, 0)}


def time_starts(model, arguments):
    """Gives whether each goal that does not depend on time was met."""
    starts, answers = Starts(), []
    with cluster(arguments.touch) as (new_pod, peers):
        for number in range(arguments.default_rounds):
            pod = new_pod()
            for row in (FRESH,) if number else (FRESH, RESTARTED):
                with pod.serve(model, WITHOUT_PLUGINS):
                    starts.measure(row, pod)
        with (first := new_pod()).serve(model, peers, **RFORK):
            starts.measure(FIRST, first)
            for number in range(arguments.rounds):
                with (pod := new_pod()).serve(model, peers, **RFORK):
                    starts.measure(FORKED, pod)
                    # Asking for log-probabilities compiles a helper, which takes a while.
                    answers += [] if number else [log_probabilities(pod)]
                with pod.serve(model, peers, **RFORK):
                    starts.measure(WARM, pod)
            answers.append(log_probabilities(first))
            wakes = waking.Wakes(new_pod(), model, peers, arguments.rounds)
        if arguments.in_parameters:
            # These weights need a seed of their own, and another graph.
            in_parameters = peers | waking.AS_ON_A_GPU
            with (seed := new_pod()).serve(model, in_parameters, **waking.OPTIONS):
                seed.first_token()
                as_on_a_gpu = waking.Wakes(new_pod(), model, in_parameters, arguments.wakes)
    starts.add_wakes(WOKEN, wakes)
    if arguments.in_parameters:
        starts.add_wakes(WOKEN_IN_PLACE, as_on_a_gpu)
    print()
    rows = list(starts.seconds)
    print_table(
        [arguments.model, "to the first token, s: median (range)", "relative to a forked replica"],
        [
            [
                r,
                spread(starts.seconds[r], 2 if r in starts.wakes else 1),
                f"{starts.median(r) / starts.median(FORKED):.2f}",
            ]
            for r in rows
        ],
    )
    names = list(dict.fromkeys(name for row in (FIRST, FORKED) for name in starts.stages(row)))
    print_table(
        ["seconds", *names],
        [
            [row, *(f"{starts.stages(row).get(name, 0):.1f}" for name in names)]
            for row in (FIRST, FORKED, WARM)
        ],
    )
    if FRESH in rows:
        sooner = starts.median(FRESH) / starts.median(FORKED)
        print(f"{sooner:.2f} times as soon as on a fresh pod: {verdict(sooner >= SOONER_THAN_FRESH)}")
        for row in starts.wakes:
            sooner = starts.median(FRESH) / starts.median(row)
            print(f"{row}: {sooner:.0f} times as soon: {verdict(sooner >= WAKES_SOONER)}")
        plot_first_token(
            {row: starts.stages(row) for row in rows if row != WOKEN}, arguments.model, arguments.plot
        )
    later = starts.median(FORKED) / min(starts.median(row) for row in (RESTARTED, WARM) if row in rows)
    print(f"{later:.2f} times the faster restart: {verdict(later <= WITHIN_A_RESTART)}")
    if arguments.in_parameters:
        as_on_a_gpu.compare_with_bare_transfers()
    forked = starts.reports[FORKED]
    return {
        "a forked replica takes weights and caches from its peer": all(
            report.source == report.caches["compiled"].source == "peer" for report in forked
        ),
        "it compiles no graph, where the first does": starts.reports[FIRST][0].timeline.graphs_compiled > 0
        and not any(report.timeline.graphs_compiled for report in forked),
        "its log-probabilities equal the first replica's": answers[0] == answers[1],
        "a woken replica reads no storage, and answers as before": all(
            w.is_right for w in starts.wakes.values()
        ),
    }


def scale_to_zero(model, arguments):
    """Replicas start together by a hub id. Then they and the hub go, and one more starts with no files."""
    with cluster() as (new_pod, peers), ExitStack() as stack:
        seed = stack.enter_context(running_seed("--mirror", env=peers | {"TMPDIR": str(new_pod().tmp)}))
        with stand_in.running_hub(model) as hub, ExitStack() as replicas:
            burst = [new_pod() for _ in range(BURST)]
            for pod in burst:
                replicas.enter_context(pod.serve(stand_in.MODEL, peers | hub.env(pod.home / "hf"), **RFORK))
            with ThreadPoolExecutor(BURST) as threads:
                times = list(threads.map(Pod.first_token, burst))
            rows = [(f"one of {BURST} from cold", s, *p.reports()) for s, p in zip(times, burst, strict=True)]
            answer = log_probabilities(burst[0])
            eventually(lambda: holds_everything(seed, burst[0].reports()[0]), 60)
        last = new_pod()
        with last.serve(stand_in.MODEL, peers | hub.env(last.home / "hf", offline=True), **RFORK):
            rows.append(("after scaling to zero, with no hub", last.first_token(), *last.reports()))
            is_equal = log_probabilities(last) == answer
        (report,), seed_url = last.reports(), seed.url
    print_table(
        [arguments.model, "to the first token, s", "graphs compiled", "sources"],
        [[title, f"{s:.1f}", report.timeline.graphs_compiled, sources(report)] for title, s, report in rows],
    )
    compilers = sum(bool(report.timeline.graphs_compiled) for *_, report in rows[:BURST])
    parts = (report, report.caches["compiled"], report.caches["model_files"])
    return {
        f"{BURST} replicas from cold compile once": compilers == 1,
        "the next takes weights, caches and files from rfork-seed": all(
            (part.source, list(part.seeds)) == ("peer", [seed_url]) for part in parts
        ),
        "it compiles no graph, and answers as they did": is_equal and not report.timeline.graphs_compiled,
    }


def holds_everything(seed, report):
    return seed.offers() and len(seed.file_offers()) >= len(report.caches)


def main():
    parts = {"starts": time_starts, "scale-to-zero": scale_to_zero}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="a hub id or a folder")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=3, help="of a forked replica and its restart")
    parser.add_argument("--default-rounds", type=int, default=3, help="of the default loader")
    parser.add_argument(
        "--wakes", type=int, default=7, help="of the replica whose weights stay in parameters"
    )
    parser.add_argument(
        "--in-parameters", action=argparse.BooleanOptionalAction, default=True, help="time that replica too"
    )
    parser.add_argument(
        "--touch", action=argparse.BooleanOptionalAction, default=False, help="memory before each timed start"
    )
    parser.add_argument("--plot", type=Path, default=ROOT / "docs/images/first-token.svg")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    print_machine()
    model = Path(arguments.model).resolve() if Path(arguments.model).is_dir() else download(arguments.model)
    missed = False
    for part in arguments.parts:
        for goal, met in parts[part](model, arguments).items():
            print(f"{goal}: {verdict(met)}", flush=True)
            missed |= not met
        print()
    raise SystemExit(missed)


if __name__ == "__main__":
    main()
