"""Whether peers could reach this host, and whether it reaches them with its token."""

import errno
from collections.abc import Iterator

from rfork.cli.census import take_census
from rfork.cli.doctor.finding import Finding, Level, fails_if
from rfork.discovery.local import local_records
from rfork.discovery.planner.routes import Declined
from rfork.discovery.static import is_not_listening
from rfork.errors import ForkError, Reason, SettingsError
from rfork.net.addresses import is_loopback, listen, split_url
from rfork.settings import Settings
from rfork.util.threads import within


def check(settings: Settings) -> Iterator[Finding]:
    """Return the findings about this host's address and its peers."""
    if settings.serve:
        try:
            yield within(settings.stall_timeout, lambda _: _check_address(settings))
        except SettingsError as error:
            yield Finding(Level.FAIL, "address", str(error), "Give every replica the same token.")
        except ForkError as error:
            yield Finding(Level.FAIL, "address", error.detail, "Set `host` to this machine's IP address.")
    if settings.seeds or settings.planner:
        yield from _check_peers(settings)


def _check_address(settings: Settings) -> Finding:
    bound, advertised, port = settings.checked_bind_host(), settings.advertised_host, settings.listen_port
    try:
        listen(bound, port).close()
    except OSError as error:
        if error.errno != errno.EADDRINUSE or port not in [split_url(r.url)[1] for r in local_records()]:
            problem = f"cannot listen on {bound} port {port}: {str(error.strerror).partition(' (while')[0]}"
            return Finding(Level.FAIL, "address", problem, Reason.CANNOT_LISTEN.remedy)
        return Finding(Level.OK, "address", f"{advertised}, where a seed of this user has port {port}")
    if not is_loopback(advertised):
        return Finding(Level.OK, "address", f"{advertised}, listening on {bound}")
    peers = [split_url(url)[0] for url in (*settings.seeds, *settings.planners)]
    if all(map(is_loopback, peers)):
        return Finding(Level.OK, "address", f"{advertised}, for peers on this host only")
    return Finding(
        Level.FAIL,
        "address",
        f"{advertised} is advertised, which the other hosts cannot reach",
        "Set `host` to this machine's address on their network.",
    )


def _check_peers(settings: Settings) -> Iterator[Finding]:
    # Each planner on its own: a client would move on to the next, and hide the one that is down.
    alone: list[dict[str, object]] = [{"seeds": (), "planner": planner} for planner in settings.planners]
    alone += [{"planner": None}] if settings.seeds else []
    told = set()
    for update in alone:
        census = take_census(settings.model_copy(update=update))
        findings = [
            Finding(Level.OK, "discovery", f"{label} answers; seeds listed: {len(found)}")
            for label, found in census.sources.items()
            if isinstance(found, list) and found != [label]
        ]
        findings += [
            Finding(Level.OK, "seed", f"{url} answers, and lets us in; offers: {len(seed.status.offers)}")
            for url, seed in census.seeds.items()
        ]
        for source, error in census.failures.items():
            subject = "seed" if source in census.silent else "discovery"
            level = fails_if(not _is_expected(source, error, settings))
            text = f"{source}: {error.reason}: {error.detail}"
            findings.append(Finding(level, subject, text, error.reason.remedy if level is Level.FAIL else ""))
        yield from (finding for finding in findings if finding not in told)
        told.update(findings)


def _is_expected(source: str, error: ForkError, settings: Settings) -> bool:
    """A headless Service has no record before its first pod, and then lists pods that do not listen yet."""
    not_listening = is_not_listening(error) and source not in settings.seeds
    # An RFork planner works, though it cannot list its seeds.
    return error.reason is Reason.NO_SEED or not_listening or isinstance(error, Declined)
