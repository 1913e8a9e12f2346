"""rfork's patches of Inductor, on a real compilation. They need no vLLM, so any release of torch can run them."""

import json
import subprocess
import sys

import pytest

from testbed.processes import clean_environment

pytestmark = pytest.mark.full

SCRIPT = """
import json, sys
from pathlib import Path

import torch
from torch._inductor import codecache, cpp_builder
from torch._inductor.runtime.cache_dir_utils import default_cache_dir

from rfork.caches.torch_compile import InductorCache, pin_inductor_folder
from rfork.vllm import patching, versions
from rfork.vllm.patches import PATCHES, USES

precompile, run, commands = codecache._precompile_header, cpp_builder.run_compile_cmd, []
cpp_builder.run_compile_cmd = lambda command, *args, **kwargs: commands.append(command) or run(command, *args, **kwargs)
for patch in PATCHES:
    if patch.target.startswith("torch._inductor"):
        patching.install(patch, patching.wrapper_of(patch))
folder = pin_inductor_folder(Path(default_cache_dir()), "family")
result = torch.compile(lambda x: x * 3 + 1)(torch.arange(4.0))
print(json.dumps({
    "differences": [versions.difference(row) for row in (*PATCHES, *USES) if row.target.startswith("torch")],
    "result": result.tolist(),
    "headers": precompile.cache_info().misses,
    "uses_header": any("-include" in command and "precompiled_headers" in command for command in commands),
    "kernels": [path.name for path in InductorCache("inductor", folder).entries() if path.suffix == ".so"],
}))
"""


def test_the_header_is_precompiled_only_for_a_kernel_that_is_not_cached(tmp_path):
    def compile_once():
        env = clean_environment({"TORCHINDUCTOR_CACHE_DIR": str(tmp_path), "TORCH_COMPILE_DISABLE": "0"})
        done = subprocess.run([sys.executable, "-c", SCRIPT], env=env, capture_output=True, timeout=280)
        assert done.returncode == 0, done.stderr.decode()
        return json.loads(done.stdout)

    cold, warm = compile_once(), compile_once()
    assert set(cold["differences"]) == {None}
    assert cold["result"] == warm["result"] == [1, 4, 7, 10]
    assert [(each["headers"], each["uses_header"]) for each in (cold, warm)] == [(1, True), (0, False)]
    assert cold["kernels"] == warm["kernels"] != []
