"""The ranks of one instance, which load a model together over the engine's CPU process groups."""

import socket
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch.distributed import ProcessGroup

from rfork.errors import RforkError, printable
from rfork.util.ranks import Ranks

_T = TypeVar("_T")


class RanksOutOfStep(RforkError):
    """This error means that the ranks cannot agree on a source. None of them can fall back either, so the
    start stops.
    """


class InstanceRanks(Ranks):
    """This class is one rank's place among those that load a model."""

    def __init__(
        self, groups: Sequence[ProcessGroup], rank: int, port_slot: int, model: str, remedy: str
    ) -> None:
        """Describe this rank.

        Args:
            groups: Each step is gathered over these in turn. The last has all ranks that load the model.
            port_slot: This rank's place among the workers that share `listen_port`.
            model: What to call the model in an error.
            remedy: How to give a slow rank more time.
        """
        self.rank, self.port_slot = rank, port_slot
        self.leads = groups[-1].rank() == 0
        self._groups, self._model, self._remedy = groups, model, remedy

    def gather(self, tag: str, value: _T) -> list[_T]:
        """Return every rank's value for the step named `tag`.

        It raises RanksOutOfStep if a rank is at another step, has died, or misses the deadline, which is
        that of the groups: a shorter one would stop slow reads that the default loader finishes.
        """
        step = f"{tag!r} of the {self._model}"
        for group in self._groups:
            answers = [(self.rank, step, value)] * group.size()
            if len(answers) > 1:
                try:
                    torch.distributed.all_gather_object(answers, answers[0], group=group)
                except RuntimeError as error:
                    raise RanksOutOfStep(
                        f"rank {self.rank} gave up waiting for the other ranks at {step}. See their logs; "
                        f"if one is only slow, {self._remedy}. {printable(str(error))}"
                    ) from error
            for rank, theirs, _ in answers:
                if theirs != step:
                    raise RanksOutOfStep(
                        f"rank {self.rank} is at {step}, but rank {rank} is at {theirs}. "
                        "Give all ranks the same rfork release and settings, or use another --load-format."
                    )
        return [answer for _, _, answer in answers]

    def on_this_host(self) -> int:
        """Return how many of the ranks share this host's memory."""
        return self.gather("host", socket.gethostname()).count(socket.gethostname())
