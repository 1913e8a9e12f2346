"""The ranks that load one model together."""

import socket
from typing import Any

import torch
from vllm import distributed


class Ranks:
    def __init__(self, draft: bool) -> None:
        world = distributed.get_world_group()
        # Under pipeline parallelism only the last stage has a draft.
        self._group = (
            distributed.get_tp_group() if draft and distributed.get_pp_group().world_size > 1 else world
        )
        self.rank: int = world.rank_in_group
        self.in_instance: int = world.world_size
        self.leads: bool = self._group.rank_in_group == 0

    def gather(self, tag: str, value: Any) -> list[Any]:
        """Every rank's value, over the CPU group. Its time-out is vLLM's."""
        values = [value] * int(self._group.world_size)
        if len(values) > 1:
            torch.distributed.all_gather_object(values, value, group=self._group.cpu_group)
        return values

    def on_this_host(self) -> int:
        return self.gather("host", socket.gethostname()).count(socket.gethostname())

    def port_slot(self, parallel_config: Any) -> int:
        """Data-parallel engines of a dense model are instances of their own, but share `listen_port`."""
        alone = self.in_instance == parallel_config.world_size
        return self.rank + (int(parallel_config.data_parallel_index) * self.in_instance if alone else 0)
