"""Live updates under vLLM: in each worker, in the engine's loop, and as a weight-transfer backend."""

from typing import TYPE_CHECKING

from rfork.util import signatures
from rfork.vllm import LOAD_FORMAT

if TYPE_CHECKING:
    from vllm.config import VllmConfig

BACKEND = "rfork"

_FACTORIES = "vllm.distributed.weight_transfer.factory"
_HALVES = (
    ("WeightTransferEngineFactory", "rfork.vllm.updates.backend", "RforkWeightTransferEngine"),
    ("WeightTransferTrainerFactory", "rfork.vllm.trainer", "RforkTrainerEngine"),
)


def register_backend() -> None:
    """Name both halves to vLLM, which imports each when it is chosen."""
    for factory_name, module, name in _HALVES:
        if (factory := signatures.find(_FACTORIES, factory_name)) and BACKEND not in factory._registry:
            factory.register_engine(BACKEND, module, name)


def takes_orders(config: "VllmConfig") -> bool:
    """Return whether `rfork update` may move this instance."""
    if config.load_config.load_format != LOAD_FORMAT:
        return False
    from rfork.vllm.storage import settings_of

    return settings_of(config.load_config).updates


def uses_backend(config: object) -> bool:
    """Return whether a `VllmConfig` or an `EngineArgs` has rfork as its weight-transfer backend."""
    return getattr(getattr(config, "weight_transfer_config", None), "backend", None) == BACKEND
