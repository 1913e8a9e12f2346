"""The table of every patch that rfork makes to vLLM and torch, and of what else it relies on in them.

This file is data and imports neither. `hooks.py` installs the patches, and `versions.py` checks the rows
against the vLLM that is installed.
"""

from dataclasses import dataclass
from enum import Enum, StrEnum, auto

WORKER = "worker"
"""Stands for the worker's class in a target."""

# Methods that rfork adds to a worker, to be called through `collective_rpc`.
SERVING_METHOD = "rfork_serving"
LEAVING_METHOD = "rfork_leaving"
UPDATE_METHOD = "rfork_update"


class Feature(StrEnum):
    """A feature is what is lost if vLLM differs from a row."""

    FORKING = "forking"
    SEEDING = "seeding"
    CACHES = "forking compile caches"
    UPDATES = "live updates"
    WAKING = "waking and reloading from peers"
    SMALL_FILES = "small files from peers"
    DRAINING = "draining readers on SIGTERM"
    START = "timing and shortening the start"


class When(Enum):
    """`When` says when a patch is in place."""

    ALWAYS = auto()
    """In every process. It passes each call through, unless the call shows that rfork is chosen."""
    CHOSEN = auto()
    """From the choice of `--load-format rfork`, until the process configures an engine with another format."""
    WITH_BACKEND = auto()
    """Likewise, from the choice of rfork as the weight-transfer backend."""
    WHILE_CONFIGURING = auto()
    """While a front end that has chosen rfork makes its configuration."""
    IN_WORKER = auto()
    """In a process whose worker has chosen rfork."""
    AROUND_WORKER = auto()
    """On one worker object that chose rfork. The wrapper is a context manager around the method."""
    ADDED_TO_WORKER = auto()
    """A new method of such a worker."""
    BY_CALLER = auto()
    """On one object, or for one call. The module in `by` makes it, with `patching.replace` or `replaced`."""


@dataclass(frozen=True)
class Row:
    """`Row` is something in vLLM or torch that rfork relies on."""

    feature: Feature
    target: str
    """`module:path.in.it`. A module of rfork's stands for all that it imports."""
    takes: str | None = None
    """A function's first parameters. After `...` any may follow. Otherwise a function that rfork calls may
    have further optional ones, and one that it patches may have none.
    """
    only_with: str | None = None
    """A name in the same module. A release that lacks it is older than this row, and rfork does without both."""


@dataclass(frozen=True, kw_only=True)
class Patch(Row):
    """`Patch` is a function or a value that rfork replaces. If it differs from the row, it is left alone."""

    when: When
    by: str
    """`module:function` under `rfork.vllm`, which is called instead with the original as its first argument.
    Several, outermost first, are separated by spaces. A name without a module is a method of the worker's
    agent or of one of its parts, or else of the front end that is being configured.
    """
    is_value: bool = False
    """Whether the target is a variable, whose new value `by` makes."""
    public_hook: str | None = None
    """A method of the loader that does the same job. Where vLLM calls that, the worker is not patched."""


def _worker(
    method: str,
    event: str,
    takes: str = "self, ...",
    hook: str | None = None,
    feature: Feature = Feature.SEEDING,
) -> Patch:
    return Patch(feature, f"{WORKER}:{method}", takes, when=When.AROUND_WORKER, by=event, public_hook=hook)


_LOADERS = "vllm.model_executor.model_loader"
DIRECT_RELOAD = f"{_LOADERS}.reload.direct"
_ARGUMENTS = "vllm.engine.arg_utils"
_ENGINE = "vllm.v1.engine.core:EngineCoreProc"
_OUTPUTS = "vllm.v1.engine.output_processor:OutputProcessor"
_ENGINES = "vllm.v1.engine.utils:CoreEngineProcManager"

# fmt: off
_RUN_THE_MODEL = ("determine_available_memory", "compile_or_warm_up_model")
_UPDATES_FOLLOW = (
    "load_model", "compile_or_warm_up_model", "start_weight_update", "reset_weights", "elastic_ep_execute", "shutdown",
)

# A process has three of these four hooks: the first under `vllm serve`, and otherwise the second.
SERVE = Patch(
    Feature.START, "vllm.entrypoints.cli.serve:ServeSubcommand.cmd", "args, ...",
    when=When.ALWAYS, by="start.processes:serve",
)
OFFLINE_PATH = Patch(
    Feature.SMALL_FILES, f"{_ARGUMENTS}:get_model_path", "model, ...",
    when=When.ALWAYS, by="small_files.patches:snapshot_path",
)
CONFIGURE = Patch(
    Feature.FORKING, f"{_ARGUMENTS}:EngineArgs.create_engine_config", "self, ...",
    when=When.ALWAYS, by="start.front_end:configure small_files.patches:configure",
)
INIT_DEVICE = Patch(
    Feature.SEEDING, "vllm.v1.worker.worker_base:WorkerWrapperBase.init_device", "self, ...",
    when=When.ALWAYS, by="worker_hooks:init_device",
)

PATCHES = (
    SERVE, OFFLINE_PATH, CONFIGURE, INIT_DEVICE,

    Patch(Feature.FORKING, "vllm.config:VllmConfig.try_verify_and_update_config", "self, ...",
          when=When.CHOSEN, by="engine_hooks:verify_config"),
    Patch(Feature.DRAINING, f"{_ENGINES}.__init__", "self, ...",
          when=When.CHOSEN, by="engine_hooks:drain_on_shutdown start.front_end:launch"),
    Patch(Feature.UPDATES, f"{_ENGINE}.run_busy_loop", "self, ...",
          when=When.CHOSEN, by="engine_hooks:run_engine"),
    Patch(Feature.UPDATES, "vllm.v1.engine.core:EngineCore.collective_rpc", "self, method, ...",
          when=When.WITH_BACKEND, by="engine_hooks:drop_old_results"),
    *(Patch(Feature.START, f"vllm.v1.{module}:get_mp_context", "",
            when=When.CHOSEN, by="start.processes:spare_context")
      for module in ("engine.utils", "engine.coordinator", "executor.multiproc_executor")),
    Patch(Feature.START, "vllm.entrypoints.launchers.api_server.entry:serve_http", "app, ...",
          when=When.CHOSEN, by="engine_hooks:add_version_header start.front_end:serve"),
    Patch(Feature.SMALL_FILES, "vllm.config.model:ModelConfig.__post_init__", "self, ...",
          when=When.WHILE_CONFIGURING, by="configure_model"),
    Patch(Feature.SMALL_FILES,
          "vllm.model_executor.models.registry:_LazyRegisteredModel._load_modelinfo_from_cache",
          "self, module_hash", when=When.WHILE_CONFIGURING, by="cached_model_info"),
    Patch(Feature.SMALL_FILES, "vllm.model_executor.models.registry:_LazyRegisteredModel.inspect_model_cls",
          "self", when=When.WHILE_CONFIGURING, by="inspect_model"),
    Patch(Feature.SMALL_FILES, "vllm.transformers_utils.repo_utils:_hf_api",
          when=When.CHOSEN, by="small_files.patches:hub_client", is_value=True),

    Patch(Feature.CACHES, "vllm.compilation.decorators:_try_load_aot_compiled_fn", "model, aot_compilation_path",
          when=When.IN_WORKER, by="caches.load_artifact"),
    Patch(Feature.START, "vllm.compilation.decorators:monitor_torch_compile", "...",
          when=When.IN_WORKER, by="timeline.compiling"),
    Patch(Feature.START, "torch._inductor.codecache:_precompile_header", "header, ...",
          when=When.IN_WORKER, by="rfork.engine.precompiled_header:defer"),
    Patch(Feature.START, "torch._inductor.cpp_builder:CppBuilder.build", "self",
          when=When.IN_WORKER, by="rfork.engine.precompiled_header:build_first"),

    _worker("load_model", "load"),
    _worker("determine_available_memory", "profile", feature=Feature.START),
    _worker("compile_or_warm_up_model", "warm_up", feature=Feature.START),
    _worker("sleep", "sleep", hook="on_sleep"),
    _worker("discard", "discard", "self, tags, ..."),
    _worker("wake_up", "wake", "self, tags, ...", hook="on_wake_up"),
    _worker("execute_model", "run", feature=Feature.WAKING),
    _worker("checkpoint_prepare", "freeze"),
    _worker("checkpoint_restore", "thaw"),
    _worker("start_weight_update", "begin_transfer"),
    _worker("start_draft_weight_update", "change"),
    _worker("update_weights", "change"),
    _worker("finish_weight_update", "finish_transfer"),
    _worker("reload_weights", "reload"),
    _worker("reset_weights", "reset"),
    _worker("elastic_ep_execute", "rearrange"),
    _worker("shutdown", "stop"),
    Patch(Feature.START, f"{WORKER}:{SERVING_METHOD}", when=When.ADDED_TO_WORKER, by="serving"),
    Patch(Feature.DRAINING, f"{WORKER}:{LEAVING_METHOD}", when=When.ADDED_TO_WORKER, by="leave"),
    Patch(Feature.UPDATES, f"{WORKER}:{UPDATE_METHOD}", when=When.ADDED_TO_WORKER, by="updates.call"),

    Patch(Feature.FORKING, f"{_LOADERS}.weight_utils:hf_api", "", when=When.BY_CALLER, by="dry_download"),
    Patch(Feature.FORKING, f"{_LOADERS}.weight_utils:hf_fs", "", when=When.BY_CALLER, by="dry_download"),
    # Through the public `set_client_factory`, for a model of the Hub. It stays, and passes other requests on.
    Patch(Feature.SMALL_FILES, "huggingface_hub.utils._http:_GLOBAL_CLIENT_FACTORY",
          when=When.BY_CALLER, by="rfork.checkpoint.hub.stand_in", is_value=True),
    Patch(Feature.CACHES, "torch.compiler:load_compiled_function", "...", when=When.BY_CALLER, by="caches"),
    Patch(Feature.DRAINING, f"{_ENGINES}.shutdown", "...", when=When.BY_CALLER, by="engine_hooks"),
    Patch(Feature.DRAINING, "vllm.v1.engine.async_llm:AsyncLLM.shutdown", "...",
          when=When.BY_CALLER, by="engine_hooks"),
    Patch(Feature.UPDATES, f"{_ENGINE}._handle_client_request", "self, request_type, request",
          when=When.BY_CALLER, by="updates.engine_loop"),
    Patch(Feature.UPDATES, f"{_LOADERS}.reload.layerwise:_copy_and_restore_kernel_tensors", "layer, info",
          when=When.BY_CALLER, by="updates.reloading"),
    Patch(Feature.UPDATES, "vllm.distributed.utils:get_pp_indices", "...", when=When.BY_CALLER, by="updates.twin"),
    Patch(Feature.UPDATES, f"{_OUTPUTS}.add_request", "self, request, ...", when=When.BY_CALLER, by="updates.header"),
    Patch(Feature.UPDATES, f"{_OUTPUTS}.process_outputs",
          "self, engine_core_outputs, engine_core_timestamp, iteration_stats, weight_version, ...",
          when=When.BY_CALLER, by="updates.header"),
    # That of whichever model is being updated.
    Patch(Feature.UPDATES, "vllm.model_executor.models.llama:LlamaForCausalLM.load_weights", "...",
          when=When.BY_CALLER, by="updates.reloading"),
)

USES = (
    Row(Feature.FORKING, f"{_LOADERS}.base_loader:BaseModelLoader.create_model",
        "self, vllm_config, model_config, prefix"),
    Row(Feature.FORKING, f"{_LOADERS}.base_loader:BaseModelLoader.load_model",
        "self, vllm_config, model_config, prefix"),
    Row(Feature.FORKING, f"{_LOADERS}.base_loader:BaseModelLoader.load_weights", "self, model, model_config"),
    Row(Feature.FORKING, f"{_LOADERS}.default_loader:DefaultModelLoader.get_all_weights", "self, model_config, model"),
    Row(Feature.FORKING, f"{_LOADERS}.default_loader:DefaultModelLoader._prepare_weights",
        "self, model_name_or_path, subfolder, revision, fall_back_to_pt, allow_patterns_overrides"),
    Row(Feature.FORKING, f"{_LOADERS}.default_loader:DefaultModelLoader.Source.is_unused_weight"),
    Row(Feature.FORKING, f"{_LOADERS}.runai_streamer_loader:RunaiModelStreamerLoader._prepare_weights",
        "self, model_name_or_path, revision"),
    Row(Feature.FORKING, f"{_LOADERS}.weight_utils:maybe_download_from_modelscope",
        "model, revision, download_dir, ignore_patterns"),
    Row(Feature.FORKING, f"{_LOADERS}.ep_weight_filter:should_skip_weight", "weight_name, local_expert_ids"),
    Row(Feature.FORKING, f"{_LOADERS}.utils:process_weights_after_loading", "model, model_config, target_device"),
    Row(Feature.FORKING, "vllm.model_executor.utils:weights_already_processed", ""),
    Row(Feature.FORKING, f"{_LOADERS}.reload.layerwise:get_layerwise_info", "layer"),
    Row(Feature.FORKING, f"{_LOADERS}.reload.types:LayerReloadingInfo.reset", "self"),
    Row(Feature.FORKING, f"{DIRECT_RELOAD}:direct_reload_enabled", "", only_with="__name__"),
    Row(Feature.FORKING, f"{DIRECT_RELOAD}:track_loaded_params", "model", only_with="direct_reload_refusal"),
    Row(Feature.FORKING, f"{DIRECT_RELOAD}:record_checkpoint_layout", "model", only_with="__name__"),
    Row(Feature.FORKING,
        "vllm.model_executor.layers.quantization.base_config:QuantizeMethodBase.supports_pre_processed_weights"),
    Row(Feature.FORKING, "vllm.model_executor.layers.rotary_embedding:_ROPE_DICT"),
    Row(Feature.FORKING, "vllm.model_executor.models.utils:is_pp_missing_parameter", "name, model"),
    Row(Feature.FORKING, "vllm.transformers_utils.repo_utils:resolve_revision", "repo_id, revision"),
    Row(Feature.FORKING, "vllm.config:CompilationConfig.static_forward_context"),
    Row(Feature.FORKING, "vllm.config:CompilationConfig.static_all_moe_layers"),
    Row(Feature.FORKING, "vllm.config:ModelConfig.maybe_untie_word_embeddings", "self"),
    *(Row(Feature.FORKING, f"vllm.distributed:get_{name}_group", "") for name in ("world", "tp", "pp", "pcp", "dp")),
    Row(Feature.FORKING, "vllm.envs:environment_variables"),
    Row(Feature.FORKING, "vllm.utils.torch_utils:set_default_torch_dtype", "dtype"),
    Row(Feature.FORKING, "torch:_C._construct_storage_from_data_pointer"),
    Row(Feature.FORKING, "torch:UntypedStorage._swap_data_ptr_"),
    Row(Feature.FORKING, "torch:UntypedStorage._new_with_weak_ptr"),
    Row(Feature.FORKING, "torch:UntypedStorage._cdata"),
    Row(Feature.FORKING, "torch:Tensor._make_subclass"),
    Row(Feature.FORKING, "torch:Tensor._version"),
    Row(Feature.FORKING, "torch:_C._swap_tensor_impl"),
    Row(Feature.FORKING, "rfork.vllm.building:_Continuation"),
    Row(Feature.FORKING, "rfork.vllm.configuration:VllmConfiguration"),
    Row(Feature.FORKING, "rfork.vllm.storage_loader:VllmStorage"),
    Row(Feature.FORKING, "rfork.vllm.ranks:loading_ranks"),
    Row(Feature.FORKING, "rfork.vllm.small_files.worker:offer_files"),

    Row(Feature.SEEDING, "vllm.v1.worker.worker_base:WorkerBase"),

    Row(Feature.SMALL_FILES, "vllm.model_executor.models.registry:_LazyRegisteredModel._get_cache_filename", "self"),
    Row(Feature.SMALL_FILES, "vllm.transformers_utils.utils:maybe_model_redirect", "model"),
    Row(Feature.SMALL_FILES, "rfork.vllm.small_files.front_end:FrontEnd"),

    *(Row(Feature.CACHES, f"{WORKER}:{name}", "self, ...") for name in _RUN_THE_MODEL),
    Row(Feature.CACHES, "vllm.compilation.caching:aot_compile_hash_factors", "vllm_config"),
    Row(Feature.CACHES, "vllm.compilation.decorators:_model_hash_key", "fn"),
    Row(Feature.CACHES, "vllm.compilation.counter:compilation_counter.num_aot_compiles"),
    Row(Feature.CACHES, "vllm.compilation.counter:compilation_counter.num_aot_artifacts_loaded"),
    Row(Feature.CACHES, "vllm.compilation.counter:compilation_counter.num_inductor_compiles"),
    Row(Feature.CACHES, "vllm.config:CompilationMode"),
    Row(Feature.CACHES, "torch._inductor.runtime.cache_dir_utils:default_cache_dir", ""),
    Row(Feature.CACHES, "rfork.vllm.caches:WorkerCaches"),

    Row(Feature.START, "torch._dynamo.callback:callback_handler.register_start_callback", "callback"),
    Row(Feature.START, "torch._dynamo.callback:callback_handler.register_end_callback", "callback"),
    Row(Feature.START, "torch._dynamo.callback:callback_handler.remove_start_callback", "callback"),
    Row(Feature.START, "torch._dynamo.callback:callback_handler.remove_end_callback", "callback"),

    *(Row(Feature.WAKING, f"{WORKER}:{name}", "self") for name in ("get_draft_model", "synchronize_device")),
    Row(Feature.WAKING, f"{WORKER}:reload_weights", "self, weights_iterator, weights_path, ..."),
    Row(Feature.WAKING, "vllm.config:VllmConfig.weight_transfer_config"),
    Row(Feature.WAKING, "rfork.vllm.reloader:VllmReloader"),

    *(Row(Feature.UPDATES, f"{WORKER}:{name}", "self, ...") for name in _UPDATES_FOLLOW),
    Row(Feature.UPDATES, f"{WORKER}:reload_weights", "self, weights_iterator, weights_path, ..."),
    Row(Feature.UPDATES, f"{WORKER}:sleep", "self, level, ..."),
    Row(Feature.UPDATES, f"{WORKER}:discard", "self, tags, ..."),
    Row(Feature.UPDATES, f"{_LOADERS}.reload.inplace:reload_weights",
        "vllm_config, model, weights_iterator, weights_path, is_checkpoint_format"),
    Row(Feature.UPDATES, f"{_LOADERS}.reload.layerwise:_place_kernel_tensors", "layer, info"),
    Row(Feature.UPDATES, f"{_LOADERS}.reload.layerwise:get_layerwise_info", "layer"),
    Row(Feature.UPDATES, f"{_LOADERS}.reload.layerwise:LOADING_LAYERS"),
    Row(Feature.UPDATES, f"{DIRECT_RELOAD}:reloads_directly", "model", only_with="direct_reload_refusal"),
    *(Row(Feature.UPDATES, f"{DIRECT_RELOAD}:{name}", "model", only_with="__name__")
      for name in ("_check_params_kept", "_checkpoint_views")),
    Row(Feature.UPDATES, f"{_ENGINE}.set_weight_version", "self, weight_version"),
    Row(Feature.UPDATES, f"{_ENGINE}.preprocess_add_request", "self, request"),
    Row(Feature.UPDATES, f"{_ENGINE}.add_request", "self, request, request_wave"),
    Row(Feature.UPDATES, f"{_ENGINE}.post_step", "self, model_executed"),
    Row(Feature.UPDATES, f"{_ENGINE}.abort_requests", "self, request_ids"),
    Row(Feature.UPDATES, "vllm.config.model:_resolve_auto_dtype", "model_type, config_dtype, ..."),
    Row(Feature.UPDATES, "rfork.vllm.updates.worker:WorkerUpdates"),
    Row(Feature.UPDATES, "rfork.vllm.updates.backend:RforkWeightTransferEngine"),
)
# fmt: on
