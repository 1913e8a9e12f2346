"""Whether vLLM would find the loader. Read from package metadata: importing vLLM takes many seconds."""

import os
import sys
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, entry_points, version

from rfork.cli.doctor.finding import Finding, Level, fails_if
from rfork.vllm.versions import TESTED_VERSIONS


def _installed_version(distribution: str) -> str | None:
    try:
        return version(distribution)
    except PackageNotFoundError:
        return None


def check() -> Iterator[Finding]:
    """The findings about the installed vLLM and rfork's entry point."""
    vllm = _installed_version("vllm")
    if vllm is None:
        yield Finding(Level.NOTE, "vLLM", f"not installed for {sys.executable}; only the loader needs it")
    elif ".".join(vllm.split(".")[:2]) in TESTED_VERSIONS:
        yield Finding(Level.OK, "vLLM", vllm)
    else:
        yield Finding(
            Level.NOTE,
            "vLLM",
            f"{vllm} is untested",
            f"If loads report unsupported_vllm, use {' or '.join(TESTED_VERSIONS)}.",
        )
    yield _check_entry_point(fails_if(vllm is not None))


def _check_entry_point(level: Level) -> Finding:
    if not entry_points(group="vllm.general_plugins", name="rfork"):
        return Finding(
            level,
            "plugin",
            "rfork has no entry point in vllm.general_plugins",
            "Install rfork with pip into vLLM's environment: PYTHONPATH alone is not enough.",
        )
    # As vLLM reads it: an empty variable allows nothing, and spaces count.
    allowed = os.environ.get("VLLM_PLUGINS")
    if allowed is not None and "rfork" not in allowed.split(","):
        return Finding(
            level,
            "plugin",
            f"VLLM_PLUGINS={allowed!r} hides rfork from vLLM",
            "Unset VLLM_PLUGINS, or add rfork to it, with commas and no spaces.",
        )
    return Finding(Level.OK, "plugin", f"rfork {_installed_version('rfork')} is registered with vLLM")
