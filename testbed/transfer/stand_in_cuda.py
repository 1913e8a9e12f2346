"""Building stand_in_cuda.c, and using it as a process's CUDA driver."""

import ctypes
import os
import subprocess
from pathlib import Path


def build(folder):
    """Gives the environment in which a new interpreter finds it."""
    source, library = Path(__file__).with_suffix(".c"), Path(folder) / "libcuda.so.1"
    subprocess.run(["gcc", "-shared", "-fPIC", "-pthread", "-o", library, source], check=True)
    return {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, (str(folder), os.getenv("LD_LIBRARY_PATH"))))}


def load():
    driver = ctypes.CDLL("libcuda.so.1")
    driver.allocate.argtypes, driver.allocate.restype = (ctypes.c_void_p, ctypes.c_size_t), ctypes.c_uint64
    return driver
