"""Which devices and quant methods may use the processed layout.

vLLM's own `supports_pre_processed_weights` promises too much. So a method, and its scheme if it has one, is
listed only once a case in tests/vllm/cuda has forked it in that layout.
"""

import torch
from torch import nn
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase

from rfork.vllm.versions import vllm_version

_HAVE_BEEN_RUN = {
    "AutoAWQMarlinLinearMethod",
    "AutoGPTQLinearMethod",
    "CompressedTensorsKVCacheMethod",
    "CompressedTensorsLinearMethod",
    "CompressedTensorsW8A8Fp8",
    "CompressedTensorsW8A8Int8",
    "DequantLinearMethod",
    "Fp8KVCacheMethod",
    "Fp8LinearMethod",
    "Fp8MoEMethod",
    "Fp8PerTensorOnlineLinearMethod",
    "ModelOptKVCacheMethod",
    "ModelOptLinearMethod",
    "ModelOptNvFp4FusedMoE",
    "UnquantizedEmbeddingMethod",
    "UnquantizedFusedMoEMethod",
    "UnquantizedLinearMethod",
}


def keeps_weights_in_parameters(device: torch.device) -> bool:
    """Return whether the weights on this device stay in their parameters.

    On a CPU the quant methods' word cannot be trusted: oneDNN moves weights into opaque handles.
    """
    return device.type == "cuda"


def is_possible(model: nn.Module, device: torch.device) -> bool:
    """Return whether the layout is worth a rehearsal."""
    return keeps_weights_in_parameters(device) and all(
        method.supports_pre_processed_weights and _has_been_run(method, module)
        for module in model.modules()
        if isinstance(method := getattr(module, "quant_method", None), QuantizeMethodBase)
    )


def _has_been_run(method: object, layer: nn.Module) -> bool:
    """Whether the tests have forked this very class. A plugin's subclass or namesake is another method."""
    classes = [type(part) for part in (method, getattr(layer, "scheme", None)) if part is not None]
    listed = all(kind.__module__.startswith("vllm.") and kind.__name__ in _HAVE_BEEN_RUN for kind in classes)
    return listed and not _backend_refuses(method)


def _backend_refuses(method: object) -> bool:
    """A rehearsal would find that out too, but at the cost of a second load."""
    backend = getattr(getattr(method, "nvfp4_backend", None), "name", None)
    if backend == "VLLM_CUTLASS":
        return vllm_version().startswith("0.32.")
    return backend not in (None, "FLASHINFER_TRTLLM")
