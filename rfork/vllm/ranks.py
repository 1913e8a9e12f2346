"""The ranks that load one model together."""

import socket
from typing import TypeVar

import torch
from vllm import distributed
from vllm.config import ParallelConfig

from rfork.errors import RforkError, printable
from rfork.util.ranks import Ranks

_T = TypeVar("_T")


class RanksOutOfStep(RforkError):
    """The ranks cannot agree on a source, so none of them can fall back either: the start stops."""


class VllmRanks(Ranks):
    """This rank's place among those that load the target, or the draft."""

    def __init__(self, draft: bool) -> None:
        world, stage = distributed.get_world_group(), distributed.get_tp_group()
        # Only the last pipeline stage has a draft. While it loads, 0.35 shows a pipeline group of one
        # rank, so the stages are counted from the other groups.
        others = distributed.get_pcp_group().world_size * distributed.get_dp_group().world_size
        if world.world_size <= stage.world_size * others:
            self._groups = [world]
        else:
            # Starting with the stage, a target's gather meets a draft's rather than wait beside it.
            self._groups = [stage] if draft else [stage, world]
        self._model = "draft" if draft else "target"
        self.rank = world.rank_in_group
        self.in_instance: int = world.world_size
        self.leads = self._groups[-1].rank_in_group == 0

    def gather(self, tag: str, value: _T) -> list[_T]:
        """Every rank's value for the step named `tag`.

        Raises RanksOutOfStep if a rank is at another step, has died, or misses the deadline, which is
        that of vLLM's CPU groups: a shorter one would stop slow reads that the default loader finishes.
        """
        step = f"{tag!r} of the {self._model}"
        for group in self._groups:
            answers = [(self.rank, step, value)] * int(group.world_size)
            if len(answers) > 1:
                try:
                    torch.distributed.all_gather_object(answers, answers[0], group=group.cpu_group)
                except RuntimeError as error:
                    raise RanksOutOfStep(
                        f"rank {self.rank} gave up waiting for the other ranks at {step}. See their logs; "
                        f"if one is only slow, raise --cpu-distributed-timeout-seconds. {printable(str(error))}"
                    ) from error
            for rank, theirs, _ in answers:
                if theirs != step:
                    raise RanksOutOfStep(
                        f"rank {self.rank} is at {step}, but rank {rank} is at {theirs}. "
                        "Give all ranks the same rfork release and settings, or use another --load-format."
                    )
        return [answer for _, _, answer in answers]

    def on_this_host(self) -> int:
        """How many of the ranks share this host's memory."""
        return self.gather("host", socket.gethostname()).count(socket.gethostname())

    def port_slot(self, parallel_config: ParallelConfig) -> int:
        """Data-parallel engines of a dense model are instances of their own, but share `listen_port`."""
        alone = self.in_instance == parallel_config.world_size
        return self.rank + (int(parallel_config.data_parallel_index) * self.in_instance if alone else 0)
