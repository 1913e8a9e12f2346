"""The process that tries one transport, as its RFORK_* variables say. It writes a line of JSON per attempt."""

import json
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from rfork.api import serve
from rfork.cli.doctor.sample import SAMPLE_BYTES, read_sample
from rfork.errors import ForkError, Reason
from rfork.settings import Settings
from rfork.weights.extent import Extent

_Attempt = tuple[str, Callable[[], tuple[str | None, str]]]


def _last_card() -> str | None:
    """The trial's seed takes the first, so that two GPUs show the path between them."""
    return f"cuda:{torch.cuda.device_count() - 1}" if torch.cuda.is_available() else None


def _seed(pipe: Connection, readers_end: Connection) -> None:
    """Offer random bytes on each device that is named, until the next word."""
    readers_end.close()
    with suppress(EOFError):
        device = pipe.recv_bytes().decode()
        while True:
            try:
                weights = Extent.allocate(SAMPLE_BYTES, device).as_bytes().view(torch.int64).random_()
                with serve({"weights": weights}, "doctor") as seed:
                    pipe.send_bytes(json.dumps({"url": seed.url}).encode())
                    device = pipe.recv_bytes().decode()
            except ForkError as error:
                pipe.send_bytes(json.dumps({"reason": error.reason, "detail": error.detail}).encode())
                device = pipe.recv_bytes().decode()


def _between_two_processes() -> Iterator[_Attempt]:
    context = multiprocessing.get_context("fork")  # Nothing has a thread or a device yet.
    pipe, seeds_end = context.Pipe()
    seed = context.Process(target=_seed, args=(seeds_end, pipe), daemon=True)
    seed.start()
    seeds_end.close()

    def read_from(device: str) -> tuple[str | None, str]:
        try:
            pipe.send_bytes(device.encode())
            answer = json.loads(pipe.recv_bytes())
        except (EOFError, ConnectionError):
            seed.join()
            if seed.exitcode and seed.exitcode < 0:  # End as it did, for the doctor to name.
                os.kill(os.getpid(), -seed.exitcode)
            sys.exit(seed.exitcode)
        if "url" not in answer:
            raise ForkError(Reason(answer["reason"]), answer["detail"])
        return read_sample(answer["url"], Settings.resolve(), _last_card())

    yield "on cpu", partial(read_from, "cpu")
    if card := _last_card():
        yield f"from cuda:0 to {card}", partial(read_from, "cuda:0")


def _from_a_peer(peer: str) -> Iterator[_Attempt]:
    yield f"from {peer}", lambda: read_sample(peer, Settings.resolve(), _last_card())


def main(results: Path, peer: str | None = None) -> None:
    """Read from `peer`, or else from a second process on each device, and write the outcomes to `results`."""
    attempts = _from_a_peer(peer) if peer else _between_two_processes()
    # Line by line, so that a crash on the GPU keeps the result for host memory.
    with results.open("w", buffering=1) as file:
        for where, attempt in attempts:
            try:
                reason, (path, detail) = None, attempt()
            except ForkError as error:
                reason, path, detail = error.reason, None, error.detail
            file.write(json.dumps({"where": where, "reason": reason, "path": path, "detail": detail}) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
