"""The options under which an engine would keep something of the old weights, where no twin can show it."""

from vllm.config import VllmConfig

from rfork.errors import ForkError, Reason
from rfork.vllm.configuration import check_weights_stay_put

# These keep blocks in the engine's own host memory, and drop them when they are asked to.
_LOCAL_CONNECTORS = {"OffloadingConnector", "SimpleCPUOffloadConnector"}
_SETTINGS_OF_HOST_MEMORY = {
    *(
        "cpu_bytes_to_use",
        "cpu_bytes_to_use_per_rank",
        "num_cpu_blocks",
        "block_size",
        "cpu_hugepage_block_size",
    ),
    *(
        "eviction_policy",
        "lazy_offload",
        "store_threshold",
        "max_tracker_size",
        "async_init",
        "async_init_pin_pace",
    ),
}


def check_options(config: VllmConfig) -> None:
    """Raise ForkError if this engine could answer from old weights, or their results, after an update."""
    check_weights_stay_put(config)
    if getattr(config.kernel_config, "monokernel", False):
        raise ForkError(
            Reason.CANNOT_UPDATE, "--monokernel computes with copies of the weights that no reload renews"
        )
    if (transfer := config.kv_transfer_config) and transfer.kv_connector:
        settings = set(transfer.kv_connector_extra_config or ())
        is_vllms = transfer.kv_connector in _LOCAL_CONNECTORS and not transfer.kv_connector_module_path
        if not (is_vllms and settings <= _SETTINGS_OF_HOST_MEMORY):
            raise _keeps_results(f"KV connector {transfer.kv_connector}")
    if connector := getattr(getattr(config, "ec_transfer_config", None), "ec_connector", None):
        raise _keeps_results(f"encoder-cache connector {connector}")


def _keeps_results(connector: str) -> ForkError:
    detail = (
        f"its {connector} could supply results of other weights, which rfork can neither drop nor tell apart"
    )
    return ForkError(Reason.CANNOT_UPDATE, detail)
