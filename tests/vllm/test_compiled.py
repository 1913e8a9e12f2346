"""Forks in vLLM's default mode, which compiles the model."""

import functools
import gc

import pytest

from testbed.real_vllm import workers
from testbed.real_vllm.forks import Forks, as_on_a_gpu, assert_forked, assert_read_storage
from testbed.real_vllm.instances import CompiledInstance, Instance


def compiled_models_and_living_layers(worker):
    from vllm.compilation.counter import compilation_counter
    from vllm.model_executor.models.llama import LlamaMLP

    gc.unfreeze()
    gc.collect()
    compiled = compilation_counter.num_aot_compiles + compilation_counter.num_aot_artifacts_loaded
    return compiled, sum(type(thing) is LlamaMLP for thing in gc.get_objects())


def precompiled_headers(worker):
    """How many this process has built, and whether the compiler would be given one for a new kernel."""
    from torch._inductor import codecache, cpp_builder

    from rfork.engine import precompiled_header

    options, commands = cpp_builder.CppOptions(), []
    options.precompiled_header = precompiled_header.defer(lambda header: f"/built/{header}", "prefix.h")
    builder = cpp_builder.CppBuilder("kernel", "kernel.cpp", options)
    precompiled_header.build_first(lambda ready: commands.append(ready.get_command_line()), builder)
    built = codecache._precompile_header.__wrapped__.cache_info().misses
    return built, "-include /built/prefix.h " in commands[0]


@pytest.mark.timeout(900)
def test_compiled_forks_equal_a_compiled_default_load(checkpoint, _launch, expected, tmp_path):
    model = checkpoint("llama")
    start = functools.partial(_launch, CompiledInstance, env={"VLLM_CACHE_ROOT": tmp_path / "cache"})
    with start(model, prepare=workers.without_onednn) as default:
        answers, alone = default.answers(), default.rpc(compiled_models_and_living_layers)
    assert alone == [(1, 2)]
    forks = Forks(start, tmp_path)
    eager_forks = Forks(functools.partial(_launch, Instance), tmp_path / "eager")
    for layout, prepare in {"processed": as_on_a_gpu, "loaded": workers.without_onednn}.items():
        with forks.seed(model, prepare=prepare) as seed, forks(model, prepare=prepare) as replica:
            assert_forked(replica, layout)
            assert seed.answers() == replica.answers() == answers
            assert replica.rpc(precompiled_headers) == [(0, True)]
            # The trial replica of the seed's rehearsal is gone.
            assert seed.rpc(compiled_models_and_living_layers) == alone
            with eager_forks(model, prepare=prepare) as eager:
                assert eager.answers() == expected.answers(model, prepare=workers.without_onednn)
                if layout == "loaded":
                    assert_forked(eager)
                else:
                    assert_read_storage(eager, "identity_mismatch")
                    assert "compilation_mode is 'NONE' here" in eager.reports()[0]["detail"]
