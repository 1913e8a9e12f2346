"""Start `vllm serve MODEL --load-format rfork` twice, on the CPU, and ask both servers the same question.

The first reads storage and compiles the model. The second forks its weights, over Mooncake, and its caches.
"""

import argparse
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

QUESTION = "What is the capital of France?"
START_SECONDS = 900  # The first start may download the model.
STOP_SECONDS = 15

# What vLLM needs to run twice on a small machine with no GPU. None of it is for rfork.
CPU_FLAGS = "--dtype float32 --max-model-len 256 --kv-cache-memory-bytes 64M --max-num-seqs 2"
CPU_ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "PYTHONUNBUFFERED": "1",
}
CACHE_VARIABLES = ("VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR")

_http = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def environment() -> dict[str, str]:
    """Yours, without your settings for rfork."""
    return {name: value for name, value in os.environ.items() if not name.startswith("RFORK_")}


class Replica:
    def __init__(self, title: str, model: str, folder: Path) -> None:
        # vLLM binds the port only after its imports. This socket keeps others from taking it, and never listens.
        self._reserved = socket.socket()
        self._reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reserved.bind(("127.0.0.1", 0))
        port = self._reserved.getsockname()[1]
        self.title = title
        self._url = f"http://127.0.0.1:{port}"
        self._log = folder / f"{title}.log"
        self.reports = folder / title
        self._lines_shown = 0
        command = ["serve", model, "--load-format", "rfork", "--host", "127.0.0.1", "--port", str(port)]
        print(f"\n$ RFORK_TRANSPORT=mooncake vllm {' '.join(command)} {CPU_FLAGS}")
        # Replicas on one host meet in TMPDIR, so these two find each other and none of yours.
        ours = {"RFORK_TRANSPORT": "mooncake", "RFORK_REPORT_DIR": str(self.reports), "TMPDIR": str(folder)}
        # Like a new pod, each starts with no caches.
        ours |= {name: str(folder / f"{port}-{name}") for name in CACHE_VARIABLES}
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [Path(sys.executable).with_name("vllm"), *command, *CPU_FLAGS.split()],
                env=environment() | CPU_ENVIRONMENT | ours,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def wait_until_ready(self) -> dict[str, Any]:
        """Shows rfork's log meanwhile, and returns its report."""
        started = time.monotonic()
        while not self._is_healthy():
            self._show_log()
            if self._process.poll() is not None or time.monotonic() - started > START_SECONDS:
                sys.exit(f"{self._log.read_text(errors='replace')[-4000:]}\nThe {self.title} did not start.")
            time.sleep(0.25)
        self._show_log()
        print(f"  ready after {time.monotonic() - started:.0f} s")
        report: dict[str, Any] = json.loads(next(self.reports.glob("*.json")).read_text())
        return report

    def ask(self) -> tuple[str, list[float]]:
        """The answer, and the log-probability of each of its tokens."""
        messages = [{"role": "user", "content": QUESTION}]
        body = {"messages": messages, "temperature": 0, "max_tokens": 24, "logprobs": True}
        request = urllib.request.Request(
            f"{self._url}/v1/chat/completions",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        with _http.open(request, timeout=300) as response:
            choice = json.load(response)["choices"][0]
        print(f"  {self.title}: {choice['message']['content']}")
        return choice["message"]["content"], [token["logprob"] for token in choice["logprobs"]["content"]]

    def stop(self) -> None:
        if self._is_healthy():  # A server that is still starting does not heed SIGTERM.
            self._process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(STOP_SECONDS)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait(STOP_SECONDS)

    def _is_healthy(self) -> bool:
        try:
            _http.open(f"{self._url}/health", timeout=1).close()
        except OSError:
            return False
        return True

    def _show_log(self) -> None:
        lines = self._log.read_text(errors="replace").split("\n")[:-1]
        for line in lines[self._lines_shown :]:
            if "] rfork: " in line:
                print(f"  rfork: {line.partition('] rfork: ')[2]}")
        self._lines_shown = len(lines)


@contextmanager
def cleaning_up() -> Iterator[ExitStack]:
    """Ctrl-C or SIGTERM ends the demo, but not its clean-up."""
    endings = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    with ExitStack() as stack:
        for number in endings:
            signal.signal(number, lambda received, _: sys.exit(128 + received))
        try:
            yield stack
        finally:
            for number in endings:
                signal.signal(number, signal.SIG_IGN)
            with suppress(OSError):
                print("\nStopping the servers.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    with cleaning_up() as stack:
        # Not in TMPDIR, which may be too long for the names of vLLM's sockets.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rfork-demo-", dir="/tmp")))
        replicas = []
        for title in ("first replica", "second replica"):
            replicas.append(replica := Replica(title, model, folder))
            stack.callback(replica.stop)
            report = replica.wait_until_ready()
        if (report["source"], report["transport"]) != ("peer", "mooncake"):
            sys.exit(f"The second replica did not fork: {report['reason']}: {report['detail']}")
        if report["caches"]["compiled"]["source"] != "peer" or report["timeline"]["graphs_compiled"]:
            sys.exit(f"The second replica compiled the model again: {report['caches']['compiled']}")
        print("\n$ rfork explain --compare FIRST SECOND")
        explain = [sys.executable, "-m", "rfork.cli", "explain", "--compare"]
        subprocess.run([*explain, *(replica.reports for replica in replicas)], env=environment(), check=True)
        seconds = report["phases"]["transfer"]
        print(
            f"\nThe second replica forked {report['bytes']:,} bytes over Mooncake in {seconds:.2f} s, "
            f"verified: {report['bytes'] / seconds / 2**30:.2f} GiB/s."
        )
        print(f"\n{QUESTION}")
        if replicas[0].ask() != replicas[1].ask():
            sys.exit("The answers differ.")
        print("The answers agree, to the last digit of every log-probability.")


if __name__ == "__main__":
    main()
