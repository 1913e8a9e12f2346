"""The process that tries one transport, as its RFORK_* variables say. It writes a line of JSON per device."""

import json
import sys
from pathlib import Path

import torch

from rfork.api import fork, serve
from rfork.errors import ForkError, Reason
from rfork.log import format_bytes

_SIDE = 1024


def _fork_on(device: str) -> str:
    try:
        ours, theirs = (torch.nn.Linear(_SIDE, _SIDE, bias=False, device=device) for _ in range(2))
    except RuntimeError as error:
        if "out of memory" not in str(error):
            raise
        raise ForkError(Reason.OUT_OF_MEMORY, "the card has no room for the trial") from error
    with serve(theirs, "doctor") as seed:
        report = fork(ours, "doctor", seeds=seed.url)
    if not torch.equal(ours.weight, theirs.weight):
        raise ForkError(Reason.DIGEST_MISMATCH, "the copy differs from the original")
    return f"{format_bytes(report.bytes)} forked and verified"


def main(results: Path) -> None:
    """Try a fork on each device, and write the outcomes to `results`."""
    # Line by line, so that a crash on the card keeps the result for host memory.
    with results.open("w", buffering=1) as file:
        for device in ("cpu", "cuda") if torch.cuda.is_available() else ("cpu",):
            try:
                reason, detail = None, _fork_on(device)
            except ForkError as error:
                reason, detail = error.reason, error.detail
            file.write(json.dumps({"device": device, "reason": reason, "detail": detail}) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
