"""A real fork on each transport, each in a process of its own: an engine may crash or hang."""

import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from rfork.cli.doctor.finding import Finding, Level
from rfork.errors import Reason
from rfork.settings import Settings
from rfork.transfer.backends import ENGINES, is_installed
from rfork.transfer.hardware import rdma_devices

# Importing torch from a cold disk, and starting CUDA, take most of it.
_TRIAL_IN_STALL_TIMEOUTS = 9
_OUTPUT_SHOWN = 300


def check(settings: Settings) -> Iterator[Finding]:
    """The findings of a trial fork on each installed transport that `settings` allow."""
    # One at a time: each takes a CUDA context on a card that may be serving.
    for transport in ("stream", *ENGINES) if settings.transport == "auto" else (settings.transport,):
        if is_installed(transport):
            with tempfile.TemporaryDirectory(prefix="rfork-doctor-") as folder:
                yield from _try(transport, settings, Path(folder))


def _try(transport: str, settings: Settings, folder: Path) -> Iterator[Finding]:
    results, log = folder / "results", folder / "log"
    results.touch()
    seconds = _TRIAL_IN_STALL_TIMEOUTS * settings.stall_timeout
    with log.open("wb") as output:
        try:
            status = subprocess.run(
                [sys.executable, "-P", "-m", "rfork.cli.doctor.trial", results],
                env=_environment(transport, settings, folder),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                timeout=seconds,
                check=False,
            ).returncode
        except subprocess.TimeoutExpired:
            ending = f"did not end within {seconds:g} s"
        else:
            ending = _describe_ending(status)
    for line in results.read_text().splitlines():
        result = json.loads(line)
        subject = f"{transport} on {result['device']}"
        if result["reason"] is None:
            yield Finding(Level.OK, "transfer", f"{subject}: {result['detail']}")
        else:
            text = f"{subject}: {result['reason']}: {result['detail']}"
            yield Finding(Level.FAIL, "transfer", text, _fix(transport, Reason(result["reason"])))
    if ending:
        last_words = " ".join(log.read_text(errors="replace").split())[-_OUTPUT_SHOWN:] or "none"
        text = f"{transport}: the trial {ending}. Its last output: {last_words}"
        yield Finding(Level.FAIL, "transfer", text, _fix(transport, None))


def _describe_ending(status: int) -> str:
    if status < 0:
        return f"was killed by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}" if status else ""


def _fix(transport: str, reason: Reason | None) -> str:
    if reason in (Reason.OUT_OF_MEMORY, Reason.CANNOT_LISTEN):
        return reason.remedy
    if transport in ENGINES:
        return (
            f"Install the {transport} wheel that suits this host's CUDA and drivers, or set transport=stream."
        )
    return "Check that torch works in this environment, and that `tls_ca` signs `tls_cert`."


def _environment(transport: str, settings: Settings, folder: Path) -> dict[str, str]:
    """With its own token and TMPDIR and no planner, the trial's seed is known to nobody else."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("RFORK_")}
    ours = {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "TMPDIR": str(folder),
        "RFORK_TOKEN": secrets.token_hex(16),
        "RFORK_TRANSPORT": transport,
        # On loopback an engine would leave the RDMA devices out.
        "RFORK_HOST": settings.advertised_host if rdma_devices() else "127.0.0.1",
    }
    # Without a private authority, the certificate would have to name the trial's address.
    if settings.tls_cert and settings.tls_ca:
        for key in ("tls_cert", "tls_key", "tls_ca"):
            ours[f"RFORK_{key.upper()}"] = str(getattr(settings, key) or "")
    return inherited | ours
