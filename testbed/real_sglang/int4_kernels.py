"""Stand-ins for the two operators with which SGLang runs GPTQ on a CPU. The real ones need AMX.

As the real ones do, the first repacks the weights, and the second is wrong on weights that were not repacked once.
"""

import torch

_GPTQ_SHIFTS = torch.arange(0, 32, 4)


def install():
    torch.ops.sgl_kernel.convert_weight_packed_scale_zp = _repack
    torch.ops.sgl_kernel.int4_scaled_mm_cpu = _multiply


def _repack(qweight, qzeros, scales, *_):
    values = ((qweight[:, None] >> _GPTQ_SHIFTS[:, None]) & 15).flatten(0, 1)
    zeros = ((qzeros[..., None] >> _GPTQ_SHIFTS) & 15).flatten(1) + 1
    return values.T.to(torch.int8).contiguous(), zeros.T.to(torch.int8).contiguous(), scales.T.contiguous()


def _multiply(inputs, values, zeros, scales, bias):
    weight = (values.unflatten(1, (zeros.shape[1], -1)) - zeros[..., None]) * scales[..., None]
    return torch.nn.functional.linear(inputs, weight.flatten(1).to(inputs.dtype), bias)
