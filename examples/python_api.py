"""Two replicas of a module: the first reads storage, and the second forks from the first.

They would be two processes, on this host or, with `seeds` or `planner`, on any.
"""

import torch
from torch import nn

import rfork


def build() -> nn.Module:
    return nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256))


checkpoint = build().state_dict()


def from_storage(module: nn.Module) -> None:
    module.load_state_dict(checkpoint)


first, second = build(), build()
with rfork.load(first, name="example-v1", from_storage=from_storage) as seed:
    print("first: from", seed.report.source)
    report = rfork.fork(second, name="example-v1", seeds=[seed.url])
    print("second: from", report.source)

given = torch.randn(4, 256)
print("same output:", torch.equal(first(given), second(given)))
