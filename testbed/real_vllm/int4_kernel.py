"""Importing this stands in for vLLM's GPTQ kernel on a CPU that lacks AVX-512."""

import torch
from vllm import _custom_ops


class WorkerExtension:
    """Naming it makes a worker import this module, though it was spawned and has inherited nothing."""


def _int4_matmul(input, q_weight, scales, zeros, bias, pack_factor, isa_hint):
    """It reads the weights as vLLM repacked them."""
    inputs, outputs = input.shape[-1], scales.shape[1]
    words = q_weight.view(outputs // 16, inputs, 2).transpose(0, 1)
    values = (words[..., None] >> torch.arange(0, 32, 4)) & 15
    weight = (values.reshape(len(scales), -1, outputs) - 8) * scales[:, None].float()
    product = input.float() @ weight.reshape(inputs, outputs)
    return (product if bias is None else product + bias).to(input.dtype)


if not hasattr(torch.ops._C, "cpu_gemm_wna16"):
    _custom_ops.cpu_gemm_wna16 = _int4_matmul
