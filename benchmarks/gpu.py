"""Forks from device memory to device memory between two processes of this host, over each installed transport."""

import argparse
import logging
import sys
import time

import torch
import xxhash

import rfork
from benchmarks.weights import GIB, MIB, print_machine, print_table, processes, spread
from rfork.transfer.backends import ENGINES, is_installed

_TENSOR_BYTES = 48 * MIB
_held = {}


def _model(nbytes, device):
    logging.getLogger("rfork").setLevel(logging.WARNING)
    model = torch.nn.Module()
    for index, start in enumerate(range(0, nbytes, _TENSOR_BYTES)):
        size = min(_TENSOR_BYTES, nbytes - start)
        model.register_buffer(f"w{index}", torch.zeros(size, dtype=torch.uint8, device=device))
    return model


def _checksum(model):
    return [xxhash.xxh3_64_intdigest(tensor.cpu().numpy()) for tensor in model.buffers()]


def start_seed(nbytes, device, transport):
    model = _model(nbytes, device)
    for tensor in model.buffers():
        tensor.random_()
    _held["seed"] = rfork.serve(model, "bench", transport=transport)
    return _held["seed"].url, _checksum(model)


def fork(nbytes, device, transport, seed):
    """Seconds of the whole call, and its report."""
    model, (url, checksum) = _model(nbytes, device), seed
    started = time.perf_counter()
    report = rfork.fork(model, "bench", seeds=url, transport=transport)
    seconds = time.perf_counter() - started
    if _checksum(model) != checksum:
        raise AssertionError(f"{transport} delivered wrong bytes")
    return seconds, report


def measure(transport, nbytes, devices, rounds):
    """A row of the table. Each replica is a new process."""
    from benchmarks import gpu  # The processes know no `__main__`.

    results = []
    with processes() as start:
        try:
            seed = start().start(gpu.start_seed, nbytes, devices[0], transport).result(600)
            for _ in range(rounds):
                replica = start()
                results.append(replica.start(gpu.fork, nbytes, devices[-1], transport, seed).result(600))
                replica.kill()
        except rfork.RforkError as error:
            return [transport, f"failed: {error}", ""]
    whole = [nbytes / GIB / seconds for seconds, _ in results]
    transfer = [nbytes / GIB / report.phases["transfer"] for _, report in results]
    return [transport, spread(whole), spread(transfer)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--mib", type=int, help="the model's size: by default a third of the card, up to 16 GiB"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--on-host", action="store_true", help="use host memory, to try the benchmark itself")
    arguments = parser.parse_args()
    if not (arguments.on_host or torch.cuda.is_available()):
        sys.exit(
            f"torch {torch.__version__} sees no CUDA card: run `make bench-gpu PYTHON=...` with one that does"
        )
    print_machine()
    devices, nbytes = ["cpu"], GIB
    if not arguments.on_host:
        devices = [f"cuda:{index}" for index in range(min(torch.cuda.device_count(), 2))]
        nbytes = min(16 * GIB, *(torch.cuda.mem_get_info(device)[0] // 3 // MIB * MIB for device in devices))
        print(f"{' to '.join(map(torch.cuda.get_device_name, devices))}, CUDA {torch.version.cuda}\n")
    nbytes = arguments.mib * MIB if arguments.mib else nbytes
    print_table(
        [
            f"{nbytes // MIB} MiB, {devices[0]} to {devices[-1]}",
            "GiB/s, the whole fork",
            "GiB/s, its transfer",
        ],
        [
            measure(name, nbytes, devices, arguments.rounds)
            for name in ("stream", *filter(is_installed, ENGINES))
        ],
    )


if __name__ == "__main__":
    main()
