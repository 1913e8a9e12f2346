"""Whether the engine would find the loader, and fork with it. Only an untested vLLM is imported."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, entry_points, version
from pathlib import Path

from rfork.cli.doctor.finding import Finding, Level, fails_if
from rfork.errors import printable
from rfork.sglang.versions import TESTED_VERSION as TESTED_SGLANG
from rfork.vllm.patches import Feature
from rfork.vllm.versions import TESTED_RANGE, TESTED_VERSIONS

_SELF_CHECK_SECONDS = 300
_CHANGE_RELEASE = f"Upgrade rfork, or use a vLLM from {TESTED_RANGE}."


def _installed_version(distribution: str) -> str | None:
    try:
        return version(distribution)
    except PackageNotFoundError:
        return None


def check() -> Iterator[Finding]:
    """Return the findings about the installed engines and rfork's entry points."""
    vllm, sglang = _installed_version("vllm"), _installed_version("sglang")
    if sglang:
        yield from _check_sglang(sglang)
        if vllm is None:
            return
    if vllm is None:
        yield Finding(Level.NOTE, "vLLM", f"not installed for {sys.executable}; only the loader needs it")
    elif ".".join(vllm.split(".")[:2]) in TESTED_VERSIONS:
        yield Finding(Level.OK, "vLLM", vllm)
    else:
        yield from _check_untested(vllm)
    yield _check_entry_point(fails_if(vllm is not None))


def _check_sglang(release: str) -> Iterator[Finding]:
    if release.partition("+")[0] == TESTED_SGLANG:
        yield Finding(Level.OK, "SGLang", release)
    else:
        text = (
            f"{release} is untested: a replica checks it when it starts, and reads storage if it has changed"
        )
        yield Finding(Level.NOTE, "SGLang", text, f"Use SGLang {TESTED_SGLANG}.")
    allowed = os.environ.get("SGLANG_PLUGINS")
    if not entry_points(group="sglang.srt.plugins", name="rfork"):
        remedy = "Install rfork with pip into SGLang's environment: PYTHONPATH alone is not enough."
        yield Finding(Level.FAIL, "plugin", "rfork has no entry point in sglang.srt.plugins", remedy)
    elif allowed and "rfork" not in map(str.strip, allowed.split(",")):
        text = f"SGLANG_PLUGINS={allowed!r} hides rfork from SGLang"
        yield Finding(Level.FAIL, "plugin", text, "Unset SGLANG_PLUGINS, or add rfork to it.")
    else:
        yield Finding(Level.OK, "plugin", f"rfork {_installed_version('rfork')} is registered with SGLang")


def _check_untested(release: str) -> Iterator[Finding]:
    """Run the checks that a load would, and say what they would decide."""
    untested = f"{release} is untested"
    with tempfile.TemporaryDirectory(prefix="rfork-doctor-") as folder:
        result = Path(folder, "missing.json")
        command = [sys.executable, "-m", "rfork.vllm.self_check", str(result)]
        try:
            done = subprocess.run(
                command, capture_output=True, errors="replace", timeout=_SELF_CHECK_SECONDS, check=False
            )
            last_words = done.stderr.strip().rpartition("\n")[2]
        except subprocess.TimeoutExpired:
            last_words = f"importing it took over {_SELF_CHECK_SECONDS} s"
        if not result.exists():
            text = f"{untested}, and cannot be checked: {printable(last_words)}"
            yield Finding(Level.FAIL, "vLLM", text, _CHANGE_RELEASE)
            return
        missing: dict[str, str] = json.loads(result.read_text())
    if why := missing.get(Feature.FORKING):
        yield Finding(
            Level.FAIL, "vLLM", f"{untested}, and replicas will read storage: {why}", _CHANGE_RELEASE
        )
        return
    yield Finding(
        Level.NOTE, "vLLM", f"{untested}, but has all that forking relies on, so replicas will fork"
    )
    for feature, why in missing.items():
        level = fails_if(feature == Feature.SEEDING)
        yield Finding(level, "vLLM", f"replicas will do without {feature}: {why}", _CHANGE_RELEASE)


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
