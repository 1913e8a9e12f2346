"""Why peers did not supply a payload: the failures of one load, and the offers that did not match."""

import threading
from dataclasses import dataclass

from rfork.errors import Differences, ForkError, Reason
from rfork.protocol.identity import ContentNames, Identity, mismatch
from rfork.protocol.messages import FILES, Offer
from rfork.report.journal import Journal

_TO_A_MODEL = ("name", "architecture", "role")
_TO_A_RANK = {"tp_rank", "pp_rank", "dp_rank", "pcp_rank"}
_OF_A_SHARD = {"structure", "attributes", "code", "seed"}
_TO_A_VERSION = ("content", "weights_version")
_OTHER_FILES = (
    "None needed if the checkpoint was replaced on purpose. Otherwise one side has the wrong files."
)
_MAX_FAILURES = 64
# Being told that there is nothing for us explains less than a transfer that broke.
_LEAST_TELLING = (Reason.NO_SEED, Reason.IDENTITY_MISMATCH, Reason.DISCOVERY_FAILED, Reason.UNREACHABLE)
_NO_SEED = "no seed offers these weights"


class Failures:
    """This class collects the peers that one load has passed over, and picks the failure to raise or report."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._errors: dict[tuple[str, Reason], ForkError] = {}
        self._lock = threading.Lock()

    def add(self, source: str, error: ForkError, seconds: float = 0) -> None:
        """Record a source that was of no use, once for each reason. Any thread may call this."""
        with self._lock:
            is_crowded = len(self._errors) >= _MAX_FAILURES and error.reason in _LEAST_TELLING
            if is_crowded or (source, error.reason) in self._errors:
                return
            self._errors[source, error.reason] = error.detached()
        self._journal.passed_over(source, error, seconds)

    def main(self) -> ForkError:
        """Return the failure that best explains why no peer supplied the payload."""
        with self._lock:
            failures = [(source, error) for (source, _), error in self._errors.items()]
        if not failures:
            return ForkError(Reason.NO_SEED, _NO_SEED)
        source, error = max(failures, key=lambda failure: _weight(failure[1]))
        detail = f"{source}: {error.detail}"
        return error.reworded(f"{_NO_SEED}; {detail}" if error.reason is Reason.NO_SEED else detail)


def _weight(error: ForkError) -> tuple[int, int]:
    if error.reason not in _LEAST_TELLING:
        return len(_LEAST_TELLING) + (error.reason is Reason.WAIT_TIMEOUT), 0
    if error.reason is Reason.NO_SEED:
        return 0, bool(error.differences)  # Among seeds of other things, the nearest is recorded first.
    return _LEAST_TELLING.index(error.reason), -len(error.differences)


@dataclass(frozen=True)
class Seeker:
    """`Seeker` holds what a load knows of the weights that it wants."""

    model: str
    names: ContentNames
    has_origin: bool
    """If not, it cannot be a version's first load, and a seed of another version explains its failure."""

    def why_not(self, identity: Identity, offer: Offer, differences: Differences) -> ForkError:
        """Return why an offer is of no use.

        It is `identity_mismatch` for the same weights built otherwise, or for other weights that claim to be these.
        """

        def no_seed(what: str, *fields: str) -> ForkError:
            telling = {field: differences[field] for field in fields if field in differences}
            return ForkError(Reason.NO_SEED, f"it offers {what}", telling)

        ours, theirs = identity.traits.get("layout"), offer.identity.traits.get("layout")
        if ours == FILES:
            return mismatch(differences)
        if ours != theirs and {ours, theirs} != {"loaded", "processed"}:
            return no_seed(f"{offer.model} in the {offer.layout} layout", "layout")
        # A field that one side lacks shows another release, not another model.
        if any(all(differences.get(field, (None,))) for field in _TO_A_MODEL):
            return no_seed(f"another model, {offer.model}", *_TO_A_MODEL)
        if len(differences) > 1 and self._looks_alike(offer.content_names):
            # No hash was taken, since it would not have helped, so the other fields are the known cause.
            differences = {field: values for field, values in differences.items() if field != "content"}
        if "content" in differences and offer.model != self.model:
            return no_seed(f"other weights, {offer.model}", *_TO_A_VERSION)
        if self.has_origin and self._is_another_version(offer, differences):
            return no_seed(f"another version, {offer.model_version}", *_TO_A_VERSION)
        if (ranks := differences.keys() & _TO_A_RANK) and differences.keys() <= ranks | _OF_A_SHARD:
            return no_seed("another rank's part of these weights", *sorted(ranks))
        error = mismatch(differences)
        return error.with_remedy(_OTHER_FILES) if differences.keys() == {"content"} else error

    def _looks_alike(self, theirs: ContentNames) -> bool:
        ours = self.names
        return (
            ours.samples is not None and ours.samples == theirs.samples and not ours.proves_different(theirs)
        )

    def _is_another_version(self, offer: Offer, differences: Differences) -> bool:
        """By its own account. One checkpoint under two labels is not."""
        commits = self.names.commit, offer.content_names.commit
        is_labelled = "weights_version" in differences
        if offer.layout == "module":
            return is_labelled and all(differences["weights_version"])
        return "content" in differences and (is_labelled or (all(commits) and len(set(commits)) > 1))
