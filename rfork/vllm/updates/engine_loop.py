"""The engine's part in an update: holding new requests, letting the others end, and switching between two steps.

A replica's first rank hears of updates, but only the engine's loop can pause. So that rank sends its steps here over
a private socket, and a thread hands each to the loop. vLLM's own pause would not do: it lets a preempted request
resume on the new weights, and 0.35 turns new requests away.
"""

import os
import queue
import re
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener
from typing import Any, Literal, TypeVar

from pydantic import BaseModel

from rfork.errors import ForkError, Reason
from rfork.protocol.updates import Order, UpdateProgress
from rfork.updates.replica import InferenceEngine
from rfork.util import threads
from rfork.vllm import patching
from rfork.vllm.patches import UPDATE_METHOD
from rfork.vllm.updates import probe

_POLL_SECONDS = 0.005
_LONGEST_SWITCH_SECONDS = 3600
# For whoever ordered the update to hear why the replica stops.
_LAST_WORDS_SECONDS = 1.5
_MIXTURE = "so as not to serve a mixture of two versions"
# The id of one of the `n` samples of a request, or of one of its prompts, which come to the engine one by one.
_PART_OF_A_REQUEST = re.compile(r"(?:\d+_)?(.+?)(?:-\d{1,5})?-[0-9a-f]{8}")
# vLLM's own calls that may change the weights.
_MAY_CHANGE_WEIGHTS = ("collective_rpc", "wake_up")

_Result = TypeVar("_Result")


class UpdateStep(BaseModel):
    """`UpdateStep` says what the engine, or every rank, is to do."""

    name: Literal["stage", "try", "cancel", "apply", "keep", "undo", "open", "stop"]
    order: Order | None = None
    pauses: bool = False
    detail: str = ""
    """Why a switch is undone, or the engine stops."""

    @property
    def wait_seconds(self) -> float:
        """Return how long to wait for running requests to end."""
        return self.order.wait_seconds if self.order else 0


class Outcome(BaseModel):
    """An outcome is the result of a step, on one rank or on all."""

    ranks: list[UpdateProgress]
    is_broken: bool = False


class EngineLink(InferenceEngine):
    """`EngineLink` is the first rank's end of the socket."""

    def __init__(self, address: str, key: str) -> None:
        """Raises OSError unless the engine runs on this host."""
        self._connection = Client(address, "AF_UNIX", key.encode())
        self._lock = threading.Lock()

    def stage(self, order: Order) -> list[UpdateProgress]:
        return self._ask(UpdateStep(name="stage", order=order))

    def run_trials(self, order: Order) -> None:
        if error := self._ask(UpdateStep(name="try", order=order))[0].error:
            raise error

    def cancel(self, order: Order) -> None:
        self._ask(UpdateStep(name="cancel", order=order))

    def switch(self, order: Order, *, pauses: bool) -> UpdateProgress:
        return self._ask(UpdateStep(name="apply", order=order, pauses=pauses))[0]

    def open(self, failure: ForkError | None) -> None:
        self._ask(UpdateStep(name="stop", detail=str(failure)) if failure else UpdateStep(name="open"))

    def _ask(self, step: UpdateStep) -> list[UpdateProgress]:
        with self._lock:
            with suppress(OSError, EOFError):
                self._connection.send_bytes(step.model_dump_json().encode())
                if self._connection.poll(step.wait_seconds + 2 * _LONGEST_SWITCH_SECONDS):
                    return Outcome.model_validate_json(self._connection.recv_bytes()).ranks
            self._connection.close()  # A late answer would be taken for the next one.
        raise ForkError(Reason.CANNOT_UPDATE, "the engine has stopped")


@dataclass
class _Call:
    function: Callable[[], Any]
    result: Future[Any] = field(default_factory=Future)


class EngineLoop:
    """`EngineLoop` lets one `EngineCoreProc` take the steps of an update between its own.

    All that touches the engine runs on its own thread.
    """

    def __init__(self, engine: Any) -> None:
        """Call on that thread, before its loop begins. It returns once the replica runs its group's target."""
        from vllm.v1.engine import EngineCoreRequestType

        self._types = EngineCoreRequestType
        self._engine = engine
        self._handle = engine._handle_client_request
        patching.replace(engine, "_handle_client_request", self._intercept)
        self._held: list[tuple[Any, Any]] | None = None
        self._fatal: str | None = None
        self._version: str | None = None
        self._calls_at_start: queue.SimpleQueue[_Call] | None = queue.SimpleQueue()
        address, key = f"\0rfork-engine-{uuid.uuid4().hex}", os.urandom(32).hex()
        threads.start("engine-link", self._serve, Listener(address, "AF_UNIX", authkey=key.encode()))
        if not any(engine.collective_rpc(UPDATE_METHOD, kwargs={"link": (address, key)})):
            self._calls_at_start = None
        while self._calls_at_start:
            try:
                self._run(self._calls_at_start.get(timeout=_LONGEST_SWITCH_SECONDS))
            except queue.Empty:
                raise RuntimeError(
                    "rfork: stopping, as the group's target has not arrived in an hour"
                ) from None
        self._note_version()

    def _serve(self, listener: Listener) -> None:
        connection: Connection | None = None
        with listener:
            while connection is None:
                with suppress(AuthenticationError, EOFError, ConnectionError):
                    connection = listener.accept()
        with connection, suppress(EOFError, OSError):
            while True:
                step = UpdateStep.model_validate_json(connection.recv_bytes())
                try:
                    if step.name in ("open", "stop"):
                        outcome = self._on_loop(self._open, step)
                    else:
                        outcome = self._switch(step) if step.pauses else self._on_loop(self._on_ranks, step)
                except ForkError as error:
                    outcome = Outcome(ranks=[UpdateProgress().failed(error)])
                connection.send_bytes(outcome.model_dump_json().encode())

    def _switch(self, step: UpdateStep) -> Outcome:
        began = time.monotonic()
        while (outcome := self._on_loop(self._try_switch, step, began)) is None:
            time.sleep(_POLL_SECONDS)
        return outcome

    def _on_loop(self, function: Callable[..., _Result], *arguments: object) -> _Result:
        call = _Call(lambda: function(*arguments))
        if self._calls_at_start:
            self._calls_at_start.put(call)
        else:
            self._engine.input_queue.put_nowait((self._types.UTILITY, call))
        result: _Result = call.result.result()  # The first rank has the deadline.
        return result

    def _intercept(self, request_type: Any, request: Any) -> None:
        if isinstance(request, _Call):
            return self._run(request)
        if self._held is not None:
            if request_type == self._types.ADD and not self._has_begun(request[0].request_id):
                return self._held.append((request_type, request))
            if request_type == self._types.ABORT:  # It may be for one that is held.
                self._held.append((request_type, request))
        self._handle(request_type, request)
        if request_type == self._types.UTILITY and request[2] in _MAY_CHANGE_WEIGHTS:
            with suppress(Exception):  # The engine finds out for itself if a worker has gone.
                self._note_version()

    def _open(self, step: UpdateStep) -> Outcome:
        self._calls_at_start = None
        if step.name == "stop":
            self._fatal = f"so as not to answer without its group's target: {step.detail}"
        return Outcome(ranks=[])

    def _note_version(self) -> None:
        """vLLM attaches it to each output. A label that a trainer has set stays until the weights change."""
        if (
            version := self._engine.collective_rpc(UPDATE_METHOD, _LONGEST_SWITCH_SECONDS)[0]
        ) != self._version:
            self._version = version
            self._engine.set_weight_version(version)

    def _run(self, call: _Call) -> None:
        try:
            call.result.set_result(call.function())
        except Exception as error:  # noqa: BLE001 - vLLM raises a worker's failure as any exception
            reason = Reason.APPLY_FAILED if self._fatal else Reason.CANNOT_UPDATE
            call.result.set_exception(
                error if isinstance(error, ForkError) else ForkError(reason, repr(error))
            )
        if self._fatal:
            time.sleep(_LAST_WORDS_SECONDS)
            raise RuntimeError(f"rfork: stopping, {self._fatal}")

    def _has_begun(self, request_id: str) -> bool:
        """More input for a session, or another part of a request that is running."""
        running = self._engine.scheduler.requests
        return request_id in running or _whole_of(request_id) in map(_whole_of, running)

    def _try_switch(self, step: UpdateStep, began: float) -> Outcome | None:
        engine, self._held = self._engine, self._held or []
        # An engine that its owner has paused has no work, but may have requests that are half done.
        is_busy = engine.has_work() or any(
            request.num_computed_tokens or request.num_output_tokens
            for request in engine.scheduler.requests.values()
        )
        if is_busy and time.monotonic() - began < step.wait_seconds:
            return None
        try:
            if is_busy:
                detail = f"its running requests did not end within {step.wait_seconds:g} s"
                raise ForkError(Reason.CANNOT_UPDATE, f"{detail}: raise `wait_timeout`")
            return self._apply(step, began)
        finally:
            held, self._held = self._held, None
            for request in () if self._fatal else held:
                self._handle(*request)

    def _apply(self, step: UpdateStep, began: float) -> Outcome:
        engine, paused_at = self._engine, time.monotonic()
        if "weights" in engine.model_executor.sleeping_tags:
            raise ForkError(Reason.CANNOT_UPDATE, "its weights are asleep: wake it first")
        # First, so that a cache which cannot be dropped leaves the weights as they are.
        if not engine.reset_prefix_cache(reset_connector=True):
            raise ForkError(
                Reason.CANNOT_UPDATE, "its prefix cache, or its KV connector's, cannot be dropped"
            )
        engine.reset_encoder_cache()
        outcome = self._change(step)
        if outcome.ranks[0].state == "switching":
            outcome = self._probe(step)
        times = {"drain_seconds": paused_at - began, "pause_seconds": time.monotonic() - paused_at}
        return Outcome(ranks=[outcome.ranks[0].changed(**times)])

    def _probe(self, step: UpdateStep) -> Outcome:
        self._fatal = f"{_MIXTURE}: a rank failed or hung at a probe"
        if (problem := probe.why_unfit(self._engine)) is None:
            return self._change(UpdateStep(name="keep", order=step.order))
        self._engine.reset_prefix_cache(reset_connector=True)
        return self._change(UpdateStep(name="undo", order=step.order, detail=problem))

    def _change(self, step: UpdateStep) -> Outcome:
        with self._kv_cache_on_loan():
            self._fatal = f"{_MIXTURE}: a rank failed or hung while applying"
            outcome = self._on_ranks(step)
            self._fatal = f"{_MIXTURE}: {outcome.ranks[0].detail}" if outcome.is_broken else None
        return outcome

    def _on_ranks(self, step: UpdateStep) -> Outcome:
        answers = self._engine.collective_rpc(
            UPDATE_METHOD, _LONGEST_SWITCH_SECONDS, kwargs={"step": step.model_dump_json()}
        )
        outcomes = list(map(Outcome.model_validate_json, answers))
        if step.order and outcomes[0].ranks[0].state in ("updated", "current"):
            self._version = step.order.model
            self._engine.set_weight_version(self._version)
        return Outcome(ranks=[o.ranks[0] for o in outcomes], is_broken=any(o.is_broken for o in outcomes))

    @contextmanager
    def _kv_cache_on_loan(self) -> Iterator[None]:
        """0.35 can reload in the memory of an empty KV cache."""
        lend = getattr(self._engine, "_set_kv_cache_reclaimable", lambda _: None)
        before = getattr(self._engine, "_kv_cache_reclaimable", False)
        lend(True)
        try:
            yield
        finally:
            lend(before)


def _whole_of(request_id: str) -> str:
    return found[1] if (found := _PART_OF_A_REQUEST.fullmatch(request_id)) else request_id
