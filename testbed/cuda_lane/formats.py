"""Quantized checkpoint formats: each one's `quantization_config`, and the tensors of one linear layer."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

GROUP = 128


@dataclass(frozen=True)
class Format:
    """`linear(rows, columns)` stands for each linear layer whose name contains `only`."""

    config: dict
    linear: Callable
    only: str = ""


def fp8(*shape):
    return (torch.randn(shape) * 64).clamp(-448, 448).to(torch.float8_e4m3fn)


def scales(*shape):
    """No two are equal, so that merging a fused layer's scales changes its weights."""
    return (torch.rand(shape) + 1) / 1024


def octets(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


def exponents(*shape):
    return torch.randint(118, 126, shape, dtype=torch.uint8)


def _words(*shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def _fp8_tensor(rows, columns):
    return {"weight": fp8(rows, columns), "weight_scale": scales(), "input_scale": scales()}


def _fp8_channel(rows, columns):
    return {"weight": fp8(rows, columns), "weight_scale": scales(rows, 1)}


def _fp8_block(rows, columns):
    return {"weight": fp8(rows, columns), "weight_scale_inv": scales(-(-rows // GROUP), columns // GROUP)}


def _int8_channel(rows, columns):
    return {"weight": octets(rows, columns).view(torch.int8), "weight_scale": scales(rows, 1)}


def _int4_packed(rows, columns):
    return {
        "weight_packed": _words(rows, columns // 8),
        "weight_scale": scales(rows, columns // GROUP).bfloat16(),
        "weight_shape": torch.tensor([rows, columns]),
    }


def _nvfp4(rows, columns):
    return {
        "weight": octets(rows, columns // 2),
        "weight_scale": (torch.rand(rows, columns // 16) * 64 + 1).to(torch.float8_e4m3fn),
        "weight_scale_2": scales(),
        "input_scale": scales(),
    }


def _mxfp4(rows, columns):
    return {"weight": octets(rows, columns // 2), "weight_scale": exponents(rows, columns // 32)}


def _awq(rows, columns):
    return {
        "qweight": _words(columns, rows // 8),
        "qzeros": _words(columns // GROUP, rows // 8),
        "scales": scales(columns // GROUP, rows).bfloat16(),
    }


def _gptq(rows, columns):
    return _awq(rows, columns) | {
        "qweight": _words(columns // 8, rows),
        "g_idx": torch.arange(columns, dtype=torch.int32) // GROUP,
    }


def _compressed(format, weights, activations=None):
    scheme = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "config_groups": {"group_0": scheme},
        "ignore": ["lm_head", "re:.*mlp.gate$"],
    }


def _w8a8(format, kind, weights, activations):
    numbers = {"num_bits": 8, "type": kind, "symmetric": True}
    dynamic = activations == "token"
    return _compressed(
        format, numbers | {"strategy": weights}, numbers | {"strategy": activations, "dynamic": dynamic}
    )


def _modelopt(algorithm, **fields):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head", "*mlp.gate"]} | fields


_FP8 = {"quant_method": "fp8", "ignored_layers": [f"model.layers.{layer}.mlp.gate" for layer in (0, 1)]}
FP8_TENSOR = Format(_FP8 | {"activation_scheme": "static"}, _fp8_tensor)
FP8_BLOCK = Format(_FP8 | {"activation_scheme": "dynamic", "weight_block_size": [GROUP, GROUP]}, _fp8_block)
COMPRESSED_FP8_TENSOR = Format(_w8a8("float-quantized", "float", "tensor", "tensor"), _fp8_tensor)
COMPRESSED_FP8_CHANNEL = Format(_w8a8("float-quantized", "float", "channel", "token"), _fp8_channel)
COMPRESSED_INT8 = Format(_w8a8("int-quantized", "int", "channel", "token"), _int8_channel)
COMPRESSED_W4A16 = Format(
    _compressed(
        "pack-quantized",
        {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": GROUP},
    ),
    _int4_packed,
)
MODELOPT_FP8 = Format(_modelopt("FP8"), _fp8_tensor)
NVFP4 = Format(_modelopt("NVFP4", group_size=16), _nvfp4)
MXFP4 = Format({"quant_method": "mxfp4"}, _mxfp4, only=".experts.")
AWQ = Format(
    {"quant_method": "awq", "bits": 4, "group_size": GROUP, "zero_point": True, "version": "gemm"}, _awq
)
GPTQ = Format({"quant_method": "gptq", "bits": 4, "group_size": GROUP, "desc_act": False, "sym": True}, _gptq)
