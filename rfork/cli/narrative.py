"""One load's report, told for a person."""

from rfork.cli.terminal import draw, format_time, say, table
from rfork.errors import Reason
from rfork.report import Attempt, CacheOutcome, Report
from rfork.util.log import format_bytes

_PHASES_OF_FORKING = ("discover", "hash", "wait", "manifest", "prepare", "transfer", "checkpoint")
_CACHE_SOURCES = {"peer": "hit, from a peer", "local": "hit, on this host", "origin": "miss", "off": "off"}


def narrate(report: Report, origin: str) -> None:
    """Print what happened in one load. `origin` says where its report came from."""
    say(f"{report.model} rank {report.rank} on {report.host or 'an unknown host'}: {_outcome(report)}")
    _entry("report", f"{origin}, of a load begun at {format_time(report.started_at)}")
    if report.occasion != "start":
        _entry("occasion", {"wake": "waking from a sleep", "reload": "`reload_weights`"}[report.occasion])
    if report.model_version:
        _entry("version", report.model_version)
    if report.reason is not None:
        _entry("why", f"{report.reason}: {report.detail}")
        _entry("remedy", report.remedy or _remedy(report.reason))
    elif report.detail:
        _entry("why", report.detail)
    _show_nearest(report.attempts)
    for url, count in report.seeds.items():
        _entry("read", f"{format_bytes(count)} from {url}")
    if report.storage_bytes:
        _entry("read", f"{format_bytes(report.storage_bytes)} from storage")
    if not report.verified:
        _entry("warning", "the seed had no digests, so these bytes were not verified")
    _show_time(report)
    if report.retained_bytes:
        _entry("retained", f"{format_bytes(report.retained_bytes)} of host memory, in order to seed")
    if report.not_seeding:
        _entry("not seeding", f"{report.not_seeding.reason}: {report.not_seeding.detail}")
        _entry("remedy", report.not_seeding.remedy or _remedy(report.not_seeding.reason))
    _show_attempts(report)
    _show_start(report)


def compare(reports: list[Report]) -> None:
    """Print the timelines of several starts side by side, and then each one's sources."""
    numbered = [(f"{n}: {report.host} rank {report.rank}", report) for n, report in enumerate(reports, 1)]
    draw([(title, report.timeline) for title, report in numbered if report.timeline])
    for title, report in numbered:
        say()
        say(f"{title}, {report.model}: {_outcome(report)}")
        _show_caches_and_savings(report)


def _entry(label: str, text: str) -> None:
    say(f"  {label:<13}{text}")


def _outcome(report: Report) -> str:
    if report.unfinished:
        return f"UNFINISHED, last heard of after {report.seconds:.1f} s, in phase {report.unfinished}"
    if report.failed:
        return f"FAILED after {report.seconds:.1f} s"
    if report.source == "storage":
        return f"read storage in {report.seconds:.1f} s"
    return (
        f"forked {format_bytes(report.bytes)} in {report.seconds:.1f} s "
        f"({report.transport}{f' over {report.path}' if report.path else ''}, {report.layout} layout)"
    )


def _remedy(code: str) -> str:
    try:
        return Reason(code).remedy
    except ValueError:
        return "This rfork does not know the code: use the release that wrote the report."


def _show_nearest(attempts: list[Attempt]) -> None:
    if mismatches := [a for a in attempts if a.differences and a.reason != Reason.NO_SEED]:
        nearest = min(mismatches, key=lambda attempt: len(attempt.differences))
        _entry("nearest seed", f"{nearest.source}, which differs in:")
        _show_differences(nearest)


def _show_differences(attempt: Attempt) -> None:
    rows = [
        (name, *("(not set)" if value is None else value for value in values))
        for name, values in attempt.differences.items()
    ]
    table(("FIELD", "THIS REPLICA", "THAT SEED"), rows, indent=" " * 15)


def _show_time(report: Report) -> None:
    if report.phases:
        _entry("time", ", ".join(f"{name} {seconds:.2f} s" for name, seconds in report.phases.items()))
    if report.source == "storage":
        # Sources are asked at once, so their own times overlap, and their sum would overstate it.
        in_vain = sum(report.phases.get(name, 0) for name in _PHASES_OF_FORKING)
        _entry("time lost", f"{in_vain:.2f} s on peers, before storage was read")
    if report.wasted_bytes:
        _entry("wasted", f"{format_bytes(report.wasted_bytes)} that failed or did not verify")


def _show_attempts(report: Report) -> None:
    advised = {report.reason, Reason.NO_SEED}
    # Near misses come first, and among them the nearest.
    for attempt in sorted(
        report.attempts, key=lambda a: (a.reason == Reason.NO_SEED, not a.differences, len(a.differences))
    ):
        _entry("passed over", f"{attempt.source} after {attempt.seconds:.2f} s: {attempt.reason}")
        if attempt.reason == Reason.NO_SEED or not attempt.differences:
            _entry("", attempt.detail)
        if attempt.differences:
            _show_differences(attempt)
        if attempt.reason not in advised:
            advised.add(attempt.reason)
            _entry("", f"Remedy: {attempt.remedy or _remedy(attempt.reason)}")


def _show_start(report: Report) -> None:
    if report.timeline:
        _entry("start", f"from {format_time(report.timeline.started_at)}")
        draw([("TIME", report.timeline)], indent=" " * 15)
    _show_caches_and_savings(report)


def _show_caches_and_savings(report: Report) -> None:
    for name, outcome in report.caches.items():
        _entry("cache", f"{name}: {_cache_outcome(outcome)}")
    if report.timeline is None:
        return
    if report.timeline.ready:
        count = report.timeline.graphs_compiled
        _entry("compiled", f"{count} graphs" if count > 1 else f"{count or 'no'} graph")
    for number, saving in enumerate(report.timeline.savings):
        label = "" if number else "would save"
        _entry(label, f"up to {saving.seconds:.1f} s of {saving.name}. {saving.advice}")


def _cache_outcome(outcome: CacheOutcome) -> str:
    facts = [_CACHE_SOURCES[outcome.source]]
    if outcome.source == "peer":
        facts.append(f"{format_bytes(outcome.bytes)} in {outcome.seconds:.1f} s")
    facts += [f"{count} of {cache}" for cache, count in outcome.entries.items()]
    why = ": ".join(filter(None, (outcome.reason, outcome.detail)))
    return ", ".join(facts) + (why and f" ({why})")
