"""Two compiled `vllm serve` replicas under requests, forks, updates, rotations and idle connections, for a long time.

One takes updates, and so seeds checkpoints. The other keeps its weights, and seeds those. No request may fail or
get another version's answer, no fork may read storage, and descriptors, threads and memory must stay flat.
"""

import argparse
import itertools
import re
import secrets
import statistics
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import psutil
import trustme
from safetensors.torch import load_file

import rfork
from benchmarks.weights import MIB, print_machine, print_table, verdict
from rfork.net.addresses import split_url
from testbed.mounted_secret import MountedSecret, certificate
from testbed.planner.processes import running_planner
from testbed.processes import free_port
from testbed.real_vllm import checkpoints
from testbed.real_vllm.instances import Instance
from testbed.real_vllm.servers import Server
from testbed.real_vllm.traffic import OPTIONS, Traffic, fresh_answer
from testbed.swarm.crowds import idlers

IDLERS_A_PORT = 200
# The most that the last fifth's median may lie above the second fifth's. The first is for warming up.
GROWTH = {"descriptors": 2, "threads": 2, "MiB": 24}
_SETTLING_SECONDS = 3


class Secrets:
    """One mounted Secret, which every process reads."""

    def __init__(self, folder):
        self._authority, self._newest = trustme.CA(), {}
        self.mounted = MountedSecret(folder, self._next())
        files = {"token_file": "token", "cache_key_file": "cache-key", "tls_ca": "ca.crt"}
        files |= {"tls_cert": "tls.crt", "tls_key": "tls.key"}
        self.settings = {key: str(self.mounted / name) for key, name in files.items()}

    def rotate(self):
        self.mounted.update(self._next())

    def _next(self):
        previous = {f"{name}.previous": value for name, value in self._newest.items()}
        self._newest = {name: secrets.token_hex(32) for name in ("token", "cache-key")}
        authority = {"ca.crt": self._authority.cert_pem.bytes()}
        return self._newest | previous | certificate(self._authority) | authority


def usage(server):
    root = psutil.Process(server.pid)
    processes = [p for p in (root, *root.children(recursive=True)) if p.status() != psutil.STATUS_ZOMBIE]
    return {
        "descriptors": sum(p.num_fds() for p in processes),
        "threads": sum(p.num_threads() for p in processes),
        "MiB": sum(p.memory_info().rss for p in processes) // MIB,
    }


def seed_port(server):
    return split_url(re.search(r"seeding .* at (\S+)", server.output)[1])[1]


class Soak:
    def __init__(self, stack, scratch):
        self.counts, self._stack, self.scratch = Counter(), stack, scratch
        self._secrets = Secrets(scratch / "secret")
        self._folders = [checkpoints.llama(scratch / f"version-{seed}", seed) for seed in range(3)]
        self._expected = {}
        for folder in self._folders:
            with Instance(folder, **OPTIONS) as default:
                self._expected[folder] = fresh_answer(default)
        own = self._secrets.settings
        flags = "--token-file", own["token_file"], "--tls-cert", own["tls_cert"], "--tls-key", own["tls_key"]
        planner = stack.enter_context(running_planner(*flags))
        self._settings = own | {"planner": planner.url}
        self._kept, *self._versions = self._folders
        self.servers = {
            "keeps its weights": self._serve(self._kept),
            "takes updates": self._serve(self._versions[0], updates=True),
        }
        self.traffic = [stack.enter_context(Traffic(server, pause=0.5)) for server in self.servers.values()]

    def play(self, number):
        version = self._versions[(number + 1) % 2]
        with ExitStack() as crowds:
            for server, offset in itertools.product(self.servers.values(), (0, 1)):
                crowds.enter_context(idlers(seed_port(server) + offset, IDLERS_A_PORT))
                self.counts["idle connections"] += IDLERS_A_PORT
            self._secrets.rotate()
            self.counts["rotations"] += 1
            self._update(version, f"step-{number}")
            self._fork(version if number % 3 else self._kept)
        time.sleep(_SETTLING_SECONDS)

    def wrong_answers(self):
        kept, updated = self.traffic
        return self._none_of(kept.answers, [self._kept]) + self._none_of(updated.answers, self._versions)

    def _none_of(self, answers, folders):
        """Compiled kernels differ from eager ones in the last digits."""
        return sum(not any(_is_close(answer, self._expected[f]) for f in folders) for answer in answers)

    def _serve(self, folder, **settings):
        config = self._settings | settings | {"listen_port": free_port()}
        server = Server(
            folder,
            env={"TORCH_COMPILE_DISABLE": 0, "VLLM_CACHE_ROOT": self.scratch / "cache"},
            load_format="rfork",
            model_loader_extra_config=config,
            enforce_eager=False,
            **OPTIONS,
        )
        return self._stack.enter_context(server).wait_ready(900)

    def _update(self, folder, step):
        """As a trainer's version, and then under the folder's name, by which replicas fork it."""
        with rfork.publish(
            load_file(folder / "model.safetensors"), "policy", step, **self._settings
        ) as version:
            results = rfork.update(version, **self._settings) + rfork.update(folder, **self._settings)
        if [result.state for result in results] != ["updated", "current"]:
            raise AssertionError(results)
        if self._none_of([self.traffic[1].next()], [folder]):
            raise AssertionError("the updated replica gives another version's answer")
        self.counts["updates"] += 1

    def _fork(self, folder):
        config = self._settings | {"fallback": False}
        with Instance(folder, load_format="rfork", model_loader_extra_config=config, **OPTIONS) as replica:
            if fresh_answer(replica) != self._expected[folder] or "source=peer" not in replica.output:
                raise AssertionError(replica.output)
            replica.rpc(
                "shutdown"
            )  # One that is killed stays at the planner for a while, and fails an update.
        self.counts["forks"] += 1


def _is_close(answer, expected):
    return max(abs(ours - theirs) for ours, theirs in zip(answer, expected, strict=True)) < 1e-3


def judge(samples):
    rows, is_flat = [], True
    for (title, series), (what, most) in itertools.product(samples.items(), GROWTH.items()):
        fifth = max(len(series) // 5, 1)
        values = [sample[what] for sample in series]
        early, late = (
            statistics.median(values[fifth : 2 * fifth] or values),
            statistics.median(values[-fifth:]),
        )
        is_flat &= late - early <= most
        rows.append([title, what, early, late, max(values), f"+{most}: {verdict(late - early <= most)}"])
    print_table(["the replica that", "", "second fifth", "last fifth", "most", "growth allowed"], rows)
    return is_flat


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--round-seconds", type=float, default=20, help="the least time from round to round")
    arguments = parser.parse_args()
    print_machine()
    with tempfile.TemporaryDirectory(prefix="soak-") as scratch, ExitStack() as stack:
        soak = Soak(stack, Path(scratch))
        samples, began = {title: [] for title in soak.servers}, time.monotonic()
        for number in itertools.count():
            if (elapsed := time.monotonic() - began) > 60 * arguments.minutes:
                break
            soak.play(number)
            time.sleep(max(began + elapsed + arguments.round_seconds - time.monotonic(), 0))
            for title, server in soak.servers.items():
                samples[title].append(usage(server))
            print(f"{elapsed:5.0f} s", *(series[-1] for series in samples.values()), flush=True)
        requests, failed = (
            sum(len(getattr(t, kind)) for t in soak.traffic) for kind in ("answers", "failures")
        )
        wrong, is_flat = soak.wrong_answers(), judge(samples)
    print(*(f"{count} {what}," for what, count in soak.counts.items()), end=" ")
    print(f"{requests} requests: {failed} failed, {wrong} wrong")
    raise SystemExit(bool(failed or wrong or not is_flat))


if __name__ == "__main__":
    main()
