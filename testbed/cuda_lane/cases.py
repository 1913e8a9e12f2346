"""What the lane loads: a model, in a checkpoint format, on a card."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from safetensors.torch import save_file

from testbed.cuda_lane import formats, models, plugins
from testbed.cuda_lane.models import EXPERTS, HIDDEN, INNER, LLAMA, QWEN3_MOE, Model

_NEVER_QUANTIZED = ("embed_tokens", "lm_head", ".gate", "weights_proj", "_bias")


@dataclass(frozen=True)
class Case:
    """`prepare`, a function or "module:function", runs in each process before vLLM builds its config.

    `extras()` gives further tensors for the checkpoint, and `options` are vLLM's.
    """

    model: Model
    format: formats.Format | None = None
    capability: int = 90
    options: dict = field(default_factory=dict)
    extras: Callable = dict
    prepare: Callable | str | None = None

    def write(self, folder, seed=0):
        """Fill `folder` with the checkpoint, the same each time, and return it."""
        config = self.model.config | ({"quantization_config": self.format.config} if self.format else {})
        folder.mkdir(parents=True)
        (folder / "config.json").write_text(json.dumps(config))
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            save_file(dict(self._tensors()) | self.extras(), folder / "model.safetensors")
        return folder

    def _tensors(self):
        for name, shape in self.model.shapes.items():
            layer = name.removesuffix(".weight")
            is_linear = len(shape) == 2 and not layer.endswith(_NEVER_QUANTIZED)
            if self.format and is_linear and self.format.only in name:
                yield from ((f"{layer}.{part}", value) for part, value in self.format.linear(*shape).items())
            else:
                yield name, torch.randn(shape).bfloat16()


def _kv_scales():
    return {
        f"model.layers.{layer}.self_attn.{kind}_scale": formats.scales() for layer in (0, 1) for kind in "kv"
    }


def _gpt_oss_experts():
    tensors = {}
    for layer in (0, 1):
        for name, (rows, columns) in {
            "gate_up_proj": (2 * INNER, HIDDEN),
            "down_proj": (HIDDEN, INNER),
        }.items():
            prefix = f"model.layers.{layer}.mlp.experts.{name}"
            tensors[f"{prefix}_blocks"] = formats.octets(EXPERTS, rows, columns // 32, 16)
            tensors[f"{prefix}_scales"] = formats.exponents(EXPERTS, rows, columns // 32)
    return tensors


CASES = {
    "llama": Case(LLAMA),
    "moe": Case(QWEN3_MOE),
    "fp8_tensor": Case(LLAMA, formats.FP8_TENSOR),
    "fp8_channel": Case(LLAMA, formats.COMPRESSED_FP8_CHANNEL),
    "fp8_block": Case(LLAMA, formats.FP8_BLOCK),
    "fp8_tensor_moe": Case(QWEN3_MOE, formats.FP8_TENSOR),
    "fp8_block_moe": Case(QWEN3_MOE, formats.FP8_BLOCK),
    "fp8_kv_scales": Case(LLAMA, formats.FP8_TENSOR, options={"kv_cache_dtype": "fp8"}, extras=_kv_scales),
    "fp8_online": Case(LLAMA, options={"quantization": "fp8"}),
    "compressed_fp8": Case(LLAMA, formats.COMPRESSED_FP8_TENSOR),
    "compressed_int8": Case(LLAMA, formats.COMPRESSED_INT8),
    "compressed_w4a16": Case(LLAMA, formats.COMPRESSED_W4A16),
    "compressed_fp8_moe": Case(QWEN3_MOE, formats.COMPRESSED_FP8_CHANNEL),
    "compressed_w4a16_moe": Case(QWEN3_MOE, formats.COMPRESSED_W4A16),
    "modelopt_fp8": Case(LLAMA, formats.MODELOPT_FP8),
    "nvfp4": Case(LLAMA, formats.NVFP4),
    "nvfp4_moe": Case(QWEN3_MOE, formats.NVFP4),
    "mxfp4_moe": Case(QWEN3_MOE, formats.MXFP4),
    "awq": Case(LLAMA, formats.AWQ),
    "gptq": Case(LLAMA, formats.GPTQ),
    "deepseek_v32": Case(models.DEEPSEEK_V32, formats.FP8_BLOCK),
    "gpt_oss": Case(models.GPT_OSS, formats.MXFP4, extras=_gpt_oss_experts),
    "vision": Case(models.PALIGEMMA),
    "mamba_hybrid": Case(models.GRANITE_HYBRID),
    "delta_net_hybrid": Case(models.QWEN3_NEXT),
    "unknown_method": Case(LLAMA, formats.FP8_TENSOR, prepare=plugins.with_its_own_fp8_method),
    "fp8_tensor_sm80": Case(LLAMA, formats.FP8_TENSOR, 80),
    "fp8_block_moe_sm80": Case(QWEN3_MOE, formats.FP8_BLOCK, 80),
    "gptq_sm80": Case(LLAMA, formats.GPTQ, 80),
    "awq_sm80": Case(LLAMA, formats.AWQ, 80),
    "fp8_block_moe_sm100": Case(QWEN3_MOE, formats.FP8_BLOCK, 100),
    "nvfp4_sm100": Case(LLAMA, formats.NVFP4, 100),
    "nvfp4_moe_sm100": Case(QWEN3_MOE, formats.NVFP4, 100),
    "mxfp4_moe_sm100": Case(QWEN3_MOE, formats.MXFP4, 100),
}
