"""What an `Instance` runs: `vllm.LLM` on the CPU build. Only the fork server imports this."""

import importlib
import multiprocessing

import vllm.plugins
from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest
from vllm.model_executor.models import registry
from vllm.v1.executor import multiproc_executor

ARCHITECTURES = [
    "LlamaForCausalLM",
    "Qwen3MoeForCausalLM",
    "DeepseekV2ForCausalLM",
    "EagleLlamaForCausalLM",
    "BertModel",
]

# What a start would otherwise import late. rfork is left for vLLM to load, as a plugin, in each instance.
LATE_IMPORTS = [
    "vllm.v1.worker.cpu_worker",
    "vllm.v1.attention.backends.cpu_attn",
    "vllm.v1.core.sched.scheduler",
    "vllm.entrypoints.launchers.cli_args",
    "vllm.model_executor.layers.quantization.online.base",
    "vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors",
    "vllm.compilation.backends",
    "fastapi",
    "uvicorn",
]


def preload():
    # The CPU platform spawns workers so as to bind their threads, and they import everything again.
    # Forking is vLLM's default on other platforms.
    multiproc_executor.get_mp_context = lambda: multiprocessing.get_context("fork")
    # vLLM inspects a model class in a new interpreter, only to keep CUDA out of this one.
    registry._run_in_subprocess = lambda function: function()
    importlib.import_module("testbed.real_vllm.int4_kernel")

    for name in LATE_IMPORTS:
        importlib.import_module(name)
    for architecture in ARCHITECTURES:
        registry.ModelRegistry.models[architecture].load_model_cls()
    if vllm.plugins.plugins_loaded:
        raise RuntimeError("plugins were loaded before any instance had its environment")


class Engine:
    def __init__(self, **options):
        self._llm = LLM(**options)
        self._adapters = {}

    def answers(self, prompts, tokens, adapter):
        request = None
        if adapter is not None:
            number = self._adapters.setdefault(adapter, len(self._adapters) + 1)
            request = LoRARequest(f"adapter-{number}", number, adapter)
        greedy = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=5)
        results = self._llm.generate(
            [{"prompt_token_ids": prompt} for prompt in prompts], greedy, lora_request=request, use_tqdm=False
        )
        return [
            {
                "tokens": list(output.token_ids),
                "logprobs": [{token: top.logprob for token, top in step.items()} for step in output.logprobs],
            }
            for output in (result.outputs[0] for result in results)
        ]

    def embed(self, texts):
        return [result.outputs.embedding for result in self._llm.embed(texts, use_tqdm=False)]

    def rpc(self, method, args, kwargs):
        return self._llm.collective_rpc(method, args=args, kwargs=kwargs)

    def call(self, function, args):
        return function(self._llm, *args)
