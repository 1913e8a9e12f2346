"""One worker's part in updates. `worker_hooks.py` runs its context managers around the worker's methods."""

import copy
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from vllm import distributed
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.model_loader import get_model_loader

from rfork.errors import ForkError, Reason, printable
from rfork.loading.seeding import Seeding
from rfork.log import logger
from rfork.protocol.updates import Progress
from rfork.ranks import Ranks
from rfork.settings import Settings
from rfork.updates.replica import Replica
from rfork.updates.source import Source, as_fork_error
from rfork.updates.updater import Broken, Updater
from rfork.vllm import LOAD_FORMAT
from rfork.vllm.built_model import check_weights_stay_put
from rfork.vllm.inputs import Inputs
from rfork.vllm.ranks import VllmRanks
from rfork.vllm.storage import settings_of, storage_loader, weights_location
from rfork.vllm.updates import takes_orders, uses_backend
from rfork.vllm.updates.engine_loop import EngineLink, Outcome, Step
from rfork.vllm.updates.model import VllmModel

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
        self.updater: Updater
        self._worker = worker
        self._config: VllmConfig = worker.vllm_config
        self._seeding = seeding
        self._replica = Replica()
        load_config = self._config.load_config
        self._loads_through_rfork = load_config.load_format == LOAD_FORMAT
        self._settings = (
            settings_of(load_config)
            if self._loads_through_rfork
            else Settings.resolve({"storage_format": load_config.load_format})
        )
        if takes_orders(self._config):
            seeding.more_routes = self._replica.add_routes
        if self._config.model_config.is_moe and self._config.parallel_config.data_parallel_size > 1:
            self._replica.obstacle = (
                "its experts span data-parallel engines: use the weight-transfer back end"
            )

    @contextmanager
    def load(self, *_: object, **__: object) -> Iterator[None]:
        """Once the model is there, note which checkpoint it runs."""
        yield
        loading_ranks, ranks = VllmRanks(draft=False), EngineRanks()
        port_slot = loading_ranks.port_slot(self._config.parallel_config)
        node = self._seeding.join(self._settings, port_slot, loading_ranks)
        model = VllmModel(self._worker, self._seeding, ranks)
        start = self._source_of(
            self._config.model_config, Inputs.of_loaded.get(self._worker.get_model()), model
        )
        start = ranks.agree_on_failure("updates", start if isinstance(start, ForkError) else None) or start
        self._replica.updater = self.updater = Updater(node, ranks, model, start)
        if isinstance(start, ForkError):
            logger.warning("rfork: this replica cannot be updated: %s", printable(start.detail))
        elif self._settings.storage_format == "dummy":
            self.updater.replaced(None)
        if node.seeder is None and takes_orders(self._config):
            logger.warning("rfork: `rfork update` cannot reach this replica: %s", node.cannot_seed)
        if uses_backend(self._config):
            self._worker.weight_transfer_engine.updater = self.updater

    @contextmanager
    def warm_up(self, *_: object, **__: object) -> Iterator[None]:
        """Hold the checkpoint afterwards, so that the start is no slower for it."""
        yield
        self.updater.hold()

    @contextmanager
    def reload(
        self, weights_iterator: object = None, weights_path: str | None = None, *_: object, **__: object
    ) -> Iterator[None]:
        """After vLLM's own reload from storage, seed that checkpoint. Its files are noted before vLLM reads them."""
        config = copy.copy(self._config.model_config)
        if weights_path is not None:
            config.model, config.model_weights, config.revision = weights_path, "", None
        source = self._source_of(config, None, None, labelled=False) if weights_iterator is None else None
        self._forget()
        yield
        if isinstance(source, Source):
            self.updater.replaced(source)

    @contextmanager
    def change(self, *_: object, **__: object) -> Iterator[None]:
        """Nobody can name the weights afterwards."""
        self._forget()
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
            self._forget()
        yield

    @contextmanager
    def discard(self, tags: Collection[str] | None = None, *_: object, **__: object) -> Iterator[None]:
        """Nor do those that are discarded."""
        if tags is None or "weights" in tags:
            self._forget()
        yield

    @contextmanager
    def stop(self, *_: object, **__: object) -> Iterator[None]:
        """Under another load format, nothing else leaves the swarm."""
        yield
        self._seeding.close()

    def call(self, link: tuple[str, str] | None = None, step: str | None = None) -> str | None:
        """What the engine's loop calls: first with the `link` to it, and then with each `step` of an update."""
        if step is not None:
            return self._take(Step.model_validate_json(step)).model_dump_json()
        if link and self.updater.leads:
            try:
                self._replica.engine = EngineLink(*link)
            except OSError:
                self._replica.obstacle = "its first rank runs on another host than its engine"
        return None

    def _take(self, step: Step) -> Outcome:
        if step.name == "stage":
            return Outcome(ranks=[self.updater.stage(step.order)])
        if step.name == "cancel":
            self.updater.cancel(step.order)
            return Outcome(ranks=[Progress()])
        if getattr(self._worker, "_weight_update_active", False):
            busy = ForkError(Reason.CANNOT_UPDATE, "one of vLLM's own weight updates is under way")
            return Outcome(ranks=[Progress().failed(busy)])
        try:
            return Outcome(ranks=[self.updater.apply(step.order, paused=step.pauses)])
        except Broken as error:
            return Outcome(ranks=[Progress().failed(error)], is_broken=True)

    def _forget(self) -> None:
        self._seeding.forget_weights()
        self.updater.replaced(None)

    def _source_of(
        self, config: ModelConfig, inputs: Inputs | None, model: VllmModel | None, *, labelled: bool = True
    ) -> Source | ForkError:
        """`labelled`: whether `weights_version` names these weights, as it does only those of the start."""
        settings = self._settings if labelled else self._settings.model_copy(update={"weights_version": None})
        load_config = self._config.load_config
        try:
            with as_fork_error(Reason.CANNOT_UPDATE):
                check_weights_stay_put(self._config)
                if model:
                    model.check_reloads_whole()
                if inputs is None:
                    is_ours = self._loads_through_rfork
                    storage = (
                        storage_loader(load_config, settings, config)
                        if is_ours
                        else get_model_loader(load_config)
                    )
                    inputs = Inputs(storage, self._config, config, settings)
                inputs.identify(self._worker.get_model())
                if inputs.content is None or not (inputs.checkpoint or settings.storage_format == "dummy"):
                    raise ForkError(
                        Reason.UNSUPPORTED_MODEL, "its weights come from more than one checkpoint's tensors"
                    )
                return Source.stored(weights_location(config), inputs.content, inputs.location, settings)
        except ForkError as error:
            return error.detached()
