"""Modules whose values follow from a variant number, so any process can tell what is right. 0 is blank."""

import numpy as np
import torch
from torch import nn
from xxhash import xxh3_64_hexdigest

MIB = 1 << 20


def holding(**tensors):
    module = nn.Module()
    for name, tensor in tensors.items():
        module.register_buffer(name, tensor)
    return module


def fill(module, variant):
    """Stands for reading storage. No element of a variant is zero."""
    random = np.random.default_rng(variant)
    for tensor in module.state_dict().values():
        values = random.random(tuple(tensor.shape), np.float32)
        tensor.copy_(torch.as_tensor(values + 1 if variant else values * 0))
    return module


def weights(mib=2, variant=1):
    """One tensor, and so one chunk, to each MiB."""
    module = holding(**{f"w{index}": torch.zeros(MIB // 4) for index in range(mib)})
    return fill(module, variant) if variant else module


def crumbs(count, variant, elements=16):
    return fill(holding(**{f"w{index}": torch.empty(elements) for index in range(count)}), variant)


def mixed(variant, small=2000):
    """Small tensors with other heap buffers between them, and two large ones. The last has a chunk of 16 bytes."""
    tensors, neighbours = {"scale": torch.empty(())}, []
    for index in range(small):
        tensors[f"small{index}"] = torch.empty(64)
        neighbours.append(torch.zeros(64))
    module = holding(**tensors, large=torch.empty(2 * MIB // 4), ragged=torch.empty(MIB // 4 + 4))
    module.neighbours = [each.numpy() for each in neighbours]
    return fill(module, variant)


def awkward(variant):
    """Empty, scalar, tied and transposed tensors, and a short view at the start of a long storage."""
    module = holding(
        empty=torch.empty(0, 3),
        scalar=torch.empty(()),
        embedding=torch.empty(700, 512),
        transposed=torch.empty(30, 50).t(),
        short=torch.full((MIB,), -float(variant + 1))[:5],
    )
    module.register_buffer("head", module.embedding)
    return fill(module, variant)


def digest(module):
    return {
        name: (tuple(tensor.shape), xxh3_64_hexdigest(raw_bytes(tensor)))
        for name, tensor in module.state_dict().items()
    }


def raw_bytes(tensor):
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
    flat.view(tensor.shape).copy_(tensor.detach())
    return flat.view(torch.uint8).numpy().tobytes()
