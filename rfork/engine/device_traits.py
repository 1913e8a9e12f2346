"""What compiled code depends on, and the caches' own keys leave out: the part that only torch knows."""

import ctypes
import os
import re
import shlex
import shutil
from pathlib import Path

import torch

from rfork.caches.platform import version_text


def device_traits() -> dict[str, str]:
    """Return the identity's fields for the device that this process computes on. It never starts CUDA."""
    traits = {"cpu_kernels": torch.backends.cpu.get_cpu_capability()}  # ATEN_CPU_CAPABILITY lowers it.
    if not torch.cuda.is_initialized():
        return traits
    index = torch.cuda.current_device()
    card = torch.cuda.get_device_properties(index)
    return traits | {
        # Tuning results suit one model of GPU. Cards of one model differ by a few MiB.
        "gpu": f"{card.name}, {card.major}.{card.minor}, {card.multi_processor_count} SMs, "
        f"{round(card.total_memory / (1 << 30))} GiB",
        # Inductor writes it into the code that it generates.
        "gpu_index": str(index),
        "gpu_driver": _driver(),
        "gpu_toolkit": _toolkit(),
    }


def _driver() -> str:
    """The CUDA version that it supports: a driver's patch releases run the same code."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return "none"
    return str(version.value)


def _toolkit() -> str:
    """The release of the nvcc that DeepGEMM and FlashInfer would run."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    nvcc = (not home and shutil.which("nvcc")) or str(Path(home or "/usr/local/cuda", "bin", "nvcc"))
    release = re.search(r"\bV(\d\S*)", version_text(os.environ.get("FLASHINFER_NVCC") or shlex.quote(nvcc)))
    return release[1] if release else "none"
