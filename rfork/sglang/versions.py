"""What rfork relies on in SGLang, and checking the installed release against that. Importing this needs no SGLang."""

from importlib import metadata

from rfork.errors import ForkError, Reason
from rfork.util import signatures

TESTED_VERSION = "1.0.1"

LOADER = "sglang.srt.model_loader.loader"
SCHEDULER = "sglang.srt.managers.scheduler"
UPDATER = "sglang.srt.managers.scheduler_components.weight_updater"
CHECKPOINTS = "sglang.srt.managers.scheduler_components.checkpoint_manager"
LOAD_STEPS = "sglang.srt.model_executor.model_runner_components.load_model_utils"

# Each function that rfork calls or wraps, with its first parameters.
_RELIES_ON = {
    (LOAD_STEPS, "get_model_loader"): "load_config, model_config",
    (LOADER, "DefaultModelLoader.construct_model"): "self, ...",
    (LOADER, "DefaultModelLoader.load_weights_only"): "model, weights, target_device",
    (LOADER, "DefaultModelLoader.postprocess_weights"): "model, target_device",
    (LOADER, "DefaultModelLoader.Source.init_new"): "model_config, model",
    (LOADER, "DefaultModelLoader._get_all_weights"): "self, model_config, model",
    (LOADER, "DefaultModelLoader._prepare_weights"): (
        "self, model_name_or_path, revision, fall_back_to_pt, allow_patterns_overrides, safetensors_index_file"
    ),
    (CHECKPOINTS, "SchedulerCheckpointManager._release"): "self",
    (CHECKPOINTS, "SchedulerCheckpointManager._resume"): "self",
    (SCHEDULER, "Scheduler.init_tp_model_worker"): "self",
    (SCHEDULER, "Scheduler.init_all_attention_backends"): "self",
    (SCHEDULER, "Scheduler.init_all_cuda_graphs"): "self",
    (SCHEDULER, "Scheduler.run_event_loop"): "self",
    (SCHEDULER, "Scheduler.release_host_resources"): "self",
    (UPDATER, "SchedulerWeightUpdaterManager.release_memory_occupation"): "self, recv_req",
    (UPDATER, "SchedulerWeightUpdaterManager.resume_memory_occupation"): "self, recv_req",
}
# What else must exist. A class of rfork's stands for all that its module imports from SGLang.
_NEEDS = (
    (UPDATER, "SchedulerWeightUpdaterManager.offload_tags"),
    (UPDATER, "SchedulerWeightUpdaterManager._session"),
    ("sglang.srt.layers.rotary_embedding.factory", "_ROPE_DICT"),
    ("rfork.sglang.building", "SglangBuilder"),
    ("rfork.sglang.caches", "SchedulerCaches"),
    ("rfork.sglang.configuration", "SglangConfiguration"),
    ("rfork.sglang.storage_loader", "SglangStorage"),
)
# rfork runs these steps one by one, so it would skip any that a release adds.
_STEPS_OF_A_LOAD = {"DefaultModelLoader", "load_weights_only", "postprocess_weights"}

# SGLang's models that may open files of weights themselves. A test looks for others in the tested release.
MODELS_THAT_READ_FILES = frozenset(
    f"sglang.srt.models.{name}"
    for name in (
        *("clip", "deepseek_janus_pro", "deepseek_nextn", "deepseek_ocr", "deepseek_v4", "gemma3_causal"),
        *("grok", "mimo_audio", "qwen3_5", "qwen3_5_text", "roberta"),
    )
)


def sglang_version() -> str:
    """Return the version of the SGLang that is installed."""
    return metadata.version("sglang")


def is_tested_release() -> bool:
    """Return whether this is exactly the release that the tests run on."""
    return sglang_version().partition("+")[0] == TESTED_VERSION


def unsupported() -> ForkError | None:
    """Return why rfork can neither fork nor seed in this SGLang, if it cannot."""
    differences = [
        f"lacks {path}({parameters})"
        for (module, path), parameters in _RELIES_ON.items()
        if not signatures.takes(signatures.find(module, path), parameters, is_exact=False)
    ]
    differences += [
        f"lacks what {path} needs" for module, path in _NEEDS if signatures.find(module, path) is None
    ]
    steps = signatures.find(LOADER, "DefaultModelLoader.load_weights_and_postprocess")
    if set(signatures.names_used_by(steps)) != _STEPS_OF_A_LOAD:
        differences.append("has other steps in `load_weights_and_postprocess`")
    if not differences:
        return None
    detail = f"SGLang {sglang_version()} {differences[0]}; tested is {TESTED_VERSION}"
    return ForkError(Reason.UNSUPPORTED_SGLANG, detail)
