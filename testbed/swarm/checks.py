"""Questions that many tests ask of a load or a seed."""

import functools

import pytest

import rfork
from rfork.net.client import Client
from rfork.net.security import Security
from rfork.protocol.messages import STATUS_ROUTE, Status
from testbed.peer import TRANSPORTS
from testbed.swarm import models, roles

needs_mooncake = pytest.mark.skipif("mooncake" not in TRANSPORTS, reason="Mooncake is not installed")


@functools.cache
def _expected(mib, variant):
    return models.digest(models.weights(mib, variant))


def holds(peer, mib, variant=1):
    return peer.call(roles.digest) == _expected(mib, variant)


def refusal(module=None, name="m", **settings):
    """The error of a fork that must fail."""
    with pytest.raises(rfork.ForkError) as caught:
        rfork.fork(module or models.weights(variant=0), name, **settings)
    return caught.value


def reasons(report):
    return {attempt.reason for attempt in report.attempts}


def offer_at(url):
    return Client(Security(), 30).request("GET", url, STATUS_ROUTE).parsed(Status).offers[0]
