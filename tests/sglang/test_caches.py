"""A replica takes the kernels that a seed has compiled, from where SGLang keeps them."""

import os
from pathlib import Path

import pytest

KEY = {"RFORK_CACHE_KEY": "a-cache-key-for-these-tests-0123456789"}
# What each library leaves in SGLANG_CACHE_DIR. They cannot run here.
OF_GPU_LIBRARIES = (
    "deep_gemm/cache/kernel.fp8.0123/kernel.cubin",
    "flashinfer/autotune/0.7.0/sm90/0123/rank_tp0_pp0_dp0.json",
    "flashinfer/autotune/managed/0123/v2/tactics.json",
)


def compile_kernels_at_warm_up(piecewise):
    """A `prepare` hook: real Triton and Inductor run where SGLang would capture its graphs."""

    def prepare():
        from sglang.srt.compilation.compiler_interface import InductorAdaptor
        from sglang.srt.managers.scheduler import Scheduler

        capture = Scheduler.init_all_cuda_graphs

        def compiling(self):
            from torch._inductor.codecache import PyCodeCache

            from testbed.kernels.triton_roles import use_triton

            capture(self)
            root = Path(os.environ["SGLANG_CACHE_DIR"])
            if piecewise:
                InductorAdaptor().initialize_cache(str(root / "torch_compile_cache/0123/rank_0_0/model"))
            found = [name for name in OF_GPU_LIBRARIES if (root / name).exists()]
            found += ["inductor" for _ in Path(os.environ["TORCHINDUCTOR_CACHE_DIR"]).glob("*/*.py")]
            print("found", len(found), "and did", use_triton(64)[1], flush=True)
            PyCodeCache.write("kernel = 1")
            for name in OF_GPU_LIBRARIES:
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                (root / name).write_text("{}")

        Scheduler.init_all_cuda_graphs = compiling

    return prepare


@pytest.mark.parametrize("piecewise", [False, True])
def test_kernels_move_under_the_cache_key(piecewise, checkpoint, forks):
    model, prepare = checkpoint("llama"), compile_kernels_at_warm_up(piecewise)

    def work_of(server):
        return server.wait_ready().wait_for(r"found \d.*")[0]

    seed = forks.seed(model, env=KEY, prepare=prepare)
    assert work_of(seed) == "found 0 and did ['compiled', 'tuned', 'built']"
    seed.wait_output("offering compile caches")
    replica = forks(model, env=KEY, prepare=prepare)
    assert work_of(replica) == "found 4 and did []"
    assert replica.reports()[0]["caches"]["compiled"]["source"] == "peer"
    stranger = forks(model, env={"RFORK_CACHE_KEY": "another-key-0123456789-0123456789"}, prepare=prepare)
    assert work_of(stranger) == work_of(seed)
