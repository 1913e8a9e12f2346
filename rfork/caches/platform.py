"""What compiled code depends on, and the caches' own keys leave out: the host's part."""

import os
import platform
import re
import shlex
import subprocess
import sysconfig
from importlib import metadata
from pathlib import Path

from rfork.protocol.identity import digest_of

_LIBRARIES = ("vllm", "sglang", "sglang-kernel", "triton", "deep-gemm", "flashinfer-python", "apache-tvm-ffi")
# What a compiler may emit. The other x86 flags differ with the kernel, the microcode and the hypervisor.
_X86_INSTRUCTIONS = re.compile(
    "sse|ssse|pni|avx|amx|apx|fma|f16c|xop|tbm|bmi|abm|adx|popcnt|movbe|movdir|cx16|lahf|v?aes|v?pclmul"
    "|sha|gfni|sm[34]|3dnowprefetch"
)
_TIMEOUT_SECONDS = 30


def platform_traits() -> dict[str, str]:
    """Return the identity's fields for this host and its libraries. `device_traits` has the accelerator's."""
    builds = {f"{name}_build": _build_of(found) for name in _LIBRARIES if (found := installed(name))}
    return {
        "cpu": f"{platform.machine()} {digest_of(instruction_set(Path('/proc/cpuinfo').read_text()))}",
        "libc": " ".join(platform.libc_ver()),
        "python": sysconfig.get_config_var("SOABI"),
        # Without the command's name, which is all that `c++` and `g++` differ in.
        "compiler": version_text(os.environ.get("CXX", "g++")).partition("\n")[0].split(" ", 1)[-1],
        **builds,
    }


def instruction_set(cpuinfo: str) -> list[str]:
    """Return the extensions that `-march=native` may use, given the text of /proc/cpuinfo."""
    line = re.search(r"^(flags|features|isa)\s*:(.*)", cpuinfo, re.MULTILINE | re.IGNORECASE)
    if not line:
        return sorted(set(re.findall(r"^cpu\s*:\s*(.*)", cpuinfo, re.MULTILINE)))
    return sorted(flag for flag in line[2].split() if line[1] != "flags" or _X86_INSTRUCTIONS.match(flag))


def installed(name: str) -> metadata.Distribution | None:
    """Return the distribution of that name, found without importing it."""
    return next(iter(metadata.distributions(name=name)), None)


def version_text(command: str) -> str:
    """Return what a tool prints for `--version`, or `none`."""
    try:
        done = subprocess.run(
            [*shlex.split(command), "--version"],
            capture_output=True,
            check=True,
            timeout=_TIMEOUT_SECONDS,
            env=os.environ | {"LC_ALL": "C"},
        )
    except (OSError, ValueError, subprocess.SubprocessError):
        return "none"
    return done.stdout.decode(errors="replace")


def _build_of(distribution: metadata.Distribution) -> str:
    """Two builds may share a version, so the wheel's checksums count. What an installer adds does not."""
    record = (distribution.read_text("RECORD") or "").splitlines()
    files = sorted(
        line
        for line in record
        if ",sha256=" in line
        and not line.startswith(("../", "bin/"))
        and not any(added in line for added in (".dist-info/", "__pycache__/"))
    )
    return f"{distribution.version} {digest_of(files)[:16]}"
