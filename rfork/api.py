"""The public functions, which `rfork` exports."""

import os
import re
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, Self

import torch
from torch import nn

from rfork.ascend.unverified import UnverifiedSeeds
from rfork.errors import SettingsError, printable
from rfork.loading import load as loading
from rfork.loading.checkpoint_tensors import CheckpointTensors
from rfork.loading.module import ModuleSink
from rfork.loading.opening import open_checkpoint
from rfork.loading.sources import LiveSeeds, Origin
from rfork.protocol.identity import Identity
from rfork.report import Report
from rfork.report.journal import Journal
from rfork.settings import Settings
from rfork.swarm.node import SwarmNode
from rfork.updates.fleet import Aim, Fleet
from rfork.updates.publishing import PublishedVersion, Tensors
from rfork.updates.rollback import plan_rollback
from rfork.updates.rollout import Rollout, UpdateResult, order_for
from rfork.weights.meta import MetaTensors


class Seed:
    """A seed keeps weights on offer to peers. Close it before you change them."""

    def __init__(self, node: SwarmNode, key: str, report: Report | None, serving: bool = True) -> None:
        self.url = node.seeder.url if node.seeder and serving else None
        """None if `load` was told not to serve, or could not."""
        self.key = key
        """The `seed_key` of RFork's routes."""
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


def serve(module: nn.Module | Mapping[str, torch.Tensor], name: str, **settings: Any) -> Seed:
    """Offer weights to peers until the returned seed is closed.

    Args:
        module: A module or a state dict. Its tensors are not copied, so they must not change meanwhile.
        name: Your name for these weights. Peers exchange weights only under the same name.
        **settings: Any of rfork's settings. They take precedence over the `RFORK_*` variables.

    Raises:
        ForkError: The weights cannot be offered.
        SettingsError: An argument or a setting is invalid.
    """
    module = _holding(module) if isinstance(module, Mapping) else _checked(module)
    config, identity = _configure(name, settings)
    with ExitStack() as undo:
        node = undo.enter_context(SwarmNode(config, listen=True))
        loading.offer(ModuleSink(module, identity).describe, node, Journal(name))
        undo.pop_all()
    return Seed(node, identity.key, None)


def fork(
    module: nn.Module,
    name: str,
    *,
    allow_unverified: bool = False,
    seed_key: str | None = None,
    device: torch.device | str | int | None = None,
    **settings: Any,
) -> Report:
    """Fill a module in place from the memory of peers, and return the report of that load.

    It waits for a peer that is reading storage, and does not relay.

    Args:
        module: The module to fill. It must have the same tensors as the seed's.
        name: Your name for these weights. Peers exchange weights only under the same name.
        allow_unverified: Also accept a seed that has only RFork's routes, whose bytes cannot be checked.
        seed_key: The key that such a seed is asked for.
        device: Where tensors on the meta device get their memory. By default, on torch's default device.
        **settings: Any of rfork's settings. They take precedence over the `RFORK_*` variables.

    Raises:
        ForkError: No peer supplied the weights. The module's values are then undefined, but nothing writes to it.
        SettingsError: An argument or a setting is invalid.
    """
    config, identity = _configure(name, settings)
    keys = [seed_key] if seed_key else [identity.key, name]
    meta = MetaTensors(_checked(module), _device(device))
    sink = ModuleSink(module, identity, meta)
    sources = [LiveSeeds(), UnverifiedSeeds(sink, keys)] if allow_unverified else [LiveSeeds()]
    with meta, SwarmNode(config, listen=False) as node:
        loaded = loading.load(sink, sources, node, Journal(name))
        loaded.finish()
    return loaded.journal.report


def load(
    module: nn.Module,
    name: str,
    from_storage: Callable[[Any], object],
    *,
    device: torch.device | str | int | None = None,
    **settings: Any,
) -> Seed:
    """Fill a module from peers or else from storage, and offer it until the returned seed is closed.

    It relays while it loads, and takes part in the election of a storage reader.

    Args:
        module: The module to fill.
        name: Your name for these weights. Peers exchange weights only under the same name.
        from_storage: Is called with the module if no peer can supply the weights. It must fill the whole state
            dict, since a fork that failed may have written to it.
        device: Where tensors on the meta device get their memory. By default, on torch's default device.
        **settings: Any of rfork's settings. They take precedence over the `RFORK_*` variables.

    Raises:
        ForkError: No peer supplied the weights, and the setting `fallback` is off.
        SettingsError: An argument or a setting is invalid.
    """
    config, identity = _configure(name, settings)
    meta = MetaTensors(_checked(module), _device(device))
    sink = ModuleSink(module, identity, meta, undoable=True)
    with meta, ExitStack() as undo:
        node = undo.enter_context(SwarmNode(config, listen=config.serve))
        loaded = loading.load(
            sink, [LiveSeeds(), Origin(lambda _: meta.fill(from_storage))], node, Journal(name)
        )
        loaded.publish()
        # Even with nothing on offer: replicas that waited for this one must see that it lives.
        if node.seeder:
            undo.pop_all()
    return Seed(node, identity.key, loaded.journal.report, serving=loaded.publication is not None)


def read_checkpoint(model: str | os.PathLike[str], **settings: Any) -> CheckpointTensors:
    """Iterate over the names and tensors of a safetensors checkpoint.

    They come from a checkpoint seed if there is one, and otherwise from storage. Processes that read at the same
    time share the work.

    Args:
        model: A directory, a Hub id, `id@revision`, or the URI of a directory in an object store.
        **settings: Any of rfork's settings. They take precedence over the `RFORK_*` variables.

    Raises:
        RforkError: The checkpoint cannot be read. If that happens while iterating, all the tensors so far are
            of one version.
    """
    if not isinstance(model, str | os.PathLike):
        raise SettingsError("`model` must be a folder, a hub id, or the URI of a folder in an object store")
    config = Settings.resolve(settings)
    return CheckpointTensors(open_checkpoint(os.fspath(model), config), config)


def publish(named_tensors: Tensors, name: str, version: str | int, **settings: Any) -> PublishedVersion:
    """Offer a copy of a trainer's tensors as NAME@VERSION, until the result is closed. Training may go on at once.

    Args:
        named_tensors: A module, a state dict, or pairs of a name and a tensor. They may lie on any device.
        name: The name of the model. Replicas that hold its last version fetch only the difference.
        version: The name of this version, such as the training step.
        **settings: Any of rfork's settings. They take precedence over the `RFORK_*` variables.

    Raises:
        ForkError: The copy cannot be made or offered.
        SettingsError: An argument or a setting is invalid.
    """
    return PublishedVersion(named_tensors, name, str(version), Settings.resolve(settings))


def update(
    model: str | os.PathLike[str] | PublishedVersion,
    *,
    served_name: str | None = None,
    count: int | None = None,
    at_a_time: int | None = None,
    dry_run: bool = False,
    weights_only: bool = False,
    **settings: Any,
) -> list[UpdateResult]:
    """Move running replicas to other weights, and return each replica's result.

    Args:
        model: A directory, a Hub id, `id@revision`, a URI, NAME@VERSION, or what `publish` has returned.
        served_name: Update the replicas that serve this name. It is needed if several models could take the version.
        count: Update only this many replicas, as a canary.
        at_a_time: Update this many replicas at a time, and stop at a failure.
        dry_run: Only run the checks, and change nothing.
        weights_only: Go ahead although the tokenizer, the chat template or the generation config differ.
        **settings: Any of rfork's settings. `seeds` means exactly those replicas, whatever the environment says.

    Raises:
        ForkError: There is no such replica, or it is ambiguous which are meant.
        SettingsError: An argument or a setting is invalid.
    """
    if not isinstance(model, str | os.PathLike | PublishedVersion):
        raise SettingsError("`model` must be a folder, a hub id, a URI or NAME@VERSION")
    aim, config = (
        Aim(served_name, settings.get("seeds") is not None, count, at_a_time, dry_run),
        Settings.resolve(settings),
    )
    # Never from the environment: in a replica's container, that names the weights which it started with.
    label = config.weights_version if settings.get("weights_version") not in (None, "") else None
    name, digest = (
        (model.model, model.digest) if isinstance(model, PublishedVersion) else (os.fspath(model), None)
    )
    order = order_for(name, label, digest, weights_only=weights_only)
    rollout = Rollout(Fleet.find(config, aim), order, aim)
    return rollout.run(rollout.choose())


def rollback(
    *, served_name: str | None = None, at_a_time: int | None = None, dry_run: bool = False, **settings: Any
) -> list[UpdateResult]:
    """Undo the last update, whether it reached a whole group or a canary. The arguments are those of `update`.

    Raises:
        ForkError: No replica has been updated, or it is ambiguous which are meant.
    """
    aim = Aim(served_name, settings.get("seeds") is not None, None, at_a_time, dry_run)
    fleet = Fleet.find(Settings.resolve(settings), aim)
    order, urls = plan_rollback(fleet, aim)
    return Rollout(fleet, order, aim).run(urls)


def _checked(module: object) -> nn.Module:
    if not isinstance(module, nn.Module):
        raise SettingsError(f"expected an nn.Module, not a {type(module).__name__}")
    return module


def _holding(state: Mapping[str, torch.Tensor]) -> nn.Module:
    """A module whose tensors have these names."""
    holder = nn.Module()
    for name, tensor in state.items():
        if not (isinstance(name, str) and isinstance(tensor, torch.Tensor)):
            raise SettingsError(
                f"`{printable(str(name), 200)}` is not a named tensor: serve the module itself"
            )
        holder._buffers[name] = tensor  # `register_buffer` refuses dots.
    return holder


def _device(given: torch.device | str | int | None) -> torch.device:
    if given is None:
        default = torch.get_default_device()
        return torch.device("cpu") if default.type == "meta" else default
    try:
        device = torch.empty(0, device=given).device
    except (RuntimeError, TypeError, AssertionError) as error:  # The last, from a torch without CUDA.
        raise SettingsError(f"`device` cannot be used: {printable(str(error), 200)}") from None
    if device.type not in ("cpu", "cuda"):
        raise SettingsError(f"`device` must be the CPU or a CUDA device, not {device}")
    return device


def _configure(name: str, given: dict[str, Any]) -> tuple[Settings, Identity]:
    if not isinstance(name, str) or not re.fullmatch(r"[^\ud800-\udfff]{1,1024}", name):
        raise SettingsError("`name` must be text of 1 to 1,024 characters that says which weights these are")
    settings = Settings.resolve(given)
    return settings, Identity.of("named", {"layout": "module", "name": name}, settings)
