"""What a `CudaInstance` runs. Only its fork server imports this."""

import importlib
import os
from pathlib import Path

from tests.cuda_lane import card
from tests.cuda_lane.cases import CASES

CAPABILITY = int(os.environ["LANE_CAPABILITY"])
card.plug_in(Path(os.environ["LANE_WHEEL"]), CAPABILITY)

from tests.under_vllm.official_engine import Engine, registry  # noqa: E402, F401 - the card comes first


def preload():
    # vLLM would inspect a model's class in a new interpreter, which has no card.
    registry._run_in_subprocess = lambda function: function()
    for name in ("vllm.compilation.backends", "rfork.vllm.model_load"):
        importlib.import_module(name)
    for case in CASES.values():
        if case.capability == CAPABILITY:
            registry.ModelRegistry.models[case.model.config["architectures"][0]].load_model_cls()
