"""A census as tables: the models, their caches, who is loading, the seeds and the recent loads."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from rich.console import RenderableType

from rfork.cli.census import Census, SeedState
from rfork.cli.terminal import BAD, BUSY, GOOD, bar, format_time, grid, sentence, styled
from rfork.errors import Reason
from rfork.protocol.messages import Offer, Status
from rfork.report import Report
from rfork.report.progress import Loading
from rfork.util.log import format_bytes

Section = list[RenderableType]
WARMING_UP = "warming up"

_KEY_DIGITS = 12  # As in the metrics' `key` label.


def joined(*sections: Section) -> Section:
    """Join the parts of an output, with an empty line between each two."""
    return [part for section in sections if section for part in (sentence(), *section)][1:]


def models(census: Census) -> Section:
    """Return one row for each pool of seeds that hold the same weights."""
    pools: dict[tuple[object, ...], list[Offer]] = defaultdict(list)
    offers = [offer for seed in census.seeds.values() for offer in seed.status.offers]
    for offer in sorted(offers, key=_name):
        pools[*_name(offer), offer.layout, format_bytes(offer.bytes)].append(offer)
    return _section(
        ("MODEL", "RANK", "KEY", "LAYOUT", "SIZE", "SEEDS", "LOADING", "READERS", "VERSION"),
        (
            (
                *pool,
                sum(offer.complete for offer in members),
                sum(not offer.complete for offer in members),
                sum(offer.readers for offer in members),
                _listed(offer.model_version for offer in members),
            )
            for pool, members in pools.items()
        ),
    )


def caches(census: Census) -> Section:
    """Return one row for each set of files, with the models of the replicas that offer it."""
    sets: dict[tuple[str, str], list[tuple[Offer, Status]]] = defaultdict(list)
    for seed in census.seeds.values():
        for offer in seed.status.file_offers:
            if offer.complete:
                sets[offer.model, f"{offer.identity.key} {offer.identity.content}"].append(
                    (offer, seed.status)
                )
    return _section(
        ("CACHE", "RANK", "SIZE", "SEEDS", "WARM SEEDS", "USED BY"),
        (
            (
                name,
                holders[0][0].rank,
                format_bytes(max(offer.bytes for offer, _ in holders)),
                len({status.url for _, status in holders}),
                len({status.url for _, status in holders if status.takes_models}),
                _listed(
                    o.model for _, status in holders if not status.takes_models for o in status.offers[:1]
                ),
            )
            for (name, _), holders in sorted(sets.items())
        ),
    )


def starts_of(seed: SeedState) -> list[Loading]:
    """Return the seed's loads, or else the start of a vLLM worker that has its weights and is not yet warm."""
    return seed.status.loads or [
        Loading.model_construct(model=r.model, rank=r.rank, phase=WARMING_UP, seconds=0)
        for r in seed.reports[:1]
        if r.timeline and not (r.timeline.ready or r.failed)
    ]


def loading(census: Census) -> Section:
    """Return one row for each rank that is starting."""
    return _section(
        ("LOADING ON", "SEED", "MODEL", "RANK", "PHASE", "SECONDS", "PROGRESS", ""),
        (
            (
                seed.status.host or "-",
                url,
                load.model,
                load.rank,
                styled(load.phase, BUSY),
                "-" if load.phase == WARMING_UP else f"{load.seconds:.0f}",
                *_progress(load),
            )
            for url, seed in sorted(census.seeds.items())
            for load in starts_of(seed)
        ),
    )


def seeds(census: Census) -> Section:
    """Return one row for each offer, and for each seed that has none or is silent."""
    rows = [(url, *row) for url, seed in sorted(census.seeds.items()) for row in _seed_rows(seed.status)]
    rows += [
        (url, styled(why.reason, BAD))
        for url, why in sorted(census.silent.items())
        if url not in census.absent
    ]
    heading = ("SEED", "STATE", "MODEL", "RANK", "KEY", "READERS", "QUEUED", "RETAINED", "TRANSPORTS")
    return _section(heading, rows) or [sentence(f"No seeds found. Asked: {', '.join(census.sources)}.")]


def versions(census: Census) -> Section:
    """Return one row for each replica that takes live updates."""
    return _section(
        ("REPLICA", "SERVES", "VERSION", "DIGEST", "UPDATES", "FAILED", "TARGET"),
        (
            (
                url,
                state.served_name or "-",
                state.version,
                (state.digest or "-")[:_KEY_DIGITS],
                state.updates,
                state.failed_updates,
                state.target or "-",
            )
            for url, seed in sorted(census.seeds.items())
            if (state := seed.status.replica)
        ),
    )


def loads(census: Census, most_forks: int) -> Section:
    """Return the last loads, and all earlier ones that did not simply fork."""
    known = [(url, report) for url, seed in census.seeds.items() for report in seed.reports]
    known.sort(key=lambda load: load[1].started_at)
    # The one pod that read storage must not scroll away behind a hundred that forked.
    shown = [load for load in known[:-most_forks] if _is_notable(load[1])] + known[-most_forks:]
    section = _section(
        (
            "LOADED AT",
            "HOST",
            "SEED",
            "MODEL",
            "RANK",
            "SOURCE",
            "SECONDS",
            "REASON",
            "CACHES",
            "READY AFTER",
        ),
        (_load_row(url, report) for url, report in shown),
    )
    if len(shown) < len(known):
        section.append(
            sentence(f"{len(known) - len(shown)} earlier loads from peers are left out; --json has them.")
        )
    if notable := [url for url, report in shown if _is_notable(report)]:
        section.append(sentence(f"For the whole story of a load: rfork explain {notable[-1]}"))
    return section


def problems(census: Census) -> Section:
    """Return one line for each seed or discovery method that failed."""
    lines: Section = [sentence(f"{source}: {error}", BAD) for source, error in census.outages.items()]
    if census.absent:
        lines.append(
            sentence(
                f"Nothing listens at {len(census.absent)} of the addresses listed, as when a pod is starting "
                "or was killed. --json has them."
            )
        )
    return lines


def _section(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> Section:
    return [grid(heading, listed)] if (listed := list(rows)) else []


def _name(offer: Offer) -> tuple[str, int, str]:
    return offer.model, offer.rank, offer.identity.key[:_KEY_DIGITS]


def _listed(names: Iterable[str]) -> str:
    return ", ".join(sorted(set(names) - {""})) or "-"


def _progress(load: Loading) -> tuple[object, ...]:
    if not load.total_bytes:
        return ("-",)
    return f"{format_bytes(load.bytes)} of {format_bytes(load.total_bytes)}", bar(
        load.bytes, load.total_bytes
    )


def _seed_rows(status: Status) -> Iterator[tuple[object, ...]]:
    for offer in status.offers:
        yield (
            styled("seeding", GOOD) if offer.complete else styled("loading", BUSY),
            *_name(offer),
            f"{offer.readers}/{offer.max_readers}",
            offer.queued,
            format_bytes(offer.retained_bytes),
            ",".join(offer.transports),
        )
    for key, intent in status.intents.items():
        yield (
            styled("reading storage" if intent == "reading" else "electing", BUSY),
            "-",
            "-",
            key[:_KEY_DIGITS],
        )
    if not status.offers and not status.intents:
        yield ("drained" if status.draining else styled("loading", BUSY) if status.loads else "no offer",)


def _is_notable(report: Report) -> bool:
    cannot_seed = report.not_seeding is not None and report.not_seeding.reason != Reason.WITHDRAWN
    return report.failed or report.reason is not None or cannot_seed


def _load_row(url: str, report: Report) -> tuple[object, ...]:
    reasons = [report.reason, f"not seeding: {report.not_seeding.reason}" if report.not_seeding else None]
    compiled, timeline = report.caches.get("compiled"), report.timeline
    return (
        format_time(report.started_at),
        report.host,
        url,
        report.model,
        report.rank,
        styled("failed", BAD) if report.failed else report.source,
        f"{report.seconds:.1f}",
        ", ".join(filter(None, reasons)) or "-",
        compiled.source.replace("origin", "compiled") if compiled else "-",
        f"{timeline.seconds:.1f}" if timeline and timeline.ready else "-",
    )
