"""What a process does with Triton. Importing this file does not import it."""

import hashlib
import types
from unittest import mock

from rfork.caches.kernels import pin_triton_folder

LAUNCHER = """
#include <Python.h>
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "launcher", "built by Triton", -1};
PyMODINIT_FUNC PyInit_launcher(void) { return PyModule_Create(&definition); }
"""


def start_up(vllm_cache_root, best_block):
    pin_triton_folder(vllm_cache_root)
    return use_triton(best_block)


def use_triton(best_block):
    """Compile, tune and build a launcher. Returns what came of each, and which were not in the cache."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime import autotuner, build

    from testbed.kernels.triton_kernel import double

    target, work = GPUTarget("cuda", 90, 32), []

    def listen(cache_hit, **_):
        work.extend([] if cache_hit else ["compiled"])

    triton.knobs.compilation.listener = listen
    source = triton.compiler.ASTSource(double, {"values": "*fp32", "block": "constexpr"}, {"block": 64})
    kernel = triton.compile(source, target)

    configs = [triton.Config({"block": block}) for block in (32, 64, 128)]
    tuner = triton.autotune(configs, key=[], cache_results=True)(double)

    def benchmark():
        work.append("tuned")
        tuner.configs_timings = {c: [float(c.kwargs["block"] != best_block)] for c in configs}
        tuner.cache["shape",] = min(configs, key=tuner.configs_timings.get)

    driver = types.SimpleNamespace(active=types.SimpleNamespace(get_current_target=lambda: target))
    with mock.patch.object(autotuner, "driver", driver):
        tuner.check_disk_cache(("shape",), configs, benchmark)

    with mock.patch.object(build, "_build", wraps=build._build) as built:
        launcher = build.compile_module_from_src(LAUNCHER, "launcher")
    work.extend(["built"] * built.call_count)
    cubin = hashlib.sha256(kernel.kernel).hexdigest()
    return (cubin, tuner.cache["shape",].kwargs["block"], launcher.__doc__), work
