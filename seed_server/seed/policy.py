"""What a mirror copies, and what it gives up for it. Pure functions."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rfork.protocol.identity import Identity
from rfork.protocol.messages import Offer, ReplicaState, Status

Key = tuple[str, str | None]


def key_of(identity: Identity) -> Key:
    """Return the key that a mirror files a copy under.

    With a `weights_version`, the identity's own key leaves the content out.
    """
    return identity.key, identity.content


def key_among(offer: Offer, held: Iterable[Offer]) -> Key:
    """Return the key of the copy which holds these weights under another name, if there is one."""
    for copy in held:
        alike = copy.identity.differences(offer.identity).keys() == {"content"}
        if alike and copy.content_names.proves_equal(offer.content_names):
            return key_of(copy.identity)
    return key_of(offer.identity)


@dataclass(frozen=True)
class Bundle:
    """A bundle is a set of offers that are only of use together, such as the ranks of an instance with its draft."""

    offers: list[Offer]
    in_demand: bool
    """Worth an eviction. Not so part of an instance, or a mirror's copy: two mirrors would swap for ever."""
    version_of: str | None = None
    """The served name, if this is the version that an update has brought a replica to."""


class Amount(NamedTuple):
    """An amount is room in a mirror, which limits both its bytes and its copies."""

    nbytes: int
    copies: int


class Held(NamedTuple):
    """`Held` describes copies that are evicted together."""

    keys: frozenset[Key]
    amount: Amount
    used_at: float


def bundles_of(statuses: Iterable[Status], models: Collection[str]) -> list[Bundle]:
    """Group the offers into bundles. With `models`, return only those in which one of them takes part."""
    by_url = {status.url: status for status in statuses}
    bundles = [
        Bundle(run, not status.mirror)
        for status in by_url.values()
        if not status.siblings
        for run in _runs_of_ranks([offer for offer in _complete(status) if not _is_passing(offer)])
    ]
    for urls in dict.fromkeys(tuple(status.siblings) for status in by_url.values() if status.siblings):
        ranks = [by_url[url] for url in urls if url in by_url]
        settled = all(rank.offers and _complete(rank) == rank.offers for rank in ranks)
        offers = [offer for rank in ranks for offer in _complete(rank)]
        replica = next((rank.replica for rank in ranks if rank.replica), None)
        bundles.append(_of_instance(offers, replica, settled and len(ranks) == len(urls)))
    return [
        bundle
        for bundle in bundles
        if any(
            _is_among(name, models)
            for offer in bundle.offers
            for name in (offer.model, bundle.version_of or "")
        )
    ]


def _of_instance(offers: list[Offer], replica: ReplicaState | None, is_whole: bool) -> Bundle:
    """A replica with `updates` holds its checkpoint beside its live weights, and versions that come and go."""
    live = [offer for offer in offers if offer.layout != "checkpoint"]
    if replica is None or live:
        return Bundle(live or offers, is_whole)
    running = [offer for offer in offers if offer.model == replica.version and offer.model == replica.target]
    return Bundle(running[-1:], False, replica.served_name)


def _is_passing(offer: Offer) -> bool:
    """A trainer's version is worth a copy only once it is a group's target."""
    return offer.identity.traits.get("layout") in ("published", "difference")


def choose_victims(shortfall: Amount, held: Iterable[Held], wanted_since: float) -> list[Held] | None:
    """Return the least recently used copies that make up the shortfall, or None if those that may go do not.

    What was used since the newcomer appeared stays. So offers that do not fit together never take turns.
    """
    victims: list[Held] = []
    for candidate in sorted(held, key=lambda candidate: candidate.used_at):
        if candidate.used_at < wanted_since and not _covers(victims, shortfall):
            victims.append(candidate)
    if not _covers(victims, shortfall):
        return None
    for victim in victims[::-1]:
        # A small one is spared if the large one after it has to go anyway.
        if _covers(others := [other for other in victims if other is not victim], shortfall):
            victims = others
    return victims


def _covers(victims: Sequence[Held], shortfall: Amount) -> bool:
    return (
        sum(victim.amount.nbytes for victim in victims) >= shortfall.nbytes
        and sum(victim.amount.copies for victim in victims) >= shortfall.copies
    )


def _complete(status: Status) -> list[Offer]:
    return [offer for offer in status.offers if offer.complete]


def _runs_of_ranks(offers: list[Offer]) -> Iterator[list[Offer]]:
    """A mirror has no siblings, but lists each instance's ranks in order."""
    runs: dict[tuple[str, str | None], list[Offer]] = {}
    for offer in offers:
        run = runs.setdefault((offer.model, offer.identity.content), [])
        if run and offer.rank <= run[-1].rank:
            yield run.copy()
            run.clear()
        run.append(offer)
    yield from runs.values()


def _is_among(model: str, names: Collection[str]) -> bool:
    """A name may be the end of a path, or the Hub id of a snapshot in the cache."""
    path = f"/{model.rstrip('/')}"
    return not names or any(
        path.endswith(f"/{name}") or f"/models--{name.replace('/', '--')}/snapshots/" in path
        for name in (name.rstrip("/") for name in names)
    )
