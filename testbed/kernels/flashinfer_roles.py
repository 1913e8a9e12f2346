"""What a process does with FlashInfer's JIT, on sources that need only a C++ compiler."""

import ctypes
import importlib.util
import os
import shutil
import sys
from pathlib import Path

FOLDER = Path(sys.prefix) / "flashinfer"
NINJA = Path(sys.prefix) / "bin" / "ninja"
# It leaves a line for each run, so that a test sees what ninja ran.
_COMPILER = '#!/bin/sh\necho "$*" >>"$HOME/compiled"\nexec g++ "$@"\n'
_SOURCE = """
#include "value.inc"
#include "export/bias.h"
#include "packaged.h"
extern "C" int answer() { return value + BIAS; }
"""


def toolkit(folder):
    """The environment for an H100, with a toolkit that has only a version and empty libraries."""
    for name in ("bin", "lib64"):
        (folder / name).mkdir(parents=True)
    for name in ("cuda", "cudart"):
        (folder / "lib64" / f"lib{name}.a").write_text("!<arch>\n")
    for name, script in {"nvcc": "#!/bin/sh\necho 'release 13.0, V13.0.88'\n", "c++": _COMPILER}.items():
        (folder / "bin" / name).touch(0o755)
        (folder / "bin" / name).write_text(script)
    (folder / "bin" / "ninja").symlink_to(NINJA)
    return {
        "PATH": f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "CUDA_HOME": folder,
        "CXX": "c++",
        "FLASHINFER_CUDA_ARCH_LIST": "9.0",
    }


def install_jit(site):
    """FlashInfer's JIT and one header, as if installed into `site` just now."""
    assert FOLDER.is_dir(), "FlashInfer is not installed: run `make setup-official-vllm`"
    parts = ("__init__", "version", "_build_meta", "compilation_context", "jit/*")
    for pattern in ("flashinfer_python-*/METADATA", *(f"flashinfer/{part}.py" for part in parts)):
        for path in FOLDER.glob(pattern):
            (site / path.relative_to(FOLDER)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, site / path.relative_to(FOLDER))
    headers = site / "flashinfer" / "data" / "cccl" / "cub"
    headers.mkdir(parents=True)
    (headers / "packaged.h").write_text("// Of the package.\n")
    return site


def import_bare(*packages):
    """Without their `__init__.py`, which imports every kernel, and libraries that need a GPU."""
    for name in packages:
        sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))


def generate(value=7, flags=()):
    """As in FlashInfer's own modules, there are generated sources, a packaged header and a downloaded one."""
    import_bare("flashinfer", "flashinfer.jit")
    from flashinfer.jit import cubin_loader, env
    from flashinfer.jit.core import gen_jit_spec
    from flashinfer.jit.utils import write_if_different

    generated, downloaded = env.FLASHINFER_GEN_SRC_DIR / "answer", env.FLASHINFER_CUBIN_DIR / "1234"
    write_if_different(downloaded / "bias.h", "#ifndef BIAS\n#define BIAS 100\n#endif\n")
    cubin_loader.ensure_symlink(generated / "export", downloaded)
    write_if_different(generated / "value.inc", f"constexpr int value = {value};\n")
    write_if_different(generated / "answer.cpp", _SOURCE)
    return gen_jit_spec("answer", [generated / "answer.cpp"], [*flags])


def only_generate(value):
    generate(value)


def build_and_call(value=7, flags=()):
    """The module's answer, which is `value` plus 100 or `-DBIAS`, and how often a compiler ran."""
    spec, runs = generate(value, flags), Path.home() / "compiled"
    runs.write_text("")
    spec.build_and_load()
    return ctypes.CDLL(str(spec.jit_library_path)).answer(), len(runs.read_text().splitlines())
