"""Offering a trainer's tensors as a version."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import Self

import torch
from torch import nn

from rfork.errors import SettingsError, printable
from rfork.loading.load import offer
from rfork.protocol.updates import is_published, published_identity
from rfork.report.journal import Journal
from rfork.settings import Settings
from rfork.swarm.node import SwarmNode
from rfork.updates.difference import take_difference
from rfork.updates.rollout import publishers_here
from rfork.updates.version import NamedTensors, Version, capture
from rfork.weights.inventory import why_unmovable

Tensors = nn.Module | Mapping[str, torch.Tensor] | NamedTensors

# What torch.compile, activation checkpointing and FSDP add to the names of the modules that they wrap.
_WRAPPERS = re.compile(
    r"(?:^|(?<=\.))_(?:orig_mod|checkpoint_wrapped_module|fsdp_wrapped_module)\.(?:module\.)?"
)

_latest: dict[str, Version] = {}
"""By name, for the next version's difference."""


class PublishedVersion:
    """`PublishedVersion` is a copy of a trainer's tensors, on offer until it is closed."""

    def __init__(self, tensors: Tensors, name: str, version: str, settings: Settings) -> None:
        """Raises SettingsError or ForkError."""
        self.model = model = f"{name}@{version}"
        """What to call it in an update."""
        if not is_published(model):
            raise SettingsError(
                f"`{printable(model, 300)}` cannot name a version: `name` and `version` take up to 128 letters, "
                "digits, dots, dashes and underscores, and begin with no dot or dash"
            )
        with ExitStack() as undo:
            self._node = node = undo.enter_context(SwarmNode(settings, listen=True))
            if node.seeder is None:
                raise node.cannot_seed or SettingsError("a publisher must listen")
            base = _latest.get(name)
            copy = capture(_checked(tensors), lambda digest: published_identity(model, digest), base)
            # The difference first, so that a replica which finds the version finds that too.
            if base and (difference := take_difference(base, copy)):
                offer(difference.payload, node, Journal(f"changes to {model}"))
            offer(copy.payload, node, Journal(model))
            undo.pop_all()
        _latest.pop(name, None)
        if settings.retain == "auto":
            _latest[name] = copy
        self.url = node.seeder.url
        self.digest = copy.digest
        """Of its tensors, as `rfork status` shows it."""
        self.nbytes = copy.manifest.nbytes
        self._seeder = node.seeder
        publishers_here.add(self.url)

    @property
    def sent_bytes(self) -> int:
        """Return the bytes that were sent over `stream`. An engine's reads cannot be seen."""
        return self._seeder.sent_bytes

    def close(self, drain_seconds: float = 0) -> None:
        """Withdraw it, after letting present readers finish for up to `drain_seconds`."""
        publishers_here.discard(self.url)
        self._node.close(drain_seconds)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _checked(tensors: Tensors) -> Iterator[tuple[str, torch.Tensor]]:
    named = tensors.state_dict() if isinstance(tensors, nn.Module) else tensors
    pairs: object = named.items() if isinstance(named, Mapping) else named
    if isinstance(pairs, torch.Tensor) or not isinstance(pairs, Iterable):
        raise SettingsError(
            f"expected a module, a state dict or named tensors, not a {type(tensors).__name__}"
        )
    # DistributedDataParallel puts it before every name.
    prefix = (
        "module." if isinstance(named, Mapping) and all(str(n).startswith("module.") for n in named) else ""
    )
    seen, nbytes = set[str](), 0
    for pair in pairs:
        match pair:
            case (str(name), torch.Tensor() as tensor) if 0 < len(name) <= 4096 and name.isprintable():
                # A shard of FSDP is gathered, which all of the trainer's ranks must do together.
                whole = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
            case (name, other):
                raise SettingsError(
                    f"`{printable(str(name), 200)}` ({type(other).__name__}) is no named tensor"
                )
            case _:
                raise SettingsError(f"expected pairs of a name and a tensor, not a {type(pair).__name__}")
        name = _WRAPPERS.sub("", name.removeprefix(prefix))
        if problem := "is given twice" if name in seen else why_unmovable(whole):
            raise SettingsError(f"`{name}` {problem}")
        seen.add(name)
        nbytes += whole.nbytes
        yield name, whole
    if not nbytes:
        raise SettingsError("there are no tensors to publish: has the iterator been used already?")
