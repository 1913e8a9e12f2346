"""What the front end tells its workers, which hold the reports and offer the files."""

from collections import Counter
from typing import TYPE_CHECKING, Self

from pydantic import BaseModel

from rfork.report import CacheOutcome

if TYPE_CHECKING:
    from vllm.config import LoadConfig

# In the loader's extra config, which reaches workers on any host and is no part of vLLM's cache keys.
SUMMARY_KEY = "_front_end"

_WORST_FIRST = ("off", "origin", "peer", "local")


class Summary(BaseModel):
    """A summary is what one front end tells its workers of the files that it needed."""

    commits: list[tuple[str, str, str]] = []
    """Each repository that was needed, with its revision and the commit that this meant."""
    model_infos: dict[str, str] = {}
    """The name of each file that was needed, and vLLM's hash of the module that it describes."""
    outcomes: dict[str, CacheOutcome] = {}
    is_offline: bool = False
    """Whether the user has set HF_HUB_OFFLINE."""
    is_hub_down: bool = False

    @classmethod
    def of(cls, load_config: "LoadConfig") -> Self:
        """Return the summary in a load config, or an empty one if no front end made that."""
        return cls.model_validate_json((load_config.model_loader_extra_config or {}).get(SUMMARY_KEY, "{}"))

    def attach(self, load_config: "LoadConfig") -> None:
        """Put the summary into a load config, and leave the caller's own dictionary as it is."""
        given = load_config.model_loader_extra_config or {}
        load_config.model_loader_extra_config = {**given, SUMMARY_KEY: self.model_dump_json()}


def combined(outcomes: list[CacheOutcome]) -> CacheOutcome:
    """Return the source of the one that cost most, and the amounts of all."""
    worst = min(outcomes, key=lambda outcome: _WORST_FIRST.index(outcome.source))
    amounts = {
        "seconds": sum(outcome.seconds for outcome in outcomes),
        "bytes": sum(outcome.bytes for outcome in outcomes),
        "seeds": dict(sum((Counter(outcome.seeds) for outcome in outcomes), Counter[str]())),
        "entries": dict(sum((Counter(outcome.entries) for outcome in outcomes), Counter[str]())),
    }
    return worst.model_copy(update=amounts)
