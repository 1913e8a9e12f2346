"""`rfork drain`."""

import argparse
from urllib.parse import urlsplit

from rfork.cli.census import ACCESS_SETTINGS
from rfork.cli.terminal import complain, say
from rfork.discovery.local import SeedRecord, drain_seeds, local_records
from rfork.discovery.peers import PeerTable
from rfork.errors import ForkError, Reason
from rfork.protocol.messages import Drained, Status
from rfork.protocol.models import same_name
from rfork.settings import Settings
from rfork.settings.flags import add_settings, resolve_settings, seconds

SUMMARY = "Withdraw this user's seeds on this host for good, once their readers have finished."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Give `parser` the arguments of `rfork drain`."""
    parser.add_argument(
        "targets",
        nargs="*",
        metavar="URL|PORT|MODEL",
        help="only this seed and the other ranks of its instance, or only this model's seeds (default: all)",
    )
    parser.add_argument("--replicas", action="store_true", help="leave rfork-seed daemons alone")
    parser.add_argument(
        "--timeout",
        type=seconds,
        default=20,  # With the closing, inside Kubernetes' default grace period of 30 s.
        metavar="SECONDS",
        help="how long readers may go on before they are cut off (default: %(default)s)",
    )
    add_settings(parser, *ACCESS_SETTINGS)


def run(arguments: argparse.Namespace) -> int:
    """Drain this user's seeds on this host, and give the exit status."""
    settings, records = resolve_settings(arguments), local_records()
    failures: list[str] = []
    if not (records or arguments.targets):
        say("No seeds of this user run on this host.")
    elif arguments.targets or arguments.replicas:
        records, failures = _choose(records, settings, arguments.targets, arguments.replicas)
        if not (records or failures):
            say("No such seeds of this user run on this host.")
    answers = drain_seeds(records, settings.security, arguments.timeout)
    alive = local_records()
    for record, answer in answers.items():
        if isinstance(answer, Drained) and answer.readers_finished:
            say(f"{record.url}: drained")
        elif isinstance(answer, Drained):
            failures.append(
                f"{record.url}: withdrawn, but readers were cut off after {arguments.timeout:g} s"
            )
        elif record not in alive:
            say(f"{record.url}: has stopped")
        else:
            failures.append(f"{record.url}: not drained: {answer}")
    for failure in failures:
        complain(failure)
    return 1 if failures else 0


def _choose(
    records: list[SeedRecord], settings: Settings, targets: list[str], only_replicas: bool
) -> tuple[list[SeedRecord], list[str]]:
    """Those to drain, and a complaint for each seed that might be meant but does not say what it is."""
    addressed = {t: {r.url for r in records if _is_at(r.url, t)} for t in targets}
    by_address = bool(targets) and all(addressed.values())
    asked = set().union(*addressed.values()) if by_address else {record.url for record in records}
    with PeerTable(settings) as peers:
        survey = peers.survey(urls=asked).wait()
    statuses, chosen = survey.statuses, set[str]() if targets else set(survey.statuses)
    silent = [f"{url}: not drained: {why}" for url, why in survey.failures.items() if url in asked]
    for target, urls in addressed.items():
        urls = urls or {url for url, status in statuses.items() if _has_model(status, target)}
        if not (urls or silent):  # A drain cannot be undone, so a mistyped target stops all of it.
            raise ForkError(
                Reason.NO_SEED, f"no seed of this user on this host is {target}: see `rfork status`"
            )
        chosen.update(
            rank for url in urls & statuses.keys() for rank in (url, *statuses[url].siblings) if rank
        )
    if only_replicas:
        chosen -= {url for url, status in statuses.items() if status.takes_models or status.mirror}
    return [record for record in records if record.url in chosen], silent


def _is_at(url: str, target: str) -> bool:
    parts = urlsplit(url)
    return target.rstrip("/").replace("localhost:", "127.0.0.1:") in (url, parts.netloc, str(parts.port))


def _has_model(status: Status, target: str) -> bool:
    models = [offer.model for offer in status.offers] + [load.model for load in status.loads]
    return any(same_name(model, target) for model in models)
