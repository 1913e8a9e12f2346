"""Real transfers, each in a process of its own: an engine may crash or hang."""

import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from rfork.cli.doctor.finding import Finding, Level
from rfork.errors import Reason
from rfork.settings import Settings
from rfork.transfer.backends import ENGINES, is_installed
from rfork.transfer.hardware import rdma_devices
from rfork.transfer.types import TransferPath

# Importing torch from a cold disk, and starting CUDA, take most of it.
_TRIAL_IN_STALL_TIMEOUTS = 9
_OUTPUT_SHOWN = 300


def check(settings: Settings) -> Iterator[Finding]:
    """Return the findings of a transfer between two processes, on each installed transport that `settings` allow."""
    # One at a time: each takes CUDA contexts on a GPU that may be serving.
    for transport in ("stream", *ENGINES) if settings.transport == "auto" else (settings.transport,):
        if is_installed(transport):
            yield from _try(transport, settings, None)


def check_peer(settings: Settings, url: str) -> Iterator[Finding]:
    """Return the findings of a read from that seed, on the transport that a replica with `settings` would take."""
    return _try(settings.transport, settings, url)


def _try(transport: str, settings: Settings, peer: str | None) -> Iterator[Finding]:
    seconds = _TRIAL_IN_STALL_TIMEOUTS * settings.stall_timeout
    with tempfile.TemporaryDirectory(prefix="rfork-doctor-") as folder:
        results, log = Path(folder, "results"), Path(folder, "log")
        results.touch()
        own = _for_peer(settings) if peer else _for_two_processes(settings)
        with log.open("wb") as output:
            trial = subprocess.Popen(
                [sys.executable, "-P", "-m", "rfork.cli.doctor.trial", results, *filter(None, [peer])],
                env=own | _shared(transport, settings, folder),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                process_group=0,
            )
        try:
            ending = _describe_ending(trial.wait(seconds))
        except subprocess.TimeoutExpired:
            ending = f"did not end within {seconds:g} s"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(trial.pid, signal.SIGKILL)
            trial.wait()
        for line in results.read_text().splitlines():
            yield _finding(transport, settings, peer, **json.loads(line))
        if ending:
            last_words = " ".join(log.read_text(errors="replace").split())[-_OUTPUT_SHOWN:] or "none"
            text = f"{transport}: the trial {ending}. Its last output: {last_words}"
            yield Finding(Level.FAIL, "transfer", text, _fix(transport, None))


def _finding(
    transport: str,
    settings: Settings,
    peer: str | None,
    *,
    where: str,
    reason: str | None,
    path: str | None,
    detail: str,
) -> Finding:
    subject = f"{transport} {where}"
    if reason is not None:
        fix = Reason(reason).remedy if peer else _fix(transport, Reason(reason))
        return Finding(Level.FAIL, "transfer", f"{subject}: {reason}: {detail}", fix)
    if path == TransferPath.TCP and transport != "stream" and rdma_devices(settings.nics):
        fix = "For RDMA, both sides need an engine, ibverbs-providers and devices that reach each other: see `nics`."
        return Finding(Level.NOTE, "transfer", f"{subject}: {detail}", fix)
    return Finding(Level.OK, "transfer", f"{subject}: {detail}")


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


def _shared(transport: str, settings: Settings, folder: str) -> dict[str, str]:
    """With a TMPDIR of its own and no planner, the trial is known to nobody else."""
    return {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "TMPDIR": folder,
        "RFORK_TRANSPORT": transport,
        "RFORK_NICS": json.dumps(sorted(settings.nics, key=lambda name: name.startswith("^"))),
        "RFORK_STALL_TIMEOUT": str(settings.stall_timeout),
    }


def _inherited() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith("RFORK_")}


def _variables(settings: Settings, *keys: str) -> dict[str, str]:
    return {f"RFORK_{key.upper()}": str(getattr(settings, key) or "") for key in keys}


def _for_peer(settings: Settings) -> dict[str, str]:
    token = {"RFORK_TOKEN": os.environ.get("RFORK_TOKEN", "")}
    return _inherited() | token | _variables(settings, "token_file", "tls_ca", "host")


def _for_two_processes(settings: Settings) -> dict[str, str]:
    ours = {
        "RFORK_TOKEN": secrets.token_hex(16),
        # On loopback an engine would leave the RDMA devices out.
        "RFORK_HOST": settings.advertised_host if rdma_devices() else "127.0.0.1",
    }
    # Without a private authority, the certificate would have to name the trial's address.
    if settings.tls_cert and settings.tls_ca:
        ours |= _variables(settings, "tls_cert", "tls_key", "tls_ca")
    return _inherited() | ours
