"""Fork model weights out of the memory of running replicas."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rfork.api import Seed, fork, load, publish, read_checkpoint, rollback, serve, update
    from rfork.errors import ForkError, Reason, RforkError, SettingsError
    from rfork.report import Report
    from rfork.settings import Settings
    from rfork.updates.publishing import PublishedVersion
    from rfork.updates.rollout import UpdateResult

__all__ = [
    "ForkError",
    "PublishedVersion",
    "Reason",
    "Report",
    "RforkError",
    "Seed",
    "Settings",
    "SettingsError",
    "UpdateResult",
    "fork",
    "load",
    "publish",
    "read_checkpoint",
    "rollback",
    "serve",
    "update",
]

# vLLM imports this package in every process, and the commands need no torch: import on first use.
_MODULES = ("errors", "report", "settings", "api")


def __getattr__(name: str) -> Any:
    for module in map(import_module, (f"rfork.{home}" for home in _MODULES if name in __all__)):
        if name in vars(module):
            return getattr(module, name)
    raise AttributeError(f"module 'rfork' has no attribute {name!r}")
