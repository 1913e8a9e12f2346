"""The quant methods that may use the processed layout.

vLLM's own `supports_pre_processed_weights` promises too much. So a method, and its scheme if it has one, is
listed only once a case in tests/cuda_lane has forked it in that layout.
"""

from torch import nn

_HAVE_BEEN_RUN = {
    "UnquantizedLinearMethod",
    "UnquantizedEmbeddingMethod",
    "UnquantizedFusedMoEMethod",
    "Fp8LinearMethod",
    "Fp8MoEMethod",
    "Fp8KVCacheMethod",
}


def has_been_run(method: object, layer: nn.Module) -> bool:
    """Whether the tests have forked this very class. A plugin's subclass or namesake is another method."""
    classes = [type(part) for part in (method, getattr(layer, "scheme", None)) if part is not None]
    return all(kind.__module__.startswith("vllm.") and kind.__name__ in _HAVE_BEEN_RUN for kind in classes)
