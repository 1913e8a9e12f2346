"""The exception tree, and the stable reason codes with their remedies.

RforkError
    SettingsError   a misconfiguration: the start stops
    ForkError       an outage or a refusal: the next source is tried
        LocalError  this process failed, so no other source would do better
"""

from collections.abc import Mapping
from enum import StrEnum

from pydantic import ValidationError


class Reason(StrEnum):
    """`Reason` says why a source was passed over, or why a replica does not seed."""

    NO_SEED = "no_seed"
    DISCOVERY_FAILED = "discovery_failed"
    UNREACHABLE = "unreachable"
    STALLED = "stalled"
    UNAUTHORIZED = "unauthorized"
    BAD_RESPONSE = "bad_response"
    BAD_MANIFEST = "bad_manifest"
    IDENTITY_MISMATCH = "identity_mismatch"
    TENSOR_MISMATCH = "tensor_mismatch"
    DIGEST_MISMATCH = "digest_mismatch"
    UNVERIFIED_SEED = "unverified_seed"
    WITHDRAWN = "withdrawn"
    TRANSFER_FAILED = "transfer_failed"
    TRANSPORT_UNAVAILABLE = "transport_unavailable"
    INCOMPLETE = "incomplete"
    WAIT_TIMEOUT = "wait_timeout"
    RANK_FAILED = "rank_failed"
    NO_IDENTITY = "no_identity"
    UNSUPPORTED_MODEL = "unsupported_model"
    UNSUPPORTED_VLLM = "unsupported_vllm"
    UNSUPPORTED_SGLANG = "unsupported_sglang"
    NOT_RETAINED = "not_retained"
    WEIGHTS_CHANGED = "weights_changed"
    OUT_OF_MEMORY = "out_of_memory"
    CANNOT_LISTEN = "cannot_listen"
    OUT_OF_DESCRIPTORS = "out_of_descriptors"
    SEEDING_FAILED = "seeding_failed"
    NO_CACHE_KEY = "no_cache_key"
    BAD_SIGNATURE = "bad_signature"
    CANNOT_INSTALL = "cannot_install"
    STORAGE_FAILED = "storage_failed"
    STORAGE_CHANGED = "storage_changed"
    NOT_FILLED = "not_filled"
    NO_VERSION = "no_version"
    VERSION_MISMATCH = "version_mismatch"
    CANNOT_UPDATE = "cannot_update"
    SUPERSEDED = "superseded"
    APPLY_FAILED = "apply_failed"

    @property
    def remedy(self) -> str:
        """Return what an operator can usually do about it. An error may know better."""
        return _REMEDIES[self]


_REMEDIES = {
    Reason.NO_SEED: "Expected for the first replica. Otherwise check `seeds` or `planner`, and `rfork status`.",
    Reason.DISCOVERY_FAILED: "Check what is named: the planner, the DNS name, or the folder of local seeds.",
    Reason.UNREACHABLE: "Check that the seed is running, and its address, port and network policy.",
    Reason.STALLED: "Check the seed and the network, or raise `stall_timeout`.",
    Reason.UNAUTHORIZED: "Give both sides the same token, in `token_file` or RFORK_TOKEN.",
    Reason.BAD_RESPONSE: "Check that the address is an rfork seed, and that both sides use TLS or neither does.",
    Reason.BAD_MANIFEST: "Run the same rfork release on both sides, and restart the seed.",
    Reason.IDENTITY_MISMATCH: "If the two are meant to share weights, make each field named equal.",
    Reason.TENSOR_MISMATCH: "Build the model the same way on both sides.",
    Reason.DIGEST_MISMATCH: "Restart the seed: its memory changed, or the path to it damages data.",
    Reason.UNVERIFIED_SEED: "Run rfork on the seed, or pass allow_unverified=True to rfork.fork.",
    Reason.WITHDRAWN: "None needed: the seed stopped, slept or changed its weights.",
    Reason.TRANSFER_FAILED: "Check the seed's log, and that the transport's ports are open (`rfork doctor`).",
    Reason.TRANSPORT_UNAVAILABLE: "Run `rfork doctor` on both sides, or set transport=stream.",
    Reason.INCOMPLETE: "None needed: every complete seed went away, so one replica reads storage.",
    Reason.WAIT_TIMEOUT: (
        "See that peer's log. If it is only slow or busy, raise `wait_timeout`, or its `max_readers` or `max_rate`."
    ),
    Reason.RANK_FAILED: "See the report of the rank named: an instance's ranks fall back together.",
    Reason.NO_IDENTITY: "Give the replica its weight files, or set the same `weights_version` on both sides.",
    Reason.UNSUPPORTED_MODEL: "Keep the checkpoint in `rfork-seed MODEL`, which feeds the engine's own loading code.",
    Reason.UNSUPPORTED_VLLM: "Use a vLLM version that this rfork lists as tested, with vLLM's own worker.",
    Reason.UNSUPPORTED_SGLANG: "Use an SGLang version that this rfork lists as tested.",
    Reason.NOT_RETAINED: "Give the container more memory, or run `rfork-seed MODEL`.",
    Reason.WEIGHTS_CHANGED: (
        "None needed to go on serving, and a restart would load MODEL again. For a seed of new weights, "
        "start a replica or `rfork-seed` from a checkpoint that holds them."
    ),
    Reason.OUT_OF_MEMORY: "Free memory on the replica.",
    Reason.CANNOT_LISTEN: "Set `host` to an address of this machine, and `listen_port` to a free range.",
    Reason.OUT_OF_DESCRIPTORS: "Raise the process's limit on open files (`ulimit -n`).",
    Reason.SEEDING_FAILED: "Check the process's limits on threads and memory. The log has the traceback.",
    Reason.NO_CACHE_KEY: "To fork caches, give all replicas the same `cache_key_file` or RFORK_CACHE_KEY.",
    Reason.BAD_SIGNATURE: "Find out who runs that seed: it offers files that no holder of the cache key signed.",
    Reason.CANNOT_INSTALL: "Make that folder writable and give it room, or move it, as with VLLM_CACHE_ROOT.",
    Reason.STORAGE_FAILED: "Check the volume, the hub or the object store, and the credentials for it.",
    Reason.STORAGE_CHANGED: "Start again once the checkpoint is whole and nothing writes to it.",
    Reason.NOT_FILLED: "Fill the whole state dict: a module that was built on the meta device has no values.",
    Reason.NO_VERSION: "Keep `rfork.publish` open until the update has ended, where the replicas can find it.",
    Reason.VERSION_MISMATCH: "Mend the tensors or keys named, or start a new replica on that version.",
    Reason.CANNOT_UPDATE: "Mend what is named and update again, or start a new replica on that version.",
    Reason.SUPERSEDED: "None needed: a later update has taken over.",
    Reason.APPLY_FAILED: "See the replica's log, and start a new replica on that version.",
}

# Field name to (this side's value, the seed's value).
Differences = Mapping[str, tuple[str | None, str | None]]


class RforkError(Exception):
    """`RforkError` is the base of every error that rfork raises on purpose."""


class SettingsError(RforkError, ValueError):
    """A setting is unknown, malformed or unsafe."""


class ForkError(RforkError):
    """This error means that weights could not be read from a peer, or could not be offered to one."""

    def __init__(self, reason: Reason, detail: str, differences: Differences | None = None) -> None:
        super().__init__(reason, detail)
        self.reason = reason
        self.detail = detail
        self.differences = dict(differences or {})
        self.remedy = _REMEDIES.get(reason, "")

    def with_remedy(self, remedy: str) -> "ForkError":
        """Return a copy, for a case in which the reason's usual remedy would not help."""
        error = ForkError(self.reason, self.detail, self.differences)
        error.remedy = remedy
        return error

    def reworded(self, detail: str) -> "ForkError":
        """Return a copy that says more."""
        return ForkError(self.reason, detail, self.differences).with_remedy(self.remedy)

    def detached(self) -> "ForkError":
        """Return a copy without the traceback, whose frames would keep a discarded model's memory alive."""
        return self.with_remedy(self.remedy)

    def __str__(self) -> str:
        return f"{self.reason}: {printable(self.detail).rstrip('.')}. {self.remedy}"


class LocalError(ForkError):
    """This process could not work on its own memory. No seed and no transport is to blame."""


def printable(text: str, limit: int = 1000) -> str:
    """Make a peer's or a user's text safe for one line of a log or a terminal."""
    shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text[:limit])
    return shown + "..." if len(text) > limit else shown


def first_problem(error: ValidationError) -> str:
    """Name the first bad field without echoing its value, which may be huge or secret."""
    problem = error.errors(include_input=False)[0]
    place = ".".join(printable(str(part), 100) for part in problem["loc"])
    message = problem["msg"].removeprefix("Value error, ")
    return printable(f"{place}: {message}" if place else message, 400)
