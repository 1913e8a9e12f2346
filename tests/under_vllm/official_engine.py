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
    def __init__(self, **options):
        # EngineArgs loads the general plugins.
        self.vllm_config = EngineArgs(**options).create_engine_config()
        with set_current_vllm_config(self.vllm_config):
            rendezvous = f"file://{os.environ['VLLM_RPC_BASE_PATH']}/rendezvous"
            init_distributed_environment(1, 0, rendezvous, local_rank=0, backend="gloo")
            initialize_model_parallel()
            self._model = get_model(vllm_config=self.vllm_config)

    def get_model(self):
        return self._model

    def rpc(self, function, args, kwargs):
        return [function(self, *args, **kwargs)]

    def call(self, function, args):
        return function(self, *args)
