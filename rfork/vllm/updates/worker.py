"""One worker's part in updates. `worker_hooks.py` runs its context managers around the worker's methods."""

import copy
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar, cast

import torch
from torch import nn
from vllm import distributed
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.model_loader import get_model_loader

from rfork.discovery.peers import PeerTable
from rfork.errors import ForkError, Reason, printable
from rfork.loading.seeding import Seeding
from rfork.protocol.groups import Target
from rfork.protocol.identity import digest_of
from rfork.protocol.updates import Order, Progress
from rfork.settings import Settings
from rfork.updates.model import Broken
from rfork.updates.replica import Replica
from rfork.updates.routes import add_routes
from rfork.updates.source import VersionSource, as_fork_error
from rfork.updates.updater import UNKNOWN, Updater
from rfork.updates.version import NamedTensors
from rfork.util.log import logger
from rfork.util.ranks import Ranks
from rfork.vllm import LOAD_FORMAT
from rfork.vllm.built_model import BuiltModel
from rfork.vllm.inputs import Inputs
from rfork.vllm.ranks import VllmRanks
from rfork.vllm.storage import settings_of, storage_loader, weights_location
from rfork.vllm.updates import takes_orders, uses_backend
from rfork.vllm.updates.engine_loop import EngineLink, Outcome, Step
from rfork.vllm.updates.model import VllmModel
from rfork.vllm.updates.obstacles import check_options

_NEW_GROUP = (
    "Bring that version back. Or start a new group, on another checkpoint or with another `weights_version`."
)

_Value = TypeVar("_Value")


class EngineRanks(Ranks):
    """The ranks of one engine. Data-parallel engines are called one by one, and must not wait for each other."""

    def __init__(self) -> None:
        groups = distributed.get_tp_group(), distributed.get_pcp_group(), distributed.get_pp_group()
        self._groups = [group for group in groups if group.world_size > 1]
        own = distributed.get_world_group().rank
        self.rank = self.gather("rank", own).index(own)
        self.leads = self.rank == 0

    def gather(self, tag: str, value: _Value) -> list[_Value]:
        values = [value]
        for group in self._groups:
            parts: list[list[_Value]] = [[]] * int(group.world_size)
            torch.distributed.all_gather_object(parts, values, group=group.cpu_group)
            values = [each for part in parts for each in part]
        return values


class WorkerUpdates:
    """For a worker with `updates`, or with rfork as its weight-transfer back end under any load format."""

    def __init__(self, worker: Any, seeding: Seeding) -> None:
        self._updater: Updater | None = None
        """None until the model is built. A worker that elastic EP adds loads in a way of its own, and has none."""
        self._replica: Replica | None = None
        self._worker = worker
        self._config: VllmConfig = worker.vllm_config
        self._seeding = seeding
        load_config = self._config.load_config
        self._loads_through_rfork = load_config.load_format == LOAD_FORMAT
        self._settings = (
            settings_of(load_config)
            if self._loads_through_rfork
            else Settings.resolve({"storage_format": load_config.load_format})
        )
        if takes_orders(self._config):
            seeding.more_routes = lambda app, _: add_routes(app, lambda: self._replica)

    @contextmanager
    def load(self, *_: object, **__: object) -> Iterator[None]:
        """Load the group's target if it has one, note which checkpoint the model runs, and try a reload out."""
        self._model, self._ranks = VllmModel(self._worker, self._seeding, self._settings), EngineRanks()
        self._updater = None
        if takes_orders(self._config):
            self._seeding.load_target = self._load_target
        yield
        model = self._worker.get_model()
        inputs = Inputs.of_loaded.get(model)
        updater = self._updater or self._open(model, inputs)
        self._model.note_loaded(self._ranks)
        if isinstance(start := updater.start, ForkError):
            logger.warning("rfork: this replica cannot be updated: %s", printable(start.detail))
        else:
            # Files that were downloaded meanwhile are known better now.
            if inputs and isinstance(
                known := self._source_of(self._config.model_config, inputs, model), VersionSource
            ):
                start.pin = known.pin
            self._rehearse(updater)
        if self._settings.storage_format == "dummy" and not updater.was_updated:
            updater.blanked()
        if updater.node.seeder is None and takes_orders(self._config):
            logger.warning("rfork: `rfork update` cannot reach this replica: %s", updater.node.cannot_seed)
        if uses_backend(self._config):
            self._worker.weight_transfer_engine.updater = updater

    @contextmanager
    def warm_up(self, *_: object, **__: object) -> Iterator[None]:
        """Hold the checkpoint afterwards, so that the start is no slower for it."""
        yield
        if self._updater:
            self._updater.hold()

    @contextmanager
    def reload(
        self, weights_iterator: object = None, weights_path: str | None = None, *_: object, **__: object
    ) -> Iterator[Callable[[], None] | None]:
        """After vLLM's own reload from storage, seed that checkpoint. Its files are noted before vLLM reads them.

        With no argument, as after a level-2 sleep, a replica that was updated reloads that version instead.
        """
        updater = self._updater
        if updater is None or (updater.was_updated and weights_iterator is weights_path is None):
            yield updater.reload if updater else None
            return
        config = copy.copy(self._config.model_config)
        if weights_path is not None:
            config.model, config.model_weights, config.revision = weights_path, "", None
        model = self._worker.get_model()
        source = self._source_of(config, None, model, labelled=False) if weights_iterator is None else None
        self._forget()
        yield None
        if isinstance(source, VersionSource):
            updater.replaced(source)

    @contextmanager
    def change(self, *_: object, **__: object) -> Iterator[None]:
        """Nobody can name the weights afterwards."""
        self._forget()
        yield

    @contextmanager
    def reset(self, *_: object, **__: object) -> Iterator[None]:
        """The weights are wiped."""
        self._blank()
        yield

    @contextmanager
    def transfer(self, *_: object, **__: object) -> Iterator[None]:
        """Only rfork's own back end says what it loads."""
        self._seeding.forget_weights()
        if not uses_backend(self._config):
            self._forget()
        yield

    @contextmanager
    def sleep(self, level: int = 1, *_: object, **__: object) -> Iterator[None]:
        """At level 2 the weights do not come back."""
        if level == 2:
            self._blank()
        yield

    @contextmanager
    def discard(self, tags: Collection[str] | None = None, *_: object, **__: object) -> Iterator[None]:
        """Nor do those that are discarded."""
        if tags is None or "weights" in tags:
            self._blank()
        yield

    @contextmanager
    def stop(self, *_: object, **__: object) -> Iterator[None]:
        """Under another load format, nothing else leaves the swarm."""
        if self._replica:
            self._replica.close()
        yield
        self._seeding.close()

    def call(self, link: tuple[str, str] | None = None, step: str | None = None) -> str | None:
        """What the engine's loop calls: with the `link` to it, with a `step` of an update, or for the version.

        The rank that takes the link gives an answer, and then has to open the engine.
        """
        if (updater := self._updater) is None:
            return None if link else UNKNOWN
        if step is not None:
            try:
                return Outcome(ranks=[self._take(updater, Step.model_validate_json(step))]).model_dump_json()
            except ForkError as error:
                return Outcome(
                    ranks=[Progress().failed(error)], is_broken=isinstance(error, Broken)
                ).model_dump_json()
        if link is None:
            return updater.state.version
        if replica := self._replica:
            try:
                replica.serve(EngineLink(*link))
                return "linked"
            except OSError:
                replica.obstacle = "its first rank runs on another host than its engine"
        return None

    def _take(self, updater: Updater, step: Step) -> Progress:
        order = cast(Order, step.order)
        if step.name == "stage":
            return updater.stage(order)
        if step.name == "apply":
            if getattr(self._worker, "_weight_update_active", False):
                raise ForkError(Reason.CANNOT_UPDATE, "one of vLLM's own weight updates is under way")
            return updater.apply(order, paused=step.pauses, tentative=order.step == "probe")
        if step.name in ("keep", "undo"):
            return updater.conclude(
                ForkError(Reason.VERSION_MISMATCH, step.detail) if step.name == "undo" else None
            )
        if step.name == "try":
            updater.run_trials()
        else:
            updater.cancel(order)
        return Progress()

    def _open(self, model: nn.Module, inputs: Inputs | None) -> Updater:
        config, loading_ranks = self._config, VllmRanks(draft=False)
        node = self._seeding.join(
            self._settings, loading_ranks.port_slot(config.parallel_config), loading_ranks
        )
        self._model.note_built(model)
        start = self._source_of(config.model_config, inputs, model)
        start = (
            self._ranks.agree_on_failure("updates", start if isinstance(start, ForkError) else None) or start
        )
        self._updater = updater = Updater(
            node, self._ranks, self._model, start, config.model_config.served_model_name
        )
        if node.seeder and updater.leads and takes_orders(config):
            replica = Replica(updater)
            if config.model_config.is_moe and config.parallel_config.data_parallel_size > 1:
                replica.obstacle = "its experts span data-parallel engines: use the weight-transfer back end"
            self._replica = replica
        return updater

    def _load_target(self, built: BuiltModel) -> bool:
        """In place of the checkpoint, if the group has a target. Raises ForkError if that cannot be had."""
        built.build()
        # vLLM has built a head for a copy that the target may lack, so the switch is left to the engine's start.
        if built.config.word_embeddings_untied_by_checkpoint:
            return False
        updater, journal = self._open(built.builder.model, built.inputs), built.journal
        with journal.phase("discover"):
            target = self._ranks.gather("target", self._replica and self._replica.find_target())[0]
        if not isinstance(target, Target):
            return False
        name, builder = target.version.model, built.builder
        logger.info(
            "rfork: loading the group's target, %s, in place of %s", printable(name), printable(journal.model)
        )

        def fill(tensors: NamedTensors) -> None:
            builder.fill_and_process(lambda: builder.model.load_weights(tensors))  # type: ignore[operator]

        try:
            with journal.phase("checkpoint"):
                counter = updater.begin_on(target, fill)
        except ForkError as error:
            raise error.reworded(f"its group's target, {name}, cannot be loaded: {error.detail}").with_remedy(
                _NEW_GROUP
            ) from None
        journal.absorb(counter.reports, "checkpoint", counter.total_bytes, name)
        return True

    def _rehearse(self, updater: Updater) -> None:
        """Now, while the device has room for a twin, unless a seed of this very kind has done so."""
        traits = BuiltModel.traits_of.get(self._worker.get_model())
        kind, fit = digest_of(traits) if traits else None, updater.fit
        if self._ranks.gather(
            "rehearsed", bool(updater.leads and kind and kind in self._rehearsed_by_seeds(updater.node.peers))
        )[0]:
            fit.is_rehearsed = True
        else:
            with suppress(ForkError):  # The first update tries again.
                updater.run_trials()
        if fit.failed_rehearsal:
            logger.warning(
                "rfork: this replica cannot be updated: %s", printable(fit.failed_rehearsal.detail)
            )
        elif fit.is_rehearsed:
            updater.note(rehearsed=kind)

    def _rehearsed_by_seeds(self, peers: PeerTable) -> set[str | None]:
        survey = peers.survey(urls=peers.suppliers[:4], rank=0)
        statuses = survey.wait(lambda so_far: bool(so_far.statuses)).statuses.values()
        return {status.replica.rehearsed for status in statuses if status.replica}

    def _forget(self) -> None:
        self._seeding.forget_weights()
        if self._updater:
            self._updater.replaced(None)

    def _blank(self) -> None:
        self._seeding.forget_weights()
        if self._updater:
            self._updater.blanked()

    def _source_of(
        self, config: ModelConfig, inputs: Inputs | None, model: nn.Module, *, labelled: bool = True
    ) -> VersionSource | ForkError:
        """`labelled`: whether `weights_version` names these weights, as it does only those of the start."""
        settings = self._settings if labelled else self._settings.model_copy(update={"weights_version": None})
        load_config = self._config.load_config
        try:
            with as_fork_error(Reason.CANNOT_UPDATE):
                check_options(self._config)
                if inputs is None:
                    is_ours = self._loads_through_rfork
                    storage = (
                        storage_loader(load_config, settings, config)
                        if is_ours
                        else get_model_loader(load_config)
                    )
                    inputs = Inputs(storage, self._config, config, settings)
                inputs.identify(model)
                if inputs.content is None or not (inputs.checkpoint or settings.storage_format == "dummy"):
                    raise ForkError(
                        Reason.UNSUPPORTED_MODEL, "its weights come from more than one checkpoint's tensors"
                    )
                return VersionSource.stored(
                    weights_location(config), inputs.content, inputs.location, settings
                )
        except ForkError as error:
            return error.detached()
