"""Under real vLLM: the time to load the weights, for rfork and for the default loader."""

import argparse
import os
import re
import statistics
import tempfile
from contextlib import ExitStack

from benchmarks.vllm_runs import download, instances, load_seconds, source_of, through_rfork
from benchmarks.weights import GIB, print_machine, print_table, spread
from testbed.warm_seed.processes import running_seed

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def set_page_cache(folder, warm):
    for path in folder.glob("*.safetensors"):
        with path.open("rb") as file:
            if warm:
                while file.read(16 << 20):
                    pass
            else:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(folder, warm, source, options):
    set_page_cache(folder, warm)
    with instances() as start:
        process = start(folder, touch=2 * GIB, **options).wait_ready()
        if source_of(process) != source:
            raise AssertionError(f"expected the source {source}:\n{process.output}")
        return load_seconds(process)


def ratio(seconds, baseline):
    return f"{statistics.median(ours / theirs for ours, theirs in zip(seconds, baseline, strict=True)):.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    print_machine()
    folder = download(MODEL)
    with instances() as start, ExitStack() as stack:
        seed = start(folder, **through_rfork(transport="mooncake")).wait_ready()
        live = re.findall(r"seeding .* at (\S+)", seed.output)[0]
        elsewhere = {"TMPDIR": stack.enter_context(tempfile.TemporaryDirectory())}
        held = stack.enter_context(running_seed(folder, env=elsewhere)).url
        # Whether the page cache is warm, the source that must result, and vLLM's options.
        rows = {
            "default loader, warm page cache": (True, None, {}),
            "default loader, cold page cache": (False, None, {}),
            "rfork, first replica, warm page cache": (True, "storage", through_rfork()),
            "rfork over stream": (False, "peer", through_rfork(seeds=live, transport="stream")),
            "rfork over Mooncake": (False, "peer", through_rfork(seeds=live, transport="mooncake")),
            "rfork from rfork-seed": (False, "peer", through_rfork(seeds=held)),
        }
        results = {title: [] for title in rows}
        for _ in range(arguments.rounds):
            for title, row in rows.items():
                results[title].append(measure(folder, *row))
    first = next(iter(results.values()))
    print_table(
        [MODEL, "load, s: median (range)", "times the first row"],
        [[title, spread(loads), ratio(loads, first)] for title, loads in results.items()],
    )


if __name__ == "__main__":
    main()
