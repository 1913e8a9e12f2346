"""What would make the next start shorter, from what this one spent."""

from collections.abc import Iterable, Iterator

from rfork.errors import Reason
from rfork.report import CacheOutcome, Report
from rfork.report.timeline import Saving, Timeline

_WORTH_SAYING_SECONDS = 0.5
_KEEP_A_SEED = "Keep a replica or `rfork-seed` running, so that the next replica finds them ready."
_KEEP_ONE_ALIKE = "The next replica with this model, options and hardware takes them from this one."
_NOT_ACCEPTED = "vLLM compiled although it had caches. Its log says why it did not accept them."
_TURN_ON = "Leave `caches` at `auto`, and give all replicas the same `cache_key_file` or RFORK_CACHE_KEY."


def savings_of(report: Report, timeline: Timeline, others: Iterable[Saving] = ()) -> list[Saving]:
    """The largest first."""
    found = [Saving(name=n, seconds=max(s, 0), advice=a) for n, s, a in _avoidable(report, timeline)]
    worthwhile = (saving for saving in (*found, *others) if saving.seconds >= _WORTH_SAYING_SECONDS)
    return sorted(worthwhile, key=lambda saving: -saving.seconds)


def _avoidable(report: Report, timeline: Timeline) -> Iterator[tuple[str, float, str]]:
    waited = report.phases.get("wait", 0)
    if report.source == "storage":
        yield "weights", waited + report.phases.get("storage", 0), _remedy(report.reason, report.remedy)
    else:
        yield "weights", waited, _KEEP_A_SEED

    caches = dict(report.caches)
    compiled, waited = caches.pop("compiled", None), timeline.stages.get("caches", 0)
    if compiled and (_missed(compiled) or timeline.graphs_compiled):
        yield "compilation", waited + timeline.stages.get("compilation", 0), _advice(compiled)
    elif compiled and compiled.source == "peer":
        yield "caches", waited, _KEEP_A_SEED
    for name, outcome in caches.items():
        if _missed(outcome):
            yield name, outcome.seconds, _advice(outcome)


def _missed(outcome: CacheOutcome) -> bool:
    return outcome.source in ("origin", "off")


def _advice(outcome: CacheOutcome) -> str:
    if not _missed(outcome):
        return _NOT_ACCEPTED
    if outcome.reason == Reason.IDENTITY_MISMATCH:
        return _KEEP_ONE_ALIKE
    return _TURN_ON if outcome.source == "off" and not outcome.reason else _remedy(outcome.reason)


def _remedy(reason: str | None, own: str = "") -> str:
    return _KEEP_A_SEED if reason in (None, Reason.NO_SEED) else own or Reason(str(reason)).remedy
