"""One worker's part in updates."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, cast

from fastapi import FastAPI
from torch import nn
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.model_loader import get_model_loader

from rfork.discovery.peers import PeerTable
from rfork.engine.agent import Instead, LiveUpdates, WorkerAgent
from rfork.engine.built_model import BuiltModel
from rfork.engine.inputs import Inputs
from rfork.errors import ForkError, Reason, printable
from rfork.protocol.groups import Target
from rfork.protocol.identity import digest_of
from rfork.protocol.updates import Order, UpdateProgress
from rfork.settings import Settings
from rfork.swarm.offering.seeder import Seeder
from rfork.updates.model import Broken
from rfork.updates.replica import Replica
from rfork.updates.routes import add_routes
from rfork.updates.source import VersionSource, as_fork_error
from rfork.updates.updater import UNKNOWN, Updater
from rfork.updates.version import NamedTensors
from rfork.util.log import logger
from rfork.vllm import LOAD_FORMAT
from rfork.vllm.configuration import VllmConfiguration
from rfork.vllm.ranks import EngineRanks, loading_ranks
from rfork.vllm.reloader import point_at
from rfork.vllm.storage import settings_of, storage_loader, weights_location
from rfork.vllm.storage_loader import VllmStorage
from rfork.vllm.updates import takes_orders, uses_backend
from rfork.vllm.updates.engine_loop import EngineLink, Outcome, UpdateStep
from rfork.vllm.updates.model import VllmModel
from rfork.vllm.updates.obstacles import check_options

_NEW_GROUP = (
    "Bring that version back. Or start a new group, on another checkpoint or with another `weights_version`."
)


class WorkerUpdates(LiveUpdates):
    """This class updates a worker that has `updates`, or that has rfork as its weight-transfer backend under any load
    format.
    """

    is_enabled = True

    def __init__(self, worker: Any, agent: WorkerAgent) -> None:
        self._updater: Updater | None = None
        """None until the model is built. A worker that elastic EP adds loads in a way of its own, and has none."""
        self._replica: Replica | None = None
        self._worker = worker
        self._config: VllmConfig = worker.vllm_config
        self._agent = agent
        load_config = self._config.load_config
        self._loads_through_rfork = load_config.load_format == LOAD_FORMAT
        self._settings = (
            settings_of(load_config)
            if self._loads_through_rfork
            else Settings.resolve({"storage_format": load_config.load_format})
        )

    def add_routes(self, app: FastAPI, seeder: Seeder) -> None:
        if takes_orders(self._config):
            add_routes(app, lambda: self._replica)

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Load the group's target if it has one, note which checkpoint the model runs, and try a reload out."""
        self._model, self._ranks = VllmModel(self._worker, self._agent, self._settings), EngineRanks()
        self._updater = None
        yield
        model = self._worker.get_model()
        inputs = loaded.inputs if (loaded := self._agent.find(model)) else None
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

    def after_warm_up(self) -> None:
        """Bring the checkpoint into host memory only now, so that the start is no slower for it."""
        if self._updater:
            self._updater.hold()

    @contextmanager
    def reloading(self, tensors: object, path: str | None) -> Iterator[Instead]:
        """Seed the checkpoint that vLLM's own reload reads from storage. Its files are noted before vLLM reads them.

        With no argument, a replica that was updated reloads that version instead.
        """
        updater = self._updater
        if updater is None or (updater.was_updated and tensors is path is None):
            yield updater.reload if updater else None
            return
        point_at(config := copy.copy(self._config.model_config), path)
        model = self._worker.get_model()
        source = self._source_of(config, None, model, labelled=False) if tensors is None else None
        self.weights_replaced()
        yield None
        if isinstance(source, VersionSource):
            updater.replaced(source)

    @property
    def load_version(self) -> Callable[[], None] | None:
        return self._updater.reload if self._updater and self._updater.was_updated else None

    def before_transfer(self) -> None:
        """Forget which version runs, unless rfork's own backend sends the next one and so can name it."""
        self._agent.forget_weights()
        if not uses_backend(self._config):
            self.weights_replaced()

    def weights_replaced(self) -> None:
        self._agent.forget_weights()
        if self._updater:
            self._updater.replaced(None)

    def weights_blanked(self) -> None:
        self._agent.forget_weights()
        if self._updater:
            self._updater.blanked()

    def stop(self) -> None:
        if self._replica:
            self._replica.close()

    def call(self, link: tuple[str, str] | None = None, step: str | None = None) -> str | None:
        """Answer the engine's loop, which gives the `link` to it or a `step` of an update, or else asks for the
        version.

        The rank that takes the link gives an answer, and then has to open the engine.
        """
        if (updater := self._updater) is None:
            return None if link else UNKNOWN
        if step is not None:
            try:
                return Outcome(
                    ranks=[self._take(updater, UpdateStep.model_validate_json(step))]
                ).model_dump_json()
            except ForkError as error:
                return Outcome(
                    ranks=[UpdateProgress().failed(error)], is_broken=isinstance(error, Broken)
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

    def _take(self, updater: Updater, step: UpdateStep) -> UpdateProgress:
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
        return UpdateProgress()

    def _open(self, model: nn.Module, inputs: Inputs | None) -> Updater:
        config = self._config
        node = self._agent.join(self._settings, loading_ranks(config.parallel_config, is_draft=False))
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

    def load_target(self, built: BuiltModel) -> bool:
        """Load the group's target in place of the checkpoint, if there is one.

        It raises ForkError if that cannot be had.
        """
        if not takes_orders(self._config):
            return False
        built.build()
        # vLLM has built a head for a copy that the target may lack, so the switch is left to the engine's start.
        if self._config.model_config.word_embeddings_untied_by_checkpoint:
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
        traits = loaded.traits if (loaded := self._agent.find(self._worker.get_model())) else None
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
                    inputs = Inputs(
                        VllmConfiguration(self._config, config, "", settings),
                        VllmStorage(storage, self._config, config, settings),
                        settings,
                    )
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
