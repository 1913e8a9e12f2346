"""What a `CudaInstance` runs. Only its fork server imports this."""

import importlib
import os
import pkgutil
from pathlib import Path

from testbed.cuda_lane import card
from testbed.cuda_lane.cases import CASES

LAZY_IMPORTS = (
    "transformers.models.llama.modeling_llama",
    "vllm.compilation.backends",
    "vllm.v1.attention.backends.flash_attn",
    "vllm.v1.executor",
)
CAPABILITY = int(os.environ["LANE_CAPABILITY"])
card.plug_in(Path(os.environ["LANE_WHEEL"]), CAPABILITY)

from testbed.real_vllm.official_engine import Engine, registry  # noqa: E402, F401 - the card comes first


def preload():
    """Import what each load would, since that takes longer than the load."""
    from vllm.model_executor.layers.quantization import get_quantization_config

    import rfork.vllm

    # vLLM would inspect a model's class in a new interpreter, which has no card.
    registry._run_in_subprocess = lambda function: function()
    get_quantization_config("fp8")
    ours = [module.name for module in pkgutil.walk_packages(rfork.vllm.__path__, "rfork.vllm.")]
    for name in (*LAZY_IMPORTS, *ours):
        importlib.import_module(name)
    for case in CASES.values():
        if case.capability == CAPABILITY:
            registry.ModelRegistry.models[case.model.config["architectures"][0]].load_model_cls()
