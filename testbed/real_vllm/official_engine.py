"""What an `OfficialInstance` runs. Only its fork server imports this."""

import os
from unittest import mock

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.models import registry
from vllm.platforms.cpu import CpuPlatform


def preload():
    check_config = CpuPlatform.check_and_update_config

    def check_config_without_triton(vllm_config):
        # Triton is needed to run a model, not to load one.
        with mock.patch("vllm.triton_utils.HAS_TRITON", True):
            check_config(vllm_config)

    CpuPlatform.check_and_update_config = staticmethod(check_config_without_triton)
    torch.accelerator.empty_cache = lambda: None
    # vLLM inspects a model class in a new interpreter, only to keep CUDA out of this one.
    registry._run_in_subprocess = lambda function: function()
    registry.ModelRegistry.models["LlamaForCausalLM"].load_model_cls()


class Engine:
    def __init__(self, stage=0, rendezvous=None, **options):
        """The stages of a pipeline are an instance each, and meet at the file `rendezvous`."""
        stages = options.get("pipeline_parallel_size", 1)
        rendezvous = rendezvous or f"{os.environ['VLLM_RPC_BASE_PATH']}/rendezvous"
        # EngineArgs loads the general plugins.
        self.vllm_config = EngineArgs(**options).create_engine_config()
        with set_current_vllm_config(self.vllm_config):
            init_distributed_environment(stages, stage, f"file://{rendezvous}", stage, backend="gloo")
            initialize_model_parallel(pipeline_model_parallel_size=stages)
            self._model = get_model(vllm_config=self.vllm_config)

    def get_model(self):
        return self._model

    def rpc(self, function, args, kwargs):
        return [function(self, *args, **kwargs)]

    def call(self, function, args):
        return function(self, *args)
