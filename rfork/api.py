"""`serve`, `fork` and `load`, for any nn.Module. `name` is the caller's word for what the weights are."""

import re
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Self

from torch import nn

from rfork.errors import SettingsError
from rfork.loading import load as loading
from rfork.loading.module import ModuleDestination
from rfork.protocol.identity import Identity
from rfork.report import Journal, Report
from rfork.settings import Settings
from rfork.swarm.node import SwarmNode


class Seed:
    """Weights on offer. Close it before you change them."""

    def __init__(self, node: SwarmNode, key: str, report: Report | None, serving: bool = True) -> None:
        self.url = node.seeder.url if node.seeder and serving else None
        """None if `load` was told not to serve, or could not."""
        self.key = key
        self.report = report
        """How `load` got the weights. None after `serve`."""
        self._node = node

    def close(self, drain_seconds: float = 0) -> None:
        """Withdraw the weights, after letting present readers finish for up to `drain_seconds`."""
        self._node.close(drain_seconds)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def serve(module: nn.Module, name: str, **settings: Any) -> Seed:
    """Offer the module's weights until the seed is closed. Raises ForkError if they cannot be offered."""
    config, identity = _configure(name, settings)
    with ExitStack() as undo:
        node = undo.enter_context(SwarmNode(config, listen=True))
        loading.offer(ModuleDestination(module, identity).describe, node, Journal(name))
        undo.pop_all()
    return Seed(node, identity.key, None)


def fork(
    module: nn.Module,
    name: str,
    *,
    allow_unverified: bool = False,
    seed_key: str | None = None,
    **settings: Any,
) -> Report:
    """Fill the module in place from peers. After a ForkError its values are undefined.

    `allow_unverified` also accepts a seed that has only RFork's routes, asked for `seed_key`.
    """
    config, identity = _configure(name, settings)
    keys = [seed_key] if seed_key else [identity.key, name]
    destination = ModuleDestination(module, identity, unverified_keys=keys if allow_unverified else ())
    with SwarmNode(config, listen=False) as node:
        return loading.load(destination, None, node, Journal(name))


def load(module: nn.Module, name: str, from_storage: Callable[[Any], object], **settings: Any) -> Seed:
    """Fork, or call `from_storage(module)` if nobody can supply the weights. Then serve them.

    `from_storage` must fill the whole state dict: a fork that failed may have written to it.
    """
    config, identity = _configure(name, settings)
    destination = ModuleDestination(module, identity, undoable=True)
    with ExitStack() as undo:
        node = undo.enter_context(SwarmNode(config, listen=config.serve))
        report = loading.load(destination, lambda _: from_storage(module), node, Journal(name))
        if (
            node.seeder
        ):  # Even with nothing on offer: replicas that waited for this one must see that it lives.
            undo.pop_all()
    return Seed(node, identity.key, report, serving=destination.publication is not None)


def _configure(name: str, given: dict[str, Any]) -> tuple[Settings, Identity]:
    if not isinstance(name, str) or not re.fullmatch(r"[^\ud800-\udfff]{1,1024}", name):
        raise SettingsError("`name` must be text of 1 to 1,024 characters that says which weights these are")
    settings = Settings.resolve(given)
    return settings, Identity.of("named", {"layout": "module", "name": name}, settings)
