"""What compiled code depends on, and the caches' own keys leave out."""

import platform
import re
import sys
from pathlib import Path

from rfork.protocol.identity import digest_of


def platform_traits() -> dict[str, str]:
    """Of this host and its libraries."""
    flags = re.search(r"^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return {
        "cpu": f"{platform.machine()} {digest_of(flags and sorted(flags[1].split()))}",
        "libc": " ".join(platform.libc_ver()),
        "python": sys.implementation.cache_tag,
    }
