"""Hypothesis strategies for modules of any geometry, whose storages have bytes to spare at both ends."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from rfork.weights.views import reach
from testbed.swarm import models

SEEDED = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
_GUARD_ELEMENTS = 8
DTYPES = [
    torch.float32,
    torch.bfloat16,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
    torch.bool,
    torch.uint8,
    torch.int64,
    torch.complex128,
]


@dataclass(frozen=True)
class Plan:
    dtype: torch.dtype
    shape: tuple
    stride: tuple
    offset: int
    storage: int
    """Tensors with the same number share a storage. With equal plans they are one object."""


@st.composite
def _strides(draw, shape):
    if draw(st.integers(0, 3)) == 0:  # Gaps, broadcasts and overlaps.
        return tuple(draw(st.integers(0, 9)) for _ in shape)
    stride, step = [0] * len(shape), 1
    for dimension in draw(st.permutations(range(len(shape)))):
        stride[dimension], step = step, step * max(shape[dimension], 1)
    return tuple(stride)


@st.composite
def plans(draw):
    made = []
    for _ in range(draw(st.integers(1, 5))):
        if made and draw(st.integers(0, 4)) == 0:
            made.append(draw(st.sampled_from(made)))
            continue
        shape = tuple(draw(st.lists(st.sampled_from([3, 1, 2, 4, 5, 0]), max_size=3)))
        dtype, stride = draw(st.sampled_from(DTYPES)), draw(_strides(shape))
        made.append(Plan(dtype, shape, stride, draw(st.integers(0, 6)), draw(st.integers(0, 3))))
    return made


@st.composite
def laid_out_anew(draw, original):
    """The same element counts in other shapes, strides and offsets, and with no ties."""
    made = []
    for index, plan in enumerate(original):
        shape = draw(st.sampled_from([plan.shape, plan.shape[::-1], (math.prod(plan.shape),)]))
        stride, offset = draw(_strides(shape)), draw(st.integers(0, 6))
        made.append(replace(plan, shape=shape, stride=stride, offset=offset, storage=index))
    return made


class Built:
    def __init__(self, plans, variant):
        random = np.random.default_rng(variant)
        self._storages, self._outside = {}, {}
        for number in {plan.storage for plan in plans}:
            sharing = [plan for plan in plans if plan.storage == number]
            size = 16 * max(2 * _GUARD_ELEMENTS + p.offset + abs(reach(p.shape, p.stride)) for p in sharing)
            # A bool holds only 0 or 1.
            limit = 2 if any(plan.dtype is torch.bool for plan in sharing) else 256
            self._storages[number] = torch.tensor(random.integers(0, limit, size, np.uint8))
            self._outside[number] = torch.ones(size, dtype=torch.bool)
        tensors = {plan: self._tensor(plan) for plan in plans}
        self.module = models.holding(**{f"t{index}": tensors[plan] for index, plan in enumerate(plans)})

    def _tensor(self, plan):
        start, size = _GUARD_ELEMENTS + plan.offset, plan.dtype.itemsize
        places = torch.arange(len(self._outside[plan.storage]))
        own = places.as_strided(
            (*plan.shape, size), (*(step * size for step in plan.stride), 1), start * size
        )
        self._outside[plan.storage][own.flatten()] = False
        return self._storages[plan.storage].view(plan.dtype).as_strided(plan.shape, plan.stride, start)

    def guard_bytes(self):
        """Every byte of the storages that belonged to no tensor."""
        return [self._storages[number][outside].tolist() for number, outside in self._outside.items()]
