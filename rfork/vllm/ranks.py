"""The ranks that load one model together."""

from typing import TypeVar

import torch
from vllm import distributed
from vllm.config import ParallelConfig

from rfork.engine.ranks import InstanceRanks
from rfork.util.ranks import Ranks

_T = TypeVar("_T")


def loading_ranks(parallel: ParallelConfig, *, is_draft: bool) -> InstanceRanks:
    """Return this rank's place among those that load the target, or the draft."""
    world, stage = distributed.get_world_group(), distributed.get_tp_group()
    # Only the last pipeline stage has a draft. While it loads, 0.35 shows a pipeline group of one
    # rank, so the stages are counted from the other groups.
    others = distributed.get_pcp_group().world_size * distributed.get_dp_group().world_size
    groups = [world]
    if world.world_size > stage.world_size * others:
        # Starting with the stage, a target's gather meets a draft's rather than wait beside it.
        groups = [stage] if is_draft else [stage, world]
    # Data-parallel engines of a dense model are instances of their own, but share `listen_port`.
    engines_before = int(parallel.data_parallel_index) if world.world_size == parallel.world_size else 0
    return InstanceRanks(
        [group.cpu_group for group in groups],
        world.rank_in_group,
        world.rank_in_group + engines_before * world.world_size,
        "draft" if is_draft else "target",
        "raise --cpu-distributed-timeout-seconds",
    )


class EngineRanks(Ranks):
    """`EngineRanks` stands for the ranks of one engine.

    Data-parallel engines are called one by one, and must not wait for each other.
    """

    def __init__(self) -> None:
        groups = distributed.get_tp_group(), distributed.get_pcp_group(), distributed.get_pp_group()
        self._groups = [group for group in groups if group.world_size > 1]
        own = distributed.get_world_group().rank
        self.rank = self.gather("rank", own).index(own)
        self.leads = self.rank == 0

    def gather(self, tag: str, value: _T) -> list[_T]:
        values = [value]
        for group in self._groups:
            parts: list[list[_T]] = [[]] * int(group.world_size)
            torch.distributed.all_gather_object(parts, values, group=group.cpu_group)
            values = [each for part in parts for each in part]
        return values
