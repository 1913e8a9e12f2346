"""The compiled ops that loading calls, in torch. A load that calls another fails and names it.

Shapes are the real ones. A repacked order is our own, but like the real one it is wrong if applied twice.
"""

import torch

MULTIPROCESSORS = 132
FP8_MAX = 448


def _quantize(output, values, scale, group_shape=None):
    output.copy_((values.float() / scale).clamp(-FP8_MAX, FP8_MAX))


def _quantize_tensor(output, values, scale):
    scale.copy_(values.float().abs().max() / FP8_MAX)
    _quantize(output, values, scale)


def _quantize_rows(output, values, scales, upper_bound):
    scales.copy_(values.float().abs().amax(-1, keepdim=True) / FP8_MAX)
    _quantize(output, values, scales)


def _quantize_groups(values, output, scales, size, epsilon, low, high, *layout):
    scales.copy_(values.float().unflatten(-1, (-1, size)).abs().amax(-1).clamp(min=epsilon) / high)
    _quantize(output, values, scales.repeat_interleave(size, -1))


def _shuffled(weight):
    return weight.flatten().roll(1).view(weight.shape)


def _marlin_repack(weight, *args):
    size_k, size_n, bits = [value for value in args if type(value) is int]
    return _shuffled(weight).view(size_k // 16, size_n * 16 * bits // 32)


def _block_matmul(activations, weights, output, **options):
    """MLA dequantizes its weights by multiplying them with the identity."""
    (left, left_scales), (right, right_scales) = activations, weights
    right_scales = right_scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(right)]
    output.copy_((left.float() * left_scales.repeat_interleave(128, 1)) @ (right.float() * right_scales).T)


def _packed_exponents(sf, mn, k, recipe, *args, **kwargs):
    """Blackwell's scales: a row for each of the weight's, four exponents to a word, column by column."""
    exponents = (sf.view(torch.int32) >> 23).to(torch.uint8).repeat_interleave(recipe[1], -2)[..., :mn, :]
    words = torch.nn.functional.pad(exponents, (0, -exponents.shape[-1] % 4)).view(torch.int32)
    return words.mT.contiguous().mT


COMPILED = {
    "cutlass_scaled_mm_supports_fp8": lambda capability: capability >= 89,
    "cutlass_scaled_mm_supports_block_fp8": lambda capability: capability >= 90,
    "cutlass_scaled_mm_supports_fp4": lambda capability: capability >= 100,
    "cutlass_group_gemm_supported": lambda capability: capability >= 90,
    "static_scaled_fp8_quant": _quantize,
    "dynamic_scaled_fp8_quant": _quantize_tensor,
    "dynamic_per_token_scaled_fp8_quant": _quantize_rows,
    "per_token_group_fp8_quant": _quantize_groups,
    "gptq_marlin_repack": _marlin_repack,
    "awq_marlin_repack": _marlin_repack,
    "machete_prepack_B": lambda weight, *types: weight.roll(1, 0),
}


def deep_gemm(capability):
    """The contents of the `deep_gemm` module."""
    return {
        "fp8_gemm_nt": _block_matmul,
        "get_num_sms": lambda: MULTIPROCESSORS,
        "get_mk_alignment_for_contiguous_layout": lambda: 128,
        # On Hopper a weight's block scales are in the required layout as they are stored.
        "transform_sf_into_required_layout": _packed_exponents if capability >= 100 else lambda sf, **_: sf,
    }
