"""`serve`, `fork` and `load`, for any nn.Module. `name` is the caller's word for what the weights are."""

import re
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Self

from torch import nn

from rfork.errors import ForkError, Reason, SettingsError
from rfork.loading.search import Outcome, Search
from rfork.loading.unverified import read_unverified
from rfork.payload.identity import Identity
from rfork.report import Journal, Report
from rfork.settings import Settings
from rfork.swarm.node import SwarmNode
from rfork.swarm.offering.seeder import Seeder
from rfork.weights.module import ModuleWeights


class Seed:
    """Weights on offer. Close it before you change them."""

    def __init__(self, presence: SwarmNode, key: str, report: Report | None, serving: bool = True) -> None:
        self.url = presence.node.url if presence.node and serving else None
        """None if `load` was told not to serve, or could not."""
        self.key = key
        self.report = report
        """How `load` got the weights. None after `serve`."""
        self._presence = presence

    def close(self, drain_seconds: float = 0) -> None:
        """Withdraw the weights, after letting present readers finish for up to `drain_seconds`."""
        self._presence.close(drain_seconds)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def serve(module: nn.Module, name: str, **settings: Any) -> Seed:
    """Offer the module's weights until the seed is closed. Raises ForkError if they cannot be offered."""
    config, identity = _configure(name, settings)
    with ExitStack() as undo:
        presence = undo.enter_context(SwarmNode(config, listen=True))
        if presence.node is None:
            raise presence.cannot_listen or ForkError(Reason.CANNOT_LISTEN, "the seed did not start")
        weights = ModuleWeights(module)
        presence.node.publish(weights.describe(identity), weights.inventory.extents, model=name)
        undo.pop_all()
    return Seed(presence, identity.key, None)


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
    journal = _journal(name, identity)
    with ExitStack() as stack:
        stack.callback(journal.finish, config.report_dir)
        presence = stack.enter_context(SwarmNode(config, listen=False))
        try:
            with journal.phase("inventory"):
                weights = ModuleWeights(module)
            search = Search(identity, weights.place, config, presence.discovery, journal)
            stack.callback(search.end)
            if search.run() is Outcome.FORKED:
                weights.finish()
            elif allow_unverified:
                _fork_unverified(weights, [seed_key] if seed_key else [identity.key, name], config, journal)
            else:
                raise search.failure
        except ForkError as error:
            journal.failed(error)
            raise
    return journal.report


def load(module: nn.Module, name: str, from_storage: Callable[[Any], object], **settings: Any) -> Seed:
    """Fork, or call `from_storage(module)` if nobody can supply the weights. Then serve them.

    `from_storage` must fill the whole state dict: a fork that failed may have written to it.
    """
    config, identity = _configure(name, settings)
    journal = _journal(name, identity)
    with ExitStack() as undo:
        presence = undo.enter_context(SwarmNode(config, listen=config.serve))
        with ExitStack() as stack:
            stack.callback(journal.finish, config.report_dir)
            try:
                serving = _Load(module, identity, presence, journal).run(from_storage, stack)
            except Exception as error:
                journal.failed(error)
                raise
        if presence.node:
            presence.node.record(journal.report)
            # Even with nothing on offer: replicas that waited for this one must see that it lives.
            undo.pop_all()
    return Seed(presence, identity.key, journal.report, serving)


class _Load:
    def __init__(self, module: nn.Module, identity: Identity, presence: SwarmNode, journal: Journal) -> None:
        self._module = module
        self._identity = identity
        self._presence = presence
        self._journal = journal

    def run(self, from_storage: Callable[[Any], object], stack: ExitStack) -> bool:
        """Load, and say whether the weights are now on offer."""
        presence, journal = self._presence, self._journal
        before = None
        try:
            with journal.phase("inventory"):
                weights = ModuleWeights(self._module)
        except ForkError as error:
            failure = error
        else:
            search = Search(
                self._identity,
                weights.place_undoably,
                presence.settings,
                presence.discovery,
                journal,
                presence.node,
            )
            stack.callback(search.end)
            if search.run() is not Outcome.FORKED:
                failure = search.failure
            else:
                try:
                    weights.finish()
                except ForkError as error:
                    failure = error
                    search.let_go()
                else:
                    return self._offer(search.keep_serving)
            weights.undo()
            before = weights.plain_values()
        if not presence.settings.fallback:
            raise failure
        journal.read_storage(failure)
        with journal.phase("storage"):
            from_storage(self._module)
        return self._offer(lambda node: self._publish(node, before))

    def _publish(self, node: Seeder, before: dict[str, str] | None) -> None:
        weights, report = ModuleWeights(self._module), self._journal.report
        manifest = weights.describe(self._identity, before)
        report.layout, report.bytes = manifest.layout, manifest.nbytes
        node.publish(manifest, weights.inventory.extents, model=report.model)

    def _offer(self, publish: Callable[[Seeder], object]) -> bool:
        try:
            if self._presence.cannot_listen:
                raise self._presence.cannot_listen
            if self._presence.node:
                with self._journal.phase("publish"):
                    publish(self._presence.node)
        except ForkError as error:
            self._journal.not_seeding(error)
            return False
        return self._presence.node is not None


def _configure(name: str, given: dict[str, Any]) -> tuple[Settings, Identity]:
    if not isinstance(name, str) or not re.fullmatch(r"[^\ud800-\udfff]{1,1024}", name):
        raise SettingsError("`name` must be text of 1 to 1,024 characters that says which weights these are")
    settings = Settings.resolve(given)
    return settings, Identity.of("named", {"layout": "module", "name": name}, settings)


def _journal(name: str, identity: Identity) -> Journal:
    journal = Journal(name)
    journal.report.identity = identity.as_dict()
    return journal


def _fork_unverified(weights: ModuleWeights, keys: list[str], settings: Settings, journal: Journal) -> None:
    """Try the seeds that were passed over for having no manifest."""
    failure = journal.main_failure()
    for url in [a.source for a in journal.report.attempts if a.reason == Reason.UNVERIFIED_SEED]:
        started = time.monotonic()
        try:
            with journal.phase("transfer"):
                count = read_unverified(weights.inventory, url, keys, settings)
        except ForkError as error:
            journal.passed_over(url, error, time.monotonic() - started)
            failure = ForkError(error.reason, f"{url}: {error.detail}")
        else:
            journal.received(url, "mooncake", count)
            journal.report.layout, journal.report.bytes, journal.report.verified = "module", count, False
            return
    raise failure
