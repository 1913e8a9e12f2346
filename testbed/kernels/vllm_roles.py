"""What a worker does with vLLM's own start-up plan and autotuning code. For a `CudaInstance`."""

import os
import sys
from types import SimpleNamespace
from unittest import mock

from rfork.caches.file_set import FileSet, pack
from rfork.caches.install import install
from rfork.caches.manifest import FileManifest
from testbed.kernels import flashinfer_roles
from testbed.swarm.file_sets import KEY, identity

FREE_MEMORY = 70 << 30


def _caches(engine):
    from rfork.vllm.cache_identity import prepare_kernel_caches

    return prepare_kernel_caches(engine.vllm_config)


def offer(engine):
    files = pack(identity(), _caches(engine), KEY)
    return files.manifest.model_dump_json(), bytes(files.buffer.view)


def take(engine, manifest, content):
    files = FileSet(FileManifest.model_validate_json(manifest), KEY)
    files.buffer.view[:] = content
    install(files, _caches(engine))


def planned_kv_bytes(engine, profiled):
    """What a plan says, if there is one. Otherwise `profiled`, which becomes the plan."""
    from vllm.v1.worker import startup_plan

    config = engine.vllm_config
    worker = SimpleNamespace(
        vllm_config=config,
        cache_config=config.cache_config,
        parallel_config=config.parallel_config,
        rank=0,
        init_snapshot=SimpleNamespace(free_memory=FREE_MEMORY),
        _pp_transport=None,
    )
    startup_plan.maybe_apply_startup_plan(worker)
    if config.cache_config.kv_cache_memory_bytes is None:
        startup_plan.maybe_save_startup_plan(worker, profiled)
    return config.cache_config.kv_cache_memory_bytes or profiled


def tuned_tactic(engine, fastest):
    """Runs vLLM's autotuning step, in which profiling would find `fastest`. Returns the tactic in use."""
    os.environ["FLASHINFER_CUDA_ARCH_LIST"] = "9.0"
    sys.path.append(str(flashinfer_roles.FOLDER))
    flashinfer_roles.import_bare("flashinfer")
    from flashinfer import autotuner
    from vllm.model_executor.warmup import kernel_warmup

    tuner, key = autotuner.AutoTuner.get(), "('gemm', 'Runner', ((8, 8),), ())"

    def profile(*_, **__):
        if key not in tuner._file_configs:
            tuner._file_configs[key], tuner._dirty = ("Runner", fastest), True

    config = engine.vllm_config
    runner = SimpleNamespace(vllm_config=config, cache_config=config.cache_config, get_model=engine.get_model)
    with (
        mock.patch.object(kernel_warmup, "_run_flashinfer_autotune_dummy_runs", profile),
        mock.patch.object(kernel_warmup, "replayssm_autotune_warmup"),
        mock.patch("vllm.utils.flashinfer.autotune", autotuner.autotune),
    ):
        kernel_warmup.flashinfer_autotune(runner)
    return tuner._file_configs[key][1]
