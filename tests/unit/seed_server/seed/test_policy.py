"""Which offers a mirror takes together, and what it gives up for them."""

import uuid

import pytest

from rfork.protocol.identity import Identity
from rfork.protocol.messages import Offer, Status
from seed_server.seed.policy import Amount, Held, bundles_of, choose_victims

A, B = "http://a:1", "http://b:1"


def offer(model, rank=0, complete=True):
    key = uuid.uuid4().hex
    return Offer(
        identity=Identity(content=model, traits={"rank": str(rank)}),
        model=model,
        rank=rank,
        layout="loaded",
        generation=key,
        fingerprint=key,
        complete=complete,
        bytes=1,
        max_readers=1,
        transports=[],
    )


def shown(statuses, models=()):
    return sorted(
        (" ".join(f"{o.model}{o.rank}" for o in bundle.offers), bundle.in_demand)
        for bundle in bundles_of(statuses, models)
    )


def rank(url, *offers):
    return Status(url=url, offers=list(offers), siblings=[A, B])


@pytest.mark.parametrize(
    ("statuses", "expected"),
    [
        ([rank(B, offer("m", 1)), rank(A, offer("m"), offer("d"))], [("m0 d0 m1", True)]),
        ([rank(A, offer("m"))], [("m0", False)]),
        ([rank(A, offer("m")), rank(B)], [("m0", False)]),
        ([rank(A, offer("m")), rank(B, offer("m", 1, complete=False))], [("m0", False)]),
        ([Status(url=A, offers=[offer("m", complete=False)]), rank(B)], []),
        ([Status(url=A, offers=[offer("m"), offer("n")])], [("m0", True), ("n0", True)]),
        (
            [Status(url=A, offers=[offer("m"), offer("m"), offer("d"), offer("m", 1)], mirror=True)],
            [("d0", False), ("m0", False), ("m0 m1", False)],
        ),
    ],
)
def test_offers_are_grouped_into_bundles_by_instance(statuses, expected):
    assert shown(statuses) == expected


@pytest.mark.parametrize(
    ("model", "name", "taken"),
    [
        ("acme/tiny", "acme/tiny", True),
        ("/models/tiny/", "tiny", True),
        ("/models/tiny", "/models/tiny/", True),
        ("/hub/models--acme--tiny/snapshots/c0ffee", "acme/tiny", True),
        ("/models/not-tiny", "tiny", False),
        ("acme/tiny-2", "acme/tiny", False),
    ],
)
def test_mirroring_one_model_name_copies_the_whole_instance_with_its_draft(model, name, taken):
    statuses = [rank(A, offer(model), offer("draft")), rank(B, offer(model, 1))]
    assert [len(bundle.offers) for bundle in bundles_of(statuses, [name])] == [3] * taken


@pytest.mark.parametrize(
    ("shortfall", "wanted_since", "expected"),
    [
        ((0, 0), 0, ""),
        ((1, 0), 9, "a"),
        ((3, 0), 9, "b"),
        ((5, 0), 9, "ab"),
        ((7, 0), 9, "abc"),
        ((8, 0), 9, None),
        ((6, 0), 3, None),
        ((-5, 1), 9, "a"),
    ],
)
def test_the_least_recently_used_copies_are_chosen_for_eviction(shortfall, wanted_since, expected):
    sizes_and_uses = {"c": (2, 3), "a": (1, 1), "b": (4, 2)}
    held = [Held(frozenset(name), Amount(size, 1), used) for name, (size, used) in sizes_and_uses.items()]
    victims = choose_victims(Amount(*shortfall), held, wanted_since)
    assert (victims if victims is None else "".join(min(victim.keys) for victim in victims)) == expected
