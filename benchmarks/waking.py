"""From `wake_up` to the first token, after a level-2 sleep. vLLM's CPU worker keeps its memory, so that is wiped."""

import statistics
import time

from benchmarks.transfer import Seed
from benchmarks.weights import MIB, print_table, processes, spread, verdict
from testbed import ROOT

OPTIONS = {"load_format": "rfork", "worker_extension_cls": "testbed.real_vllm.wiping.Extension"}
_DEV_MODE = {"VLLM_SERVER_DEV_MODE": "1", "PYTHONPATH": ROOT}
AS_ON_A_GPU = {"TESTBED_AS_ON_A_GPU": "1", "PYTHONPATH": ROOT}
WITHIN_THE_TRANSFER = 1.5


def _timed(call, *arguments):
    started = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - started


class Wakes:
    """Starts a replica beside a seed, and times several wakes."""

    def __init__(self, pod, model, env, rounds):
        self.waking, self.seconds, self.requests = [], [], []
        with pod.serve(model, env | _DEV_MODE, **OPTIONS) as server:
            pod.first_token()
            before, answers = server.complete(timeout=300), []
            for _ in range(rounds):
                self.requests.append(_timed(server.first_token))
                server.post("/sleep?level=2")
                server.post("/collective_rpc", method="wipe")
                time.sleep(2)  # Until vLLM's processes have stopped polling each other, as in a real sleep.
                self.waking.append(_timed(server.post, "/wake_up"))
                self.seconds.append(self.waking[-1] + _timed(server.first_token))
                answers.append(server.complete())
            reports = [report for report in pod.reports() if report.occasion == "wake"]
        self.moved = sum(reports[0].seeds.values())
        sources = [(report.source, report.storage_bytes) for report in reports]
        self.is_right = answers == [before] * rounds and sources == [("peer", 0)] * rounds
        phases = ", ".join(f"{name} {seconds:.2f}" for name, seconds in reports[-1].phases.items())
        print(f"woken with {self.moved // MIB} MiB: {spread(self.waking)} s ({phases})", flush=True)

    def compare_with_bare_transfers(self):
        """As many bytes between two idle processes, into resident memory."""
        with processes() as start:
            seed = Seed(start, self.moved, 300, "stream")
            bare = {
                title: [seed.read(method, True)[0] for _ in self.seconds]
                for title, method in (("bare sockets, unverified", "sockets"), ("`rfork.fork`", "stream"))
            }
        request, rows = statistics.median(self.requests), []
        for title, seconds in bare.items():
            ratio = (statistics.median(self.seconds) - request) / statistics.median(seconds)
            rows.append([title, spread(seconds), f"{ratio:.2f}", verdict(ratio <= WITHIN_THE_TRANSFER)])
        print_table(
            [f"{self.moved // MIB} MiB", "s", f"the wake, less a request of {request:.2f} s, in these", ""],
            rows,
        )
