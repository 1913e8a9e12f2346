"""One vLLM replica alone, on storage with no limit: rfork against the Run:ai streamer and against `hf_xet`."""

import argparse
import statistics
import tempfile
from pathlib import Path

from benchmarks.shared import load_alone, size_of
from benchmarks.vllm_runs import download
from benchmarks.weights import MIB, print_machine, print_table, spread, verdict
from testbed.hub import MODEL, at_the_hub, running_hub
from testbed.stores import running_store
from testbed.xet import running_xet

LEAST_SHARE = 0.9


def from_s3(folder, rounds):
    with running_store() as store:
        uri = store.upload(folder)
        for uses_rfork in (False, True) * rounds:
            with tempfile.TemporaryDirectory() as cache:
                env = store.env | {
                    "VLLM_ASSETS_CACHE": cache,
                    "RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING": "0",
                }
                yield load_alone(uri, uses_rfork, env=env)


def from_the_hub(folder, rounds):
    with running_hub(folder) as hub, running_xet() as xet:
        hub.in_xet = {path.name: xet.add(path) for path in folder.glob("*.safetensors")}
        for uses_rfork in (False, True) * rounds:
            with tempfile.TemporaryDirectory() as home:
                xet.sent, options = 0, at_the_hub(hub.env(Path(home)), xet=True)
                seconds = load_alone(MODEL, uses_rfork, [options["prepare"]], env=options["env"])
                if not uses_rfork and xet.sent < size_of(folder):
                    raise AssertionError("vLLM did not download through hf_xet")
                yield seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    print_machine()
    folder, rows = download(arguments.model), []
    for title, measure in {
        "S3, against the Run:ai streamer": from_s3,
        "the Hub, against hf_xet": from_the_hub,
    }.items():
        reading, whole = zip(*measure(folder, arguments.rounds), strict=True)
        rates = [size_of(folder) / MIB / seconds for seconds in reading]
        share = statistics.median(ours / theirs for theirs, ours in zip(rates[::2], rates[1::2], strict=True))
        judged = f"{share:.2f}: {verdict(share >= LEAST_SHARE)}"
        rows.append(
            [
                title,
                spread(rates[::2], 0),
                spread(rates[1::2], 0),
                judged,
                spread(whole[::2]),
                spread(whole[1::2]),
            ]
        )
    print_table(["", "theirs, MiB/s", "rfork's", "share", "load_model, s: vLLM's loader", "rfork"], rows)


if __name__ == "__main__":
    # Under its own name, so that the other processes can import what they are told to run.
    from benchmarks import storage

    storage.main()
